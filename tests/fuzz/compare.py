"""Run a program in each way that there is, and compare every answer with NumPy's."""

import random
from dataclasses import replace

import numpy as np

import jitgrad as jg
from jitgrad.ir.interpreter.numbers import from_storage
from jitgrad.settings import current_options
from tests.engine.running import TARGETS, expected, job_for, run_native
from tests.fuzz import reference
from tests.fuzz.programs import LARGE, SMALL, Program
from tests.schedule.schedules import at_random

STEP = 1e-6
"""Of finite differences in float64."""


def program_of(seed, length=None):
    extents, most = (LARGE, 100_000) if seed % 23 == 0 else (SMALL, 2000)
    return Program(seed, extents, most, "smooth" if seed % 5 == 0 else "wild", length)


def _answer(array, dtype):
    return from_storage(array, dtype).astype(reference.holder(dtype.name)), dtype.name


def _from_graph(program, arrays):
    return [_answer(array, result.dtype) for array, result in zip(arrays, program.function.results, strict=True)]


def _from_tensors(program, function):
    """The results and then the inputs, which the program may have changed. They are read in a random order."""
    inputs = program.tensors()
    tensors = function(*inputs) + inputs
    if program.seed % 3:
        jg.realize(*tensors)
    order = random.Random(program.seed).sample(range(len(tensors)), len(tensors))
    arrays = {n: tensors[n].numpy() for n in order}
    return [_answer(arrays[n], tensor.dtype) for n, tensor in enumerate(tensors)]


def _random_schedules(program):
    target = list(TARGETS.values())[program.seed % len(TARGETS)]
    job = job_for(program.function, target, program.updates.items(), program.constants)
    job = replace(job, options=current_options().changed(device="cpu"), revise=at_random(program.seed))
    return _from_graph(program, run_native(job, program.arrays))


WAYS = {
    "eager": lambda program: _from_tensors(program, program.callable()),
    "jit": lambda program: _from_tensors(program, jg.jit(program.callable())),
    "schedules": _random_schedules,
}


def _assert_near(found, wanted, scale):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=(2e-4 if found.itemsize == 4 else 1e-6) * scale)


def _assert_value(program, found, dtype, value):
    assert (found.shape, dtype) == (value.shape, value.dtype), f"{value} is {dtype} {found.shape}"
    if program.flavour == "smooth" and value.is_float:
        return _assert_near(found, value.array, max(np.abs(v.array).max(initial=1) for v in program.pool))
    if "rough" in value.notes:
        limits, ulps = jg.finfo(dtype), 1 if dtype in reference.HALVES else 5
        least = ulps * limits.eps * limits.smallest_normal
        return np.testing.assert_allclose(found, value.array, rtol=ulps * limits.eps, atol=least, err_msg=value.name)
    np.testing.assert_array_equal(found, value.array, err_msg=value.name)
    if value.is_float and "zeros" not in value.notes:
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(value.array[found == 0]), "zeros")


def _assert_slope(program, gradients):
    """Along one random direction, against NumPy's finite differences, unless there is a kink on the way."""
    floats = {name: array for name, array in program.inputs.items() if array.dtype.kind == "f"}
    directions = {name: program.numbers.standard_normal(array.shape) for name, array in floats.items()}

    def loss(step):
        arrays = program.inputs | {name: floats[name] + step * directions[name] for name in floats}
        for line in program.lines:
            reference.run(replace(line, expression=line.expression.replace("32'", "64'")), arrays, "float64")
        return (arrays[program.results[0].name] * program.weights).sum()

    before, here, after = map(loss, (-STEP, 0, STEP))
    terms = [gradient * direction for gradient, direction in zip(gradients, directions.values(), strict=True)]
    slack = 1e-3 * (1 + sum(np.linalg.norm(term) for term in terms))
    if not abs(after - 2 * here + before) > STEP * slack:
        np.testing.assert_allclose(sum(t.sum() for t in terms), (after - before) / (2 * STEP), rtol=0, atol=slack)


def check(program, ways=tuple(WAYS)):
    """Raise at the first difference, with a note that says in which way the program ran."""
    count, way = len(program.results), "the interpreter"
    try:
        interpreted = _from_graph(program, expected(program.function, program.arrays))
        for (found, dtype), value in zip(interpreted, program.results, strict=False):
            _assert_value(program, found, dtype, value)
        if gradients := [found for found, _ in interpreted[count:]]:
            _assert_slope(program, gradients)
        for way in ways:
            answers = WAYS[way](program)
            values = program.results + [program.values[name] for name in program.inputs]
            for (found, dtype), value in zip(answers[:count] + answers[len(interpreted) :], values, strict=False):
                _assert_value(program, found, dtype, value)
            for (found, _), wanted in zip(answers[count:], gradients, strict=False):
                _assert_near(found, wanted, max(np.abs(each).max(initial=1) for each in gradients))
    except Exception as error:
        error.add_note(f"seed {program.seed}, in {way}:\n{reproduction(program)}")
        raise


def reproduction(program):
    inputs = [f"# {name}: {program.values[name].dtype} {array.shape}\n" for name, array in program.inputs.items()]
    return "".join(inputs) + program.source
