"""Making tensors, reading them, and the public namespace."""

import copy
import operator
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor, ops
from jitgrad.settings import current_options
from jitgrad.tensor import functions
from tests.tensor.helpers import AWKWARD_ARRAYS, assert_close, values


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, jg.float32),
        (3, jg.int64),
        (True, jg.bool),
        ([[1, 2.5]], jg.float32),
        ([2**40], jg.int64),
        ([], jg.float32),
        (range(3), jg.int64),
        (np.float64(1.5), jg.float64),
        (np.arange(3, dtype=np.uint8), jg.uint8),
        ([np.zeros(2), np.ones(2)], jg.float64),
    ],
)
def test_dtype_of_data(data, dtype):
    tensor = Tensor(data)
    assert tensor.dtype is dtype
    assert tensor.tolist() == np.asarray(data).tolist()


def test_requested_dtypes():
    assert Tensor([0.1], jg.float64).item() == 0.1
    assert Tensor([2**64 - 1], "uint64").item() == 2**64 - 1
    assert Tensor([1.0, 257.0], jg.bfloat16).tolist() == [1.0, 256.0]
    assert Tensor(np.array([1.9]), np.int32).item() == 1


def test_lists_of_tensors_are_stacked():
    assert Tensor([[Tensor(1.0), 2], [3, Tensor(4.0)]]).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("name", AWKWARD_ARRAYS)
def test_any_array_is_input(name):
    array = AWKWARD_ARRAYS[name]
    assert_close(Tensor(array) * 2, array * 2)
    assert_close(array * Tensor(2.0), array * 2)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: Tensor("a"), TypeError, "Tensor: expected"),
        (lambda: Tensor(None), TypeError, "NoneType"),
        (lambda: Tensor([1j]), TypeError, "complex"),
        (lambda: Tensor([2**70]), TypeError, "64 bits"),
        (lambda: Tensor([[1], [1, 2]]), ValueError, "rectangular"),
        (lambda: Tensor([300], jg.uint8), OverflowError, "300"),
        (lambda: jg.zeros(2, device="tpu"), ValueError, "unknown device"),
        (lambda: Tensor([1], requires_grad=True), TypeError, "only floats"),
        (lambda: Tensor([1, 2]).item(), ValueError, r"item: .* shape \(2,\)"),
        (lambda: bool(Tensor([1, 2])), ValueError, "one value"),
        (lambda: len(Tensor(1)), TypeError, "no length"),
        (lambda: range(Tensor(1.0)), TypeError, "integer tensor"),
        (lambda: Tensor([1]) + None, TypeError, "add"),
        (lambda: jg.zeros(3, 4) @ jg.zeros(5, 6), ValueError, r"matmul: \(3, 4\) and \(5, 6\)"),
        (lambda: jg.zeros(2**25, 2**25).numpy(), MemoryError, "cannot allocate"),
        (lambda: jg.asarray(np.zeros(2), copy=False), ValueError, "needs a copy"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_every_function_is_a_method_and_in_the_namespace():
    names = [name for name in vars(functions) if not name.startswith("_")]
    assert all(getattr(jg, name) is getattr(Tensor, name) for name in names)
    topics = (ops.creation, ops.elementwise, ops.gathering, ops.linalg, ops.manipulation, ops.reductions)
    assert all(hasattr(jg, name) for topic in (*topics, ops.neural.activations) for name in topic.__all__)
    assert jg.zeros(1).__array_namespace__() is jg
    assert jg.result_type(Tensor([1], jg.int8), jg.int16, 1) is jg.int16
    assert jg.finfo(Tensor(1.0)).bits == 32
    assert "float64" in jg.__array_namespace_info__().dtypes(kind="real floating")


def test_shapes_may_be_spread():
    assert Tensor.ones(2, 3).reshape(3, -1).permute_dims(1, 0).shape == (2, 3)
    assert jg.zeros((2, 3), jg.int8).dtype is jg.int8
    assert Tensor.rand(2, 3).shape == Tensor.randn((2, 3)).shape == Tensor.randint(4, (2, 3)).shape


def test_operators():
    a, b = np.array([[5, 2], [7, 3]]), np.array([[1, 2], [3, 4]])
    names = "add sub mul floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
    plain, in_place = ([getattr(operator, f"__{prefix}{name}__") for name in names] for prefix in ("", "i"))
    comparisons = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]
    for left, right, chosen in ((Tensor, Tensor, plain), (np.array, Tensor, plain), (Tensor, list, in_place)):
        results = jg.stack([each(left(a), right(b)) for each in chosen + comparisons])
        np.testing.assert_array_equal(results, [each(a, b) for each in plain + comparisons])


def test_tensors_hash_by_identity():
    a, b = Tensor([1, 2]), Tensor([1, 2])
    assert len({a, b, a}) == 2
    assert a not in (None, "text")


def test_python_protocols():
    x = Tensor([[1, 2], [3, 4]])
    assert [row.tolist() for row in x] == x.tolist()
    assert (len(x), x.ndim, x.size, x.device, 3 in x) == (2, 2, 4, current_options().device, True)
    assert (f"{Tensor(0.5):.2f}", [7, 8][Tensor(1)], float(Tensor(2))) == ("0.50", 8, 2.0)
    assert repr(Tensor([1.0], device="cpu", requires_grad=True)) == "Tensor([1.], dtype=float32, requires_grad=True)"
    assert np.sum(x).item() == 10


def test_indexing_takes_lists_and_arrays():
    array = values(4, 3)
    x = Tensor(array)
    assert_close(x[[2, -1], np.array([0, 1])], array[[2, -1], [0, 1]])
    assert x[[]].shape == (0, 3)
    x[[True, False, False, True]] = 0
    array[[0, 3]] = 0
    assert_close(x, array)


class Labelled(Tensor):
    pass


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(duplicate):
    x = Labelled([1.0, 2.0], requires_grad=True)
    x.label, x.grad = "x", Tensor([3.0, 4.0])
    other = duplicate(x)
    x[0] = 9
    assert (type(other), other.label, other.tolist(), other.grad.tolist()) == (Labelled, "x", [1, 2], [3, 4])
    other.sum().backward()
    assert (other.grad.tolist(), x.grad.tolist()) == ([4, 5], [3, 4])


def test_operations_remember_the_line():
    with jg.options(verify=1):
        origins = [(jg.ones(17, 13) + 1).uop.origin]
    jg.jit(lambda: origins.append((jg.ones(17, 13) - 1).uop.origin.line))()
    lines = Path(__file__).read_text().splitlines()
    assert origins[0].file == __file__
    assert "origins = [" in lines[origins[0].line - 1]
    assert "jg.jit(" in lines[origins[1] - 1]


def test_a_node_makes_a_tensor():
    x = Tensor([1.0, 2.0], requires_grad=True)
    assert (x * 2).uop is x.uop * 2
    assert Tensor(x.uop * 2 + x.uop).tolist() == [3, 6]
    assert jg.jit(lambda x: Tensor(x.uop + 1))(x).tolist() == [2, 3]


@pytest.mark.parametrize("function", [np.sum, np.mean, np.std, np.var, np.max, np.prod, np.cumsum, np.round, np.ptp])
def test_numpys_functions_take_tensors(function):
    array = np.array([[1.5, -2.25], [4, 8]], np.float32)
    np.testing.assert_allclose(function(Tensor(array)), function(array), rtol=1e-6)


def test_integer_tensors_give_shapes_and_axes():
    x, two = jg.zeros(2, 3), Tensor(2)
    shapes = jg.zeros(two, 1), x.reshape(-1, two), x.sum(axis=two - 1), x[:, :two]
    assert [each.shape for each in shapes] == [(2, 1), (3, 2), (2,), (2, 2)]
    two -= 1
    assert x[:, :two].shape == (2, 1)
    with pytest.raises(jg.TracingError):
        jg.jit(lambda n: x[:n])(two)


def test_round_and_divmod():
    assert (round(Tensor(2.5)), round(Tensor(0.256), 2)) == (2, 0.26)
    assert [each.item() for each in (*divmod(Tensor(-7), 2), *divmod(7, Tensor(2)))] == [-4, 1, 3, 1]


def test_functions_can_be_pickled():
    for function in (jg.tanh, jg.reshape, jg.zeros, jg.nn.functional.gelu):
        assert pickle.loads(pickle.dumps(function)) is function


def test_draws_follow_the_seed_and_not_the_order_of_reading():
    def draws(order):
        jg.manual_seed(3)
        tensors = [Tensor.rand(50) for _ in range(3)]
        return {place: tensors[place].tolist() for place in order}

    first = draws([0, 1, 2])
    assert first == draws([2, 0, 1])
    assert first[0] != first[1]
    jg.manual_seed(4)
    assert Tensor.rand(50).tolist() != first[0]
    assert set(Tensor.randint(2, 5, 100).tolist()) == {2, 3, 4}
    with pytest.raises(TypeError, match=re.escape("manual_seed: the seed must be an integer")):
        jg.manual_seed(1.5)


def test_a_list_that_holds_itself_is_refused():
    data = []
    data += [data, data]
    with pytest.raises(ValueError, match="holds itself"):
        Tensor(data)
