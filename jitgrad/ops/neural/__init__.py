"""The operations of neural networks, with PyTorch's names, argument order and defaults."""
