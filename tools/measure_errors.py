"""Print the table of worst errors in docs/numbers.md. Run `python -m tools.measure_errors` from the repository's root.

Each function runs as machine code, in every expansion that this machine can execute.
"""

import numpy as np

from jitgrad.ir import Ops, dtypes
from jitgrad.tile.maths import expand_maths
from tests.llvm.elementwise import TARGETS
from tests.tile.accuracy import REFERENCES, UNARY, compile_function, function_node, samples, true_values, ulps

STRIDE = 127
"""Between the float32 bit patterns that are tried. A prime, so that the low bits take every value."""
SAMPLES = 300_000
"""In each of the seven regions that `samples` draws from."""
SLOW_REFERENCE_SHARE = 10
"""float64 erf is compared with mpmath, and so gets fewer samples."""
BATCH = 1 << 16


def worst_error(op, dtype):
    slow = (op, dtype) == (Ops.ERF, dtypes.float64)
    inputs = samples(op, dtype.storage, SAMPLES // SLOW_REFERENCE_SHARE if slow else SAMPLES)
    if dtype is dtypes.float32 and op in UNARY:
        inputs = [np.concatenate([*inputs, np.arange(0, 1 << 32, STRIDE, dtype=np.uint32).view(np.float32)])]
    distinct = {expand_maths(function_node(op, dtype), target): target for target in TARGETS.values()}
    functions = [compile_function(op, dtype, target) for target in distinct.values()]
    worst = 0
    for start in range(0, len(inputs[0]), BATCH):
        batch = [array[start : start + BATCH] for array in inputs]
        true = true_values(op, *batch)
        worst = max(worst, *(ulps(function(*batch), true).max() for function in functions))
    return worst


def main():
    print("| Function | float32 | float64 |\n|---|---|---|")
    for op in REFERENCES:
        single, double = (worst_error(op, dtype) for dtype in (dtypes.float32, dtypes.float64))
        print(f"| `{op.name.lower()}` | {single:.2f} | {double:.2f} |", flush=True)


if __name__ == "__main__":
    main()
