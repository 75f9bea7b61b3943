"""The differential fuzzer: `python -m tests.fuzz --programs N --seed S` checks the programs S to S + N - 1."""

import argparse
import sys
import traceback

import jitgrad as jg
from tests.fuzz.compare import WAYS, check, program_of

PROGRESS = 250


def fault_of(program, ways):
    try:
        check(program, ways)
    except Exception as error:
        return error


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    ways = [way for way in WAYS if arguments.device == "cpu" or way != "schedules"]
    faults = 0
    with jg.options(device=arguments.device, cache_dir="off"):
        for done, seed in enumerate(range(arguments.seed, arguments.seed + arguments.programs), 1):
            if fault := fault_of(program := program_of(seed), ways):
                shorter = (fault_of(program_of(seed, length), ways) for length in range(1, len(program.lines)))
                traceback.print_exception(
                    next(filter(None, shorter), fault),
                    limit=0 if isinstance(fault, AssertionError) else -3,
                    file=sys.stdout,
                )
                faults += 1
            if done % PROGRESS == 0 or done == arguments.programs:
                print(f"{done} programs, {faults} faults; the next seed is {seed + 1}", flush=True)
    return bool(faults)


sys.exit(main())
