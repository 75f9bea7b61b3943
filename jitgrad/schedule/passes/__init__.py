"""Each takes a plan, or one kernel's body, and gives a better one. `engine/pipeline.py` has their order."""
