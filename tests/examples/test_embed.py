"""Sentence search, on a tiny model in a folder: a table of words and one layer of attention."""

import shutil
import sys

import numpy as np
import pytest

from jitgrad.engine.kernels import statistics
from jitgrad.settings import current_options

pytest.importorskip("huggingface_hub")
onnx = pytest.importorskip("onnx")
tokenizers = pytest.importorskip("tokenizers")
embed = pytest.importorskip("examples.embed")

WORDS = ["[PAD]", "[UNK]", "cats", "purr", "dogs", "bark", "café", "crème"]
TABLE = np.random.default_rng(0).standard_normal((len(WORDS), 24)).astype(np.float32) / 4
LINES = ["cats purr", "dogs bark bark bark", "café crème", "dogs", "cats and dogs purr and bark"]
MODEL = """
<ir_version: 9, opset_import: ["" : 17]>
encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask) => (float[batch, length, 24] states)
<float one = {1.0}, float hidden = {-10000.0}, int64[1] rows = {1}>
{
    x = Gather(table, input_ids)
    turned = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(x, turned)
    seen = Cast<to = 1>(attention_mask)
    unseen = Sub(one, seen)
    penalty = Mul(unseen, hidden)
    mask = Unsqueeze(penalty, rows)
    masked = Add(scores, mask)
    weights = Softmax(masked)
    states = MatMul(weights, x)
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my model")
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx" / "model.onnx")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def vector_of(sentence):
    x = TABLE[[WORDS.index(word) if word in WORDS else 1 for word in sentence.split()]]
    weights = np.exp(x @ x.T)
    total = (weights / weights.sum(axis=1, keepdims=True) @ x).sum(axis=0)
    return total / np.linalg.norm(total)


def run(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["embed.py", "--device", current_options().device, *map(str, flags)])
    embed.main()


def test_padding_changes_nothing_and_new_lengths_compile_nothing(folder, monkeypatch):
    monkeypatch.setattr(embed, "BATCH_SIZE", 2)
    encode = embed.Encoder(folder, current_options().device)
    encode(["cats"])
    before = statistics.kernels_compiled
    np.testing.assert_allclose(encode(LINES), list(map(vector_of, LINES)), atol=1e-5)
    assert statistics.kernels_compiled == before


@pytest.mark.parametrize(
    ("encoding", "flags"), [("utf-8", ()), ("utf-8-sig", ()), ("utf-16", ("--encoding", "utf-16"))]
)
def test_it_prints_the_nearest_lines(folder, tmp_path, monkeypatch, capsys, encoding, flags):
    (text := tmp_path / "my lines.txt").write_text("\r\n\r\n".join(LINES), encoding, newline="")
    run(monkeypatch, "cats", "--model", folder, "--text", text, "--top", 9, *flags)
    scores = {line: vector_of(line) @ vector_of("cats") for line in LINES}
    printed = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[1:]]
    assert [line for _, line in printed] == sorted(LINES, key=scores.get, reverse=True)
    np.testing.assert_allclose([float(score) for score, _ in printed], sorted(scores.values())[::-1], atol=1e-3)


@pytest.mark.parametrize(("data", "message"), [(b"\n \n", "has no sentences"), (b"caf\xe9", "is not utf-8 text")])
def test_a_wrong_text_is_named(folder, tmp_path, monkeypatch, capsys, data, message):
    (text := tmp_path / "lines.txt").write_bytes(data)
    with pytest.raises(SystemExit):
        run(monkeypatch, "--model", folder, "--text", text)
    assert message in capsys.readouterr().err


def test_a_wrong_query_or_tokenizer_is_named(folder, tmp_path, monkeypatch, capsys):
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    (damaged / "tokenizer.json").write_text("{}")
    for query, model, message in (("\udcff", folder, "a query is not"), ("cats", damaged, "is not a tokenizer")):
        with pytest.raises(SystemExit):
            run(monkeypatch, query, "--model", model)
        assert message in capsys.readouterr().err
