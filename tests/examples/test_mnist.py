"""The MNIST example, run as a user runs it."""

import re
import subprocess
import sys

from examples import mnist
from jitgrad.settings import current_options


def test_held_out_digits_are_recognised():
    run = subprocess.run(
        [sys.executable, mnist.__file__, "--device", current_options().device],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "100%" in run.stderr
    last_line = re.fullmatch(r"test accuracy: (\d\.\d\d)", run.stdout.splitlines()[-1])
    assert last_line and float(last_line[1]) >= 0.96
