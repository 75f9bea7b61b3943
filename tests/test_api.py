"""The API reference is what the source says today, and has a docstring for every public name."""

import pytest

from tools import write_api

pytest.importorskip("onnx")
SECTIONS = [section for _, sections in write_api.PAGES.values() for section in sections]


def undocumented(section):
    entries = list(write_api.entries_of(section))
    members = [(entry.name, member) for entry in entries for member in entry.members]
    # A record's docstring covers its fields, which have their types beside them.
    members = [(owner, member) for owner, member in members if not member.head.startswith(f"{member.name}: ")]
    return [entry.name for entry in entries if not entry.doc] + [f"{o}.{m.name}" for o, m in members if not m.doc]


@pytest.mark.parametrize("section", SECTIONS)
def test_every_public_name_has_a_docstring(section):
    assert undocumented(section) == []


def test_the_pages_are_current():
    pages = write_api.pages()
    found = {path: path.read_text(encoding="utf-8") for path in write_api.DOCS.glob("api/*.md")}
    found[write_api.DOCS / "api.md"] = (write_api.DOCS / "api.md").read_text(encoding="utf-8")
    assert found == pages, "run `python -m tools.write_api`"


def test_signatures_speak_of_tensors():
    heads = {entry.name: entry.head for entry in write_api.entries_of("jitgrad")}
    assert heads["matmul"] == "matmul(x1: Tensor, x2: Tensor, /) -> Tensor"
    assert not [head for head in heads.values() if "UOp" in head or "Operand" in head]
