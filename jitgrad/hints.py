"""Takes a name from NumPy, PyTorch or JAX that jitgrad lacks. Gives an error that says what to write in its place."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn


def _table(rows: dict[str, str]) -> dict[str, str]:
    """Each row's advice under each of its names."""
    return {name: advice for names, advice in rows.items() for name in names.split()}


_CASTS = {
    "float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16",
    "long": "int64", "int": "int32", "byte": "uint8", "bool": "bool",
}  # fmt: skip
_DEVICES = {device: f'write .to("{device}")' for device in ("cpu", "cuda")}

# What is a function in one library is a method in another, and both here.
_OPERATIONS = _table(
    {
        "unsqueeze": "write x[None], x[:, None] or x.expand_dims(axis)",
        "permute": "write x.permute_dims(axes)",
        "transpose t": "write x.T, x.swapaxes(a, b) for two axes, or x.permute_dims(axes) for all",
        "ravel": "write x.flatten()",
        "clone copy": "write jg.asarray(x, copy=True)",
        "clamp": "write x.clip(min, max)",
        "gather": "write x.take_along_axis(indices, axis)",
        "index_select": "write x.take(indices, axis)",
        "chunk array_split": "write x.split(number_of_parts, axis)",
        "unbind": "write x.unstack(axis)",
        "repeat_interleave": "write x.repeat(counts, axis)",
        "cumsum": "write x.cumulative_sum(axis)",
        "cumprod": "write x.cumulative_prod(axis)",
        "dot mm bmm": "write a @ b",
        "norm": "write x.square().sum(axis).sqrt()",
        "power": "write a ** b",
        "eq": "write a == b",
        "mul": "write a * b",
        "sub": "write a - b",
        "div": "write a / b",
        "amax": "write x.max(axis)",
        "amin": "write x.min(axis)",
        "allclose": "write jg.isclose(a, b).all()",
        "unique": "write x.unique_values()",
        "multinomial": "write jg.random.multinomial(p, num_samples)",
        **{f"arc{name}": f"write jg.a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    }
)

_NAMES = {
    "Tensor": _table(
        {
            **_OPERATIONS,
            **_DEVICES,
            **{name: f"write x.astype(jg.{dtype})" for name, dtype in _CASTS.items()},
            "type type_as": "write x.astype(dtype)",
            "view view_as": "write x.reshape(shape), or x.bitcast(dtype) for the same bits in another dtype",
            "dim": "write x.ndim",
            "numel": "write x.size",
            "contiguous": "leave it out, since the compiler chooses layouts",
            "expand expand_as": "write x.broadcast_to(shape)",
            "masked_fill masked_fill_": "write jg.where(mask, value, x)",
            "add_ sub_ mul_ div_": "write x += y, x -= y, x *= y or x /= y",
            "zero_ fill_ fill copy_ clamp_": "write x.assign(value)",
            "normal_ uniform_": "write nn.init.normal_(x) or nn.init.uniform_(x)",
            "at": "write x[i] = v or x[i] += v, after x = jg.asarray(x, copy=True) if the old x is still needed",
            "block_until_ready": "write x.realize(), and jg.synchronize(device) to wait for a GPU",
            "values indices": "max, min and sort give the values alone, and argmax, argmin and argsort the indices",
        }
    ),
    "Module": _table(
        {
            **_DEVICES,
            **{name: f"write .to(jg.{dtype})" for name, dtype in _CASTS.items() if "float" in dtype},
            "register_forward_hook register_forward_pre_hook": "there are no hooks, so do that work in forward",
        }
    ),
    "jitgrad": _table(
        {
            **_OPERATIONS,
            **{name: f"write jg.{dtype}" for name, dtype in _CASTS.items()},
            "array tensor as_tensor from_numpy": "write jg.Tensor(data) or jg.asarray(data)",
            "ndarray Array": "write jg.Tensor",
            "cat concatenate hstack vstack": "write jg.concat(tensors, axis)",
            "rand randn": "write Tensor.rand(*shape) or Tensor.randn(*shape)",
            "randint": "write Tensor.randint(low, high, shape)",
            "randperm": "write jg.random.permutation(n)",
            "compile": "write jg.jit",
            "inference_mode": "write jg.no_grad()",
            "cuda device device_put": 'a device is the string "cpu" or "cuda", as in x.to("cuda")',
            "numpy lax": "its functions are in jitgrad itself, as jg.exp and jg.scan are",
            "stop_gradient": "write x.detach()",
            "fori_loop": "write jg.scan or jg.while_loop",
            "jacobian jacrev jacfwd hessian": "take the rows with jg.vmap of jg.grad",
            "linalg fft": "beyond matmul and einsum, use NumPy's on x.numpy(), outside jit and without gradients",
            "utils": "there is no data loader: a jitted step takes batches as NumPy arrays",
        }
    ),
    "jitgrad.random": _table(
        {
            "PRNGKey key split seed default_rng": "there is one generator, which jg.manual_seed(n) seeds",
            "rand random": "write jg.random.uniform(shape=shape)",
            "randn standard_normal": "write jg.random.normal(shape=shape)",
            "randint": "write jg.random.integers(low, high, shape)",
        }
    ),
    "jitgrad.nn": _table({"relu gelu silu sigmoid softmax log_softmax one_hot": "it is in jitgrad.nn.functional"}),
}

_KEYWORDS = _table(
    {
        "dim dims": "write axis= or axes=",
        "keepdim": "write keepdims=",
        "unbiased": "write correction=1 or correction=0",
        "out": "write out.assign(result)",
        "static_argnums static_argnames": "leave it out, since each Python value that matters has a trace of its own",
        "donate_argnums donate_argnames": "leave it out, since x.assign(value) writes in place",
    }
)


def no_attribute(owner: str, name: str, shown: str | None = None) -> AttributeError:
    """The error for a name that a class or a module lacks. `shown` stands for the module in it."""
    advice = _NAMES[owner].get(name)
    return AttributeError(f"{shown or f'module {owner!r}'} has no attribute {name!r}" + f": {advice}" * bool(advice))


def module_getattr(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for one of the modules that have hints."""

    def missing(name: str) -> NoReturn:
        raise no_attribute(module, name)

    return missing


def keyword_advice(name: str, otherwise: str) -> str:
    """What to write in place of a keyword."""
    return _KEYWORDS.get(name, otherwise)


class _Absent:
    """An attribute that raises. A class with a `__getattr__` would read all its other attributes more slowly."""

    __slots__ = ("name", "owner")

    def __init__(self, owner: str, name: str) -> None:
        self.owner, self.name = owner, name

    def __get__(self, instance: object, kind: type) -> NoReturn:
        raise no_attribute(self.owner, self.name, kind.__name__)


def add_hints(owner: type) -> None:
    """Make the errors for the names that a class lacks say what to write."""

    def without_hints(self: object) -> list[str]:
        return [name for name in object.__dir__(self) if name not in absent or hasattr(self, name)]

    absent = {name: _Absent(owner.__name__, name) for name in _NAMES[owner.__name__] if not hasattr(owner, name)}
    for name, attribute in {**absent, "__dir__": without_hints}.items():
        setattr(owner, name, attribute)


class TensorPackage(ModuleType):
    """The type of `jitgrad.tensor`, which is where PyTorch has a function."""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"jitgrad.tensor is a package, not a function: {_NAMES['jitgrad']['tensor']}")
