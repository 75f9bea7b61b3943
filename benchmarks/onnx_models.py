"""Pretrained ONNX models beside ONNX Runtime: `python -m benchmarks.onnx_models FOLDER [MODEL ...]`.

The first run downloads the models, and exports them into the folder with their batch and length as named axes.
"""

import argparse
import shutil
import statistics
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import torch
import transformers

import jitgrad.onnx
from jitgrad.engine.kernels import statistics as compiler

ROUNDS = 3
"""The runtimes take turns, so that a slow spell of the machine falls on both."""
SECONDS = 0.3
PAUSE = 0.1
"""Long enough for the idle threads of the other runtime to stop spinning."""
SHORTEST, LONGEST = 5, 256
EXPORTERS = ("script", "dynamo")
COLUMNS = (
    "Model",
    "Inputs",
    "jitgrad, ms",
    "ONNX Runtime, ms",
    "Ratio",
    "Ratio at new sizes",
    "Largest difference",
    "Load and first call, s",
)


@dataclass(frozen=True)
class Model:
    """Without `kind`, the class that loads it for export, the repository has an ONNX file already."""

    repository: str
    kind: str | None
    inputs: tuple[str, ...]


MODELS = {
    "minilm": Model("Xenova/all-MiniLM-L6-v2", None, ("input_ids", "attention_mask", "token_type_ids")),
    "distilbert": Model("distilbert/distilbert-base-uncased", "AutoModel", ("input_ids", "attention_mask")),
    "resnet": Model("microsoft/resnet-50", "AutoModelForImageClassification", ("pixel_values",)),
    "vit": Model("google/vit-base-patch16-224", "AutoModelForImageClassification", ("pixel_values",)),
}


def sentences(model, lengths, rng):
    """A batch of random tokens, padded to the longest."""
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    values = rng.integers(1000, 30000, mask.shape) * mask, mask, np.zeros_like(mask)
    return dict(zip(model.inputs, values, strict=False))


def workloads(model, rng):
    """By name, the calls that are timed together."""
    if "pixel_values" in model.inputs:
        images = {count: rng.standard_normal((count, 3, 224, 224), np.float32) for count in (1, 4)}
        return {f"batch of {count}": [{"pixel_values": batch}] for count, batch in images.items()}
    lengths = rng.integers(SHORTEST, LONGEST + 1, 12)
    short = np.setdiff1d(np.arange(SHORTEST, 33), lengths)  # each is new in the first pass
    return {
        f"one sentence, {SHORTEST} to {LONGEST} tokens": [sentences(model, [length], rng) for length in lengths],
        f"one sentence, {SHORTEST} to 32 tokens": [sentences(model, [n], rng) for n in rng.permutation(short)],
        "padded batches of 6": [sentences(model, batch, rng) for batch in lengths.reshape(2, 6)],
        "padded batch of 32, up to 24 tokens": [sentences(model, rng.integers(SHORTEST, 25, 32), rng)],
    }


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network, self.names = getattr(transformers, model.kind).from_pretrained(model.repository), model.inputs

    def forward(self, *inputs):
        return self.network(**dict(zip(self.names, inputs, strict=True)))[0]


def export(model, path, dynamo):
    rng = np.random.default_rng(0)
    is_text = "input_ids" in model.inputs
    example = sentences(model, [16, 9], rng) if is_text else workloads(model, rng)["batch of 4"][0]
    axes = [{0: "batch", 1: "length"} if is_text else {0: "batch"}] * len(example)
    named = {"dynamic_shapes": (tuple(axes),)} if dynamo else {"dynamic_axes": dict(zip(example, axes, strict=True))}
    inputs = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(FirstOutput(model).eval(), inputs, path, input_names=list(example), dynamo=dynamo, **named)


def model_path(folder, name, exporter):
    model = MODELS[name]
    path = folder / (f"{name}-{exporter}.onnx" if model.kind else f"{name}.onnx")
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if model.kind:
            export(model, path, exporter == "dynamo")
        else:
            shutil.copy(huggingface_hub.hf_hub_download(model.repository, "onnx/model.onnx"), path)
    return path


def first_pass(run, calls):
    """The first output of each call, and the seconds that they took at sizes which are new."""
    time.sleep(PAUSE)
    start = time.perf_counter()
    return [run(inputs)[0] for inputs in calls], time.perf_counter() - start


def median_milliseconds(runs, calls):
    """For each runtime, the mean time of a call in its median pass over them all."""
    times = [[] for _ in runs]
    for _ in range(ROUNDS):
        for run, own in zip(runs, times, strict=True):
            time.sleep(PAUSE)
            end = time.perf_counter() + SECONDS
            while (start := time.perf_counter()) < end:
                for inputs in calls:
                    run(inputs)
                own.append(time.perf_counter() - start)
    return [1e3 * statistics.median(own) / len(calls) for own in times]


def race(name, path):
    cases = workloads(MODELS[name], np.random.default_rng(0))
    start = time.perf_counter()
    model = jitgrad.onnx.load(path)
    model(**next(iter(cases.values()))[0])
    first, kernels = time.perf_counter() - start, compiler.kernels_compiled
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    runs = (lambda inputs: [np.asarray(each) for each in model(**inputs).values()]), partial(session.run, None)
    runs[1](next(iter(cases.values()))[0])
    for case, calls in cases.items():
        (ours, own_first), (theirs, other_first) = (first_pass(run, calls) for run in runs)
        error = max(np.abs(a - b).max() for a, b in zip(ours, theirs, strict=True))
        own, other = median_milliseconds(runs, calls)
        figures = (f"{each:.2f}" for each in (own, other, other / own, other_first / own_first))
        print("|", " | ".join((path.stem, case, *figures, f"{error:.0e}", f"{first:.1f}")), "|")
    assert compiler.kernels_compiled == kernels, "a new size compiled kernels"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the exported models are kept")
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="model", help=", ".join(MODELS))
    parser.add_argument("--exporter", choices=EXPORTERS, default="dynamo", help="PyTorch's older or newer exporter")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(MODELS)}")
    paths = {name: model_path(arguments.folder, name, arguments.exporter) for name in arguments.models}
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for name, path in paths.items():
        race(name, path)


if __name__ == "__main__":
    main()
