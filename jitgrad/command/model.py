"""The subcommands that take an ONNX file: they run it, profile it, or write its page."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from jitgrad import explore
from jitgrad.command import arrays
from jitgrad.explore.tables import printable
from jitgrad.settings import current_options, options
from jitgrad.tensor import Tensor, realize

if TYPE_CHECKING:
    from jitgrad.onnx import Model


@contextmanager
def _loaded(
    given: Namespace, outputs: Iterable[Path | None]
) -> Iterator[tuple[Model, dict[str, Tensor], arrays.Arrays]]:
    """The model, all its inputs, and those that came from files. In the block, its device is the default."""
    for path in filter(None, outputs):
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if path.exists() and path.samefile(given.model):
            raise ValueError(f"cannot write {path}: it is the model")
        sources = (Path(name) for argument in given.input for name in (argument, argument.partition("=")[2]))
        if path.is_file() and any(source.is_file() and path.samefile(source) for source in sources):
            raise ValueError(f"cannot write {path}: it is an input")
    with options(device=given.device or current_options().device) as settings:
        model = import_module("jitgrad.onnx").load(given.model, settings.device)  # the other subcommands do without it
        from_files = arrays.read_inputs(model.inputs, given.input)
        yield model, arrays.complete_inputs(model.inputs, from_files, dict(given.dim), given.seed), from_files


def run(given: Namespace) -> None:
    with _loaded(given, [given.output]) as (model, inputs, from_files):
        if given.output:
            arrays.check_output(given.output, len(model.outputs))
        outputs = model(inputs)
        if given.output:
            arrays.write_outputs(given.output, outputs)
        print(arrays.summary(inputs, from_files, outputs))


def profile(given: Namespace) -> None:
    with _loaded(given, [given.roofline, given.trace]) as (model, inputs, _), explore.profile() as whole:
        with explore.profile() as first:
            realize(*model(inputs).values())
        with explore.profile() as later:
            for _ in range(given.runs):
                realize(*model(inputs).values())
    if given.roofline:
        later.save_roofline(given.roofline)
    if given.trace:
        whole.save_trace(given.trace)
    print(f"the first call, {first.summary()}\n{given.runs} more, {later.table(given.limit)}")


def view(given: Namespace) -> None:
    with _loaded(given, [given.output]) as (model, inputs, _):
        path = explore.view(model, inputs, path=given.output, target=given.target or model.device)
    print(f"wrote {printable(str(path))}")
