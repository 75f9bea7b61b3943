"""What people who know NumPy, PyTorch or JAX write from habit gets an error at their line that says what to write."""

import math
import sys
import traceback

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, TracingError, nn, optim

LOST = "would be lost: x[i], x.T and x.data are values, not views"
NUMPY = "write jg.sin(x) for np.sin(x)"

ANYWHERE = [
    ("x.sum(dim=1)", TypeError, "write axis="),
    ("x.sum(1, keepdim=True)", TypeError, "write keepdims="),
    ("x.var(unbiased=True)", TypeError, "write correction=1"),
    ("x.sum(along=1)", TypeError, "its keywords are axis, "),
    ("jg.exp(x, out=x)", TypeError, "out.assign(result)"),
    ("x.size(0)", TypeError, "x.shape[axis]"),
    ("x.view(3, 2)", AttributeError, "x.reshape(shape)"),
    ("x.float()", AttributeError, "x.astype(jg.float32)"),
    ("x.cuda()", AttributeError, '.to("cuda")'),
    ("linear.cuda()", AttributeError, "Linear has no attribute 'cuda': write .to(\"cuda\")"),
    ("x.unsqueeze(0)", AttributeError, "x.expand_dims(axis)"),
    ("x.transpose(0, 1)", AttributeError, "x.swapaxes(a, b)"),
    ("x.copy()", AttributeError, "jg.asarray(x, copy=True)"),
    ("x.add_(1)", AttributeError, "x += y"),
    ("x.max(1).values", AttributeError, "argmax"),
    ("x.at[0].set(1)", AttributeError, "x[i] = v"),
    ("x.where(x > 0, 0)", TypeError, "jg.where(condition, x, y)"),
    ("jg.tensor([1])", TypeError, "jg.Tensor(data)"),
    ("jg.array([1])", AttributeError, "jg.asarray(data)"),
    ("jg.cat([x, x])", AttributeError, "jg.concat(tensors, axis)"),
    ("jg.linalg.norm(x)", AttributeError, "use NumPy's on x.numpy()"),
    ("jg.random.PRNGKey(0)", AttributeError, "jg.manual_seed(n)"),
    ("nn.relu(x)", AttributeError, "jitgrad.nn.functional"),
    ("jg.jit(abs, static_argnums=0)", TypeError, "leave it out"),
    ("x.to('gpu')", ValueError, "'cpu' and 'cuda'"),
    ("1 if x > 0 else 2", ValueError, "any() or all()"),
    ("F.cross_entropy(x, x[:, 0])", TypeError, "astype(jg.int64)"),
    ("F.cross_entropy(x, y[:, None])", ValueError, "must have shape (2,), not (2, 1)"),
    ("F.pad(x, ((1, 1), (0, 0)))", ValueError, "in a flat tuple"),
    ("nn.Conv2d(3, 4, 3)(jg.ones(1, 8, 8, 3))", ValueError, "moveaxis(-1, 1)"),
    ("nn.BatchNorm2d(3)(jg.ones(3, 8, 8))", ValueError, "expected 4 axes with 3 channels"),
    ("linear(x.T)", ValueError, "in_features"),
    ("linear((x, x[0]))", ValueError, "expected one tensor, got a tuple"),
    ("nn.Sequential([linear])", TypeError, "Sequential(*layers)"),
    ("optim.SGD(linear)", TypeError, "model.parameters()"),
    ("linear.load_state_dict('model.safetensors')", TypeError, "jg.load"),
    ("linear(x).backward()", ValueError, "sum() or mean()"),
    ("loss = linear(x).sum(); loss.backward(); loss.backward()", RuntimeError, "retain_graph=True"),
    ("jg.grad(lambda model: model(x).sum())(linear)", TypeError, "call backward()"),
    ("jg.grad(lambda a: (a.sum(), a))(x)", TypeError, "has_aux=True"),
    ("jg.vmap(jg.multiply)(x, 2.0)", ValueError, "None for it in in_axes"),
    ("jg.scan(lambda total, row: (total + row, total), 0, x)", TypeError, "Start it with that dtype and shape"),
]
LOST_WRITES = [
    "x[0][1] = 9", "x[0][1:] = 9", "x[0][1] += 1", "x.T[0] = 9", "x[0].assign(9)", "linear.weight.data[0] = 9",
    "nn.init.normal_(linear.weight.data)", "nn.init.zeros_(linear.bias[:2])",
]  # fmt: skip
if sys.version_info < (3, 14):
    ANYWHERE += [(line, ValueError, LOST) for line in LOST_WRITES]
EAGERLY = [("jg.grad(lambda a: (np.sin(a) * a).sum())(x)", RuntimeError, "no gradient passes through NumPy's sin")]
UNDER_JIT = [
    ("np.sin(x)", TracingError, NUMPY),
    ("np.concatenate([x, x])", TracingError, NUMPY),
    ("np.ones(3)[y]", TracingError, "jg.asarray(a)[x]"),
    ("math.sqrt(x.sum())", TracingError, "jg.sqrt(x)"),
    ("1 if x.sum() > 0 else 2", TracingError, "`where(condition, a, b)` or `cond`"),
    ("x[: y[1]]", TracingError, "the limit of a slice"),
    ("jg.zeros(y[1])", TracingError, "cannot be a shape"),
    ("f'{x.sum():.2f}'", TracingError, "print it outside"),
    ("x[x > 0]", TracingError, "keep the shape fixed"),
]
MISTAKES = [(False, *row) for row in ANYWHERE + EAGERLY] + [(True, *row) for row in ANYWHERE + UNDER_JIT]


@pytest.mark.parametrize("jitted, line, kind, advice", MISTAKES, ids=[f"{'jit ' * m[0]}{m[1]}" for m in MISTAKES])
def test_mistake(jitted, line, kind, advice):
    names = {"math": math, "np": np, "jg": jg, "F": F, "nn": nn, "optim": optim, "linear": nn.Linear(3, 4)}
    exec(compile(f"def function(x, y):\n    {line}", "program.py", "exec"), names)
    function = jg.jit(names["function"]) if jitted else names["function"]
    with pytest.raises(kind) as caught:
        function(Tensor(np.arange(6, dtype=np.float32).reshape(2, 3)), Tensor([0, 1]))
    assert advice in str(caught.value)
    assert ("program.py", 2) in [(frame.filename, frame.lineno) for frame in traceback.extract_tb(caught.tb)]


def test_hints_are_no_attributes():
    x, model = jg.ones(2), nn.Identity()
    assert not hasattr(x, "view") and not hasattr(Tensor, "view") and "view" not in dir(x) and "sum" in dir(x)
    model.add_module("half", nn.ReLU())
    assert isinstance(model.half, nn.ReLU) and "half" in dir(model) and "cuda" not in dir(model)


def test_writes_that_can_be_read_are_not_refused():
    for _ in range(50):  # Python specializes instructions that run often
        x, rows = jg.zeros(3), [jg.zeros(2)]
        x[0] = x.size
        x.__setitem__(1, 2)
        x.assign(x + 1)
        rows[0][1] = 5
        nn.init.ones_(rows[0])
        kept = nn.init.ones_(jg.empty(2)) + jg.zeros(2).assign(2)
    assert (x.tolist(), rows[0].tolist(), kept.tolist()) == ([4, 3, 1], [1, 1], [3, 3])


def test_numpy_takes_tensors_where_no_gradient_is_lost():
    def function(x):
        assert np.isfinite(x).all() and np.asarray(x) == 2 and type(np.exp(x.detach())) is np.float32
        return x * x

    assert jg.grad(function)(2.0).item() == 4
    assert type(np.sin(Tensor([1.0], requires_grad=True))) is np.ndarray


def test_a_module_works_without_super_init_and_warns_of_layers_in_a_plain_list(recwarn):
    class Model(nn.Module):
        def __init__(self):
            self.first = nn.Linear(2, 2)
            self.order, self.sizes = [self.first, nn.ReLU()], [2, 2]

    model = Model()
    assert list(model.state_dict()) == ["first.weight", "first.bias"] and model.training and not recwarn
    model.order.append(nn.Linear(2, 2))
    with pytest.warns(RuntimeWarning, match=r"Model.order is a plain list.*nn.ModuleList") as caught:
        optim.SGD(model.parameters())
    assert caught[0].filename == __file__


def test_a_dtype_compares_as_numpys_do():
    for name in ("bool", "uint8", "int64", "float32"):
        dtype = Tensor(np.ones(1, name)).dtype
        assert dtype == name and dtype == getattr(np, name) and dtype == np.dtype(name)
        assert dtype != np.float64 and dtype != "float64" and dtype != np.floating and dtype != jg.float64
    assert jg.bfloat16 != np.float32
