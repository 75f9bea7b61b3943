"""Random legal schedules: a walk of random edits that keeps each one that `check_schedule` allows."""

import random
from contextlib import suppress
from dataclasses import replace

from jitgrad.errors import ScheduleError
from jitgrad.ir import Ops
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.legality import MAX_RUN, check_schedule, tile_rows, tile_size
from jitgrad.schedule.loops import Kind, Place
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import longest

MAX_ROWS = 24
"""Far more is legal, but slow to compile."""


class Walk:
    def __init__(self, kernel, target, generator):
        self.kernel, self.target, self.random, self.axes = kernel, target, generator, Axes(kernel)

    def schedule(self, steps=14):
        if not self.axes.all:
            return self.kernel.schedule
        starts = [self.kernel.schedule, self.axes.plain()] + [self.contraction()] * 3 * bool(self.axes.contraction)
        schedule = self.random.choice([start for start in starts if self.allows(start)])
        edits = [getattr(self, name) for name in dir(self) if name.startswith("edit_")]
        for _ in range(steps):
            with suppress(ScheduleError):
                changed = self.random.choice(edits)(schedule, self.random.choice(self.axes.all))
                schedule = changed if self.allows(changed) else schedule
        return replace(schedule, serial=schedule.serial or self.kernel.schedule.serial)

    def allows(self, schedule):
        try:
            check_schedule(self.kernel, schedule, self.target)
        except ScheduleError:
            return False
        return schedule is self.kernel.schedule or tile_rows(schedule, self.axes.all) <= MAX_ROWS

    def contraction(self):
        if not self.axes.contraction:
            return None
        columns, room = self.random.choice(self.axes.stored), MAX_RUN
        schedule = self.axes.plain_contraction().vectorize(columns, self.random.choice([4, 8, 16]))
        for axis in reversed(self.axes.reduced):
            schedule, room = schedule.tile(axis, min(longest(axis), room)), max(room // longest(axis), 1)
        return schedule.cache_write(self.axes.contraction.fold, columns)

    def edit_vectorize(self, schedule, axis):
        if self.random.random() < 0.7:
            for other in schedule.axes(Kind.VECTOR):
                schedule = schedule.vectorize(other, 1)
        return schedule.vectorize(axis, self.random.choice([1, 2, 4, 8, 8, 16, 32]))

    def edit_unroll(self, schedule, axis):
        return schedule.unroll(axis, self.random.choice([1, 2, 3, 4, 5, 8, 16, min(longest(axis), 9)]))

    edit_unroll_again = edit_unroll

    def edit_parallel(self, schedule, axis):
        return schedule.parallel(axis, self.random.choice([None, 1, 2, 3, 7, 40]))

    def edit_tile(self, schedule, axis):
        return schedule.tile(axis, self.random.choice([1, 2, 5, 16, 33, longest(axis)]))

    def edit_reorder(self, schedule, axis):
        axes = self.random.sample(self.axes.all, self.random.randint(1, len(self.axes.all)))
        return schedule.reorder(*axes, tasks=self.random.random() < 0.3)

    def edit_switches(self, schedule, axis):
        return replace(schedule, serial=self.random.random() < 0.3, prefetch=self.random.random() < 0.5)

    def edit_uncached(self, schedule, axis):
        return schedule.uncached(self.random.choice(schedule.stages).value) if schedule.stages else schedule

    def edit_stage(self, schedule, axis):
        if schedule.contract:
            values = [*self.axes.contraction.operands, self.axes.contraction.fold] * 2 + self.kernel.loads
            place = self.random.choice([Place.BLOCK, Place.BLOCK, Place.PROGRAM])
        else:
            values = [node for node in self.kernel.nodes if node.ranges and node.op not in (Ops.RANGE, Ops.AFFINE)]
            place = self.random.choice([Place.ROW, Place.ROW, Place.PROGRAM])
        value = self.random.choice(values or [self.kernel.body])
        if place is Place.ROW or not value.ranges:
            return schedule.cache_read(value, place)
        along, across = self.random.choices(sorted(value.ranges, key=lambda each: each.arg), k=2)
        width = self.random.choice([None, None, tile_size(schedule, along), tile_size(schedule, along), 5])
        return schedule.cache_read(value, place, along, width, self.random.choice([None, across]))

    edit_stage_again = edit_stage


def at_random(seed):
    """A `Job.revise` that checks the heuristics' schedules, and puts random ones in their place."""

    def revise(plan, target):
        generator = random.Random(seed)

        def changed(kernel):
            check_schedule(kernel, kernel.schedule, target)
            return replace(kernel, schedule=Walk(kernel, target, generator).schedule())

        return plan.with_steps(changed(step) if isinstance(step, Kernel) else step for step in plan.steps)

    return revise
