"""Takes a call. Writes one HTML file that shows its graph, its rewrites and its kernels."""

from __future__ import annotations

import base64
import gzip
import json
import os
from collections.abc import Callable
from pathlib import Path
from string import Template
from typing import Any

from jitgrad.explore.contents import Contents
from jitgrad.explore.history import History
from jitgrad.explore.inspection import Lowering
from jitgrad.explore.profiler import rehearse
from jitgrad.rewrite import observing

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("layout.js", "drawing.js", "page.js")


def view(
    function: Callable[..., Any],
    /,
    *args: Any,
    path: str | os.PathLike[str] = "jitgrad.html",
    target: str | None = None,
    **kwargs: Any,
) -> Path:
    """Write a page about `function(*args, **kwargs)` to `path`, and give that path. It needs only a browser.

    The page has the graph, each rewrite, and each kernel's loop nest, code and time. The kernels are timed on copies
    of the inputs, so no tensor and no random state changes. `target` is as for `inspect_ir`.
    """
    if not callable(function):
        raise TypeError(f"view: expected a function, got {type(function).__name__}")
    file = Path(path).expanduser()
    if file.is_dir():
        raise IsADirectoryError(f"view: {file} is a folder; `path` must name the HTML file")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"view: there is no folder {file.parent}")
    with observing(History()) as history:
        lowering = Lowering(function, args, kwargs, target)
        lowering.tiles  # noqa: B018 (the tile level's passes run now, while they are watched)
    title = str(getattr(function, "__name__", type(function).__name__))
    file.write_text(_page(Contents(lowering).record(title, history.stages, rehearse(lowering))), encoding="utf-8")
    return file


def _page(contents: dict[str, Any]) -> str:
    """The contents travel as base64, in which no name can be markup. The page's script only ever makes text of them."""
    packed = gzip.compress(json.dumps(contents, separators=(",", ":")).encode(), compresslevel=6, mtime=0)
    html, style, *scripts = ((_PAGE / name).read_text("utf-8") for name in ("page.html", "page.css", *_SCRIPTS))
    return Template(html).substitute(style=style, script="\n".join(scripts), data=base64.b64encode(packed).decode())
