"""What optimizers share: parameter groups, state and its saving, and the step that applies an update rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any, ClassVar, TypeAlias

from jitgrad.ir import DType, dtypes
from jitgrad.nn.parameter import clear_gradients, filled
from jitgrad.optim.counts import StepCounts
from jitgrad.tensor import Tensor, enable_grad, no_grad, realize, runtime_scalar

Group: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, Tensor]
Params: TypeAlias = Iterable[Tensor] | Iterable[Group]
Rule: TypeAlias = Callable[[Tensor, Tensor, State], Tensor]
"""Takes a parameter's value, its gradient and its state. Assigns to the state, and gives the new value."""


class Optimizer:
    """Holds `param_groups`, and in `state` a dict for each parameter.

    A subclass gives `state_names` and `rule`, or else replaces `step` and keeps what it likes in those dicts.
    """

    non_negative: ClassVar[tuple[str, ...]] = ()
    """The settings that must not be below 0."""

    def __init__(self, params: Params, defaults: Group) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, State] = {}
        self._counts: list[StepCounts] = []
        if isinstance(params, Tensor):
            raise TypeError(f"{type(self).__name__}: params must be an iterable of tensors or of dicts, not one tensor")
        listed: list[Any] = _ordered(type(self).__name__, params)
        if not listed:
            raise ValueError(
                f"{type(self).__name__}: got an empty parameter list; a module lists only its nn.Parameters"
            )
        for group in listed if isinstance(listed[0], dict) else [{"params": listed}]:
            self.add_param_group(group)

    def state_names(self, group: Group) -> tuple[str, ...]:
        """The tensors that each parameter of the group keeps. They have its shape and start as zeros."""
        return ()

    def rule(self, group: Group, count: Tensor, dtype: DType) -> Rule:
        """The update, in `dtype`, of the group's parameters whose state has had `count` updates with this one."""
        raise NotImplementedError(f"{type(self).__name__} defines neither rule nor step")

    def check(self, group: Group) -> None:
        """Raise if the group's settings make no sense."""
        for name in self.non_negative:
            if isinstance(group[name], str | None) or not group[name] >= 0:
                raise ValueError(f"{type(self).__name__}: {name} must be a number from 0 up, not {group[name]!r}")

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters with settings of their own. Those that the group lacks come from the constructor."""
        name = type(self).__name__
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError(f"{name}: a parameter group must be a dict with the key 'params'")
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else _ordered(name, given)
        for param in params:
            if not isinstance(param, Tensor) or not param.dtype.is_float:
                found = f"a tensor of {param.dtype}" if isinstance(param, Tensor) else type(param).__name__
                raise TypeError(f"{name}: can only optimize floating-point tensors, not {found}")
            if not param.is_leaf:
                raise ValueError(f"{name}: a tensor computed from others gets no gradient; wrap it in nn.Parameter")
        if len(set(params)) < len(params) or any(param in self.state for param in params):
            raise ValueError(f"{name}: a parameter is listed more than once")
        group = self.defaults | param_group | {"params": params}
        self.check(group)
        self.param_groups.append(group)
        self._counts.append(StepCounts([0] * len(params), _device_of(params)))
        self.state.update({param: {} for param in params})
        # State that first appeared inside a jitted step would have that step compiled a second time.
        self._complete_state(group, [param for param in params if param.requires_grad])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's `.grad` to None, or without `set_to_none` to zeros."""
        clear_gradients((param for group in self.param_groups for param in group["params"]), set_to_none)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Update each parameter that has a gradient. `closure`, if given, computes the gradients and returns a loss."""
        with enable_grad():
            loss = None if closure is None else closure()
        with no_grad():
            groups = zip(self.param_groups, self._counts, strict=True)
            realize(*[tensor for group, counts in groups for tensor in self._update(group, counts)])
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The settings and state as they are now, in PyTorch's layout: parameters are numbered through the groups."""
        state: dict[int, State] = {}
        groups, start = [], 0
        for group, counts in zip(self.param_groups, self._counts, strict=True):
            numbers = range(start, start := start + len(group["params"]))
            groups.append(group | {"params": list(numbers)})
            for number, param, count in zip(numbers, group["params"], counts.counts.tolist(), strict=True):
                saved = _copy_of(self.state[param])
                if count:
                    state[number] = {"step": Tensor(count), **saved}
                elif saved and not self._has_rule():
                    state[number] = saved
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what `state_dict` gave, here or in PyTorch, as tensors or arrays. An error changes nothing."""
        saved_groups = state_dict["param_groups"]
        sizes, saved_sizes = ([len(each["params"]) for each in groups] for groups in (self.param_groups, saved_groups))
        if sizes != saved_sizes:
            raise ValueError(f"load_state_dict: the groups hold {sizes} parameters, but the saved ones {saved_sizes}")
        groups, counts, state = [], [], {}
        for group, saved_group in zip(self.param_groups, saved_groups, strict=True):
            groups.append(group | saved_group | {"params": group["params"]})
            self.check(groups[-1])
            entries = [state_dict["state"].get(number, {}) for number in saved_group["params"]]
            # PyTorch's SGD saves no count. To it, all that matters is whether there has been a step.
            steps = [int(entry.get("step", bool(entry))) if self._has_rule() else 0 for entry in entries]
            counts.append(StepCounts(steps, _device_of(group["params"])))
            for param, entry in zip(group["params"], entries, strict=True):
                state[param] = _loaded(entry, param) if self._has_rule() else _copy_of(entry, param.device)
        self._counts, self.state = counts, state
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
            self._complete_state(group, [param for param in group["params"] if param.requires_grad])

    def __repr__(self) -> str:
        groups = [group | {"params": len(group["params"])} for group in self.param_groups]
        return f"{type(self).__name__}({groups})"

    def _has_rule(self) -> bool:
        """If not, a subclass's own `step` keeps the state, which may hold anything."""
        return type(self).rule is not Optimizer.rule

    def _complete_state(self, group: Group, params: list[Tensor]) -> None:
        for name in self.state_names(group):
            for param in params:
                state, dtype = self.state[param], _working_dtype(param)
                if name not in state:
                    state[name] = filled(param.shape, 0, dtype, param.device)
                elif state[name].device != param.device or state[name].dtype is not dtype:  # after `model.to`
                    state[name] = state[name].to(param.device, dtype)

    def _update(self, group: Group, counts: StepCounts) -> list[Tensor]:
        """Assign the group's new values, and list the tensors that took one."""
        moving = [param.grad is not None for param in group["params"]]
        if not any(moving):
            return []
        self._complete_state(group, [param for param in group["params"] if param.grad is not None])
        if counts.counts.device != (device := _device_of(group["params"])):
            counts.counts = counts.counts.to(device)
        steps = counts.advance(moving) if self.state_names(group) else dict.fromkeys(counts.leaders, Tensor(0))
        rules: dict[tuple[int, DType, str], Rule] = {}
        changed = [counts.counts]
        for param, leader in zip(group["params"], counts.leaders, strict=True):
            if param.grad is not None:
                dtype, state = _working_dtype(param), self.state[param]
                if (key := (leader, dtype, param.device)) not in rules:
                    rules[key] = self.rule(group, steps[leader].to(param.device), dtype)
                gradient = (-param.grad if group.get("maximize") else param.grad).astype(dtype)
                param.assign(rules[key](param.astype(dtype), gradient, state))
                changed += [param, *state.values()]
        return changed


def setting(group: Group, name: str) -> Tensor:
    """A number as an input of the compiled step. It is float64, since `1 - 0.999` has four good digits in float32."""
    return Tensor(runtime_scalar(group, name), dtypes.float64, "cpu")


def with_decay(gradient: Tensor, value: Tensor, decay: Tensor) -> Tensor:
    """The gradient with that of an L2 penalty. Where there is none, an infinite value must not make it NaN."""
    return decay.equal(0).where(gradient, gradient + decay * value)


def _ordered(name: str, params: Iterable[Any]) -> list[Any]:
    if isinstance(params, set):  # saved state is matched to parameters by their places
        raise TypeError(f"{name}: parameters must come in a fixed order, which a set does not have")
    if not hasattr(params, "__iter__") and not hasattr(params, "__getitem__"):
        raise TypeError(f"{name}: expected parameters, as model.parameters() gives, not {type(params).__name__}")
    return list(params)


def _device_of(params: list[Tensor]) -> str | None:
    return params[0].device if params else None


def _working_dtype(param: Tensor) -> DType:
    """In 16 bits, a squared gradient and Adam's `eps` would both round to 0."""
    return dtypes.float32 if param.dtype in dtypes.HALVES else param.dtype


def _copy_of(state: Mapping[str, Any], device: str | None = None) -> dict[str, Any]:
    return {
        name: Tensor(value, device=device) if isinstance(value, Tensor) else deepcopy(value)
        for name, value in state.items()
    }


def _loaded(saved: Mapping[str, Any], param: Tensor) -> State:
    state = {
        name: Tensor(value, _working_dtype(param), param.device) for name, value in saved.items() if name != "step"
    }
    for name, tensor in state.items():
        if tensor.shape != param.shape:
            raise ValueError(f"load_state_dict: {name} has shape {tensor.shape}, but its parameter {param.shape}")
    return state
