"""Index checks that the host does not wait for.

A check is a kernel of one thread. When it fails it sets the call's guard, which makes every later kernel of the call
return at once, and writes its number to the host's memory, where the next wait for the card finds it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgrad.gpu.driver import Driver, on_card
from jitgrad.gpu.library import builtin_kernel
from jitgrad.ir.target import Target
from jitgrad.llvm.frames import wait_for_earlier_kernels
from jitgrad.runtime.lifetime import immortal
from jitgrad.runtime.program import Launch, Operand, Require

_SYMBOL = "require"
_FLAG_TEST = """
  %first = icmp eq ptr addrspace(1) %earlier, null
  br i1 %first, label %test, label %later
later:
  %before = load i32, ptr addrspace(1) %earlier, align 4
  %fine = icmp eq i32 %before, 0
  br i1 %fine, label %test, label %done
test:
  %byte = load i8, ptr addrspace(1) %flag, align 1
  %false = icmp eq i8 %byte, 0"""
_TEXT = """
define ptx_kernel void @{symbol}(
    ptr addrspace(1) %earlier, ptr addrspace(1) %flag, ptr addrspace(1) %guard, ptr addrspace(1) %report, i64 %number
) {{
  {test}
  %word = zext i1 %false to i32
  store i32 %word, ptr addrspace(1) %guard, align 4
  br i1 %false, label %fail, label %done
fail:
  %reported = load volatile i64, ptr addrspace(1) %report, align 8
  %unreported = icmp eq i64 %reported, 0
  br i1 %unreported, label %tell, label %done
tell:
  store volatile i64 %number, ptr addrspace(1) %report, align 8
  br label %done
done:
  ret void
}}
"""


@dataclass(frozen=True)
class _Checker:
    """`report` is pinned memory that the card writes to. Numbers start from 1."""

    kernel: Any
    report: NDArray[np.int64]
    numbers: dict[str, int] = field(default_factory=dict)


_checkers: list[_Checker] = []
"""One, once any program has a check."""


def flag_test(target: Target) -> str:
    """The start of a kernel that sets a guard: `%false` of `%flag`, or a jump to `%done` if `%earlier` is set."""
    return "\n".join(wait_for_earlier_kernels(target)) + _FLAG_TEST


def kernel_text(target: Target) -> str:
    return _TEXT.format(symbol=_SYMBOL, test=flag_test(target))


@on_card
def launch_check(card: Driver, step: Require, guard: Operand) -> Launch:
    if not _checkers:
        kernel = builtin_kernel(kernel_text(card.target), _SYMBOL)
        report = card.pycuda.pagelocked_zeros(1, np.int64, mem_flags=card.pycuda.host_alloc_flags.DEVICEMAP)
        _checkers.append(immortal(_Checker(kernel, report)))
    (checker,) = _checkers
    number = checker.numbers.setdefault(step.message, len(checker.numbers) + 1)
    # With unified addressing, pinned memory has one address for the host and the card.
    operands = (step.flag, guard, Operand("literal", checker.report.ctypes.data), Operand("literal", number))
    return Launch(checker.kernel, operands, 1)


def raise_failed_check() -> None:
    """Raise, once, for the first check that has failed since the last time. The card must have no queued work."""
    for checker in _checkers:
        if number := int(checker.report[0]):
            checker.report[0] = 0
            raise IndexError(list(checker.numbers)[number - 1])
