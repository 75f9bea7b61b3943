"""Learning-rate schedules. They only change numbers in `param_groups`, which are inputs of a jitted step."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar

from jitgrad.optim.optimizer import Group, Optimizer
from jitgrad.tensor.lazy.scalars import math_substitutes

_cos: Callable[[float], float] = math_substitutes()[id(math.cos)]
"""Inside `jit`, `math.cos` would tie the trace to one step's number."""


class LRScheduler:
    """A subclass gives `get_lr`. Call `step` after the optimizer's.

    Most schedules scale the rate that they find, so several can act on one optimizer.
    """

    unsaved: ClassVar[tuple[str, ...]] = ("optimizer",)

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        resumable = all("initial_lr" in group for group in self._groups_of(optimizer))
        self._require(last_epoch == -1 or resumable, "to resume at last_epoch, load the optimizer's state first")
        self.optimizer = optimizer
        self.base_lrs: list[Any] = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self.step()

    def _ratio(self) -> float:
        """What the step to `last_epoch` multiplies each rate by."""
        raise NotImplementedError(f"{type(self).__name__} defines no get_lr method")

    def get_lr(self) -> list[float]:
        """Each group's rate at `last_epoch`."""
        return [group["lr"] * self._ratio() for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[float]:
        """The rate that the last `step` gave each group."""
        return self._last_lr

    def step(self) -> None:
        """Advance `last_epoch` by one, and set each group's `"lr"`."""
        self.last_epoch += 1
        self._set(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """The schedule's settings and position, without the optimizer or any function."""
        return {name: deepcopy(value) for name, value in vars(self).items() if name not in self.unsaved}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The rates themselves come back with the optimizer's state, which is to be loaded after making this."""
        vars(self).update({name: deepcopy(value) for name, value in state_dict.items() if name not in self.unsaved})

    def _set(self, rates: Iterable[float]) -> None:
        self._last_lr = list(rates)
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def _require(self, holds: bool, message: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: {message}")

    def _groups_of(self, optimizer: Optimizer) -> list[Group]:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: expected an optimizer, got {type(optimizer).__name__}")
        return optimizer.param_groups

    def _for_each_group(self, optimizer: Optimizer, name: str, value: Any) -> list[Any]:
        count = len(self._groups_of(optimizer))
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        self._require(len(values) == count, f"{name} has {len(values)} items for {count} parameter groups")
        return values


class StepLR(LRScheduler):
    """Times `gamma` at every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._require(step_size > 0, f"step_size must be above 0, not {step_size}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _ratio(self) -> float:
        return self.gamma if self.last_epoch and self.last_epoch % self.step_size == 0 else 1.0


class MultiStepLR(LRScheduler):
    """Times `gamma` at each milestone."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _ratio(self) -> float:
        return self.gamma ** sum(count * (self.last_epoch == each) for each, count in self.milestones.items())


class ExponentialLR(LRScheduler):
    """Times `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _ratio(self) -> float:
        return self.gamma if self.last_epoch else 1.0


class LinearLR(LRScheduler):
    """A factor that goes in a straight line from `start_factor` to `end_factor`, in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        valid = 0 < start_factor <= 1 and 0 <= end_factor <= 1
        self._require(valid, f"needs 0 < start_factor <= 1 and 0 <= end_factor <= 1, not {start_factor}, {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _ratio(self) -> float:
        if not 0 < self.last_epoch <= self.total_iters:
            return 1.0 if self.last_epoch else self.start_factor
        slope = (self.end_factor - self.start_factor) / self.total_iters
        return 1 + slope / (self.start_factor + slope * (self.last_epoch - 1))


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + _cos(math.pi * progress)) / 2


def _line(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


class CosineAnnealingLR(LRScheduler):
    """Half a cosine down to `eta_min` in `T_max` steps, and from there up again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._require(T_max > 0, f"T_max must be above 0, not {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        now, floor = self.last_epoch, self.eta_min
        before, after = (_cosine(1, 0, max(epoch, 0) / self.T_max) for epoch in (now - 1, now))
        if (now and not hasattr(self, "_last_lr")) or before == 0:  # on resuming, and from the floor
            return [_line(floor, base, after) for base in self.base_lrs]
        return [_line(floor, group["lr"], after / before) for group in self.optimizer.param_groups]


class LambdaLR(LRScheduler):
    """The initial rate times a function of the step's number: one function, or one for each group."""

    unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = self._for_each_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * function(self.last_epoch) for base, function in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class OneCycleLR(LRScheduler):
    """Up to `max_lr` and then far down, while the momentum, or Adam's first beta, goes the other way."""

    _CURVES: ClassVar = {"cos": _cosine, "linear": _line}

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self.total_steps = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        self._require(self.total_steps > 0, "needs total_steps, or else epochs and steps_per_epoch, above 0")
        self._require(0 <= pct_start <= 1, f"pct_start must be between 0 and 1, not {pct_start}")
        self._require(anneal_strategy in self._CURVES, f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}")
        has_momentum = all("momentum" in group or "betas" in group for group in self._groups_of(optimizer))
        self._require(has_momentum or not cycle_momentum, "cycle_momentum needs an optimizer with momentum or betas")
        self.anneal_strategy, self.cycle_momentum = anneal_strategy, cycle_momentum
        rise = pct_start * self.total_steps - 1
        self.corners = [
            (0.0, "initial_lr", "max_momentum"),
            (rise, "max_lr", "base_momentum"),
            *[(2 * rise, "initial_lr", "max_momentum")] * three_phase,
            (self.total_steps - 1, "min_lr", "max_momentum"),
        ]
        """Where the phases meet: the step, and the groups' keys for the rate and the momentum there."""
        settings = {"max_lr": max_lr, "base_momentum": base_momentum, "max_momentum": max_momentum}
        for number, group in enumerate(optimizer.param_groups if last_epoch == -1 else ()):
            group.update({name: self._for_each_group(optimizer, name, each)[number] for name, each in settings.items()})
            group["initial_lr"] = group["max_lr"] / div_factor
            group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        now, curve = self.last_epoch, self._CURVES[self.anneal_strategy]
        self._require(now <= self.total_steps, f"step {now} is beyond total_steps, which is {self.total_steps}")
        phase = sum(now > corner[0] for corner in self.corners[1:-1])
        (start, *before), (end, *after) = self.corners[phase : phase + 2]
        progress, rates = (now - start) / (end - start) if end != start else 1, []
        for group in self.optimizer.param_groups:
            rate, momentum = (curve(group[a], group[b], progress) for a, b in zip(before, after, strict=True))
            rates.append(rate)
            if self.cycle_momentum:
                group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})
        return rates


class SequentialLR(LRScheduler):
    """One scheduler after another. At each milestone the next one starts from the initial rates."""

    unsaved = ("optimizer", "_schedulers")

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        counts = f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones, not {len(milestones)}"
        self._require(len(schedulers) == len(milestones) + 1, counts)
        for each in schedulers:
            self._require(each.optimizer is optimizer, "every scheduler must belong to the same optimizer")
            self._require(not isinstance(each, ReduceLROnPlateau), "ReduceLROnPlateau needs a metric at each step")
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        current = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in (0, *self._milestones):
            self._set(current.base_lrs)
            current.last_epoch = -1
        current.step()
        return current.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [each.state_dict() for each in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for each, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            each.load_state_dict(state)


class ReduceLROnPlateau(LRScheduler):
    """Times `factor` once the metric given to `step` has failed to improve more than `patience` times in a row."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self._require(mode in ("min", "max"), f"mode is 'min' or 'max', not {mode!r}")
        self._require(threshold_mode in ("rel", "abs"), f"threshold_mode is 'rel' or 'abs', not {threshold_mode!r}")
        self._require(factor < 1, f"factor must be below 1, not {factor}")
        self.optimizer, self.min_lrs = optimizer, self._for_each_group(optimizer, "min_lr", min_lr)
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._set(group["lr"] for group in optimizer.param_groups)

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Take the latest value of the metric, a number or a tensor of one value, and lower the rates if it is time."""
        metric, sign = float(metrics), 1 if self.mode == "max" else -1
        margin = sign * self.threshold
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if sign * metric > sign * (self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin):
            self.best, self.num_bad_epochs = metric, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = [group["lr"] for group in self.optimizer.param_groups]
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            lower = [max(rate * self.factor, least) for rate, least in zip(rates, self.min_lrs, strict=True)]
            rates = [new if old - new > self.eps else old for old, new in zip(rates, lower, strict=True)]
        self._set(rates)
