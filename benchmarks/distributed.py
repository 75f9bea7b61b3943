"""Data-parallel training on two ranks of one thread: `python -m benchmarks.distributed [WORKLOAD]`.

Every rank has the workload's batch. The contestants take turns, and each one's median counts.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np

import jitgrad as jg
from benchmarks.control import seconds
from benchmarks.frameworks import LEARNING_RATE, parameters_of, training_step
from benchmarks.frameworks.jitgrad import Jitgrad
from benchmarks.processes import KEEP_FREED_MEMORY
from benchmarks.workloads import networks
from benchmarks.workloads.case import Case, Draw
from jitgrad import distributed as dist
from jitgrad import optim

WORKLOADS = {each.__name__: each for each in (networks.transformer_step, networks.cnn_step, networks.mlp_step)}
ROUNDS, ROUND_SECONDS = 11, 0.25
LINKS = {"10 Gbit/s, 50 us": (10e9 / 8, 50e-6), "100 Gbit/s, 5 us": (100e9 / 8, 5e-6)}
"""Bytes a second in each direction, and latency."""
HOSTS = (8, 64)


class Parallel(Jitgrad):
    def training(self, weights):
        parameters, loss_of = parameters_of(weights), self.bind(weights)
        optimizer = optim.Adam(parameters, lr=LEARNING_RATE)

        def step(*inputs):
            loss = loss_of(*inputs)
            loss.backward()
            dist.average_gradients(parameters)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return jg.jit(step)


def pytorch_step(case: Case, folder: str):
    torch, adapter = import_module("torch"), import_module("benchmarks.frameworks.pytorch")
    store = Path(folder, "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=dist.rank(), world_size=dist.world_size())

    class DataParallel(adapter.PyTorch):
        def training(self, weights):
            model = adapter.Model(case, weights)
            model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
            return training_step(model, torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True))

    return DataParallel(case, 1, case.has_images).build(0)


def median_seconds(contestants: dict) -> dict[str, float]:
    """A rank that has no step sleeps meanwhile."""
    everyone = import_module("mpi4py.MPI").COMM_WORLD
    times, counts = {name: [] for name in contestants}, dict.fromkeys(contestants, 3)
    for _ in range(1 + ROUNDS):
        for name, (step, inputs) in contestants.items():
            times[name].append(seconds(lambda: step(*inputs), counts[name]) if step else 1)  # noqa: B023
            waiting = everyone.Ibarrier()
            while not waiting.Test():
                time.sleep(1e-3)
            counts[name] = everyone.bcast(max(3, round(ROUND_SECONDS / times[name][-1])))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def modelled_seconds(step: float, gradient_bytes: int, buckets: int, hosts: int, link: tuple[float, float]) -> float:
    """The measured step of two ranks, and then all of the network's time, as if none of it overlapped."""
    rate, latency = link
    return step + 2 * (hosts - 1) / hosts * gradient_bytes / rate + (math.log2(hosts) + 2 * buckets) * latency


def run_rank(name: str, folder: str) -> None:
    case = WORKLOADS[name](Draw(0, name))
    alone, together = Jitgrad(case, 1).build(0), Parallel(case, 1).build(0)
    doubled = tuple(jg.Tensor(np.concatenate([each.numpy()] * 2)) for each in alone[1])
    lone_step = alone[0] if dist.rank() == 0 else None
    times = median_seconds(
        {
            "one rank": (lone_step, alone[1]),
            "one rank, both batches": (lone_step, doubled),
            "two ranks": together,
            "PyTorch DDP on gloo, two ranks": pytorch_step(case, folder),
        }
    )
    import_module("torch").distributed.destroy_process_group()
    if dist.rank():
        return
    buckets = jg.inspect_ir(together[0], *together[1]).count("start exchange")
    gradient_bytes = sum(values.nbytes for layer in case.weights.values() for values in layer)
    print(f"{name}: batches of {case.sizes}, {gradient_bytes / 1e6:.2f} MB of gradients in {buckets} buckets")
    rates = {who: (1 if who == "one rank" else 2) / taken for who, taken in times.items()}
    for who, rate in rates.items():
        speedup = f"  two ranks of jitgrad: {rates['two ranks'] / rate:.2f}x" * (who != "two ranks")
        print(f"{who:<32}{times[who] * 1e3:8.2f} ms a step{rate:8.1f} batches/s{speedup}")
    print("A model, not a measurement: one rank a host, the same step on each, and no overlap")
    for label, link in LINKS.items():
        for hosts in HOSTS:
            taken = modelled_seconds(times["two ranks"], gradient_bytes, buckets, hosts, link)
            speedup = hosts * times["one rank"] / taken
            print(f"{label:<20}{hosts:3} hosts   {taken * 1e3:8.2f} ms a step{speedup:8.1f}x one host")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="transformer_step")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.folder:
        return run_rank(args.workload, args.folder)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | KEEP_FREED_MEMORY | {"JITGRAD_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), environment["PATH"]])
    with tempfile.TemporaryDirectory() as folder:
        rank = [sys.executable, "-m", "benchmarks.distributed", args.workload, "--folder", folder]
        sys.exit(subprocess.run(["mpiexec", "-n", "2", *rank], env=environment).returncode)


if __name__ == "__main__":
    main()
