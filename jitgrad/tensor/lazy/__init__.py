"""What a tensor is, before anything runs.

A tensor is a *handle*, which points at a *term*. A term is a buffer, or a *step* that waits to run on other terms. A
step is a *template*, the nodes of one operation, with its constants. A term's *kind* is its dtype, shape, device and
role in gradients. While a function is traced, its inputs are *stand-ins*, terms that have no value yet, and its
*scope* keeps what it does to the tensors from outside.
"""
