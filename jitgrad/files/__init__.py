"""Tensors on disk, in the safetensors format."""

from jitgrad.files.checkpoints import load, load_metadata, save

__all__ = ["load", "load_metadata", "save"]
