"""Gives terms their values: by compiling and running them, from the host's data, or as gradients."""
