"""jitgrad as an `onnx.backend.base.Backend`. The module itself serves as one too, as `BackendTest` expects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper
from onnx.backend import base

from jitgrad.errors import DeviceError
from jitgrad.onnx.model import Model, load
from jitgrad.onnx.parsing import NEWEST_OPSET
from jitgrad.onnx.tensors import NUMBERS
from jitgrad.tensor.lazy.placement import usable

_DEVICES = {"CPU": "cpu", "CPU:0": "cpu", "CUDA": "cuda", "CUDA:0": "cuda"}


class BackendRep(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [port.name for port in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs as arrays, by place or by name, for a list of inputs, a dict of them, or a single array."""
        results = self.model(*inputs) if isinstance(inputs, list | tuple) else self.model(inputs)
        stored = [(port.name, helper.tensor_dtype_to_np_dtype(NUMBERS[port.dtype])) for port in self.model.outputs]
        return self._outputs(*(results[name].numpy().astype(dtype, copy=False) for name, dtype in stored))


class Backend(base.Backend):
    """Devices are "CPU" and "CUDA"."""

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the device is there, and all the model's operators and types are supported."""
        try:
            return cls.supports_device(device) and bool(load(model))
        except NotImplementedError:
            return False

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Load a model. It is compiled when it first runs."""
        return BackendRep(load(model, _DEVICES.get(device, device)))

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node, in the newest operator set unless `opset_version` names another."""
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        constants = [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in given.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", NEWEST_OPSET))
        model = helper.make_model(helper.make_graph([node], "node", [], outputs, constants), opset_imports=[opset])
        return cls.run_model(onnx.shape_inference.infer_shapes(model), [], device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this machine has the device."""
        try:
            return device in _DEVICES and bool(usable(_DEVICES[device]))
        except DeviceError:
            return False


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
