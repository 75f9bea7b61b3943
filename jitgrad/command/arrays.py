"""A model's inputs from files or from a seed, and its outputs as a summary or a file."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jitgrad import files
from jitgrad.engine.atomic import replacing
from jitgrad.explore.tables import format_table, printable
from jitgrad.tensor import Tensor

if TYPE_CHECKING:
    from jitgrad.onnx import Port

Arrays = dict[str, NDArray[Any]]

_SUFFIXES = (".npy", ".npz", ".safetensors")


def suffix_of(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise ValueError(f"{path}: expected a name that ends in {' or '.join(_SUFFIXES)}")
    return suffix


def read_inputs(ports: Sequence[Port], arguments: Sequence[str]) -> Arrays:
    """Each argument is `NAME=FILE` for a file of one array, or a file whose arrays have the inputs' names."""
    names, arrays = [port.name for port in ports], Arrays()
    for argument in arguments:
        for name, array in _named_arrays(argument, names):
            if name not in names:
                raise ValueError(f"{argument}: the model has no input {name!r}; its inputs are {_listed(names)}")
            if name in arrays:
                raise ValueError(f"{argument}: the input {name!r} is given twice")
            arrays[name] = array
    return arrays


def _named_arrays(argument: str, names: Sequence[str]) -> Iterator[tuple[str, NDArray[Any]]]:
    name, equals, file = argument.partition("=")
    if equals and not Path(argument).exists():
        if len(found := _read(Path(file))) != 1 and name not in found:
            raise ValueError(f"{file} holds {len(found)} arrays, and none is called {name!r}")
        yield name, found.get(name, next(iter(found.values())))
    elif suffix_of(Path(argument)) != ".npy":
        yield from _read(Path(argument)).items()
    elif len(names) == 1:
        yield names[0], *_read(Path(argument)).values()  # type: ignore[misc]
    else:
        raise ValueError(f"say which input {argument} is, as in NAME={argument}; the inputs are {_listed(names)}")


def _read(path: Path) -> Arrays:
    if suffix_of(path) == ".safetensors":
        tensors = files.load(path, "cpu")
        return {
            str(name): np.asarray(each.numpy() if isinstance(each, Tensor) else each) for name, each in tensors.items()
        }
    with path.open("rb") as file:
        try:
            loaded = np.load(file)  # it refuses pickles
            return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise ValueError(f"{path} is damaged, or is not a NumPy file of numbers") from None


def complete_inputs(
    ports: Sequence[Port], given: Arrays, dimensions: Mapping[str, int], seed: int
) -> dict[str, Tensor]:
    """Those not given are random: normal floats, and otherwise 0 or 1, which suits indices and masks alike."""
    named = list(dict.fromkeys(extent for port in ports for extent in port.shape or () if isinstance(extent, str)))
    if unknown := [name for name in dimensions if name not in named]:
        raise ValueError(f"the model has no dimension {_listed(unknown)}; its named ones are {_listed(named)}")
    sizes: dict[str | None, int] = dict(dimensions.items())
    for port in (port for port in ports if port.name in given):
        for extent, size in zip(port.shape or (), given[port.name].shape, strict=False):
            if isinstance(extent, str) and sizes.setdefault(extent, size) != size:
                raise ValueError(f"the dimension {extent!r} is {sizes[extent]}, but {size} in the input {port.name!r}")
    generator, tensors = np.random.default_rng(seed), {}
    for port in ports:
        if (array := given.get(port.name)) is None:
            if port.shape is None:
                raise ValueError(f"the model gives no shape for the input {port.name!r}, so it needs a file")
            shape = tuple(extent if isinstance(extent, int) else sizes.get(extent, 1) for extent in port.shape)
            array = generator.standard_normal(shape) if port.dtype.is_float else generator.integers(2, size=shape)
        tensors[port.name] = _converted(np.asarray(array), port)
    return tensors


def _converted(array: NDArray[Any], port: Port) -> Tensor:
    """Numbers may be rounded to the input's floats, but must be the same as its integers or booleans."""
    if array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            if port.dtype.is_float or np.array_equal(array, array.astype(port.dtype.storage)):
                return Tensor(array, port.dtype).realize()
    raise ValueError(f"the input {port.name!r} is {port.dtype}, which cannot hold the {array.dtype} values given")


def summary(inputs: Mapping[str, Tensor], given: Arrays, outputs: Mapping[str, Tensor]) -> str:
    rows = [_row("input" if name in given else "random input", name, each) for name, each in inputs.items()]
    rows += (_row("output", name, each) for name, each in outputs.items())
    words = "", "name", "dtype", "shape"
    return format_table((*words, "least", "mean", "greatest", "NaNs"), rows, words)


def _row(role: str, name: str, tensor: Tensor) -> list[str]:
    values = tensor.numpy().astype(np.float64)
    numbers = values[~np.isnan(values)]
    with np.errstate(all="ignore"):
        facts = [f"{measure(numbers):.6g}" if numbers.size else "" for measure in (np.min, np.mean, np.max)]
    return [role, printable(name), str(tensor.dtype), str(tensor.shape), *facts, str(values.size - numbers.size)]


def check_output(path: Path, count: int) -> None:
    if suffix_of(path) == ".npy" and count != 1:
        raise ValueError(f"{path} can hold one array, and the model has {count} outputs; use .npz or .safetensors")


def write_outputs(path: Path, outputs: Mapping[str, Tensor]) -> None:
    if suffix_of(path) == ".safetensors":
        files.save(path, outputs)
        return
    with replacing(path) as file:
        if suffix_of(path) == ".npy":
            np.save(file, next(iter(outputs.values())).numpy())
            return
        with zipfile.ZipFile(file, "w") as archive:  # `np.savez` cannot take a name such as "file"
            for name, tensor in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, tensor.numpy())


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
