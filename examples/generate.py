"""Continue a text with GPT-2 or a Llama-style model: python examples/generate.py --model NAME --prompt TEXT"""

import argparse
import math
import sys
import time
from contextlib import suppress

import numpy as np
from decoders import architecture
from hub import model_file, read_json, read_tokenizer
from tokenizers.decoders import DecodeStream

import jitgrad as jg
from jitgrad.errors import DeviceError


def weight_files(name):
    try:
        return [model_file(name, "model.safetensors")]
    except FileNotFoundError as no_single_file:
        try:
            shards = read_json(name, "model.safetensors.index.json")["weight_map"].values()
        except FileNotFoundError:
            raise no_single_file from None
    return [model_file(name, shard) for shard in sorted(set(shards))]


def load_model(name, device):
    """The model, and the tokens that end a text."""
    settings = config = read_json(name, "config.json")
    kind = architecture(config)
    weights = {key: weight for file in weight_files(name) for key, weight in jg.load(file, device).items()}
    with suppress(FileNotFoundError):
        settings = read_json(name, "generation_config.json")
    return kind(config, weights), set(np.ravel(settings.get("eos_token_id")).tolist())


@jg.jit
def choose(logits, temperature):
    return jg.random.categorical((logits - logits.max()) / temperature) if temperature else logits.argmax()


def generate(model, prompt, count, ends=(), temperature=0.0):
    """Up to `count` more tokens, one by one, until one of `ends` or the end of the model's context."""
    if len(prompt) > model.context:
        raise ValueError(f"the prompt has {len(prompt)} tokens, and the model's context holds {model.context}")
    length = min(len(prompt) + count - 1, model.context)
    cache, new, start = model.new_cache(length), prompt, 0
    while start < length:
        token = choose(model(new, start, cache), temperature).item()
        yield token
        if token in ends:
            break
        new, start = [token], start + len(new)


def write_text(args):
    tokenizer = read_tokenizer(args.model)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    model, ends = load_model(args.model, args.device)
    prompt = tokenizer.encode(args.prompt).ids
    if not prompt:
        raise ValueError("the tokenizer makes no token of the prompt")
    stream = DecodeStream(skip_special_tokens=True)  # it holds a character back until all its bytes have come
    tokens, written, times = [*prompt], 0, [time.perf_counter()]
    for token in generate(model, prompt, args.tokens, ends, args.temperature):
        tokens.append(token)
        times.append(time.perf_counter())
        text = stream.step(tokenizer, tokens if len(times) == 2 else token) or ""
        written += len(text)
        print(text, end="", flush=True)
    print(tokenizer.decode(tokens)[written:])

    count, first = len(times) - 1, times[1] - times[0]
    rate = (count - 1) / (times[-1] - times[1]) if count > 1 else 1 / first
    if count < args.tokens and tokens[-1] not in ends:
        print(f"stopped: the model's context holds {model.context} tokens", file=sys.stderr)
    print(f"\n{count} tokens, the first after {first:.2f} s: {rate:.1f} tokens/s")


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Continue a text with GPT-2 or a Llama-style model.")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--prompt", required=True, help="the text to continue")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to add (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0, help="above 0, draw tokens at random (default: 0)")
    parser.add_argument("--seed", type=int, default=0, help="fixes those draws (default: %(default)s)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    args = parser.parse_args(arguments)
    if not args.prompt:
        parser.error("the prompt is empty")
    if any("\ud800" <= character <= "\udfff" for character in args.prompt):
        parser.error(f"the prompt is not {sys.getfilesystemencoding()} text")
    if args.tokens < 1 or args.seed < 0 or not 0 <= args.temperature < math.inf:
        parser.error("--tokens must be at least 1, and --temperature and --seed at least 0")

    jg.manual_seed(args.seed)
    sys.stdout.reconfigure(errors="replace")
    try:
        write_text(args)
    except KeyError as error:
        parser.error(f"the configuration or the weights of {args.model} lack {error}")
    except (FileNotFoundError, ValueError, IndexError, DeviceError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
