"""Nested tuples, lists, dicts and dataclasses, as the transforms take them. `None` is a container of nothing."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any


class StructureError(TypeError):
    """Two trees differ in more than their leaves."""


def _children(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    if isinstance(tree, dict):
        return dict(tree)
    if dataclasses.is_dataclass(type(tree)):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return {} if tree is None else None


def _rebuilt(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), children.values())
    other = copy.copy(tree)
    for key, child in children.items():
        if isinstance(tree, (list, dict)):
            other[key] = child
        else:
            object.__setattr__(other, key, child)
    return other


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure, with `function` of each leaf."""
    if (children := _children(tree)) is None:
        return function(tree)
    return _rebuilt(tree, {key: map_leaves(function, child) for key, child in children.items()})


def leaves(tree: Any, like: Any = ...) -> list[Any]:
    """The leaves, in the order of those of `like` if that is given. A tuple may stand for a list."""
    children = _children(tree)
    model = children if like is ... else _children(like)
    if children is None and model is None:
        return [tree]
    if children is None or model is None or children.keys() != model.keys():
        raise StructureError(f"expected {_described(like)}, got {_described(tree)}")
    return [leaf for key in model for leaf in leaves(children[key], ... if like is ... else model[key])]


def dict_keys(tree: Any) -> list[Any]:
    """The keys of all its dicts, outer ones first."""
    keys, pending = [], [tree]
    for each in pending:
        children = _children(each) or {}
        keys += list(children) if isinstance(each, dict) else []
        pending += children.values()
    return keys


def spread(top: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, the leaf or None above it in `top`, a tree that may stop short."""
    given, children = None if top is None else _children(top), _children(tree)
    if given is None:
        return [top] * len(leaves(tree))
    if children is None or given.keys() != children.keys():
        raise StructureError(f"expected {_described(tree)}, got {_described(top)}")
    return [each for key, child in children.items() for each in spread(given[key], child)]


def with_leaves(tree: Any, values: list[Any]) -> Any:
    supply = iter(values)
    return map_leaves(lambda _: next(supply), tree)


def _described(tree: Any) -> str:
    if tree is None or (children := _children(tree)) is None:
        return "None" if tree is None else "a single value"
    return f"a {type(tree).__name__} of {len(children) if isinstance(tree, (tuple, list)) else list(children)}"
