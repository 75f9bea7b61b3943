"""The CPU: its targets, heuristics, memory, thread pool and launch."""
