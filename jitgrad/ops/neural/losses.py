"""Losses. `reduction` is "mean", "sum", or "none" for a loss at each element."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass

from jitgrad.ir import Ops, UOp, affine, dtypes
from jitgrad.ir.payloads import Composite, Index, Shape
from jitgrad.ir.shapes import element_count
from jitgrad.ops import nodes
from jitgrad.ops.arguments import (
    as_float,
    as_int,
    as_probability,
    broadcast_shape,
    require_broadcast,
    require_rank,
    require_shape,
)
from jitgrad.ops.elementwise import exp, log, log1p, logaddexp
from jitgrad.ops.neural.activations import log_softmax
from jitgrad.ops.promotion import as_floating, common_dtype, floating, promote_floating

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "gaussian_nll_loss", "huber_loss",
    "kl_div", "l1_loss", "mse_loss", "nll_loss", "poisson_nll_loss", "smooth_l1_loss", "soft_margin_loss",
]  # fmt: skip

_LEAST_LOGARITHM = -100.0  # where PyTorch holds the logarithms of binary cross-entropy, so that the loss stays finite


def _reduced_shape(name: str, reduction: str, shape: Shape) -> Shape:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{name}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return shape if reduction == "none" else ()


def _reduced(losses: UOp, reduction: str, weights: UOp | None = None) -> UOp:
    """A mean divides by the sum of the weights, where there are any."""
    if reduction == "none":
        return losses
    total = nodes.reduce_all(Ops.ADD, losses)
    if reduction == "sum":
        return total
    if weights is None:
        return total / nodes.extent_value(element_count(losses.shape), total.dtype)
    return total / nodes.reduce_all(Ops.ADD, weights)


def class_axis(scores: UOp) -> int:
    return min(len(scores.shape) - 1, 1)


def _class_sum(x: UOp) -> UOp:
    return nodes.drop_axes(nodes.reduce(Ops.ADD, x, (class_axis(x),)), (class_axis(x),))


def _at_labels(x: UOp, labels: UOp) -> UOp:
    """A masked sum, which stays in the kernel that sweeps the row, as a gather would not."""
    return _class_sum(nodes.hits(labels, x.shape, class_axis(x)).where(x, 0))


def _checked_labels(name: str, labels: UOp, classes: Index, ignored: int) -> UOp:
    if labels.vmin >= 0 and labels.vmax < affine.lower(classes):
        return labels
    valid = ((labels >= 0) & (labels < nodes.extent_value(classes))) | labels.eq(ignored)
    return nodes.check(labels, valid, f"{name}: a label is out of range for {classes} classes")


@dataclass(frozen=True)
class Surprise(Composite):
    """The negated `log_softmax` of the logits, at the labels."""

    def decompose(self, *sources: UOp) -> UOp:
        logits, labels = sources
        return -_at_labels(log_softmax(logits, class_axis(logits)), labels)


@dataclass(frozen=True)
class LabelLoss(Composite):
    """The sources are logits or else log-probabilities, int64 labels, and perhaps a weight for each class."""

    name: str
    from_logits: bool
    ignored: int
    smoothing: float
    reduction: str

    def decompose(self, *sources: UOp) -> UOp:
        scores, labels, *weight = sources
        axis = class_axis(scores)
        labels = _checked_labels(self.name, labels, scores.shape[axis], self.ignored)
        counted = labels.ne(self.ignored)
        class_weights = nodes.along(weight[0] if weight else UOp.const(scores.dtype, 1), scores.shape, axis)
        weights = _at_labels(class_weights, labels) if weight else UOp.const(scores.dtype, 1)
        if self.from_logits:
            losses = nodes.composite(Surprise(labels.shape), scores, labels) * weights
        else:
            losses = -_at_labels(scores, labels) * weights
        if self.smoothing:
            share = self.smoothing / nodes.extent_value(scores.shape[axis], scores.dtype)
            losses = losses * (1 - self.smoothing) - _class_sum(log_softmax(scores, axis) * class_weights) * share
        return _reduced(counted.where(losses, 0), self.reduction, counted.where(weights, 0))


@dataclass(frozen=True)
class DistributionLoss(Composite):
    """The sources are logits, probabilities, and perhaps a weight for each class."""

    smoothing: float
    reduction: str

    def decompose(self, *sources: UOp) -> UOp:
        logits, target, *weight = sources
        axis = class_axis(logits)
        if self.smoothing:
            share = self.smoothing / nodes.extent_value(logits.shape[axis], logits.dtype)
            target = target * (1 - self.smoothing) + share
        if weight:
            target = target * nodes.along(weight[0], logits.shape, axis)
        return _reduced(-_class_sum(log_softmax(logits, axis) * target), self.reduction)


def _classified(name: str, input: UOp, weight: UOp | None) -> tuple[UOp, list[UOp], Shape]:
    """The scores, the class weights if there are any, and the shape of the scores apart from their classes."""
    require_rank(name, input, 1)
    scores, axis = as_floating(input), class_axis(input)
    require_shape(name, "weight", weight, input.shape[axis : axis + 1])
    return scores, [] if weight is None else [weight.cast(scores.dtype)], input.shape[:axis] + input.shape[axis + 1 :]


def _labels(name: str, input: UOp, target: UOp, rows: Shape) -> UOp:
    if not target.dtype.is_integer:
        raise TypeError(f"{name}: labels must be integers, not {target.dtype}; convert with astype(jg.int64)")
    require_shape(name, f"the labels for an input of shape {input.shape}", target, rows)
    return target.cast(dtypes.int64)


def cross_entropy(
    input: UOp,
    target: UOp,
    weight: UOp | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> UOp:
    """The cross-entropy of logits, with classes along axis 1, against integer labels or against probabilities.

    A label out of range raises IndexError, unless it is `ignore_index`, which counts for nothing.
    """
    name = "cross_entropy"
    logits, weights, rows = _classified(name, input, weight)
    shape = _reduced_shape(name, reduction, rows)
    smoothing = as_probability(name, "label_smoothing", label_smoothing)
    if target.dtype.is_float and target.shape == input.shape:
        loss = DistributionLoss(shape, smoothing, reduction)
        return nodes.composite(loss, logits, target.cast(logits.dtype), *weights)
    operation = LabelLoss(shape, name, True, as_int(name, "ignore_index", ignore_index), smoothing, reduction)
    return nodes.composite(operation, logits, _labels(name, input, target, rows), *weights)


def nll_loss(
    input: UOp, target: UOp, weight: UOp | None = None, ignore_index: int = -100, reduction: str = "mean"
) -> UOp:
    """The negated log-probabilities in `input`, with classes along axis 1, at the labels in `target`."""
    name = "nll_loss"
    scores, weights, rows = _classified(name, input, weight)
    ignored = as_int(name, "ignore_index", ignore_index)
    operation = LabelLoss(_reduced_shape(name, reduction, rows), name, False, ignored, 0.0, reduction)
    return nodes.composite(operation, scores, _labels(name, input, target, rows), *weights)


def finished(name: str, losses: UOp, reduction: str, input: UOp, target: UOp, weight: UOp | None = None) -> UOp:
    """Losses for each element, weighted and reduced, in the dtype that the input and the target promote to."""
    _reduced_shape(name, reduction, losses.shape)
    if weight is not None:
        losses = losses * _factor(name, "a weight", weight, losses)
    return _reduced(losses, reduction).cast(floating(common_dtype(name, (input, target))))


def _factor(name: str, what: str, factor: UOp, x: UOp) -> UOp:
    require_broadcast(name, what, factor.shape, x.shape)
    return nodes.operand(factor.cast(x.dtype), x.shape)


def widened(name: str, *operands: UOp) -> list[UOp]:
    """The operands in one shape, and in one float dtype of at least 32 bits."""
    shape = broadcast_shape(name, *(each.shape for each in operands))
    return [nodes.expand(nodes.widen(each), shape) for each in promote_floating(name, *operands)]


def _error(name: str, input: UOp, target: UOp) -> UOp:
    shape = broadcast_shape(name, input.shape, target.shape)
    if input.shape != target.shape:
        message = f"{name}: an input of shape {input.shape} and a target of shape {target.shape} broadcast to {shape}"
        warnings.warn(message, stacklevel=3)
    x, y = widened(name, input, target)
    return x - y


def mse_loss(input: UOp, target: UOp, reduction: str = "mean") -> UOp:
    """The squared difference."""
    error = _error("mse_loss", input, target)
    return finished("mse_loss", error * error, reduction, input, target)


def l1_loss(input: UOp, target: UOp, reduction: str = "mean") -> UOp:
    """The absolute difference."""
    return finished("l1_loss", abs(_error("l1_loss", input, target)), reduction, input, target)


def _rounded_off(error: UOp, width: float) -> UOp:
    return (abs(error) < width).where(error * error * (0.5 / width), abs(error) - 0.5 * width) if width else abs(error)


def smooth_l1_loss(input: UOp, target: UOp, reduction: str = "mean", beta: float = 1.0) -> UOp:
    """Half the squared difference over `beta` while the difference is below `beta`, and a straight line from there."""
    if (width := as_float("smooth_l1_loss", "beta", beta)) < 0:
        raise ValueError(f"smooth_l1_loss: beta cannot be negative, but is {beta}")
    return finished(
        "smooth_l1_loss", _rounded_off(_error("smooth_l1_loss", input, target), width), reduction, input, target
    )


def huber_loss(input: UOp, target: UOp, reduction: str = "mean", delta: float = 1.0) -> UOp:
    """Half the squared difference while the difference is below `delta`, and a straight line from there."""
    if not (width := as_float("huber_loss", "delta", delta)) > 0:
        raise ValueError(f"huber_loss: delta must be above 0, not {delta}")
    error = _error("huber_loss", input, target)
    losses = error * error * 0.5 if width == math.inf else _rounded_off(error, width) * width
    return finished("huber_loss", losses, reduction, input, target)


def kl_div(input: UOp, target: UOp, reduction: str = "mean", log_target: bool = False) -> UOp:
    """`target * (log(target) - input)`, for log-probabilities in `input`. "batchmean" divides the sum by N."""
    x, y = widened("kl_div", input, target)
    losses = exp(y) * (y - x) if log_target else y * (log(y.eq(0).where(1, y)) - x)
    if reduction == "batchmean":
        losses, reduction = losses / nodes.extent_value(input.shape[0] if input.shape else 1, x.dtype), "sum"
    return finished("kl_div", losses, reduction, input, target)


def poisson_nll_loss(
    input: UOp, target: UOp, log_input: bool = True, full: bool = False, eps: float = 1e-8, reduction: str = "mean"
) -> UOp:
    """The negative log-likelihood of counts, given rates or their logarithms. `full` adds Stirling's `log(target!)`."""
    name = "poisson_nll_loss"
    x, y = widened(name, input, target)
    losses = exp(x) - y * x if log_input else x - y * log(x + as_float(name, "eps", eps))
    if full:
        count = y.maximum(1)
        losses = losses + (y > 1).where(count * log(count) - count + log(count * math.tau) * 0.5, 0)
    return finished(name, losses, reduction, input, target)


def gaussian_nll_loss(
    input: UOp, target: UOp, var: UOp, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> UOp:
    """The negative log-likelihood of `target`, given means and variances. A variance counts as at least `eps`.

    `var` may have one value for each row.
    """
    name = "gaussian_nll_loss"
    x, y, spread = widened(
        name, input, target, nodes.along(var, input.shape, 0) if var.shape == input.shape[:-1] else var
    )
    spread = spread + nodes.detach(spread.maximum(as_float(name, "eps", eps)) - spread)
    losses = (log(spread * (math.tau if full else 1)) + (x - y) * (x - y) / spread) * 0.5
    return finished(name, losses, reduction, input, target)


def soft_margin_loss(input: UOp, target: UOp, reduction: str = "mean") -> UOp:
    """The logistic loss, for targets of 1 and -1."""
    x, y = widened("soft_margin_loss", input, target)
    return finished("soft_margin_loss", logaddexp(-(x * y), 0), reduction, input, target)


@dataclass(frozen=True)
class BinaryCrossEntropy(Composite):
    """The sources are the predicted probabilities and the true ones."""

    @staticmethod
    def logarithms(p: UOp) -> tuple[UOp, UOp]:
        """Those of `p` and of `1 - p`."""
        return log(p).maximum(_LEAST_LOGARITHM), log1p(-p).maximum(_LEAST_LOGARITHM)

    def decompose(self, *sources: UOp) -> UOp:
        p, target = sources
        of_yes, of_no = self.logarithms(p)
        return (target - 1) * of_no - target * of_yes


def _binary_operands(name: str, input: UOp, target: UOp) -> list[UOp]:
    require_shape(name, "target", target, input.shape)
    return widened(name, input, target)


def binary_cross_entropy(input: UOp, target: UOp, weight: UOp | None = None, reduction: str = "mean") -> UOp:
    """The cross-entropy of probabilities against targets between 0 and 1. Each logarithm is held above -100."""
    name = "binary_cross_entropy"
    losses = nodes.composite(BinaryCrossEntropy(input.shape), *_binary_operands(name, input, target))
    return finished(name, losses, reduction, input, target, weight)


def binary_cross_entropy_with_logits(
    input: UOp, target: UOp, weight: UOp | None = None, reduction: str = "mean", pos_weight: UOp | None = None
) -> UOp:
    """`binary_cross_entropy` of `sigmoid(input)`, stable for any logit. `pos_weight` scales the loss of positives."""
    name = "binary_cross_entropy_with_logits"
    x, y = _binary_operands(name, input, target)
    surprise = logaddexp(-x, 0)
    if pos_weight is not None:
        surprise = surprise * ((_factor(name, "a pos_weight", pos_weight, x) - 1) * y + 1)
    return finished(name, (1 - y) * x + surprise, reduction, input, target, weight)
