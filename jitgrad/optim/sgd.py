"""Stochastic gradient descent, with momentum."""

from __future__ import annotations

from jitgrad.ir import DType
from jitgrad.optim.optimizer import Group, Optimizer, Params, Rule, State, setting, with_decay
from jitgrad.tensor import Tensor, runtime_scalar


class SGD(Optimizer):
    """Keeps a `momentum_buffer` for each parameter, unless `momentum` is 0."""

    non_negative = ("lr", "momentum", "weight_decay")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**numbers, "nesterov": nesterov, "maximize": maximize})

    def check(self, group: Group) -> None:
        super().check(group)
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("SGD: nesterov needs a momentum above 0 and no dampening")

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if runtime_scalar(group, "momentum") != 0 else ()

    def rule(self, group: Group, count: Tensor, dtype: DType) -> Rule:
        rate, decay = (setting(group, name).astype(dtype) for name in ("lr", "weight_decay"))

        def descend(value: Tensor, gradient: Tensor, state: State) -> Tensor:
            return value - rate * with_decay(gradient, value, decay)

        if not self.state_names(group):
            return descend
        momentum = setting(group, "momentum").astype(dtype)
        share = (count == 1).where(1, 1 - setting(group, "dampening")).astype(dtype)  # the first gradient counts whole

        def descend_with_momentum(value: Tensor, gradient: Tensor, state: State) -> Tensor:
            gradient = with_decay(gradient, value, decay)
            velocity = state["momentum_buffer"]
            velocity.assign(momentum * velocity + share * gradient)
            return value - rate * (gradient + momentum * velocity if group["nesterov"] else velocity)

        return descend_with_momentum
