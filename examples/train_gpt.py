"""Train a small character model on a text file: python examples/train_gpt.py TEXT --checkpoint gpt.safetensors

Started with `mpiexec -n RANKS`, the ranks share out each batch.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import distributed as dist
from jitgrad import nn, optim
from jitgrad.errors import DeviceError

CONTEXT, WIDTH, HEADS, LAYERS = 64, 128, 4, 4
LEARNING_RATE, WARM_UP_STEPS = 3e-3, 50


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.attend(x).reshape(*x.shape[:2], 3, HEADS, -1).permute_dims((2, 0, 3, 1, 4))
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(mixed.permute_dims((0, 2, 1, 3)).reshape(x.shape))
        return x + self.feed(x)


class GPT(nn.Module):
    def __init__(self, characters):
        super().__init__()
        self.embed = nn.Embedding(characters, WIDTH)
        self.positions = nn.Parameter(jg.Tensor.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*[Block() for _ in range(LAYERS)])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.positions))


def read_tokens(path, encoding):
    """The text's characters, and the text as their numbers."""
    try:
        text = Path(path).read_text(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not {error.encoding} text: name its --encoding, such as utf-16") from None
    if len(text) <= CONTEXT:
        raise ValueError(f"{path} has {len(text)} characters, and training needs more than {CONTEXT}")
    codes, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), np.uint32), return_inverse=True)
    return "".join(map(chr, codes)), tokens


def draw_batch(tokens, size, seed, step):
    """This rank's windows of the text, which depend on nothing that a checkpoint would have to hold."""
    starts = np.random.default_rng([seed, step]).integers(len(tokens) - CONTEXT, size=size)
    return tokens[starts[dist.rank() :: dist.world_size(), None] + np.arange(CONTEXT + 1)]


def resume(path, alphabet, model, optimizer):
    """Load a checkpoint, and give the number of steps that it has had."""
    saved = jg.load(path)
    if saved.get("alphabet") != alphabet:
        raise ValueError(f"{path} is not a checkpoint for a text with these characters")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return saved["step"]


def write(model, alphabet, tokens, length):
    """Characters that could follow the start of the text."""
    draw = jg.jit(lambda window: jg.random.categorical(model(window[None])[0, -1]))
    for _ in range(length):
        tokens = np.append(tokens, draw(tokens[-CONTEXT:]).item())
    return "".join(alphabet[token] for token in tokens[CONTEXT:])


def parse_arguments():
    parser = argparse.ArgumentParser(description="Train a small GPT to predict the next character of a text file.")
    parser.add_argument("text", help="the file to learn from")
    parser.add_argument("--encoding", default="utf-8-sig", help="the file's encoding (default: UTF-8)")
    parser.add_argument("--steps", type=int, default=1000, help="the step to stop at (default: %(default)s)")
    parser.add_argument(
        "--batch", type=int, default=16, help="windows in a step, over all ranks (default: %(default)s)"
    )
    parser.add_argument("--checkpoint", type=Path, help="the file to save to, and to resume from if it exists")
    parser.add_argument("--every", type=int, default=100, help="steps between reports and saves (default: %(default)s)")
    parser.add_argument("--sample", type=int, default=200, help="characters to write at the end (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="fixes the weights and batches (default: %(default)s)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    args = parser.parse_args()
    if min(args.batch, args.every) < 1 or min(args.steps, args.sample, args.seed) < 0:
        parser.error("--batch and --every must be at least 1, and --steps, --sample and --seed at least 0")
    if args.checkpoint and not args.checkpoint.parent.is_dir():
        parser.error(f"there is no folder {args.checkpoint.parent} for the checkpoint")
    return parser, args


def main():
    parser, args = parse_arguments()
    jg.manual_seed(args.seed)
    sys.stdout.reconfigure(errors="replace")
    try:
        if args.batch % dist.world_size():
            raise ValueError(f"--batch {args.batch} does not divide among {dist.world_size()} ranks")
        alphabet, tokens = read_tokens(args.text, args.encoding)
        model = dist.replicate(GPT(len(alphabet)).to(args.device))
        optimizer = optim.AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.99))
        resuming = args.checkpoint and args.checkpoint.exists()
        done = resume(args.checkpoint, alphabet, model, optimizer) if resuming else 0
        if len(set(dist.all_gather(done).tolist())) > 1:
            raise ValueError(f"the ranks do not all see the same {args.checkpoint}")
    except (OSError, ValueError, LookupError, DeviceError) as error:
        parser.error(str(error))

    @jg.jit
    def train_step(windows):  # forward, backward and update: one native call
        loss = F.cross_entropy(model(windows[:, :-1]).reshape(-1, len(alphabet)), windows[:, 1:].reshape(-1))
        loss.backward()
        dist.average_gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    started = time.perf_counter()
    for step in range(done + 1, args.steps + 1):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / WARM_UP_STEPS, math.sqrt(WARM_UP_STEPS / step))
        loss = train_step(draw_batch(tokens, args.batch, args.seed, step))
        if step % args.every == 0 or step == args.steps:
            loss = dist.all_reduce(loss, "mean")
            if dist.rank() == 0:
                print(f"step {step}: loss {loss.item():.6f} after {time.perf_counter() - started:.1f} s", flush=True)
            if args.checkpoint:
                states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                dist.save(args.checkpoint, {"alphabet": alphabet, "step": step, **states})

    if dist.rank() == 0:
        with jg.no_grad():
            print(write(model, alphabet, tokens[:CONTEXT], args.sample))


if __name__ == "__main__":
    main()
