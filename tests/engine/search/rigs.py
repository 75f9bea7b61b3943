"""Rigs for searching: the real CPU, and a device whose times come from a formula and which compiles nothing."""

import random
from dataclasses import dataclass, replace

from jitgrad.engine.pipeline import STAGING_PASSES, build_tiles
from jitgrad.engine.search import Rig, Runner
from jitgrad.engine.search.data import index_data
from jitgrad.engine.search.judge import Judge
from jitgrad.engine.search.trials import Bench
from jitgrad.ir.payloads import Function
from jitgrad.schedule.space import Task
from tests.engine.running import VERIFY, job_for
from tests.schedule.kernels import TARGET

NEVER = float("inf")


def rig_of(device=None):
    job = job_for(Function((), ()))
    device = device or Runner(lambda kernel, target: build_tiles(kernel, target, VERIFY))
    return Rig(device, lambda plan, target: STAGING_PASSES.run(plan, replace(job, target=target), True))


@dataclass
class Pretence:
    kernels: list

    def __call__(self):
        pass


class Model(Runner):
    """A call takes `cost(kernel, alone)` for its last kernel, where `alone` is whether no other call runs with it."""

    def __init__(self, cost, noise=0.0, seed=0):
        self.cost, self.noise, self.random, self.loaded = cost, noise, random.Random(seed), []

    def load(self, runs, addresses, target):
        self.loaded.append(runs[-1][0])
        return Pretence([kernel for kernel, _ in runs])

    def seconds(self, calls, repeats):
        times = (self.cost(call.kernels[-1], len(calls) == 1) for call in calls)
        return [1e-3 * each * (1 + self.noise * self.random.expovariate(1)) for each in times]


def task_of(kernel, schedule=None):
    form = replace(kernel, schedule=schedule or kernel.schedule).canonical()[0]
    return Task(form.body, form.schedule, TARGET)


def judge_of(task, device=None, deadline=NEVER):
    return Judge(Bench(task, index_data(task.kernel), rig_of(device)), deadline, lambda judge: None)
