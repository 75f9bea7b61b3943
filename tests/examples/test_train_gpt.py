"""The character model: it learns, resumes exactly, and reads text as people save it."""

import re
import sys

import pytest

from examples import train_gpt
from jitgrad.settings import current_options

TEXT = "Thé quick brown fox\njumps over the lazy dog.\n" * 20


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def train(contents, *flags):
        (tmp_path / "my text.txt").write_bytes(contents)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(train_gpt, "LAYERS", 1)
        usual = ["my text.txt", "--batch", "4", "--sample", "0", "--device", current_options().device]
        monkeypatch.setattr(sys, "argv", ["train_gpt.py", *usual, *map(str, flags)])
        train_gpt.main()
        return capsys.readouterr().out

    return train


def test_it_learns_and_a_resumed_run_ends_with_the_same_file(run, tmp_path):
    output = run(TEXT.encode(), "--steps", 150, "--every", 10, "--checkpoint", "whole", "--sample", 60)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < 0.1 < 2 < losses[0]
    assert "lazy dog" in output
    run(TEXT.encode(), "--steps", 75, "--checkpoint", "halves")
    assert run(TEXT.encode(), "--steps", 150, "--checkpoint", "halves").startswith("step 100")
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "halves").read_bytes()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    alphabet, tokens = train_gpt.read_tokens(tmp_path / "text", encoding)
    assert "".join(alphabet[token] for token in tokens) == TEXT


@pytest.mark.parametrize(
    ("contents", "flags", "message"),
    [
        (b"short", (), "has 5 characters, and training needs more than 64"),
        (TEXT.encode("utf-16"), (), "name its --encoding"),
        (TEXT.encode(), ("--checkpoint", "my text.txt"), "not a safetensors file"),
        (TEXT.encode(), ("--checkpoint", "nowhere/file"), "there is no folder nowhere"),
    ],
    ids=["short", "encoding", "checkpoint", "folder"],
)
def test_mistakes_are_named_before_any_training(run, capsys, tmp_path, contents, flags, message):
    with pytest.raises(SystemExit):
        run(contents, *flags)
    assert message in capsys.readouterr().err
    assert (tmp_path / "my text.txt").read_bytes() == contents


def test_another_texts_checkpoint_is_refused(run, capsys):
    run(TEXT.encode(), "--steps", 1, "--checkpoint", "saved")
    with pytest.raises(SystemExit):
        run(TEXT.upper().encode(), "--checkpoint", "saved")
    assert "not a checkpoint for a text with these characters" in capsys.readouterr().err
