"""Takes a function's code. Gives the names that it can read state through, and says whose code it is."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any


class Author(Enum):
    USER = auto()
    JITGRAD = auto()
    """Built on Tensor as a user's code is. Its objects are followed, but its classes and globals do not change."""
    LIBRARY = auto()
    """Never looked into."""


_OWN_CORE = {"ir", "rewrite", "ops", "autodiff", "cpu", "engine", "tensor", "settings", "errors", "explore", "onnx", ""}


def author_of(name: str, namespace: Mapping[str, Any]) -> Author:
    """Who wrote the module with these globals. An installed package is a user's if it uses jitgrad."""
    package, _, rest = name.partition(".")
    if package == "jitgrad":
        return Author.LIBRARY if rest.partition(".")[0] in _OWN_CORE else Author.JITGRAD
    file = namespace.get("__file__") or ""
    if package in sys.stdlib_module_names and (not file or file.startswith(sys.base_prefix)):
        return Author.LIBRARY
    if "site-packages" not in file and "dist-packages" not in file:
        return Author.USER
    return Author.USER if any(map(_is_from_jitgrad, list(namespace.values()))) else Author.LIBRARY


def author_of_class(cls: type) -> Author:
    name = str(cls.__module__)
    return author_of(name, vars(sys.modules[name]) if name in sys.modules else {})


def _is_from_jitgrad(value: object) -> bool:
    kind = type(value)
    home = vars(value).get("__name__") if kind is ModuleType else value.__module__ if kind is type else None
    return isinstance(home, str) and home.partition(".")[0] == "jitgrad"


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin may have no signature
        return []


def positional_names(function: Callable[..., Any]) -> list[str]:
    return [each.name for each in parameters_of(function) if each.kind <= each.POSITIONAL_OR_KEYWORD]


@dataclass
class Usage:
    globals: set[str] = field(default_factory=set)
    stored_globals: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    """Attributes, and strings that may name attributes or keys."""
    appended: set[str] = field(default_factory=set)
    """The names of any kind that stand before `.append` or `.extend`."""
    read: set[str] = field(default_factory=set)
    """The names of any kind that are loaded for something else."""
    imports: set[str] = field(default_factory=set)
    reflective: bool = False
    """Whether it may reach attributes by names that it computes."""


_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "DELETE_ATTR"}
_BY_NAME = {"getattr", "setattr", "hasattr", "delattr"}
_WHOLESALE = {"vars", "__dict__", "attrgetter", "asdict", "astuple", "deepcopy"}
_PADDING = {"EXTENDED_ARG", "BINARY_SUBSCR", "CACHE"}


@lru_cache(maxsize=4096)
def usage_of(function_code: CodeType) -> Usage:
    """What the code and the functions defined in it use. The result is shared: do not change it."""
    usage = Usage()
    codes = [function_code]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
        for place, step in enumerate(steps):
            _note(usage, step, steps[place + 1 : place + 4], code.co_name == "__init__")
    return usage


def _note(usage: Usage, step: dis.Instruction, following: list[dis.Instruction], constructing: bool) -> None:
    operation, name = step.opname, step.argval
    if operation == "LOAD_CONST" and isinstance(name, (tuple, frozenset)):
        strings = {each for each in name if isinstance(each, str)}
        usage.words |= strings
        usage.read |= strings
    if not isinstance(name, str):
        return
    if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
        usage.globals.add(name)
    elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
        usage.stored_globals.add(name)
    elif operation == "IMPORT_NAME":
        usage.imports.add(name)
    elif operation in _ATTRIBUTES or operation == "LOAD_CONST" or (operation == "STORE_ATTR" and not constructing):
        usage.words.add(name)
    if operation in _LOADS or operation == "LOAD_CONST":
        appends = following and following[0].opname in _ATTRIBUTES and following[0].argval in ("append", "extend")
        (usage.appended if appends else usage.read).add(name)
    if operation in _LOADS and (name in _WHOLESALE or (name in _BY_NAME and not _names_constant(following))):
        usage.reflective = True


def _names_constant(following: list[dis.Instruction]) -> bool:
    """Whether a call such as `getattr(x, "name")` follows, and not `getattr(x, "layer" + number)`."""
    return (
        len(following) == 3
        and following[1].opname == "LOAD_CONST"
        and following[2].opname in ("LOAD_CONST", "PRECALL", "CALL")
    )
