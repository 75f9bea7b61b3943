"""Kernels with the heuristics' schedules, as they are before anything is staged."""

from dataclasses import replace

from jitgrad.engine.pipeline import plan_function
from jitgrad.ir import UOp
from jitgrad.ir.payloads import Function
from jitgrad.schedule.plan import Kernel
from tests.engine.running import TARGETS, job_for, param

TARGET = TARGETS["avx2"]


def job_of(program, seed, revise):
    target = list(TARGETS.values())[seed % len(TARGETS)]
    return replace(job_for(program.function, target, program.updates.items(), program.constants), revise=revise)


def kernels_of(build, *shapes, updates=()):
    """A shape stands for a float32 parameter."""
    params = tuple(each if isinstance(each, UOp) else param(n, each) for n, each in enumerate(shapes))
    found = []

    def collect(plan, target):
        found.extend(step for step in plan.steps if isinstance(step, Kernel))
        return plan

    plan_function(replace(job_for(Function(params, (build(*params),)), TARGET, updates), revise=collect))
    return found
