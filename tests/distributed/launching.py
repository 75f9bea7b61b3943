"""Starts ranks on this host."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SECONDS = 240


def start(ranks, *arguments, **environment):
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))
    assert mpiexec, "mpi4py is installed, but mpiexec is not"
    inherited = {name: value for name, value in os.environ.items() if name not in ("JITGRAD_THREADS", "JITGRAD_DEVICE")}
    command = [mpiexec, "-n", str(ranks), sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=ROOT, env=inherited | environment, text=True, **pipes)


def ending(job):
    """Its exit status and output. A job that hangs fails the test."""
    try:
        output, _ = job.communicate(timeout=SECONDS)
    except subprocess.TimeoutExpired:
        job.terminate()  # which mpiexec passes on to the ranks
        pytest.fail(f"the job hung after:\n{job.communicate(timeout=SECONDS)[0]}")
    return job.returncode, output


def output_of(ranks, *arguments):
    status, output = ending(start(ranks, *arguments))
    assert status == 0, output
    return output
