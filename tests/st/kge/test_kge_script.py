"""ci/kge_test.sh: training, saving and evaluating, in each way that the device allows."""

import os
import subprocess
import sys

from tests import support


def test_the_script_passes():
    done = subprocess.run(
        [support.ROOT / "ci/kge_test.sh", "graph", support.DEVICE],
        env={**os.environ, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert f"passed (graph, {support.DEVICE})" in done.stdout
