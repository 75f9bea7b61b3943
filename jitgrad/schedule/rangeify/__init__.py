"""From a graph to its first plan: which values are stored, in which layout, and the kernels that compute them."""
