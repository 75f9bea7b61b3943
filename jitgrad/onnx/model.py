"""`load`: takes an ONNX file. Gives a `Model`, which checks its inputs against the file and runs it jitted."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto

from jitgrad.ir import dtypes
from jitgrad.onnx.parsing import parse_model
from jitgrad.onnx.reading import read_model
from jitgrad.onnx.records import Graph, Port
from jitgrad.onnx.stages import Axes, Network, Stages
from jitgrad.onnx.tensors import TensorReader
from jitgrad.tensor import Tensor
from jitgrad.tensor.lazy.handle import wrap
from jitgrad.tensor.lazy.placement import usable
from jitgrad.tensor.lazy.terms import stored


def load(path: str | os.PathLike[str] | ModelProto, device: str = "cpu") -> Model:
    """The model in an ONNX file, or in an `onnx.ModelProto`, with its weights on a device.

    A file that is damaged raises ValueError. NotImplementedError names all that the model needs and jitgrad lacks.
    """
    device = usable(device)
    if not isinstance(path, str | os.PathLike | ModelProto):
        raise TypeError(f"onnx.load: expected a path or an onnx.ModelProto, not {type(path).__name__}")
    source = "the model" if isinstance(path, ModelProto) else os.fspath(path)
    try:
        proto, reader = (path, TensorReader(None)) if isinstance(path, ModelProto) else read_model(Path(path))
        parsed = parse_model(proto, reader)
    except DecodeError:
        raise ValueError(
            f"cannot load {source}: it is no ONNX model, or is damaged, cut short or nested too deep"
        ) from None
    except ValueError as error:
        raise ValueError(f"cannot load {source}: {error}") from None
    except NotImplementedError as error:
        raise NotImplementedError(f"cannot load {source}: {error}") from None
    return Model(*parsed, device, source)


class Model:
    """A jitted function. It takes arrays or tensors by name, in order, or in one dict, and gives a dict of tensors.

    A weight's name may be given too, with a value that stands in for that weight in this call.
    """

    inputs: tuple[Port, ...]
    """The name, dtype and shape of each input, in order."""
    outputs: tuple[Port, ...]
    weights: Mapping[str, Tensor]
    """The float initializers that have axes, by name. Set `requires_grad` on those to train, or `assign` to them."""
    device: str

    def __init__(
        self, graph: Graph, inputs: tuple[Port, ...], outputs: tuple[Port, ...], device: str, source: str
    ) -> None:
        self.inputs, self.outputs, self.device = inputs, outputs, device
        self.__name__ = os.path.basename(source)
        names = _weights(graph)
        self.weights = MappingProxyType({name: wrap(stored(graph.constants[name]), None).to(device) for name in names})
        constants = {name: buffer for name, buffer in graph.constants.items() if name not in self.weights}
        self._stages = Stages(Network(replace(graph, constants=constants), self.weights, device, source))
        self._ports = {name: Port(name, each.dtype, each.shape) for name, each in graph.constants.items()}
        self._ports |= {port.name: port for port in inputs}
        self._names = tuple(port.name for port in inputs)
        self._arguments = tuple((port.name, _dynamic_axes(port)) for port in inputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        given = self._by_name(args, kwargs)
        names, arguments = self._names, self._arguments
        if len(given) != len(names) or not all(map(given.__contains__, names)):
            self._require_names(given)
            others = tuple(name for name in given if name not in names)
            names, arguments = names + others, arguments + tuple((name, ()) for name in others)
        sizes: dict[str, tuple[int, str]] = {}
        return self._stages.run(arguments, [_checked(self._ports[name], given[name], sizes) for name in names])

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(_described, ports)) for ports in (self.inputs, self.outputs))
        return f"<ONNX model ({inputs}) -> ({outputs})>"

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        if not args:
            return kwargs
        if len(args) == 1 and isinstance(args[0], Mapping):
            given = args[0]
        elif len(args) <= len(self._names):
            given = dict(zip(self._names, args, strict=False))
        else:
            raise TypeError(f"the model takes the inputs {_listed(self._names)}, but was given {len(args)}")
        if twice := [name for name in kwargs if name in given]:
            raise TypeError(f"the model was given {_listed(twice)} twice")
        return {**given, **kwargs}

    def _require_names(self, given: Mapping[str, Any]) -> None:
        if unknown := [name for name in given if name not in self._ports]:
            raise TypeError(f"the model has no input {_listed(unknown)}; its inputs are {_listed(self._names)}")
        if missing := [name for name in self._names if name not in given]:
            raise TypeError(f"the model was not given {_listed(missing)}; its inputs are {_listed(self._names)}")


def _weights(graph: Graph) -> list[str]:
    """Resize's scales are floats too, but fix a shape."""
    scales = {name for node in graph.nodes if node.op_type in ("Resize", "Upsample") for name in node.inputs[1:]}
    floats = (name for name, each in graph.constants.items() if each.dtype.is_float and each.shape and each.nbytes)
    return [name for name in floats if name not in scales]


def _dynamic_axes(port: Port) -> Axes:
    extents = enumerate(port.shape or ())
    return tuple((axis, extent or f"{port.name}[{axis}]") for axis, extent in extents if not isinstance(extent, int))


def _checked(port: Port, value: Any, sizes: dict[str, tuple[int, str]]) -> Any:
    """The value as an array or tensor. `sizes` has each named dimension so far, and the input that gave it."""
    if isinstance(value, Tensor):
        if value.dtype is not port.dtype:
            raise TypeError(f"the input {port.name!r} must be {port.dtype}, not {value.dtype}")
    elif type(value) is not np.ndarray or value.dtype != port.dtype.storage or port.dtype is dtypes.bfloat16:
        value = _converted(port, value)
    shape = value.shape
    if port.shape is None:
        return value
    if len(shape) != len(port.shape) or any(
        type(n) is int and n != own for n, own in zip(port.shape, shape, strict=True)
    ):
        raise ValueError(f"the input {port.name!r} must have the shape {port.shape}, not {shape}")
    for name, extent in zip(port.shape, shape, strict=True):
        if type(name) is str and (first := sizes.setdefault(name, (extent, port.name)))[0] != extent:
            raise ValueError(
                f"the dimension {name!r} is {first[0]} in the input {first[1]!r}, but {extent} in {port.name!r}"
            )
    return value


def _converted(port: Port, value: Any) -> Any:
    """Python's numbers take the input's dtype, if they are of its kind. Arrays must have it."""
    array = np.asarray(value)
    is_python = isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic)
    fits = not array.size or array.dtype.kind in (
        "biuf" if port.dtype.is_float else "biu" if port.dtype.is_integer else "b"
    )
    if is_python and fits:
        return Tensor(value, port.dtype)
    if array.dtype.name != port.dtype.name:
        found = type(value).__name__ if array.dtype == object else array.dtype.name
        raise TypeError(f"the input {port.name!r} must be {port.dtype}, not {found}")
    return Tensor(array.astype(np.float32), port.dtype) if port.dtype is dtypes.bfloat16 else array


def _listed(names: Iterable[Any]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _described(port: Port) -> str:
    shape = "..." if port.shape is None else ", ".join("?" if extent is None else str(extent) for extent in port.shape)
    return f"{port.name}: {port.dtype}[{shape}]"
