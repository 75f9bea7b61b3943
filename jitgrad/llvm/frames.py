"""The function around a kernel's body on each device: its signature, and the values of what it is given."""

from __future__ import annotations

from dataclasses import dataclass

from jitgrad.ir import Ops
from jitgrad.ir.limits import shared_layout
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import TileKernel
from jitgrad.llvm.accesses import SPARE, ZEROS, ZEROS_BYTES
from jitgrad.llvm.values import Scopes, Value

_LEAVE_IF_FAILED = [
    "  %unguarded = icmp eq ptr addrspace(1) %guard, null",
    "  br i1 %unguarded, label %begin, label %check",
    "check:",
    "  %status = load i32, ptr addrspace(1) %guard, align 4",
    "  %sound = icmp eq i32 %status, 0",
    "  br i1 %sound, label %begin, label %leave",
    "leave:",
    "  ret void",
    "begin:",
]


@dataclass(frozen=True)
class Frame:
    head: list[str]
    """The lines ahead of the outermost scope's."""
    shared_bytes: int = 0


def cpu_frame(kernel: TileKernel, symbol: str, scopes: Scopes) -> Frame:
    """`void (ptr arguments, i64 first_task, i64 end_task, ptr scratch)`."""
    code = scopes.code(0)
    code.effect(f"{SPARE} = alloca i64, align 8")
    code.effect(f"{ZEROS} = getelementptr i8, ptr @{symbol}.zeros, i64 0")
    for place, argument in enumerate(kernel.arguments):
        slot = code.value(f"getelementptr i64, ptr %arguments, i64 {place}")
        word = code.value(f"load {'ptr' if argument.op is Ops.MEMORY else 'i64'}, ptr {slot}, align 8")
        scopes.remember(argument, Value([word], ()))
    zeros = f"@{symbol}.zeros = private unnamed_addr constant [{ZEROS_BYTES} x i8] zeroinitializer, align 64"
    head = f"define void @{symbol}(ptr %arguments, i64 %first, i64 %end, ptr noalias align 64 %scratch) nounwind {{"
    return Frame([zeros, head])


def gpu_frame(kernel: TileKernel, symbol: str, scopes: Scopes) -> Frame:
    """`void (ptr guard, arguments..., maps...)`, run by a block for each task.

    It does nothing if `guard` points to other than 0. Addresses are generic pointers, which LLVM traces back.
    """
    code, nodes, parameters = scopes.code(0), kernel.body.toposort(), ["ptr addrspace(1) %guard"]
    for place, argument in enumerate(kernel.arguments):
        name, is_memory = f"%argument{place}", argument.op is Ops.MEMORY
        parameters.append(f"{'ptr addrspace(1) align 16' if is_memory else 'i64'} {name}")
        word = code.value(f"addrspacecast ptr addrspace(1) {name} to ptr") if is_memory else name
        scopes.remember(argument, Value([word], ()))
    for place, view in enumerate(kernel.maps):
        parameters.append(f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %map{place}')
        scopes.remember(view, Value([f"%map{place}"], ()))
    for node in (kernel.task, *(node for node in nodes if node.op is Ops.THREAD)):
        number = code.value(f"call i32 @llvm.nvvm.read.ptx.sreg.{'ctaid' if node is kernel.task else 'tid'}.x()")
        scopes.remember(node, Value([code.value(f"zext nneg i32 {number} to i64")], ()))
    starts, shared_bytes = shared_layout(nodes)
    for memory, start in starts.items():
        base = scopes.once(f"addrspacecast ptr addrspace(3) @{symbol}_shared to ptr", 0)
        scopes.remember(memory, Value([code.value(f"getelementptr i8, ptr {base}, i64 {start}")], ()))
    head = [f"@{symbol}_shared = external addrspace(3) global [0 x i8], align 1024"] * bool(starts)
    sizes = f'"nvvm.reqntid"="{kernel.threads}"' + f' "nvvm.cluster_dim"="{kernel.cluster},1,1"' * (kernel.cluster > 1)
    sizes += f' "nvvm.minctasm"="{kernel.resident}"' * (kernel.resident > 1)
    head += [f"define ptx_kernel void @{symbol}({', '.join(parameters)}) nounwind {sizes} {{"]
    head += wait_for_earlier_kernels(scopes.target)
    return Frame(head + _LEAVE_IF_FAILED, shared_bytes)


def wait_for_earlier_kernels(target: Target) -> list[str]:
    """The first lines of every kernel on a card that starts kernels early."""
    steps = ("wait", "launch_dependents") if target.is_hopper_or_later else ()
    return [f'  call void asm sideeffect "griddepcontrol.{step};", "~{{memory}}"()' for step in steps]
