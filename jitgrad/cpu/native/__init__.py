"""The CPU's own native code, written as procedures: the routine that walks a program, the pool and its groups."""
