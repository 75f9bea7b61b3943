"""Takes a contestant's results and gives a short answer, which can be saved and compared with another's."""

import numpy as np

from benchmarks.workloads.case import Case

SKETCH_LENGTH = 127
TOLERANCE = 1e-4
"""By norm. Each side may be 1e-5 from the truth in each of several layers."""
NARROW_TOLERANCE = 0.03
"""In bfloat16, which rounds each of a few dozen steps by up to 0.004."""
MOST_VALUES = 1 << 22
"""A larger result is sampled at an odd stride."""
LOSS_TOLERANCE = 0.02
"""Of how far the loss has fallen. Adam magnifies the rounding of gradients that are near zero."""


def sketch(results: list[np.ndarray]) -> list[float]:
    """Sums of the values under random weights. The distance between two sketches estimates that of the results."""
    values = np.concatenate([each.ravel()[:: each.size // MOST_VALUES | 1] for each in results], dtype=np.float64)
    values *= np.random.default_rng(0).standard_normal(values.size)
    return np.bincount(np.arange(values.size) % SKETCH_LENGTH, values).tolist()


def norms(gradients: list[np.ndarray]) -> list[float]:
    """Each gradient's norm, which does not depend on how its framework lays it out."""
    return [float(np.linalg.norm(each.astype(np.float64))) for each in gradients]


def tolerance_of(case: Case) -> float:
    return case.tolerance or (NARROW_TOLERANCE if case.is_narrow else TOLERANCE)


def results_agree(answer: list[float], reference: list[float], tolerance: float = TOLERANCE) -> bool:
    return _within(answer, reference, tolerance * np.linalg.norm(reference))


def losses_agree(losses: list[float], reference: list[float]) -> bool:
    fall = np.linalg.norm(np.subtract(reference, reference[0]))
    return losses[-1] < losses[0] and _within(losses, reference, LOSS_TOLERANCE * fall)


def _within(answer: list[float], reference: list[float], distance: float) -> bool:
    return len(answer) == len(reference) and bool(np.linalg.norm(np.subtract(answer, reference)) <= distance)
