"""The text generator beside transformers in float32: `python -m benchmarks.generate [MODEL ...]`.

The example runs as a user runs it, first with an empty compile cache. Both rates leave out the first token, and are
the medians of runs taken in turns.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import hub

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT = "The history of the printing press begins in"
# A child's `ru_maxrss` would count this process's memory too.
EXAMPLE = "import generate; generate.main(); print(open('/proc/self/status').read())"
REPORT = re.compile(r"(.*)\n\n\d+ tokens, the first after (\S+) s: (\S+) tokens/s\n.*VmHWM:\s*(\d+) kB", re.DOTALL)


class Run(NamedTuple):
    text: str
    first_seconds: float
    rate: float
    peak_bytes: int = 0


def ours(name: str, prompt: str, count: int, cache: str) -> Run:
    command = [sys.executable, "-c", EXAMPLE, "--model", name, "--prompt", prompt, "--tokens", str(count)]
    path = os.pathsep.join([str(Path(hub.__file__).parent), *sys.path])
    environment = os.environ | {"JITGRAD_CACHE_DIR": cache, "PYTHONPATH": path}
    found = REPORT.match(subprocess.check_output(command, env=environment, text=True))
    assert found
    return Run(found[1], float(found[2]), float(found[3]), int(found[4]) << 10)


def theirs(model: Any, tokenizer: Any, prompt: str, count: int) -> Run:
    times: list[float] = []  # of the prompt, and then of each token
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    tokens = model.generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=count, do_sample=False, streamer=clock
    )
    text = tokenizer.decode(tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return Run(text, times[1] - times[0], (len(times) - 2) / (times[-1] - times[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    for name in args.models:
        peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
        task = args.prompt, args.tokens
        with tempfile.TemporaryDirectory() as cache:
            turns = [(ours(name, *task, cache), theirs(*peer, *task)) for _ in range(args.turns)]
        (cold, expected), warm = turns[0], turns[-1][0]
        rate, peer_rate = (statistics.median(run.rate for run in runs) for runs in zip(*turns, strict=True))
        weights = hub.model_file(name, "model.safetensors").stat().st_size
        print(f"{name}: the text is {'equal' if cold.text == expected.text else 'DIFFERENT'}")
        print(f"  {rate:.1f} tokens/s, transformers {peer_rate:.1f}: {rate / peer_rate:.2f}x")
        print(f"  first token after {cold.first_seconds:.2f} s, and {warm.first_seconds:.2f} s with the code cached")
        print(f"  peak memory {cold.peak_bytes / 1e6:.0f} MB, for {weights / 1e6:.0f} MB of weights")


if __name__ == "__main__":
    main()
