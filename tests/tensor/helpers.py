"""What the tensor tests share."""

from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np

from jitgrad import Tensor
from jitgrad.engine import statistics
from jitgrad.ir.interpreter import evaluate
from jitgrad.ir.verify import verify_graph
from jitgrad.tensor.transforms.jit import trace_function


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_close(actual, expected):
    actual = actual.numpy() if isinstance(actual, Tensor) else np.asarray(actual)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def address(tensor):
    return tensor.realize()._term.buffer.address


def interpreted(function, *arrays):
    """What the interpreter makes of a function that reads no tensors but its arguments."""
    found = SimpleQueue()  # a trace puts a list back as it was

    def traced(*arguments):
        node = function(*arguments).uop
        verify_graph([node])
        found.put(evaluate([node], {each.uop: array for each, array in zip(arguments, arrays, strict=True)})[0])

    trace_function(traced, [Tensor(array) for array in arrays], {})
    return found.get_nowait()


@contextmanager
def compiling_at_most(count):
    before = statistics.functions_compiled
    yield
    assert statistics.functions_compiled - before <= count


AWKWARD_ARRAYS = {
    "strided": values(4, 6)[:, ::2],
    "reversed": values(4, 3)[::-1],
    "transposed": values(3, 4).T,
    "broadcast": np.broadcast_to(values(3), (4, 3)),
    "unaligned": np.frombuffer(bytes(1) + values(4, 3).tobytes(), np.float32, offset=1).reshape(4, 3),
    "big-endian": values(4, 3).astype(">f4"),
    "read-only": np.frombuffer(values(4, 3).tobytes(), np.float32).reshape(4, 3),
    "empty": values(0, 3),
    "0-d": np.array(1.5, np.float32),
}
