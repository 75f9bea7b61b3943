"""The kernel families whose operands a GPU's block streams through shared memory: contractions, and attention."""
