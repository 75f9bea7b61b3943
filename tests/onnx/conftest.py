from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("onnx") else ["*"]


@pytest.fixture
def traces(monkeypatch):
    """Gets an item whenever a model's graph is translated."""
    seen, stage = [], pytest.importorskip("jitgrad.onnx.stages").OnnxModel
    translate = stage._translate
    monkeypatch.setattr(stage, "_translate", lambda *args: (seen.append(None), translate(*args))[1])
    return seen
