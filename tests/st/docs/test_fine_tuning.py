"""The fine-tuning example, on distilgpt2's real weights from huggingface.co."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import DEVICE, ROOT

EXAMPLE, BESIDE_TORCH = (
    ROOT / "examples/fine_tune.py",
    Path(__file__).with_name("fine_tune_in_torch.py"),
)
KINDS = {"full": [], "lora": ["--lora", 8]}
SMALL = ["--batch", 2, "--tokens", 16, "--validation", 1, "--no-dropout"]

pytestmark = [pytest.mark.long, pytest.mark.skipif(DEVICE != "CPU", reason="the example's device")]


@pytest.fixture
def start(tmp_path):
    """Starts a script as a user does, in a folder of the test's."""
    if not (toolkits := os.environ.get("MS_OPTIM_TOOLKITS")):
        pytest.skip("MS_OPTIM_TOOLKITS names no folder")
    path = os.pathsep.join([os.environ.get("PYTHONPATH", str(ROOT)), str(EXAMPLE.parent), toolkits])

    def started(script, *words):
        return subprocess.Popen(
            [sys.executable, *map(str, (script, *words))],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return started


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "words.txt").write_text("The rate falls, and so does the loss. " * 100)
    return path


def output_of(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status, output
    return output


def losses_in(output, title):
    return [float(each) for each in re.findall(rf"{title} loss ([\d.]+)", output)]


def check_against_torch(start, *words):
    output = output_of(start(BESIDE_TORCH, "--output", "run", *words))
    printed, losses, validation = json.loads(re.search(r"^\[\".*", output, re.MULTILINE)[0])
    (before, after), ours = losses_in(printed, "validation"), losses_in(printed, r"update \d+:")
    print(printed, "torch:", losses, validation)
    assert "resumed after update" in printed and after < before - 0.02
    assert [*ours, after] == pytest.approx([*losses, validation], abs=1e-3)


def test_a_short_run_resumes_and_has_torchs_losses(start, text):
    check_against_torch(start, text, *KINDS["lora"], *SMALL, "--steps", 4, "--save-every", 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_twenty_updates_have_torchs_losses(kind, start, data_folder):
    text, sizes = data_folder / "text/tinyshakespeare.txt", ["--batch", 2, "--validation", 4]
    run = ["--steps", 20, "--save-every", 10, "--no-dropout"]
    check_against_torch(start, text, *KINDS[kind], *sizes, *run)


@pytest.mark.slow
def test_a_killed_run_from_a_folder_ends_with_the_same_bits(start, text, tmp_path):
    def run(output, *more):
        settings = "--lora", 2, "--steps", 3, "--save-every", 2, "--output", output
        return start(EXAMPLE, text, *SMALL, *settings, *more)

    output_of(run("unbroken"))
    find = "import sys, huggingface_hub as hub; print(hub.try_to_load_from_cache(*sys.argv[1:]))"
    config = output_of(start("-c", find, "distilbert/distilgpt2", "config.json")).splitlines()[-1]
    local = "--model", Path(config).parent
    with run("killed", *local) as victim:
        assert any(line.startswith("update 2:") for line in victim.stdout)
        victim.kill()
    assert "differs in seed" in output_of(run("killed", *local, "--seed", 1), status=2)
    assert "resumed after update 2" in output_of(run("killed", *local))
    saved = [tmp_path / each / "model/adapter_model.safetensors" for each in ("unbroken", "killed")]
    assert saved[0].read_bytes() == saved[1].read_bytes()
