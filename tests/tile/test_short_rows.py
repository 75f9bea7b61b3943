"""Rows of a few elements, with the vectors across them, move through transposes in registers."""

import numpy as np
import pytest

import jitgrad as jg


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "bool"])
@pytest.mark.parametrize("length", [3, 5, 7])
def test_short_rows_are_read_and_written_in_order(length, dtype):
    def program(table, column):
        return table[:, 1 : 1 + length].max(axis=1), jg.concat([table, jg.maximum(column, table[:1, :length])], axis=1)

    table, column = (np.random.default_rng(0).integers(0, 3, (75, n)).astype(dtype) for n in (9, 1))
    greatest, joined = jg.jit(program)(jg.asarray(table), jg.asarray(column))
    np.testing.assert_array_equal(greatest.numpy(), table[:, 1 : 1 + length].max(axis=1))
    np.testing.assert_array_equal(joined.numpy(), np.hstack([table, np.maximum(column, table[:1, :length])]))


@pytest.mark.cpu_only
def test_they_need_no_gather_or_scatter():
    programs = {6: lambda x: x.sum(axis=1), 7: lambda x: x.softmax(1), 1: lambda x: (x * jg.arange(5)).tanh()}
    for length, program in programs.items():
        code = str(jg.inspect_ir(program, jg.ones((999, length)), level="llvm"))
        assert "masked.gather" not in code and "masked.scatter" not in code
