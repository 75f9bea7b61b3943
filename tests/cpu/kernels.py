"""Hand-written kernels for testing the runtime, and ways to run them here or in a fresh process."""

import ctypes
import subprocess
import sys
import textwrap
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from jitgrad.cpu.launch import load_program
from jitgrad.cpu.targets import host_target
from jitgrad.llvm.loader import Library, compile_object
from jitgrad.runtime.program import Launch, Operand, Program

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Each body runs once for each %task, with its first three operands as %a, %b and %c.
_BODIES = {
    # a[task] += 1
    "mark": """
      %cell = getelementptr i64, ptr %a, i64 %task
      %old = atomicrmw add ptr %cell, i64 1 monotonic, align 8""",
    # a[task] = b[c - 1 - task] + 1, so that threads read what others wrote
    "mirror": """
      %count = ptrtoint ptr %c to i64
      %not = xor i64 %task, -1
      %other = add i64 %count, %not
      %from = getelementptr i64, ptr %b, i64 %other
      %old = load i64, ptr %from, align 8
      %new = add i64 %old, 1
      %to = getelementptr i64, ptr %a, i64 %task
      store i64 %new, ptr %to, align 8""",
    # a[0] = b
    "put": "store ptr %b, ptr %a, align 8",
    # a[0] += 1; the byte at b = a[0] >= c
    "count": """
      %old = load i64, ptr %a, align 8
      %new = add i64 %old, 1
      store i64 %new, ptr %a, align 8
      %limit = ptrtoint ptr %c to i64
      %reached = icmp sge i64 %new, %limit
      %byte = zext i1 %reached to i8
      store i8 %byte, ptr %b, align 1""",
    # Fill c bytes at a, and b bytes of scratch.
    "fill": """
      %bytes = ptrtoint ptr %c to i64
      call void @llvm.memset.p0.i64(ptr %a, i8 1, i64 %bytes, i1 false)
      %scratch_bytes = ptrtoint ptr %b to i64
      call void @llvm.memset.p0.i64(ptr %scratch, i8 1, i64 %scratch_bytes, i1 false)""",
    # a[task] = the thread's scratch; b[0] += 1; wait until b[0] >= c
    "meet": """
      %cell = getelementptr ptr, ptr %a, i64 %task
      store ptr %scratch, ptr %cell, align 8
      %old = atomicrmw add ptr %b, i64 1 seq_cst, align 8
      br label %wait
    wait:
      %yielded = call i32 @sched_yield()
      %arrived = load atomic i64, ptr %b seq_cst, align 8
      %needed = ptrtoint ptr %c to i64
      %met = icmp sge i64 %arrived, %needed
      br i1 %met, label %leave, label %wait
    leave:""",
    # As "meet", but only task a waits.
    "straggle": """
      %old = atomicrmw add ptr %b, i64 1 seq_cst, align 8
      %slow = ptrtoint ptr %a to i64
      %waits = icmp eq i64 %task, %slow
      br i1 %waits, label %wait, label %leave
    wait:
      %yielded = call i32 @sched_yield()
      %arrived = load atomic i64, ptr %b seq_cst, align 8
      %needed = ptrtoint ptr %c to i64
      %met = icmp sge i64 %arrived, %needed
      br i1 %met, label %leave, label %wait
    leave:""",
    # a[0] = whether this thread holds the GIL
    "gil": """
      %held = call i32 @PyGILState_Check()
      store i32 %held, ptr %a, align 4""",
    # a[task] /= 2, in float32
    "halve": """
      %cell = getelementptr float, ptr %a, i64 %task
      %old = load float, ptr %cell, align 4
      %new = fmul float %old, 0.5
      store float %new, ptr %cell, align 4""",
}

_KERNEL = """
define void @{name}(ptr %operands, i64 %first, i64 %end, ptr %scratch) nounwind {{
entry:
  %second = getelementptr ptr, ptr %operands, i64 1
  %third = getelementptr ptr, ptr %operands, i64 2
  %a = load ptr, ptr %operands, align 8
  %b = load ptr, ptr %second, align 8
  %c = load ptr, ptr %third, align 8
  br label %body
body:
  %task = phi i64 [%first, %entry], [%next, %latch]
  {body}
  br label %latch
latch:
  %next = add i64 %task, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %body, label %exit
exit:
  ret void
}}
"""


@cache
def _library():
    text = "declare i32 @sched_yield()\ndeclare i32 @PyGILState_Check()\n"
    text += "".join(_KERNEL.format(name=name, body=body) for name, body in _BODIES.items())
    return Library(compile_object(text, host_target()))


def literal(value):
    return Operand("literal", value)


def launch(name, *operands, tasks=1):
    padding = (literal(0),) * (3 - len(operands))
    return Launch(_library().address(name), (*operands, *padding), tasks)


def load(*steps, arguments=1, arena=0, scratch=0, threads=1, work=10**9, owners=()):
    return load_program(Program(steps, arguments, arena, scratch, threads, work, owners))


def words(count=1):
    return np.zeros(count, np.int64)


def meeting(threads, scratch=64):
    """Run one task on each of `threads` threads at once, and give the address of each task's scratch."""
    places = words(threads)
    step = launch("meet", Operand(0), Operand(1), literal(threads), tasks=threads)
    load(step, arguments=2, scratch=scratch, threads=threads)(places, words())
    return places.tolist()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def resident_bytes():
    """Without what malloc holds free, which depends on the tests that ran before."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: None)(0)
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))


_PRELUDE = """
import os, signal, threading, time
import numpy as np
from jitgrad.runtime.program import *
from tests.cpu.kernels import *

def in_child(check):
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


def run_script(script):
    """Run `script` in a new process, which must end well and say nothing on stderr."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", _PRELUDE + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=Path(__file__).parents[2])
    assert (result.returncode, result.stderr) == (0, "")


def on_host(target):
    """`target`'s sizes with this machine's instructions: its schedules, in code that runs here."""
    host = host_target()
    return replace(target, triple=host.triple, cpu=host.cpu, features=host.features)
