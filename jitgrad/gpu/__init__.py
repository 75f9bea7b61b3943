"""NVIDIA GPUs: their targets, heuristics, memory and launches. Nothing touches the driver until a card is needed."""
