"""The suite checks the IR after every pass, and never sees the user's disk cache.

jitgrad reads these variables when it is imported, and so do the processes that tests start.
"""

import os
import tempfile
from importlib import import_module

import pytest

_cache = tempfile.TemporaryDirectory(prefix="jitgrad-tests-")
os.environ.update(JITGRAD_CACHE_DIR=_cache.name, JITGRAD_VERIFY="1")


def pytest_addoption(parser):
    choices = ("cpu", "cuda", "simulated")
    parser.addoption("--device", choices=choices, default="cpu", help="where tensors lie; simulated needs no card")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: tests what only the CPU does, so it runs there whatever --device is")
    config.addinivalue_line("markers", "needs_card: is skipped without --device cuda")


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") != "cuda":
        for item in items:
            if item.get_closest_marker("needs_card"):
                item.add_marker(pytest.mark.skip(reason="needs --device cuda"))


@pytest.fixture
def card(request, monkeypatch):
    """Makes "cuda" work: the real card under `--device cuda`, and otherwise the simulator."""
    if request.config.getoption("device") != "cuda":
        import_module("tests.gpu.simulator").install(monkeypatch)


@pytest.fixture(autouse=True)
def _default_device(request):
    if request.config.getoption("device") == "cpu" or request.node.get_closest_marker("cpu_only"):
        yield
        return
    request.getfixturevalue("card")
    if request.config.getoption("device") == "cuda":
        request.getfixturevalue("monkeypatch").setenv("JITGRAD_DEVICE", "cuda")
    with import_module("jitgrad").options(device="cuda"):
        yield


@pytest.fixture(autouse=True)
def _empty_disk_cache():
    """No test finds what another has stored, so its counts of compiles do not depend on their order."""
    for entry in os.scandir(_cache.name):
        os.unlink(entry)


def pytest_unconfigure():
    _cache.cleanup()
