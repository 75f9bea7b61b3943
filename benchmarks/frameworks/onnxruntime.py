"""ONNX Runtime, on models exported from the PyTorch version."""

import logging
import warnings

import numpy as np
import onnxruntime
import torch

from benchmarks.frameworks import Framework
from benchmarks.frameworks.pytorch import Model
from benchmarks.workloads.case import Case

FUSED_ATTENTION_OPSET = 23
PLAIN_OPSET = 21
"""It has GELU and layer norm as operators, but leaves attention to the runtime's own fusion."""

# The exporter's remarks about itself would land in the middle of the table.
logging.getLogger("torch.onnx").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)


class OnnxRuntime(Framework):
    def __init__(self, case: Case, threads: int, opset: int) -> None:
        super().__init__(case, threads)
        self.opset = opset

    @classmethod
    def variants(cls, case, threads):
        opsets = (PLAIN_OPSET, FUSED_ATTENTION_OPSET) if case.has_attention else (PLAIN_OPSET,)
        return [cls(case, threads, opset) for opset in opsets]

    def tensor(self, array, layout):
        return torch.from_numpy(array).clone().numpy()  # for its alignment

    def weight(self, array, layout):
        return torch.nn.Parameter(torch.from_numpy(array), requires_grad=False)

    def numpy(self, result):
        return result

    def compiled(self, weights):
        examples = tuple(torch.from_numpy(np.zeros(values.shape, values.dtype)) for values in self.case.inputs)
        exported = torch.onnx.export(
            Model(self.case, weights).eval(), examples, opset_version=self.opset, verbose=False
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        model = exported.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        names, results = [node.name for node in session.get_inputs()], [node.name for node in session.get_outputs()]
        return lambda *inputs: session.run(results, dict(zip(names, inputs, strict=True)))
