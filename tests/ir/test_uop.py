import copy
import gc
import math
import pickle
import sys
import threading
import weakref

import pytest

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import node_of
from jitgrad.ir.payloads import Param
from jitgrad.ir.uop import Origin
from tests.ir.builders import axis, fold, on, param

a, b = param(0, 3), param(1, 3)


def test_equal_means_identical():
    assert a + b is UOp(Ops.ADD, dtypes.float32, [a, b])
    assert a + b is not b + a
    assert (a + 0).src[1] is UOp.const(dtypes.float32, 0.0)
    assert pickle.loads(pickle.dumps(a * 2)) is copy.deepcopy(a * 2) is a * 2


def test_constants_are_keyed_by_dtype_and_bits():
    pairs = [(dtypes.float32, 0.0), (dtypes.float32, -0.0), (dtypes.float64, 0), (dtypes.int32, 0), (dtypes.bool, 0)]
    assert len({UOp.const(*pair) for pair in pairs}) == len(pairs)
    assert UOp.const(dtypes.float32, math.nan) is UOp.const(dtypes.float32, float("nan"))
    assert UOp.const(dtypes.uint8, 256).arg == 0
    assert type(UOp.const(dtypes.float32, 1).arg) is float


def test_nodes_are_immutable():
    with pytest.raises(AttributeError, match="immutable"):
        a.src = (b,)


def test_a_dropped_node_is_freed_at_once():
    node = weakref.ref(a + 12345)
    assert node() is None


def test_threads_agree_on_nodes():
    start, chains = threading.Barrier(4), []

    def build():
        start.wait()
        node = b
        for step in range(3000):
            (node - step).unary(Ops.ABS)  # dies at once, while other threads look it up
            node = node + step
        chains.append(node)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=build) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert len(chains) == 4
    assert len(set(chains)) == 1


@pytest.mark.parametrize("node", [a, -a, (a + b) * (a + b) - 0.5, (a < b).where(a, -0.0), a + math.inf, a * math.nan])
def test_repr_reads_as_its_constructor_call(node):
    names = {"UOp": UOp, "Ops": Ops, "dtypes": dtypes, "Param": Param, "inf": math.inf, "nan": math.nan}
    assert eval(repr(node), names) is node


def test_repr_prints_a_shared_node_once():
    node = a
    for _ in range(100):
        node = node * node
    assert repr(node).count("Ops.MUL") == 100


def test_toposort_lists_sources_first_from_left_to_right():
    root = (b - a) * -b
    assert root.toposort() == [b, a, b - a, -b, root]
    assert root.toposort(lambda node: node.op is not Ops.SUB) == [b - a, b, -b, root]


def test_replace_and_substitute():
    node = param(50, 3) - b
    node.origin = Origin("model.py", 3)
    assert node.replace() is node
    assert node.replace(op=Ops.MUL).origin == node.origin
    assert (a - b).substitute({a: b, b: a + b}) is b - (a + b)


def test_tracked_follows_floats_up_from_a_leaf():
    leaf = on(a, Ops.LEAF, object())
    assert [node.tracked for node in (a, leaf * b, leaf < b, on(leaf, Ops.DETACH) * b)] == [False, True, False, False]


def test_free_ranges():
    outer = axis(0, 4)
    inner = axis(1, outer)
    assert node_of(inner).ranges == {node_of(outer), node_of(inner)}
    assert fold(Ops.ADD, node_of(inner), inner).ranges == {node_of(outer)}


def test_a_long_chain_is_walked_and_freed_without_recursion():
    node = first = param(60, dtype=dtypes.int64) & 1
    for _ in range(30_000):
        node = node + 1
    assert (node.bounds, node.ranges) == ((30_000, 30_001), frozenset())
    assert len(node.substitute({first: -first}).toposort()) == 30_004
    assert repr(node).count("Ops.ADD") == 30_000
    bottom = weakref.ref(first)
    del node, first
    gc.collect()
    assert bottom() is None
