"""Maths functions as plain arithmetic: `expand_maths` leaves only operations that the target has instructions for."""

from jitgrad.tile.maths.expand import expand_maths

__all__ = ["expand_maths"]
