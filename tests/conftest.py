"""The suite checks the IR after every pass, and never sees the user's disk cache.

jitgrad reads these variables when it is imported, and so do the processes that tests start.
"""

import os
import tempfile

import pytest

_cache = tempfile.TemporaryDirectory(prefix="jitgrad-tests-")
os.environ.update(JITGRAD_CACHE_DIR=_cache.name, JITGRAD_VERIFY="1")


@pytest.fixture(autouse=True)
def _empty_disk_cache():
    """No test finds what another has stored, so its counts of compiles do not depend on their order."""
    for entry in os.scandir(_cache.name):
        os.unlink(entry)


def pytest_unconfigure():
    _cache.cleanup()
