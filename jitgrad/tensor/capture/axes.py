"""`dynamic_axes`: takes a call, and gives its arguments' shapes with run-time sizes, and later those sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitgrad.ir.affine import size
from jitgrad.ir.payloads import Index, Shape
from jitgrad.ops.arguments import as_axis, as_int, as_tuple
from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lazy.scalars import Extents
from jitgrad.tensor.lazy.terms import Kind, kind_of
from jitgrad.tensor.state.trees import leaves
from jitgrad.tensor.state.usage import parameters_of, positional_names

_BINDINGS = 1024  # for one entry; each holds a few kilobytes, and is made again in well under a millisecond


class Sizes:
    """The dynamic axes of one call."""

    def __init__(self) -> None:
        self.arguments: dict[int, tuple[Any, Shape]] = {}
        """By `id`, each tensor or array that has some, with its shape in terms of them."""
        self.names: dict[Index, str] = {}
        self.extents = Extents()


class DynamicAxes:
    def __init__(self, function: Callable[..., Any], given: Any) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"jit: dynamic_axes must be a dict such as {{'x': {{0: 'batch'}}}}, not {given!r}")
        parameters, positional = parameters_of(function), positional_names(function)
        is_open = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.places: list[tuple[int | None, str | None, dict[int, str]]] = []
        """The position and the keyword by which an argument may come, and the name of each of its dynamic axes."""
        for key, axes in given.items():
            if isinstance(key, str):
                if not is_open and all(each.name != key for each in parameters):
                    raise ValueError(f"jit: dynamic_axes names the argument {key!r}, which the function does not have")
                position, keyword = positional.index(key) if key in positional else None, key
            elif (position := as_int("jit", "a key of dynamic_axes", key)) < 0:
                raise ValueError(f"jit: dynamic_axes counts arguments from 0, so it cannot name {key}")
            else:
                keyword = positional[position] if position < len(positional) else ""
            named = (
                axes if isinstance(axes, Mapping) else {axis: f"{keyword or key}[{axis}]" for axis in as_tuple(axes)}
            )
            names = {as_int("jit", "a dynamic axis", axis): str(name) for axis, name in named.items()}
            self.places.append((position, keyword, names))

    def of_call(self, args: Sequence[Any], kwargs: Mapping[Any, Any]) -> Sizes:
        """An empty axis stays fixed, so that code may count on an element."""
        sizes = Sizes()
        for position, keyword, names in self.places:
            argument = args[position] if position is not None and position < len(args) else kwargs.get(keyword)
            for leaf in (each for each in leaves(argument) if isinstance(each, (Handle, np.ndarray))):
                shape: list[Index] = list(sizes.arguments.get(id(leaf), (leaf, leaf.shape))[1])
                for axis, name in names.items():
                    extent = leaf.shape[as_axis("jit: dynamic_axes", axis, len(shape))]
                    if (first := sizes.extents.sizes.setdefault(name, extent)) != extent:
                        raise ValueError(f"jit: the dynamic axes named {name!r} have the sizes {first} and {extent}")
                    if extent:
                        shape[axis] = size(name, 1)
                        sizes.names[shape[axis]] = name
                        sizes.arguments[id(leaf)] = leaf, tuple(shape)
        return sizes


class Bindings(dict[tuple[Any, ...], tuple[Any, ...]]):
    """An entry's table. A key has the kind of each dynamic tensor and the shape of each dynamic array.

    A value has their `Extents`, and then what each of `makers` makes of those. It is empty if the entry does not fit.
    """

    def __init__(self, patterns: list[Kind | Shape], names: dict[Index, str]) -> None:
        self.patterns, self.names = patterns, names
        self.makers: list[Callable[[Extents], object]] = []

    def __missing__(self, key: tuple[Any, ...]) -> tuple[Any, ...]:
        extents = Extents()
        for pattern, shape in zip(self.patterns, key, strict=True):
            if isinstance(pattern, Kind):
                kind, pattern, shape = shape, (like := pattern).shape, shape.shape
                if kind is not kind_of(like.dtype, shape, like.device, like.role):
                    return ()
            if len(pattern) != len(shape):
                return ()
            for expected, extent in zip(pattern, shape, strict=True):
                if not isinstance(expected, int):
                    expected = extents.sizes.setdefault(self.names[expected], max(extent, 1))
                if expected != extent:
                    return ()
        if len(self) >= _BINDINGS:
            self.clear()
        binding = self[key] = (extents, *[make(extents) for make in self.makers])
        return binding
