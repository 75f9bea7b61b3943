"""What every rank of a job runs: python -m tests.distributed.checks DEVICE FOLDER NAME..."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, dtypes, nn, optim
from jitgrad import distributed as dist
from jitgrad.cpu.system import usable_cores
from jitgrad.engine.compiled import target_for
from jitgrad.engine.world import world
from jitgrad.ops import collectives
from jitgrad.settings import current_options
from jitgrad.tensor.lazy import generator
from tests.gpu import simulator

RANK, SIZE = dist.rank(), dist.world_size()
TOTAL = SIZE * (SIZE + 1) / 2
"""Of `RANK + 1`."""


def of_all_ranks(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((SIZE, *shape)).astype(np.float32)


def assert_same_everywhere(*tensors):
    own = [each.numpy().tobytes() for each in tensors]
    assert world().mpi.COMM_WORLD.allgather(own) == [own] * SIZE


def labels_during(action):
    """What the ranks agree on, in order."""
    labels, agree = [], world().agree
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            type(world()), "agree", lambda _, turn, label, _tensors: (labels.append(label), agree(turn, label))
        )
        action()
    return labels


def values():
    x = of_all_ranks(3, 2 * SIZE)
    x[-1, 0, 0] = np.nan
    own = Tensor(x[RANK])

    def everything(own):
        reduced = [dist.all_reduce(own, op) for op in ("sum", "mean", "max", "min")]
        moved = dist.all_gather({"x": own}, axis=-1)["x"], dist.broadcast(own, root=SIZE - 1)
        dist.barrier()
        return [*reduced, *moved, dist.reduce_scatter(own, axis=1)]

    expected = [x.sum(0), x.mean(0), x.max(0), x.min(0), np.concatenate(x, -1), x[-1]]
    expected.append(np.split(x.sum(0), SIZE, 1)[RANK])
    for results in (everything(own), jg.jit(everything)(own)):
        for result, wanted in zip(results, expected, strict=True):
            assert result.device == own.device
            assert_allclose(result.numpy(), wanted, rtol=1e-5, atol=1e-6)
        assert_same_everywhere(*results[:-1])
    assert dist.all_gather(RANK).tolist() == list(range(SIZE))
    assert dist.all_reduce(RANK, "mean").item() == (SIZE - 1) / 2
    assert dist.all_reduce(jg.zeros((0, 3))).shape == (0, 3)


def every_dtype():
    kinds = [dtypes.bool, *dtypes.INTEGERS, *dtypes.FLOATS]
    sums = dist.all_reduce([Tensor([RANK + 1, 0, 2 * (RANK == 1)], dtype) for dtype in kinds])
    assert [each.dtype for each in sums] == kinds
    assert [each.tolist() for each in sums] == [[True, False, True]] + [[TOTAL, 0, 2]] * (len(kinds) - 1)
    assert dist.all_reduce(Tensor([60000], jg.float16), "mean").item() == 60000  # the sum is wider
    assert dist.all_reduce(Tensor([2**63 + RANK], jg.uint64), "max").item() == 2**63 + SIZE - 1


def whatever_each_rank_reads():
    x = Tensor([RANK + 1.0])
    first, _, last = dist.all_reduce(x), dist.all_reduce(x * 10), dist.all_reduce(x * 100)
    assert (first if RANK else last / 100).item() == TOTAL

    @jg.jit
    def step(x):
        results = dist.all_reduce(x), dist.all_reduce(x), dist.all_reduce(x * 10), dist.all_reduce(x * 100)
        return [results[3] / 100, results[2] / 10] if RANK == 0 else [jg.zeros_like(results[0]) + TOTAL]

    assert len(labels_during(partial(step, x))) == 4
    assert {each.item() for each in step(x)} == {TOTAL}
    plain_on_one_rank = (lambda f: f) if RANK else jg.jit
    assert plain_on_one_rank(lambda x: dist.all_reduce([x, x + 1])[1])(x).item() == TOTAL + SIZE


def gradients():
    x, w = of_all_ranks(SIZE, 3), of_all_ranks(SIZE, 3, seed=1)
    x[:, 0, 0] = 1  # a tie

    def loss(own):
        parts = [dist.all_reduce(own, op) for op in ("sum", "mean", "max")]
        parts += dist.all_gather(own)[:SIZE], dist.broadcast(own, 1), dist.reduce_scatter(own)
        return sum((part * part * w[RANK]).sum() for part in parts)

    def all_losses(x):
        parts = x.sum(axis=0), x.mean(axis=0), x.max(axis=0), x[0], x[1], x.sum(axis=0)[:, None]
        return sum((part * part * w).sum() for part in parts)

    def backward():
        own = Tensor(x[RANK], requires_grad=True)
        total = jg.jit(loss)(own)
        assert RANK or total.item()
        total.backward()
        return own.grad

    expected = jg.grad(all_losses)(Tensor(x)).numpy()[RANK]
    for found in (jg.grad(loss)(Tensor(x[RANK])), jg.jit(jg.grad(jg.checkpoint(loss)))(x[RANK]), backward()):
        assert_allclose(found.numpy(), expected, rtol=1e-4, atol=1e-4)


def gradients_that_one_rank_reads():
    def both(a, b):
        return jg.grad(lambda a, b: (dist.all_reduce(a) + 10 * dist.all_reduce(b)).sum(), (0, 1))(a, b)

    x = Tensor([1.0])
    assert jg.jit(lambda a, b: both(a, b)[RANK % 2])(x, x + 1).item() == SIZE * (10 if RANK % 2 else 1)

    def two_steps(x):
        for _ in range(2):
            x = sum(map(dist.all_reduce, jg.grad(lambda a, b: (a * b).sum(), (0, 1))(x, x + 1)))
        return x

    assert jg.jit(two_steps)(x).item() == SIZE * (6 * SIZE + 1)
    cube = jg.grad(lambda x: dist.all_reduce(x) ** 3)
    assert jg.grad(cube)(Tensor(RANK + 1.0)).item() == 6 * SIZE * SIZE * TOTAL


def transforms():
    x = Tensor([RANK + 1.0, 2.0])
    inner = jg.jit(lambda x: dist.all_reduce(x, "mean"))

    def scanned(x, mean):
        return jg.scan(lambda carry, row: ((carry + mean(carry * row)).tanh(), None), x * 0.1, Tensor([1.0, 2.0]))[0]

    def unread(x):
        jg.scan(lambda carry, _: (carry, dist.barrier()), x, length=3)
        jg.cond(x[1] > 0, lambda: dist.all_reduce(x), lambda: x)
        jg.cond(x[1] < 0, lambda: dist.all_gather(x)[:2], lambda: x)

    for change in (lambda f: f, jg.jit):
        assert labels_during(partial(change(unread), x)) == ["barrier"] * 3 + ["all_reduce(op='sum')"]
    everyone = Tensor([[rank + 1.0, 2.0] for rank in range(SIZE)])
    expected = jg.grad(lambda x: scanned(x, lambda x: x.mean(axis=0)).sum())(everyone).numpy()[RANK]
    for change in (lambda f: f, jg.jit):
        assert_allclose(change(jg.grad(lambda x: scanned(x, inner).sum()))(x).numpy(), expected, rtol=1e-5)
    chosen = jg.grad(lambda x: jg.cond(x[1] > 0, lambda: dist.all_reduce(x), lambda: x).sum())
    assert chosen(x).tolist() == [SIZE, SIZE]
    assert jg.while_loop(lambda x: x[1] < 100, dist.all_reduce, x)[1].item() == 128

    rows = of_all_ranks(3, SIZE)
    gathered, scattered = jg.vmap(lambda row: (dist.all_gather(row), dist.reduce_scatter(row)))(rows[RANK])
    assert_array_equal(gathered.numpy(), np.concatenate(rows, 1))
    assert_allclose(scattered.numpy(), rows.sum(0)[:, RANK, None], atol=1e-6)
    with pytest.raises(jg.TracingError, match="whether a collective runs cannot differ"):
        jg.vmap(lambda x: jg.cond(x > 0, dist.all_reduce, lambda x: x, x))(x)
    with pytest.raises(jg.TracingError, match="or call collectives"):
        jg.while_loop(lambda x: dist.all_reduce(x)[0] < 0, lambda x: x, x)


def changing_sizes():
    for length in range(2, 3 + 3 * (RANK == 0)):  # rank 0 compiles other things meanwhile
        (jg.ones(length) + Tensor(np.ones(length, np.float32))).realize()
    step = jg.jit(lambda x: (dist.all_reduce([x, x.sum()]), dist.all_gather(x)), dynamic_axes={"x": {0: "n"}})
    for length in (2, 5, 8):
        x = of_all_ranks(length)
        (total, whole), gathered = step(x[RANK])
        assert_allclose([*total.tolist(), whole.item()], [*x.sum(0), x.sum()], atol=1e-5)
        assert_array_equal(gathered.numpy(), x.reshape(-1))
    with pytest.raises(dist.DistributedError, match=r"rank 1 is .*shape \(4,\)"):
        step(np.ones(3 + (RANK == 1), np.float32))


def disagreements():
    x, odd = Tensor([1.0, 2.0]), RANK == 1
    weight, bias = (Tensor([1.0], requires_grad=True) for _ in "ab")
    (weight if odd else bias).sum().backward()

    def order_of_gradients(x):
        a, b = dist.all_reduce(x), dist.all_reduce(2 * x)
        return (a + b if odd else b + a).sum()

    cases = {
        r"rank 1 is at all_reduce\(op='sum'\) on float32 of shape \(1, 2\)": lambda: dist.all_reduce(
            x[None] if odd else x
        ),
        r"rank 1 is at .* on int32 of shape": lambda: dist.all_reduce(x.astype(jg.int32) if odd else x),
        r"rank 1 is at barrier": lambda: dist.barrier() if odd else dist.all_gather(x),
        r"rank 1 is at broadcast\(root=1\)": lambda: dist.broadcast(x, int(odd)),
        r"no gradient for parameters \[1\]": lambda: dist.average_gradients([weight, bias]),
        r"rank 1 is at the gradient of all_reduce": lambda: jg.grad(order_of_gradients)(x),
        r"rank 1 is at .* keys \['b', 'a'\]": lambda: dist.all_reduce(dict.fromkeys("ba" if odd else "ab", x)),
    }
    for message, action in cases.items():
        with pytest.raises(dist.DistributedError, match=message):
            action()
    assert dist.all_reduce(x).tolist() == [SIZE, 2 * SIZE]


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 31), nn.Tanh(), nn.Linear(31, 31), nn.Linear(31, 3))


def trainer(model, average):
    optimizer = optim.SGD(model.parameters(), lr=1)

    def step(x, y):
        for half in range(2):
            F.mse_loss(model(x[half]), y[half]).backward()
        average(model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def average_one_by_one(model):
    for parameter in model.parameters():
        parameter.grad = dist.all_reduce(parameter.grad) / SIZE


def training():
    """With small buckets, gradients that add up over two halves, and clipping."""
    jg.manual_seed(RANK)
    model, alone = dist.replicate(network()), network()
    alone.load_state_dict(model.state_dict())
    x, y = of_all_ranks(2, 4, 8), of_all_ranks(2, 4, 3, seed=1)
    with pytest.MonkeyPatch.context() as patch, jg.options(cache_dir="off", threads=1 + RANK % 2):
        patch.setattr(collectives, "BUCKET_BYTES", 3000)
        patch.setattr(collectives, "MESSAGE_BYTES", 0)
        whole = jg.jit(trainer(alone, id))
        for average in (dist.average_gradients, average_one_by_one):
            step = jg.jit(trainer(model, average))
            assert len(labels_during(partial(step, x[RANK], y[RANK]))) == 1
            whole(np.concatenate(x, 1), np.concatenate(y, 1))
            plan = jg.inspect_ir(step, x[RANK], y[RANK])
            steps = re.findall(r"^(kernel|start \w+|finish \w+)", plan, re.MULTILINE)
            assert steps.count("start exchange") == steps.count("start gather") == 3  # for 8 gradients
            assert steps[steps.index("start exchange") : steps.index("finish exchange")].count("kernel") >= 2
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)
    assert_same_everywhere(*model.parameters())


def state_and_streams():
    generator.choose_stream(0)
    jg.manual_seed(5)
    alone = Tensor.rand(4).numpy()
    norm = nn.BatchNorm1d(2)
    norm.running_mean.assign(RANK + 1)
    assert dist.replicate(norm).running_mean.tolist() == [1, 1]
    jg.manual_seed(5)
    draws = dist.all_gather(Tensor.rand(1, 4)).numpy()
    assert len(np.unique(draws, axis=0)) == SIZE
    assert_array_equal(draws[0], alone)
    path = Path(sys.argv[2]) / "saved"
    with pytest.raises(dist.DistributedError if RANK else FileNotFoundError, match="no folder"):
        dist.save(path.parent / "no folder" / "saved", {})
    dist.save(path, {"rank": RANK, "random": jg.random.get_state()})
    following, saved = Tensor.rand(4).numpy(), jg.load(path)
    jg.random.set_state(saved["random"])
    assert saved["rank"] == 0
    assert_array_equal(Tensor.rand(4).numpy(), following)


def children():
    program = "from jitgrad import distributed; print('imported'); distributed.rank()"
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert child.stdout == "imported\n" and "this process is a rank's child" in child.stderr


def cores():
    assert target_for(current_options()).cores == max(1, usable_cores() // SIZE)
    assert target_for(current_options().changed(threads=2)).cores == min(2, usable_cores())
    if len(allowed := sorted(os.sched_getaffinity(0))) >= SIZE:
        os.sched_setaffinity(0, own := allowed[RANK::SIZE])
        assert world()._share_of_cores() == max(1, min(len(own), usable_cores(cores=len(allowed)) // SIZE))
        os.sched_setaffinity(0, allowed)


if __name__ == "__main__":
    device, _, *names = sys.argv[1:]
    if device == "simulated":
        simulator.install(pytest.MonkeyPatch())
    with jg.options(device="cpu" if device == "cpu" else "cuda"):
        for name in names:
            globals()[name]()
            sys.stdout.write(f"{name} holds on rank {RANK}\n")
            sys.stdout.flush()
