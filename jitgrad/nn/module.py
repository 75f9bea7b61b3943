"""`Module`: a tree of plain Python objects that finds its parameters, buffers and children among its attributes."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from jitgrad.hints import add_hints
from jitgrad.ir import DType
from jitgrad.nn.parameter import Parameter, clear_gradients
from jitgrad.runtime.recording import users_line
from jitgrad.tensor import Tensor, no_grad, realize

Member = TypeVar("Member")

_warned: dict[Any, Any] = {}
"""Where `warnings` notes what it has shown, so as to show it once."""


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Subclass it, assign modules and `Parameter`s to attributes, and define `forward`."""

    training: bool = True
    _buffer_names: tuple[str, ...] = ()
    _unsaved_names: tuple[str, ...] = ()
    _optional_names: tuple[str, ...] = ()
    """The buffers that a state dict may leave out."""

    def __init__(self) -> None:
        self.training = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    if TYPE_CHECKING:  # as a method, no subclass could narrow its arguments
        forward: Callable[..., Any]
    else:

        def forward(self, *args, **kwargs):
            """What calling the module does. A subclass defines it."""
            raise NotImplementedError(f"{type(self).__name__} defines no forward method")

    def add_module(self, name: str, module: Module) -> None:
        """Make `module` the child called `name`, as assigning to that attribute does."""
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__}: expected a Module, got {module!r}")
        self._register(name, module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Make `param` the parameter called `name`. None keeps the attribute without a parameter."""
        if param is not None and not isinstance(param, Parameter):
            raise TypeError(f"register_parameter: {name!r} must be a Parameter or None, not {type(param).__name__}")
        self._register(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not trained. `state_dict` holds it if it is `persistent`."""
        if tensor is not None and (not isinstance(tensor, Tensor) or isinstance(tensor, Parameter)):
            raise TypeError(f"register_buffer: {name!r} must be a plain Tensor or None, not {type(tensor).__name__}")
        self._register(name, tensor)
        if name not in self._buffer_names:
            self._buffer_names += (name,)
        others = tuple(other for other in self._unsaved_names if other != name)
        self._unsaved_names = others if persistent else (*others, name)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules among the attributes, each once, with their names."""
        return _unique(self._submodules().items())

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all below it, parents first, each once under its dotted path."""
        return _unique(self._walk(prefix))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """The parameters under their dotted paths. A shared one comes once, under its first."""
        if recurse:
            self._warn_of_plain_containers()
        return _unique(self._members(Module._own_parameters, prefix, recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The buffers under their dotted paths. A shared one comes once, under its first."""
        return _unique(self._members(Module._own_buffers, prefix, recurse))

    def children(self) -> Iterator[Module]:
        """The modules among the attributes, each once."""
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all below it, parents first, each once."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once, in the order of assignment. Without `recurse`, none of the children's."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each buffer once. Without `recurse`, none of the children's."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def train(self, mode: bool = True) -> Self:
        """Set `training` on the whole tree. Dropout and batch normalization go by it."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`: no dropout, and running statistics in place of the batch's. Gradients are still recorded."""
        return self.train(False)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module of the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Have every parameter get gradients, or with False freeze them all."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's `.grad` to None, or without `set_to_none` to zeros."""
        clear_gradients(self.parameters(), set_to_none)

    def to(self, device: str | DType | None = None, dtype: DType | None = None) -> Self:
        """Move the parameters and buffers, and convert the floating-point ones. They stay the same objects."""
        if dtype is None and not isinstance(device, str):
            device, dtype = None, device
        if not (wanted := Tensor(0.0).to(device, dtype).dtype).is_float:
            raise TypeError(f"to: a module's dtype must be a float, not {wanted}")
        for tensor in (*self.parameters(), *self.buffers()):
            if (moved := tensor.to(device, dtype if tensor.dtype.is_float else None)) is not tensor:
                gradient, tensor.data = tensor.grad, moved.detach().realize()
                tensor.grad = None if gradient is None else gradient.to(device, dtype)
        return self

    def state_dict(self, *, prefix: str = "") -> dict[str, Tensor]:
        """The values that the parameters and persistent buffers have now. Later training does not change them."""
        self._warn_of_plain_containers()
        return {prefix + name: tensor.detach() for name, tensor in self._members(Module._own_state, "", True)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy tensors or arrays into the parameters and buffers, in their dtypes. After an error none has changed."""
        if isinstance(state_dict, str | PathLike):
            raise TypeError("load_state_dict: expected a dict of tensors, not a path; read the file with jg.load")
        targets = dict(self._members(Module._own_state, "", True))
        optional = {_joined(path, name) for path, module in self._walk("") for name in module._optional_names}
        missing = [name for name in targets if name not in state_dict and name not in optional]
        keys = IncompatibleKeys(missing, [name for name in state_dict if name not in targets])
        values = {
            name: _converted(state_dict[name], each.dtype) for name, each in targets.items() if name in state_dict
        }
        faults = [
            f"{name} has shape {targets[name].shape} in the model but {value.shape} in the state dict"
            for name, value in values.items()
            if value.shape != targets[name].shape
        ]
        if strict:
            kinds = zip(("missing", "unexpected"), keys, strict=True)
            faults += [f"{kind} keys {', '.join(map(repr, names))}" for kind, names in kinds if names]
        if faults:
            raise RuntimeError(f"load_state_dict of {type(self).__name__}: {'; '.join(faults)}")
        with no_grad():
            realize(*[targets[name].assign(value) for name, value in values.items()])
        return keys

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        settings = self.extra_repr().splitlines()
        children = [f"({name}): {child!r}" for name, child in self._submodules().items()]
        body = "\n".join(settings + children)
        if children or len(settings) > 1:
            body = f"\n{textwrap.indent(body, '  ')}\n"
        return f"{type(self).__name__}({body})"

    def _register(self, name: str, value: object) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"{type(self).__name__}: a member's name must be a string without dots, not {name!r}")
        if hasattr(type(self), name):
            raise KeyError(f"{type(self).__name__} already has an attribute {name!r}")
        setattr(self, name, value)

    def _warn_of_plain_containers(self) -> None:
        """Warn of each list, tuple or dict that holds parameters which are no members."""
        members: set[int] = set()
        for _, module in self._walk(""):
            for name, held in vars(module).items():
                if not isinstance(held, (list, tuple, dict)) or not (inside := _parameters_in(held)):
                    continue
                members = members or {id(each) for _, each in self._members(Module._own_parameters, "", True)}
                if not inside <= members:
                    message = (
                        f"{type(module).__name__}.{name} is a plain {type(held).__name__}, so its parameters are not "
                        "trained or saved. Keep modules in nn.ModuleList or nn.ModuleDict, and parameters in attributes"
                    )
                    warnings.warn_explicit(message, RuntimeWarning, *users_line(), registry=_warned)

    def _submodules(self) -> dict[str, Module]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}

    def _own_parameters(self) -> dict[str, Parameter]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Parameter)}

    def _own_buffers(self) -> dict[str, Tensor]:
        return {name: value for name in self._buffer_names if isinstance(value := vars(self).get(name), Tensor)}

    def _own_state(self) -> dict[str, Tensor]:
        saved = {name: buffer for name, buffer in self._own_buffers().items() if name not in self._unsaved_names}
        return {**self._own_parameters(), **saved}

    def _walk(self, prefix: str) -> Iterator[tuple[str, Module]]:
        """Each module under every name that reaches it, parents first. References back to an ancestor are skipped."""
        pending: list[tuple[str, Module, frozenset[int]]] = [(prefix, self, frozenset())]
        while pending:
            path, module, ancestors = pending.pop()
            if id(module) not in ancestors:
                yield path, module
                ancestors |= {id(module)}
                children = reversed(module._submodules().items())
                pending += [(_joined(path, name), child, ancestors) for name, child in children]

    def _members(
        self, own: Callable[[Module], Mapping[str, Member]], prefix: str, recurse: bool
    ) -> Iterator[tuple[str, Member]]:
        for path, module in self._walk(prefix) if recurse else [(prefix, self)]:
            for name, member in own(module).items():
                yield _joined(path, name), member


add_hints(Module)


def _parameters_in(container: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> set[int]:
    """Their identities. One that starts with anything but a module or a parameter is data, and may be long."""
    found: set[int] = set()
    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, Module):
            found.update(id(each) for _, each in item._members(Module._own_parameters, "", True))
        elif isinstance(item, Parameter):
            found.add(id(item))
        else:
            break
    return found


def _converted(value: Any, dtype: DType) -> Tensor:
    """A view of a file is converted straight from the file, without the copy that `Tensor` would take first."""
    return value.astype(dtype) if isinstance(value, Tensor) and value.dtype is not dtype else Tensor(value, dtype)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _unique(named: Iterable[tuple[str, Member]]) -> Iterator[tuple[str, Member]]:
    """Each object under its first name."""
    first: dict[int, tuple[str, Member]] = {}
    for name, member in named:
        first.setdefault(id(member), (name, member))
    return iter(first.values())
