"""From a kernel and its schedule to ordered loops over tiles."""
