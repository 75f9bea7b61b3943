"""Functions from functions to functions, and control flow: `jit`, `grad`, `vmap`, loops and branches."""
