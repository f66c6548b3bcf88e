"""The two transformer examples, run as a user runs them."""

import re
import subprocess
import sys
from importlib.util import find_spec

import mindspore as ms
import numpy as np
import pytest

from ms_optim.report.findings import findings_of
from ms_optim.report.run import read_run
from tests.support import ROOT, assert_same

EXAMPLES = ROOT / "examples"


@pytest.fixture
def text(tmp_path):
    words = np.random.default_rng(0).choice(["rate ", "moment ", "decay ", "step "], 2000)
    path = tmp_path / "words.txt"
    path.write_text("".join(words))
    return path


def command(script, *arguments):
    return [sys.executable, str(EXAMPLES / script), *map(str, arguments)]


def output_of(arguments, folder):
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def losses_in(output):
    return [float(loss) for loss in re.findall(r"validation loss ([\d.]+)", output)]


@pytest.mark.slow
def test_bert_resumes_exactly_after_a_kill(text, tmp_path):
    def bert(checkpoint, *more):
        settings = ("--steps", 30, "--report-every", 5, "--checkpoint", checkpoint, *more)
        return command("pretrain_bert.py", text, *settings)

    def saved(checkpoint):
        loaded = ms.load_checkpoint(str(tmp_path / checkpoint))
        return {key: value.asnumpy() for key, value in loaded.items() if key != "run"}

    unbroken = output_of(bert("unbroken.ckpt"), tmp_path)
    with subprocess.Popen(bert("killed.ckpt"), cwd=tmp_path, stdout=subprocess.PIPE) as victim:
        try:
            assert victim.stdout.readline().startswith(b"update 5:")
        finally:
            victim.kill()
    assert 5 <= saved("killed.ckpt")["global_step"] < 30

    other = subprocess.run(
        bert("killed.ckpt", "--seed", 1), cwd=tmp_path, capture_output=True, text=True, timeout=900
    )
    assert other.returncode == 1 and "is of another run" in other.stderr

    resumed = output_of(bert("killed.ckpt"), tmp_path)
    assert resumed.startswith("resumed after update")
    assert losses_in(resumed) == losses_in(unbroken)
    assert losses_in(resumed)[0] < 0.9 * np.log(len(set(text.read_text())))
    assert saved("killed.ckpt")["skipped_steps"] > 0
    assert_same(saved("killed.ckpt"), saved("unbroken.ckpt"))


@pytest.mark.slow
@pytest.mark.skipif(bool(find_spec("gpu_sim")), reason="a simulated GPU takes over ten minutes")
@pytest.mark.parametrize(
    "names",
    [
        ["Muon", "ScheduleFreeAdamW"],
        pytest.param(["AdamW", "Lion", "SOAP"], marks=pytest.mark.full),
    ],
)
def test_comparison_trains_and_plots(names, text, tmp_path):
    arguments = (
        "--steps",
        24,
        "--state-dtype",
        "int8",
        "--plot",
        "plot.png",
        "--optimizers",
        *names,
    )
    losses = losses_in(output_of(command("compare_optimizers.py", text, *arguments), tmp_path))
    assert len(set(losses)) == len(names)
    assert max(losses) < 0.5 * np.log(len(set(text.read_text())))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "option", "narrow"),
    [
        (["pretrain_bert.py"], "--dtype", ["float16"]),
        (["compare_optimizers.py", "--optimizers", "AdamW"], "--state-dtype", ["bfloat16", "int8"]),
    ],
)
def test_narrow_formats_end_within_two_percent(script, option, narrow, data_folder, tmp_path):
    def loss(dtype):
        text = data_folder / "text" / "tinyshakespeare.txt"
        return losses_in(output_of(command(script[0], text, *script[1:], option, dtype), tmp_path))

    wide = loss("float32")
    for dtype in narrow:
        assert loss(dtype) == pytest.approx(wide, rel=0.02)


@pytest.mark.slow
@pytest.mark.skipif(bool(find_spec("gpu_sim")), reason="a simulated GPU takes over ten minutes")
def test_a_guard_undoes_the_harm_of_corrupted_batches(data_folder, tmp_path):
    text = data_folder / "text" / "tinyshakespeare.txt"
    output = output_of(command("survive_spikes.py", text, "--seeds", 0, "--monitor", "."), tmp_path)
    clean, _, harmed, guarded = losses_in(output)
    assert harmed > 1.03 * clean and guarded == pytest.approx(clean, rel=0.005)
    assert re.findall(r"(\d+) dropped", output) == ["0", "0", "0", "5"]
    titles = [
        [each.title for each in findings_of(read_run(tmp_path / f"{data}-none-0"))]
        for data in ("clean", "corrupted")
    ]
    assert titles == [[], ["Spikes"]]
