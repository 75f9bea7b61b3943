"""Takes ONNX's element types and tensors. Gives dtypes and buffers; data in another file is mapped."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from jitgrad.cpu.memory import Buffer, Mapped, map_file
from jitgrad.ir import DType, dtypes

DTYPES = {
    number: dtypes.BY_NAME[name]
    for number in helper.get_all_tensor_dtypes()
    if (name := helper.tensor_dtype_to_np_dtype(number).name) in dtypes.BY_NAME
}
NUMBERS = {dtype: number for number, dtype in DTYPES.items()}


def dtype_of(number: int) -> DType:
    if number in DTYPES:
        return DTYPES[number]
    if not number or number not in TensorProto.DataType.values():
        raise ValueError(f"{number} is not the number of an element type")
    raise NotImplementedError(f"the element type {TensorProto.DataType.Name(number)}")


class TensorReader:
    """Reads the tensors of the model at `path`, which is None for a model in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.mappings: dict[str, memoryview] = {}

    def dense(self, tensor: TensorProto) -> Buffer:
        dtype = dtype_of(tensor.data_type)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"its shape is {tuple(tensor.dims)}")
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            return Buffer.from_numpy(numpy_helper.to_array(tensor).view(dtype.storage), dtype)
        except ValueError as error:
            raise ValueError(f"the tensor {tensor.name!r} cannot be read: {error}") from None

    def sparse(self, tensor: SparseTensorProto) -> Buffer:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices).view()
        array = np.zeros(tuple(tensor.dims), values.dtype.storage)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = (
            values.view()
        )
        return Buffer.from_numpy(array, values.dtype)

    def _external(self, tensor: TensorProto, dtype: DType) -> Buffer:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        size = math.prod(tensor.dims) * dtype.itemsize
        if int(entries.get("length", size)) != size:
            raise ValueError(f"its shape takes {size} bytes, but its data has {entries['length']}")
        if location not in self.mappings:
            self.mappings[location] = self._mapping(location)
        data = self.mappings[location]
        if not 0 <= offset <= len(data) - size:
            raise ValueError(f"it lies at bytes {offset} to {offset + size} of {location!r}, which has {len(data)}")
        array = np.frombuffer(data[offset : offset + size], dtype.storage).reshape(tensor.dims)
        return Mapped(dtype, array, frugal=False)  # its pages are released once it is packed

    def _mapping(self, location: str) -> memoryview:
        if self.path is None:
            raise ValueError(f"its data lies in {location!r}, which only a model that is loaded by its path can find")
        file = (self.path.parent / location).resolve()
        # The model's own file may be a link, as in Hugging Face's cache, and its data then a link to the same folder.
        is_inside = file.is_relative_to(self.path.parent.resolve()) or file.parent == self.path.resolve().parent
        if not is_inside or Path(location).is_absolute() or ".." in Path(location).parts:
            raise ValueError(f"its data's location {location!r} is outside the model's folder")
        if not file.is_file():
            raise FileNotFoundError(f"{self.path} keeps data in {location!r}, which is missing from its folder")
        with file.open("rb") as opened:
            return map_file(opened) if file.stat().st_size else memoryview(b"")
