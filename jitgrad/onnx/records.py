"""A model's graph as plain records, which hold nothing of the file's protocol buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from jitgrad.cpu.memory import Buffer
from jitgrad.ir import DType, UOp

Value: TypeAlias = "UOp | list[UOp] | None"
"""A tensor, a sequence of tensors, or an optional that is absent."""

Operator: TypeAlias = Callable[..., Any]
"""Takes a `Step`, the node's inputs, and its attributes by keyword. Gives a value, or a tuple of several.

An attribute that became an input in a later version is one parameter, which takes it either way.
"""


@dataclass(frozen=True)
class Port:
    """An input or output. An extent is a number, a name or None, and `shape` is None if the file does not give it."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True, eq=False)
class Node:
    op_type: str
    label: str
    """What errors call it."""
    operator: Operator
    version: int
    """The version of its domain that the graph imports."""
    inputs: tuple[str, ...]
    """An optional one that is left out has no name."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    reads: frozenset[str]
    """The inputs, and what its subgraphs capture."""


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    """Each comes after those that it reads."""
    constants: Mapping[str, Buffer]
    captures: frozenset[str]
    """What it reads from the graphs around it."""
