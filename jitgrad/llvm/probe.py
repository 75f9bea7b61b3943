"""Takes a target. Says whether LLVM can make code for it, by asking in another process, which LLVM may end."""

from __future__ import annotations

import subprocess
import sys

from jitgrad.ir.target import Target

_PROBE = """
import sys
from llvmlite import binding

triple, cpu, features, text = sys.argv[1:]
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.Target.from_triple(triple).create_target_machine(cpu, features).emit_object(binding.parse_assembly(text))
"""
_SAMPLE = """
define <4 x float> @sample(<4 x float> %a, double %b, ptr %out) {
  %square = fmul double %b, %b
  store double %square, ptr %out
  %sum = fadd <4 x float> %a, %a
  ret <4 x float> %sum
}
"""


def complaint_about(target: Target) -> str | None:
    """The first line of LLVM's objection to the triple, the processor or a feature. None if it has none."""
    features = ",".join(f"+{name}" for name in sorted(target.features))
    command = [sys.executable, "-P", "-W", "ignore", "-c", _PROBE, target.triple, target.cpu, features, _SAMPLE]
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    lines = answer.stderr.strip().splitlines()
    if objections := [line for line in lines if "not a recognized" in line or "error" in line.lower()]:
        return objections[0].partition(" (ignoring")[0]
    return f"it ended with status {answer.returncode}" if answer.returncode else None
