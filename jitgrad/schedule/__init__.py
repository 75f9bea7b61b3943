"""From a graph to kernels: what is fused, what is stored and in which layout, and in what order it runs."""
