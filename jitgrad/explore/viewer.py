"""Takes a call. Writes one HTML file that shows its graph, its rewrites and its kernels."""

from __future__ import annotations

import base64
import gzip
import json
import os
from collections.abc import Callable
from itertools import starmap
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from jitgrad.engine import Compiled
from jitgrad.engine.atomic import replacing
from jitgrad.engine.devices import device_named
from jitgrad.explore.contents import Contents
from jitgrad.explore.history import History
from jitgrad.explore.lowering import Lowering
from jitgrad.ir import dtypes
from jitgrad.ops.arguments import require_function
from jitgrad.rewrite import observing
from jitgrad.runtime.recording import recording
from jitgrad.schedule.analysis.census import working_steps
from jitgrad.schedule.plan import HostCall

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("layout.js", "drawing.js", "page.js")
_REHEARSALS = 5  # the first warms the caches, and the median of the rest ignores a disturbed one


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
    require_function("view", function)
    file = Path(path).expanduser()
    if file.is_dir():
        raise IsADirectoryError(f"view: {file} is a folder; `path` must name the HTML file")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"view: there is no folder {file.parent}")
    with observing(History()) as history:
        lowering = Lowering(function, args, kwargs, target)
        lowering.tiles  # noqa: B018 (the tile level's passes run now, while they are watched)
    title = str(getattr(function, "__name__", type(function).__name__))
    page = _page(Contents(lowering).record(title, history.stages, rehearse(lowering)))
    with replacing(file) as output:
        output.write(page.encode())
    return file


def rehearse(lowering: Lowering) -> list[float] | None:
    """The seconds of each kernel of `analysis_of`, on copies of the inputs.

    None if the target does not run here, or if other ranks would have to take part.
    """
    job, device = lowering.job, device_named(lowering.job.target.device)
    if not device.runs(job.target) or any(isinstance(s, HostCall) for s in working_steps(lowering.plan.steps)):
        return None
    executable = Compiled(job, plan=lowering.plan).bind(lowering.sizes)
    values = [(each.read(), param.dtype) for param, each in lowering.inputs.items()]
    inputs = list(starmap(device.storage.from_numpy, values))
    others = list(starmap(device.storage, executable.outputs))
    addresses = [buffer.address for buffer in inputs + others]
    if executable.prepare:
        others.append(device.storage(dtypes.uint8, (executable.prepared_bytes,)))
        executable.prepare(*addresses[: len(inputs)], others[-1].address)
        addresses.append(others[-1].address)
    with recording() as log:
        for _ in range(_REHEARSALS):
            executable.call(*addresses)
            for _, param in job.updates:
                inputs[param].write(values[param][0])
    times = [span.result.seconds for span in log if span.result and span.result.stopwatch.job is job]
    return list(map(float, np.median(times[1:], axis=0)))


def _page(contents: dict[str, Any]) -> str:
    """The contents travel as base64, in which no name can be markup. The page's script only ever makes text of them."""
    packed = gzip.compress(json.dumps(contents, separators=(",", ":")).encode(), compresslevel=6, mtime=0)
    html, style, *scripts = ((_PAGE / name).read_text("utf-8") for name in ("page.html", "page.css", *_SCRIPTS))
    return Template(html).substitute(style=style, script="\n".join(scripts), data=base64.b64encode(packed).decode())
