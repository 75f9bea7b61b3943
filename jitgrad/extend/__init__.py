"""What a user adds to the compiler: operations, targets and schedules. Passes are in `jitgrad.rewrite`."""

from jitgrad.engine.devices import target_named
from jitgrad.errors import CompilerError, ScheduleError
from jitgrad.extend.nests import LoopNest
from jitgrad.extend.operations import CustomOp, custom_op
from jitgrad.extend.schedules import schedule
from jitgrad.extend.stabilizing import stabilize
from jitgrad.extend.targets import register_target
from jitgrad.ir.target import Target

__all__ = [
    "CompilerError", "CustomOp", "LoopNest", "ScheduleError", "Target", "custom_op", "register_target", "schedule",
    "stabilize", "target_named",
]  # fmt: skip
