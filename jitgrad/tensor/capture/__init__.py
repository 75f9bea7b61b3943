"""The inside of `jit`: traces a call, and writes the *entry* that guards it, runs it and repeats its effects."""
