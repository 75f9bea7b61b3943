"""Between a nested state, such as an optimizer's, and what a safetensors file holds: named tensors and strings.

The outline is JSON. A list, string, number, boolean or null stands for itself. `{"tensor": name}`, `{"tuple": items}`
and `{"dict": [[key, value], ...]}` stand for the rest.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitgrad.files.header import METADATA, parse_json

OUTLINE = "jitgrad.outline"
"""The key of the metadata that holds `[VERSION, outline]`. A plain dict of tensors has none."""
VERSION = 1
MAX_DEPTH = 64

_PLAIN = (bool, int, float, str, type(None))


def flatten(state: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors and arrays under their paths, joined by dots, and the metadata that says how to nest them again."""
    if not isinstance(state, Mapping):
        raise TypeError(f"save: expected a dict of tensors by name, got {type(state).__name__}{_advice(state)}")
    tensors: dict[str, Any] = {}
    whole = _outline(state, (), tensors)
    is_flat = whole == {"dict": [[name, {"tensor": name}] for name in tensors]}
    return tensors, {} if is_flat else {OUTLINE: json.dumps([VERSION, whole], separators=(",", ":"))}


def _outline(value: Any, path: tuple[Any, ...], tensors: dict[str, Any]) -> Any:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"save: {path[0]!r} holds itself, or is nested more than {MAX_DEPTH} deep")
    if isinstance(value := _python_value(value), _PLAIN):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[_key(key), _outline(item, (*path, key), tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_outline(item, (*path, number), tensors) for number, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    name = ".".join(map(str, path))
    if not hasattr(value, "__array__"):
        raise TypeError(f"save: {name!r} is a {type(value).__name__}{_advice(value)}")
    if name in tensors or name == METADATA:
        raise ValueError(f"save: the name {name!r} is taken")
    tensors[name] = value
    return {"tensor": name}


def _python_value(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _key(key: Any) -> Any:
    if not isinstance(key := _python_value(key), _PLAIN):
        raise TypeError(f"save: a key must be a string or a number, not a {type(key).__name__}")
    return key


def _advice(value: Any) -> str:
    if hasattr(value, "state_dict"):
        return "; save its state_dict()"
    return "; a file holds tensors, arrays, numbers, strings and None, in dicts, lists and tuples"


def nest(tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> dict[Any, Any]:
    """The inverse of `flatten`. A ValueError says what is wrong with the file."""
    unused = dict(tensors)
    if OUTLINE not in metadata:
        return unused
    match parse_json(metadata[OUTLINE], "its outline"):
        case [int(version), _] if version > VERSION:
            raise ValueError(f"a newer jitgrad wrote it, with version {version} of the outline")
        case [int(), {"dict": pairs}]:
            state: dict[Any, Any] = _value_of({"dict": pairs}, 0, unused)
        case _:
            raise ValueError("its outline is damaged")
    if unused:
        raise ValueError(f"its outline has no place for tensor {next(iter(unused))!r}")
    return state


def _value_of(outline: Any, depth: int, unused: dict[str, Any]) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"its outline is nested more than {MAX_DEPTH} deep")
    match outline:
        case {"tensor": str(name)}:
            if name not in unused:
                raise ValueError(f"its outline names a tensor {name!r} that it lacks")
            return unused.pop(name)
        case {"dict": list(pairs)} if all(map(_is_pair, pairs)):
            return {key: _value_of(item, depth + 1, unused) for key, item in pairs}
        case {"tuple": list(items)}:
            return tuple(_value_of(items, depth, unused))
        case list():
            return [_value_of(item, depth + 1, unused) for item in outline]
        case dict():
            raise ValueError("its outline is damaged")
    return outline


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], _PLAIN)
