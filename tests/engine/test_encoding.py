"""Keys for the disk cache: equal in every process, and different whenever the code may be."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.engine.encoding import NotPlainError, decode, encode
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import evaluate, maximum, size
from jitgrad.ir.payloads import Composite, Function, Memory, Variable, WhileLoop
from jitgrad.ops.elementwise import Clip
from jitgrad.ops.neural.activations import Hardtanh
from jitgrad.settings import Options
from tests.cpu.kernels import run_script
from tests.engine.running import job_for, param

X, Y = param(0, (4, 4)), param(1, (4, 4))


def counting_loop(step):
    count = param(0, (), dtypes.int32)
    loop = WhileLoop(Function((count,), (count < 9,)), Function((count,), (count + step,)))
    return UOp(Ops.RESULT, dtypes.int32, (UOp(Ops.WHILE, dtypes.void, (count,), loop),), 0)


def sample_job(first, second):
    """The run-time sizes are made in the order given."""
    sizes = {name: size(name) for name in (first, second)}
    x = param(0, (sizes["rows"] * sizes["columns"] + sizes["rows"], 4))
    return job_for(Function((x,), (ops.softmax(x * 0.5, -1), counting_loop(1))), constants=(0,))


def test_different_things_have_different_texts():
    job = job_for(Function((X, Y), (X + Y,)))
    things = [
        *(None, 0, False, 0.0, -0.0, "0", (), (0,), ((0,),), frozenset({0}), np.float32(0), np.int32(0), "float32"),
        *(float("nan"), -float("nan"), dtypes.float32, Ops.ADD, "ADD", X - Y, Y - X, X - X, X * 0.0, X * -0.0),
        *(param(0, (4, 4), dtypes.int32), param(0, (16,)), size("n"), size("m"), size("n", 1), size("n") + 1),
        *(Clip((4,)), Hardtanh((4,)), ops.softmax(X, 0), ops.softmax(X, 1), counting_loop(1), counting_loop(2), job),
        *(replace(job, updates=((0, 0),)), replace(job, updates=((0, 1),)), replace(job, constants=frozenset({0}))),
        *(replace(job, options=Options(threads=1)), replace(job, target=replace(job.target, l1_bytes=1))),
        replace(job, function=Function((X, Y), (X + Y, X + Y))),
    ]
    assert len(set(map(encode, things))) == len(things)


def test_another_process_gives_the_same_text(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    run_script(f"""
        from tests.engine.test_encoding import encode, sample_job
        assert encode(sample_job("columns", "rows")) == {encode(sample_job("rows", "columns"))!r}
    """)


def test_markers_of_gradients_do_not_count():
    assert encode(UOp(Ops.LEAF, X.dtype, (X,), object())) == encode(UOp(Ops.LEAF, X.dtype, (X,), object()))


@dataclass(frozen=True)
class Foreign(Composite):
    def decompose(self, x):
        return x


@pytest.mark.parametrize("value", [Foreign((4,)), Variable("i"), object(), print, [0], np.zeros(1)])
def test_what_its_fields_do_not_decide_is_refused(value):
    with pytest.raises(NotPlainError):
        encode((value,))


def test_extents_and_buffers_come_back():
    n, m = size("n"), size("m", 1, 9)
    extent = maximum((n * m + 3) // 4, n % m) * 2 + 1
    value = (None, "text\n", 2**70, UOp(Ops.MEMORY, dtypes.uint8, (), Memory(3, extent)), extent)
    restored = decode(encode(value), ())
    assert restored == value and evaluate(restored[-1], {"n": 7, "m": 5}) == 19


def test_a_long_chain_needs_no_recursion():
    chain = X
    for _ in range(10_000):
        chain = -chain
    assert len(encode(chain)) < 50 * 10_000
