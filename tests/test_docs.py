"""The examples in the README and the docs run, each page from top to bottom, and print what is shown."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
GPU_EXAMPLE = re.compile(r'^```python title="needs a GPU"\n(.*?)^```', re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r'\s+```text title="output"\n(.*?)^```', re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)([^)#]+)")
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys, pytestconfig):
    text = page.read_text(encoding="utf-8")
    assert all((page.parent / link).exists() for link in LINK.findall(EXAMPLE.sub("", text)))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        capsys.readouterr()
        exec(compile(example[1], str(page), "exec"), namespace)
        # What is shown is for a reader whose default device is the CPU.
        if (shown := OUTPUT.match(text, example.end())) and pytestconfig.getoption("device") == "cpu":
            assert capsys.readouterr().out == shown[1]


@pytest.mark.needs_card
@pytest.mark.cpu_only  # as for a reader, "cuda" is not the default
def test_the_examples_that_need_a_gpu():
    pytest.importorskip("torch")
    namespace = {"__name__": "__main__"}
    for example in GPU_EXAMPLE.findall((ROOT / "docs" / "gpu.md").read_text(encoding="utf-8")):
        exec(example, namespace)
