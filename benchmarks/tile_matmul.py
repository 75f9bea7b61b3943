"""A matmul written as a tile kernel, beside the built-in one.

python -m benchmarks.tile_matmul [--device cuda] [--dtype bfloat16] [MxKxN ...]
"""

import argparse
import statistics
import time
from functools import partial

import jitgrad as jg
from jitgrad import kernel as k
from jitgrad.engine.devices import device_named
from jitgrad.engine.search.race import ratio, take_turns


@k.kernel
def matmul_kernel(a, b, out, rows, columns, depth, stages):
    row, column = k.block_id(0) * rows, k.block_id(1) * columns

    def step(number, total):
        at = number * depth
        return k.dot(a[row : row + rows, at : at + depth], b[at : at + depth, column : column + columns], total)

    total = k.loop(0, k.ceil_div(a.shape[1], depth), step, k.zeros((rows, columns)), stages)
    out[row : row + rows, column : column + columns] = total


@k.autotune(
    {"tile": (256, 256, 256)},  # for a CPU's second cache
    {"tile": (1024, 64, 512)},
    {"tile": (128, 64, 16)},  # for a GPU's multiply-adds
    {"tile": (64, 128, 64), "stages": 6},  # for its tensor cores
    *({"tile": (128, width, 64), "threads": 256} for width in (64, 128, 192, 256)),
)
def matmul(a, b, tile, stages=4, threads=128):
    out = k.Output((a.shape[0], b.shape[1]), a.dtype)
    grid = k.ceil_div(a.shape[0], tile[0]), k.ceil_div(b.shape[1], tile[1])
    if a.dtype.itemsize == 2:  # a GPU's copy engine needs rows of whole chunks, and is fastest on whole cache lines
        a, b = (jg.pad(x, [(0, 0), (0, -x.shape[1] % unit)]) for x, unit in ((a, 8), (b, 64)))
    return matmul_kernel(a, b, out, *tile, stages, grid=grid, threads=threads)


SIZES = {
    "cpu": ["1024x1024x1024", "1000x1000x1000", "1007x954x990", "771x1301x1153"],
    "cuda": [
        "1024x1024x1024",
        "1000x1000x1000",
        "3000x3000x3000",
        "4096x4096x4096",
        "4417x5576x5048",
        "3279x2962x2660",
    ],
}
SECONDS, REPEATS = 1.5, 8


def compare(size, dtype, device):
    rows, depth, columns = map(int, size.split("x"))
    a, b = (
        jg.Tensor.randn(*shape, device=device).astype(dtype).realize() for shape in ((rows, depth), (depth, columns))
    )
    calls = [partial(jg.jit(function), a, b) for function in (matmul, jg.matmul)]
    ours, theirs = (call().astype(jg.float32) for call in calls)
    error = (((ours - theirs) ** 2).sum() / (theirs**2).sum()).sqrt().item()
    rivals = [partial(device_named(device).seconds, [call], REPEATS) for call in calls]
    times = [[each[0] for each in taken] for taken in take_turns(rivals, time.perf_counter() + SECONDS)]
    ours, theirs = (f"{statistics.median(each) * 1e6:9,.1f} us" for each in times)
    print(f"{size:>16} {dtype!s:9} tiles {ours}  built in {theirs}  {ratio(*times):.2f}x  error {error:.0e}", end="  ")
    print(matmul.choose(a, b), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*")
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    arguments = parser.parse_args()
    for size in arguments.sizes or SIZES[arguments.device]:
        compare(size, getattr(jg, arguments.dtype), arguments.device)
