"""Race jitgrad against PyTorch, torch.compile, JAX, ONNX Runtime and tinygrad on the CPU, or with `--device cuda`
against PyTorch and torch.compile, with and without CUDA graphs.

Each contestant has its own process and all the cores, and waits idle while another runs. Answers are compared first.
A time is the lower quartile of many short batches, taken in turns. The floor is the larger of a row's operations over
the measured FMA peak and its bytes over the measured bandwidth; an algorithm with fewer operations can beat it.
`pip install ".[bench]"` installs the peers; tinygrad also needs clang.
"""

import argparse
import compileall
import os
import textwrap
from datetime import date
from functools import partial
from importlib.metadata import version
from pathlib import Path

import jitgrad
from benchmarks import report, worker
from benchmarks.contestants import CONTESTANTS, DEVICES, PEERS, US
from benchmarks.floor import Card, Machine
from benchmarks.race import best_in_fresh_processes, race
from benchmarks.results import Entry, Results
from benchmarks.worker import Job
from benchmarks.workloads import GROUP_OF, GROUPS, MODES, SIZES, draw_case, in_forms, rows_on, select
from jitgrad.cpu.targets import host_target
from jitgrad.engine.devices import device_named
from jitgrad.errors import DeviceError

DEFAULT_PEERS = [peer for peer in PEERS if peer != "tinygrad"]
FIRST_CALL_ROWS = ["bias_gelu", "resnet18", "transformer_step"]
COLD_AND_WARM = ["{}, cold", "{}, next process"]
COMPILERS = (US, "torch.compile", "jax", "tinygrad")


def make_parser() -> argparse.ArgumentParser:
    groups = (f"{name}: {' '.join(workload.__name__ for workload in group)}" for name, group in GROUPS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="rows:\n"
        + "\n".join(textwrap.fill(g, 100, initial_indent="  ", subsequent_indent="    ") for g in groups),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", help="workloads or groups (default: all but the programs)")
    add("--sizes", nargs="+", choices=SIZES, default=["usual"], help="of the programs: 0.01, 1 and 10 times the work")
    add("--modes", nargs="+", choices=MODES, default=["jit"], help="how the programs are run")
    add("--device", choices=DEVICES, default="cpu", help="a GPU has the group cuda, and the programs")
    add("--peers", metavar="A,B", help=f"all, none, or some of {','.join(PEERS)} (default: all but tinygrad)")
    add("--seed", type=int, help="fixes the sizes and the data (default: 0)")
    add("--threads", type=int, help="hold every contestant to so many cores (Linux)")
    add("--each-peer", action="store_true", help="give every peer a column")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--json", type=Path, metavar="FILE", help="save the race")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--reuse", type=Path, metavar="FILE", help="time only jitgrad, against the peers of a saved race")
    add("--first-call", action="store_true", help="time the import and the first call, in fresh processes")
    add("--memory", action="store_true", help="measure the training rows' peak memory beyond imports (Linux)")
    return parser


def settle_options(options: argparse.Namespace) -> None:
    """Check the options, and replace each with what it stands for."""
    if options.json and (options.first_call or options.memory):
        raise ValueError("--json saves a race, so it does not go with --first-call or --memory")
    if options.json and not options.json.parent.is_dir():
        raise ValueError(f"--json: there is no folder {options.json.parent}")
    options.saved = options.reuse and Results.read(options.reuse)
    if options.saved:
        if (options.peers, options.seed, options.threads) != (None, None, None):
            raise ValueError("--reuse takes the peers, the seed and the threads from its file")
        options.peers, options.seed, options.threads = "none", options.saved.seed, options.saved.threads

    default_rows = FIRST_CALL_ROWS if options.first_call else ["training"] if options.memory else []
    possible = rows_on(options.device)
    chosen = select(options.rows or default_rows or possible)
    programs = [name for name in chosen if GROUP_OF[name] == "programs"]
    for row in (rows := [name for name in chosen if name not in programs]):
        if row not in possible:
            raise ValueError(f"{row} is not a row for --device {options.device}")
    options.rows = rows + in_forms(programs, options.sizes, options.modes, options.device)
    device_named(options.device).target()  # says why, if there is no such device
    options.seed = options.seed or 0
    if options.seed < 0:
        raise ValueError("--seed must be 0 or more")
    cores = host_target().cores
    options.threads = cores if options.threads is None else options.threads
    if not 1 <= options.threads <= cores:
        raise ValueError(f"--threads must be from 1 to {cores} here")
    if options.threads < cores:  # JAX has no setting for its threads, but every contestant inherits this
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    options.contestants = [US, *installed_peers(options.peers, options.device)]
    options.reused = saved_entries(options.saved, options.rows) if options.saved else {}


def installed_peers(choice: str | None, device: str) -> list[str]:
    lists = {None: DEFAULT_PEERS, "all": PEERS, "none": []}
    chosen = [p for p in lists[choice] if device in CONTESTANTS[p].devices] if choice in lists else choice.split(",")
    for peer in chosen:
        if peer not in PEERS:
            raise ValueError(f"no peer is called {peer!r}; there are {', '.join(PEERS)}")
        if device not in CONTESTANTS[peer].devices:
            raise ValueError(f"{peer} does not race on --device {device}")
        if missing := CONTESTANTS[peer].missing:
            print(f"Skipping {peer}: it needs {', '.join(missing)}. `pip install '.[bench]'` installs every peer.")
    return [peer for peer in PEERS if peer in chosen and not CONTESTANTS[peer].missing]


def saved_entries(saved: Results, workloads: list[str]) -> dict[str, dict[str, Entry]]:
    rows = [row for row in saved.rows if row.workload in workloads]
    for row in rows:
        if row.sizes != draw_case(row.workload, saved.seed).sizes:
            raise ValueError(f"--reuse: {row.workload} has changed since that race")
    return {row.workload: {name: entry for name, entry in row.entries.items() if name != US} for row in rows}


def show_race(options: argparse.Namespace) -> bool:
    saved, machine = options.saved, (Machine if options.device == "cpu" else Card)(options.threads)
    packages = (CONTESTANTS[name].packages[0] for name in options.contestants)
    versions = (saved.versions if saved else {}) | {package: version(package) for package in packages}
    reused = saved and (saved.reused or f"{options.reuse} ({saved.machine}, {saved.date})")
    results = Results(
        machine.name, str(date.today()), options.seed, options.threads, machine.peak, versions, reused, []
    )
    present = {*options.contestants, *(name for entries in options.reused.values() for name in entries)}
    shown = [peer for peer in PEERS if peer in present and (options.each_peer or peer == "tinygrad")]
    table = report.race_table(shown, options.markdown)
    print(*report.heading(results), table.head(), sep="\n", flush=True)
    for row in race(options.rows, options.contestants, options.seed, machine, options.reused):
        results.rows.append(row)
        print(table.line(report.race_cells(row, shown)), flush=True)
        if options.json:
            results.save(options.json)
    print(*report.summary(results.rows, shown, options.markdown), "", *report.notes(results.rows), sep="\n")
    return all(row.seconds(US) for row in results.rows)


def show_fresh_processes(options: argparse.Namespace) -> bool:
    """The table of `--first-call` or of `--memory`."""
    if options.first_call:
        names = [name for name in options.contestants if name in COMPILERS]
        title, requests = "First call, seconds", {worker.first_call_seconds: COLD_AND_WARM}
    else:
        names = [name for name in options.contestants if "training" in CONTESTANTS[name].kinds]
        private = partial(worker.peak_megabytes, private=True)
        title, requests = (
            "Peak MB beyond imports",
            {worker.peak_megabytes: COLD_AND_WARM, private: ["{}, cold, private"]},
        )
    table = report.Table({title: "<33"} | report.columns_for(names), options.markdown)
    faults: dict[str, dict[str, str]] = {name: {} for name in names}

    def show(captions: list[str], columns: list[list[float | str]]) -> None:
        for caption, *figures in zip(captions, *columns, strict=True):
            for name, figure in zip(names, figures, strict=True):
                if isinstance(figure, str):
                    faults[name][caption] = figure
            cells = ["FAILED" if isinstance(figure, str) else report.figure(figure) for figure in figures]
            print(table.line([caption, *cells]), flush=True)

    print(table.head())
    # pip has done this for the peers. A checkout may have no bytecode, which more than doubles the import's time.
    compileall.compile_dir(jitgrad.__path__[0], quiet=2)
    if options.first_call:
        show(["import, on top of NumPy"], [best_in_fresh_processes(n, 1, worker.import_seconds, n) for n in names])
    for workload in options.rows:
        jobs = [Job(name, workload, options.seed, options.threads) for name in names]
        for request, captions in requests.items():
            columns = [best_in_fresh_processes(job.contestant, len(captions), request, job) for job in jobs]
            show([caption.format(workload) for caption in captions], columns)
    print("", *(f"- {row}: {name}: {fault}" for name in names for row, fault in faults[name].items()), sep="\n")
    return not faults[US]


def main() -> int:
    """The exit status is 1 if jitgrad failed or was wrong in any row."""
    parser = make_parser()
    options = parser.parse_args()
    try:
        settle_options(options)
    except (ValueError, OSError, DeviceError) as error:
        parser.error(str(error))
    show = show_fresh_processes if options.first_call or options.memory else show_race
    return 0 if show(options) else 1


if __name__ == "__main__":
    raise SystemExit(main())
