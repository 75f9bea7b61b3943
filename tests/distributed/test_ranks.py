"""Real jobs on this host. Starting one is slow, so each runs many of the checks in `checks.py`."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import jitgrad as jg
from tests.distributed.launching import ROOT, SECONDS, ending, output_of, start

pytestmark = pytest.mark.cpu_only

EVERY_CHECK = """values every_dtype whatever_each_rank_reads gradients gradients_that_one_rank_reads transforms
    changing_sizes disagreements training state_and_streams children cores"""


@pytest.mark.parametrize(
    ("ranks", "on_gpu", "names"),
    [
        (2, False, EVERY_CHECK),
        (4, False, "values whatever_each_rank_reads gradients disagreements state_and_streams cores"),
        (2, True, "values whatever_each_rank_reads gradients_that_one_rank_reads transforms disagreements training"),
    ],
    ids=["two", "four", "gpu"],
)
def test_checks(ranks, on_gpu, names, tmp_path, request):
    device = "cpu" if not on_gpu else "cuda" if request.config.getoption("device") == "cuda" else "simulated"
    output = output_of(ranks, "-m", "tests.distributed.checks", device, tmp_path, *names.split())
    assert all(f"{name} holds on rank {rank}" in output for name in names.split() for rank in range(ranks)), output


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("raise ValueError('bad batch')", ["ValueError: bad batch", "rank 1 of 2 raised ValueError"]),
        ("sys.exit()", ["rank 0 is at all_reduce", "rank 1 is at the end of its program"]),
        ("x = x[:2]", ["on float32 of shape (3,)", "on float32 of shape (2,)"]),
    ],
    ids=["raises", "exits", "shape"],
)
def test_one_ranks_fault_ends_the_job(fault, messages):
    program = f"""
import os, sys, jitgrad as jg, jitgrad.distributed
x = jg.ones(3)
if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":  # before any call of ours
    {fault}
jg.distributed.all_reduce(x)
print("went" + " on")
"""
    status, output = ending(start(2, "-c", program))
    assert status != 0 and "went on" not in output
    assert all(message in output for message in messages), output


def test_a_killed_rank_ends_the_job_and_leaves_the_checkpoint_whole(tmp_path):
    program = """
import itertools, os, sys, numpy as np, jitgrad as jg
for step in itertools.count():
    jg.distributed.save(sys.argv[1], {"step": step, "weights": np.full(1 << 20, step)})
    if step == 3 and jg.distributed.rank() == 1:
        print(os.getpid(), flush=True)
"""
    job = start(2, "-c", program, tmp_path / "saved")
    while not (line := job.stdout.readline()).strip().isdecimal():
        assert line, "the job ended early"
    os.kill(int(line), signal.SIGKILL)
    status, output = ending(job)
    assert status != 0 and re.search("signal 9|killed", output, re.IGNORECASE), output
    saved = jg.load(tmp_path / "saved")
    assert saved["step"] >= 3 and (saved["weights"].numpy() == saved["step"]).all()


def test_the_example_follows_one_process_and_resumes(tmp_path):
    letters = np.random.default_rng(0).choice(["the ", "quick ", "brown ", "fox ", "jumps\n"], 500)
    (tmp_path / "text").write_text("".join(letters))
    command = [ROOT / "examples" / "train_gpt.py", tmp_path / "text", "--batch", "4", "--every", "1", "--sample", "0"]
    alone = subprocess.run([sys.executable, *command, "--steps", "20"], capture_output=True, text=True, timeout=SECONDS)
    halves = [output_of(2, *command, "--steps", steps, "--checkpoint", tmp_path / "saved") for steps in (10, 20)]
    expected, found = (re.findall(r"step (\d+): loss (\S+)", text) for text in (alone.stdout, "".join(halves)))
    assert len(expected) == 20, alone.stderr
    np.testing.assert_allclose(np.array(found, float), np.array(expected, float), rtol=0, atol=1e-4)
