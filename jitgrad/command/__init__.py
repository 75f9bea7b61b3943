"""The `jitgrad` command. Takes its arguments, runs one subcommand, and gives the exit status."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from jitgrad.command import machine, model
from jitgrad.explore.tables import printable

_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: {printable(message)} (see --help)\n")


def _whole_number(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least} up, not {text!r}")
    return int(text)


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, not {text!r}")
    return name, _whole_number(0, size)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jitgrad", description="Look at this machine and the disk cache, or work on an ONNX file.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="versions, devices and the cache").set_defaults(act=machine.info)
    cache = commands.add_parser("cache", help="the size of the disk cache, or clear it")
    cache.add_argument("action", nargs="?", choices=("size", "clear"), default="size")
    cache.set_defaults(act=machine.cache)

    shared = _Parser(add_help=False)
    add, repeated = shared.add_argument, partial(shared.add_argument, action="append", default=[])
    add("model", type=Path, help="an ONNX file")
    repeated("-i", "--input", metavar="[NAME=]FILE", help=".npy, .npz or .safetensors; other inputs are random")
    repeated("-d", "--dim", type=_dimension, metavar="NAME=SIZE", help="a named dimension of random inputs (1)")
    add("--seed", type=partial(_whole_number, 0), default=0, help="of the random inputs (0)")
    add("--device", help="cpu or cuda (JITGRAD_DEVICE, or cpu)")

    run = commands.add_parser("run", parents=[shared], help="run a model once, and summarise its outputs")
    run.add_argument("-o", "--output", type=Path, metavar="FILE", help="save them as .npy, .npz or .safetensors")
    run.set_defaults(act=model.run)
    profile = commands.add_parser("profile", parents=[shared], help="time a model's compilation and its kernels")
    profile.add_argument("--runs", type=partial(_whole_number, 1), default=10, help="calls after the first (10)")
    profile.add_argument("--limit", type=partial(_whole_number, 0), default=30, help="kernels in the table (30)")
    profile.add_argument("--roofline", type=Path, metavar="FILE.svg", help="save the roofline picture")
    profile.add_argument("--trace", type=Path, metavar="FILE.json", help="save a Chrome trace")
    profile.set_defaults(act=model.profile)
    view = commands.add_parser("view", parents=[shared], help="write a page that shows each step of the compiler")
    view.add_argument("-o", "--output", type=Path, default=Path("jitgrad.html"), metavar="FILE", help="(jitgrad.html)")
    view.add_argument("--target", help="what to compile for, as for inspect_ir (the device)")
    view.set_defaults(act=model.view)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Any failure is one line on standard error."""
    given = _parser().parse_args(arguments)
    try:
        given.act(given)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # the reader has seen enough, and the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except Exception as error:
        print(f"jitgrad: {_in_one_line(error)}", file=sys.stderr)
        return _FAILED
    return 0


def _in_one_line(error: Exception) -> str:
    text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    return printable(" ".join([text or type(error).__name__, *getattr(error, "__notes__", ())]).replace("\n", " "))
