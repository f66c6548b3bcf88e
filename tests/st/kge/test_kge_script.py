"""ci/kge_test.sh: training, saving and evaluating, in each way that the device allows."""

import os
import subprocess
import sys

import pytest

from tests import support

# On CPU, test_kge_command.py runs the same kinds of workers in a fraction of the time.
pytestmark = [pytest.mark.long, *[pytest.mark.full] * (support.DEVICE == "CPU")]


def test_the_script_passes():
    done = subprocess.run(
        [support.ROOT / "ci/kge_test.sh", "graph", support.DEVICE],
        env={**os.environ, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert f"passed (graph, {support.DEVICE})" in done.stdout
