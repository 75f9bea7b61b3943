"""Takes the frame of a user's line. Tells from its bytecode whether the line cannot do what it seems to."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dis import opname
from types import FrameType
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

UNNAMED = 2 if sys.version_info < (3, 14) else -1
"""The references to an argument that nothing else holds: the parameter's, and that of counting. From Python 3.14 on a
call may borrow a variable's reference, so that no count tells."""


def calls_attribute(frame: FrameType) -> bool:
    """Whether the frame is reading an attribute in order to call it."""
    name, argument = opname[frame.f_code.co_code[frame.f_lasti]], frame.f_code.co_code[frame.f_lasti + 1]
    return name == "LOAD_METHOD" or (sys.version_info >= (3, 12) and name == "LOAD_ATTR" and argument % 2 == 1)


def refuse_lost_write(name: str, references: int) -> None:
    """Raise if the caller's caller has written to a tensor of so many references, which nothing can then read."""
    frame = sys._getframe(1).f_back
    if frame is None:
        return
    code, place = frame.f_code.co_code, frame.f_lasti
    following = opname[next(filter(None, code[place + 2 :: 2]), 0)]  # zeros are the room for an instruction's cache
    stores = opname[code[place]] in ("STORE_SUBSCR", "STORE_SLICE")  # these keep a reference; a call hands it over
    if references == UNNAMED + stores and (stores or following == "POP_TOP"):
        raise ValueError(
            f"{name}: this writes to a temporary tensor, and would be lost: x[i], x.T and x.data are values, not "
            "views. Write to x itself, as in x[i, j] = value or x.assign(value), under no_grad if x is a parameter"
        )


def in_place(function: _Function) -> _Function:
    """Makes a function that writes to its first argument refuse a write that would be lost."""

    @functools.wraps(function)
    def checked(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        references = sys.getrefcount(tensor)
        result = function(tensor, *args, **kwargs)
        if references == UNNAMED:
            refuse_lost_write(function.__name__, references)
        return result

    return cast(_Function, checked)
