"""Adam (Kingma and Ba, 2014), and AdamW, whose weight decay bypasses the moments (Loshchilov and Hutter, 2017)."""

from __future__ import annotations

from typing import ClassVar

from jitgrad.ir import DType, dtypes
from jitgrad.optim.optimizer import Group, Optimizer, Params, Rule, State, setting, with_decay
from jitgrad.tensor import Tensor, runtime_scalar


class Adam(Optimizer):
    """`weight_decay` adds to the gradient. With `amsgrad`, the divisor is the largest second moment so far."""

    non_negative = ("lr", "eps", "weight_decay")
    decoupled: ClassVar[bool] = False

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**numbers, "amsgrad": amsgrad, "maximize": maximize})

    def check(self, group: Group) -> None:
        super().check(group)
        betas = group["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{type(self).__name__}: betas must be two numbers from 0 to below 1, got {betas}")

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")

    def rule(self, group: Group, count: Tensor, dtype: DType) -> Rule:
        beta1, beta2 = (Tensor(beta, dtypes.float64, "cpu") for beta in runtime_scalar(group, "betas"))
        rate, decay = setting(group, "lr"), setting(group, "weight_decay")
        steps = count.astype(dtypes.float64)
        # Both bias corrections go into two scalars, which leaves one root and one division for each element.
        correction = (1 - beta2**steps).sqrt()
        step_size = (rate * correction / (1 - beta1**steps)).astype(dtype)
        eps = (setting(group, "eps") * correction).astype(dtype)
        keep1, keep2, share1, share2 = (each.astype(dtype) for each in (beta1, beta2, 1 - beta1, 1 - beta2))
        decay = (1 - rate * decay if self.decoupled else decay).astype(dtype)

        def update(value: Tensor, gradient: Tensor, state: State) -> Tensor:
            if self.decoupled:
                value = value * decay
            else:
                gradient = with_decay(gradient, value, decay)
            mean, power = state["exp_avg"], state["exp_avg_sq"]
            mean.assign(keep1 * mean + share1 * gradient)
            power.assign(keep2 * power + share2 * gradient * gradient)
            if group["amsgrad"]:
                power = state["max_exp_avg_sq"].assign(state["max_exp_avg_sq"].maximum(power))
            return value - step_size * mean / (power.sqrt() + eps)

        return update


class AdamW(Adam):
    """`weight_decay` shrinks the parameter itself, by that times `lr`."""

    decoupled = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
