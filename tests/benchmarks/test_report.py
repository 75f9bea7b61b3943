import numpy as np
import pytest

from benchmarks import report
from benchmarks.answers import losses_agree, results_agree, sketch
from benchmarks.results import Entry, Results, Row, judge, mean_ratio


def row(group, **microseconds):
    entries = {name: Entry([1.0], time * 1e-6) for name, time in microseconds.items()}
    return Row(group, "work", "3x5", 0.5e-6, entries)


WRONG = Row("conv", "work", "3x5", 0.5e-6, {"jitgrad": Entry([2.0], fault="its answer"), "jax": Entry([1.0], 1e-3)})
ROWS = [row("fused", jitgrad=1, pytorch=3, jax=2, tinygrad=40), row("fused", jitgrad=1, jax=8)]
ROWS += [row("conv", jitgrad=4000, pytorch=2000, tinygrad=40_000), WRONG]


def test_a_row_shows_the_best_peer_over_us():
    cells = ["fused", "work", "1.00", "jax", "2.00", "2.00x", "40.0", "0.50", "3x5"]
    assert report.race_cells(ROWS[0], ["tinygrad"]) == cells
    assert report.race_cells(ROWS[2], [])[2:6] == ["4,000", "pytorch", "2,000", "0.50x"]
    assert report.race_cells(WRONG, [])[2:6] == ["WRONG", "jax", "1,000", "-"]


def test_means_are_geometric_and_leave_out_wrong_rows():
    assert mean_ratio(ROWS) == (pytest.approx(2), 3)
    assert mean_ratio([WRONG]) == (None, 0)
    lines = list(report.summary(ROWS, ["tinygrad"], markdown=True))[1:]
    assert [[cell.strip() for cell in line.strip("|").split("|")] for line in lines] == [
        ["fused", "2 of 2", "4.00x", "40.0x"],
        ["conv", "1 of 2", "0.50x", "10.0x"],
        ["all", "3 of 4", "2.00x", "20.0x"],
    ]


def test_a_peer_that_disagrees_cannot_be_the_best():
    entries = {"jitgrad": Entry([1.0], 1.0), "jax": Entry([1.1], 2.0), "pytorch": Entry([1.0], 3.0)}
    judged = Row("fused", "work", "", 0, judge(entries, training=False))
    assert (judged.best_peer, judged.ratio()) == ("pytorch", 3)
    assert list(report.notes([judged])) == ["- work: jax does not count: its answer is not pytorch's"]


def test_a_row_without_a_peer_is_called_unchecked():
    assert "No peer checked" in next(report.notes([row("fused", jitgrad=1)]))


def test_sketches_allow_rounding_and_catch_one_wrong_value():
    values = np.random.default_rng(0).uniform(-1, 1, (301, 299)).astype(np.float32)
    reference = sketch([values])
    assert results_agree(sketch([np.asfortranarray(values) * np.float32(1 + 1e-6)]), reference)
    assert not results_agree(sketch([values[::-1]]), reference)
    for wrong in (values[-1, -1] + 1, np.nan):
        values[-1, -1] = wrong
        assert not results_agree(sketch([values]), reference)


def test_a_loss_must_fall_as_the_reference_does():
    reference = [2.3, 2.1, 1.9]
    assert losses_agree([2.3, 2.1001, 1.8999], reference)
    assert not losses_agree([2.3, 2.2, 2.1], reference)
    assert not losses_agree([2.3, 2.3, 2.3], [2.3, 2.3, 2.3])


def test_results_survive_saving(tmp_path):
    results = Results("machine", "2000-01-01", 5, 2, 1e11, {"jitgrad": "1"}, None, ROWS)
    results.save(tmp_path / "race.json")
    assert Results.read(tmp_path / "race.json") == results
