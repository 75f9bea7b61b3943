"""Find the sentences that are nearest in meaning to a query: python examples/embed.py QUERY [--text FILE]"""

import argparse
import sys
from pathlib import Path

import numpy as np
from hub import model_file, read_tokenizer

import jitgrad as jg
import jitgrad.onnx
from jitgrad.errors import DeviceError

BATCH_SIZE = 32
MOST_TOKENS = 256  # MiniLM was trained on no more; the rest of a longer line is ignored
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
SENTENCES = [
    "A man is playing a guitar on the street.",
    "The cat sleeps on the warm windowsill.",
    "Knead the dough, and let it rise for an hour.",
    "Shares fell sharply after the bank raised its rates.",
    "The night train to Vienna leaves from platform four.",
    "A compiler turns source code into machine instructions.",
    "Heavy rain is expected along the coast tomorrow.",
    "The striker scored twice in the second half.",
]


@jg.jit(dynamic_axes={"states": {0: "batch", 1: "length"}, "mask": {0: "batch", 1: "length"}})
def pooled(states, mask):
    """The sum of each sentence's own tokens, scaled to length 1."""
    total = jg.where(mask[:, :, None] != 0, states, 0).sum(axis=1)
    return total * jg.rsqrt((total * total).sum(axis=1, keepdims=True))


class Encoder:
    def __init__(self, name, device):
        self.model = jitgrad.onnx.load(model_file(name, "onnx/model.onnx"), device)
        if unknown := [port.name for port in self.model.inputs if port.name not in FIELDS]:
            raise ValueError(f"{name} is no sentence encoder: its input {unknown[0]!r} does not come from a tokenizer")
        self.tokenizer = read_tokenizer(name)
        self.tokenizer.enable_padding(pad_id=(self.tokenizer.padding or {}).get("pad_id", 0))
        self.tokenizer.enable_truncation(MOST_TOKENS)

    def batch(self, sentences):
        """The model compiles once, for every number and length of sentences."""
        encodings = self.tokenizer.encode_batch(sentences)
        inputs = {name: np.array([getattr(each, FIELDS[name]) for each in encodings]) for name in FIELDS}
        states, *_ = self.model(**{port.name: inputs[port.name] for port in self.model.inputs}).values()
        return pooled(states, inputs["attention_mask"])

    def __call__(self, sentences):
        """A vector for each sentence. Those of like length share a batch, so that little of it is padding."""
        order = np.argsort([len(sentence) for sentence in sentences])
        batches = np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE))
        vectors = [self.batch([sentences[place] for place in batch]).numpy() for batch in batches]
        return np.concatenate(vectors)[np.argsort(order)]


def read_lines(path, encoding):
    try:
        text = Path(path).read_text(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise ValueError(f"{path} is not {encoding} text; name its encoding with --encoding") from None
    if not (lines := [line.strip() for line in text.split("\n") if line.strip()]):
        raise ValueError(f"{path} has no sentences")
    return lines


def main():
    parser = argparse.ArgumentParser(description="Find the sentences that are nearest in meaning to each query.")
    parser.add_argument("queries", nargs="*", default=["How do I bake bread?"], metavar="QUERY")
    parser.add_argument("--text", metavar="FILE", help="sentences to search, one a line (default: a few samples)")
    parser.add_argument("--encoding", default="utf-8", help="of that file (default: %(default)s)")
    parser.add_argument("--top", type=int, default=3, help="how many to show (default: %(default)s)")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    args = parser.parse_args()
    if args.top < 1:
        parser.error("--top must be at least 1")
    if any("\ud800" <= character <= "\udfff" for query in args.queries for character in query):
        parser.error(f"a query is not {sys.getfilesystemencoding()} text")
    try:
        sentences = read_lines(args.text, args.encoding) if args.text else SENTENCES
        encode = Encoder(args.model, args.device)
    except (OSError, ValueError, LookupError, DeviceError) as error:
        parser.error(str(error))

    sys.stdout.reconfigure(errors="replace")
    known, wanted = (jg.asarray(encode(each), device=args.device) for each in (sentences, args.queries))
    best = (wanted @ known.T).topk(min(args.top, len(sentences)))
    for query, scores, places in zip(args.queries, *(part.tolist() for part in best), strict=True):
        print(query)
        for score, place in zip(scores, places, strict=True):
            print(f"{score:7.3f}  {sentences[place]}")


if __name__ == "__main__":
    main()
