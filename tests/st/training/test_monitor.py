"""The Monitor under `Model`, in a loop and under `ms-optim run`."""

import csv
import errno
import os
import subprocess
import sys
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ms_optim
from ms_optim.compiler.statistics import DEPTH
from ms_optim.training import logs
from tests import regression, support


def rows(folder, name="steps.csv"):
    with (folder / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(folder, key, name="steps.csv"):
    return [float(row[key]) for row in rows(folder, name)]


def events(folder, tag):
    return [(each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def sgd(**options):
    return ms_optim.SGD([support.parameter([0.0])], 1.0, statistics=True, **options)


def feed(monitor, optimizer, sizes):
    """Each size is a gradient and its loss."""
    for size in sizes:
        optimizer([support.tensor([size])])
        monitor.log(support.tensor(size))


class Losses(ms.train.Callback):
    def __init__(self):
        self.seen = []

    def on_train_step_end(self, run_context):
        self.seen.append(float(run_context.original_args().net_outputs.asnumpy()))


@pytest.mark.some(2)
def test_under_model_and_in_tensorboards_own_reader(mode, backend, tmp_path):
    network, losses = regression.network(), Losses()
    weights = network.trainable_params()
    groups = [{"params": weights[:2]}, {"params": weights[2:], "name": "head", "lr": 0.25}]
    options = {"accumulate": 2, "loss_scale": ms_optim.DynamicLossScale(64), "backend": backend}
    optimizer = ms_optim.SGD(groups, 0.125, **options)
    model, monitor = ms.Model(network, nn.MSELoss(), optimizer), ms_optim.Monitor(tmp_path)
    for _ in range(2):
        model.train(1, regression.batches(), callbacks=[monitor, losses])
    means = np.reshape(losses.seen, (4, 2)).mean(1)
    assert column(tmp_path, "loss") == pytest.approx(means)
    np.testing.assert_allclose(events(tmp_path, "loss"), list(enumerate(means, 1)), 1e-6)
    assert events(tmp_path, "learning_rate/1 head")[-1] == (4, 0.25)
    assert events(tmp_path, "loss_scale")[-1] == (4, 64) and column(tmp_path, "loss_scale")[0] == 64
    for row, (name, own) in zip(rows(tmp_path, "tensors.csv")[-4:], optimizer.statistics().items()):
        assert row["name"] == name and [float(row[key]) for key in own._fields] == pytest.approx(
            own
        )
        assert events(tmp_path, f"update_norm/{name}")[-1][1] == pytest.approx(own.update_norm)


def test_a_long_loop_has_every_step_and_the_tensors_of_some(tmp_path):
    optimizer, sizes = sgd(skip_nonfinite=True), np.arange(1.0, DEPTH + 60)
    sizes[202:205] = np.nan
    with ms_optim.Monitor(tmp_path, optimizer) as monitor:
        feed(monitor, optimizer, sizes)
    np.testing.assert_array_equal(column(tmp_path, "loss"), sizes)
    np.testing.assert_array_equal(column(tmp_path, "gradient_norm"), sizes)
    detailed = sorted({*range(1, 101), *range(110, len(sizes) + 1, 10), 203, 206})
    assert column(tmp_path, "step", "tensors.csv") == detailed
    assert events(tmp_path, "skipped_steps")[-1] == (len(sizes), 3)
    with pytest.raises(ValueError, match="open Monitor"):
        monitor.log(1.0)


@pytest.mark.parametrize("is_same_process", [False, True])
def test_a_resumed_run_goes_on_and_keeps_what_it_replaces(is_same_process, tmp_path):
    optimizer = sgd(skip_nonfinite=True)
    monitor = ms_optim.Monitor(tmp_path, optimizer)
    feed(monitor, optimizer, [1, np.inf, 3])
    saved = optimizer.state_dict()
    feed(monitor, optimizer, [40, 50, 60])
    if not is_same_process:
        monitor.close()
        with (tmp_path / "steps.csv").open("a") as file:
            file.write("7,6,appl")  # It was killed while it wrote.
        optimizer = sgd(skip_nonfinite=True)
        monitor = ms_optim.Monitor(tmp_path, optimizer)
    optimizer.load_state_dict(saved)
    feed(monitor, optimizer, [4, 5])
    monitor.close()
    wanted = [1, np.inf, 3, 4, 5]
    assert column(tmp_path, "loss") == column(tmp_path, "gradient_norm", "tensors.csv") == wanted
    assert events(tmp_path, "loss") == list(enumerate(wanted, 1))
    [replaced] = tmp_path.glob("steps.replaced-*.csv")
    assert [row["loss"] for row in rows(tmp_path, replaced.name)][:3] == ["40", "50", "60"]


def test_a_full_disk_ends_neither_the_run_nor_the_log(tmp_path):
    optimizer, full = sgd(), OSError(errno.ENOSPC, "No space left on device")
    failing = mock.patch.object(logs.CsvLog, "append", side_effect=full)
    with ms_optim.Monitor(tmp_path, optimizer) as monitor:
        with failing, pytest.warns(UserWarning, match="No space left"):
            feed(monitor, optimizer, [1, 2])
        feed(monitor, optimizer, [3])
    assert column(tmp_path, "loss") == [1, 2, 3]


@pytest.mark.parametrize("name", ["=1+1", "@SUM(A1)", " -2", "1e5", "3/4", "'quoted", "TRUE"])
def test_a_name_stays_text_in_a_spreadsheet(name):
    assert logs.as_cell(name) == f"'{name}" and logs.from_cell(logs.as_cell(name)) == name


def test_bad_input(tmp_path):
    stock = nn.SGD(support.parameters())
    with pytest.raises(TypeError, match="one of ms_optim's optimizers"):
        ms_optim.Monitor(tmp_path, stock)
    with pytest.raises(ValueError, match="every"):
        ms_optim.Monitor(tmp_path, every=0)
    with ms_optim.Monitor(tmp_path, sgd()) as monitor, pytest.raises(TypeError, match="the loss"):
        monitor.log("0.5")
    (tmp_path / "steps.csv").write_text("my,own\n")
    with pytest.raises(ValueError, match="not a Monitor's log"):
        ms_optim.Monitor(tmp_path)
    assert (tmp_path / "steps.csv").read_text() == "my,own\n"


def test_a_compiled_step_cannot_gain_statistics(tmp_path):
    ms.set_context(mode=ms.GRAPH_MODE)
    optimizer = ms_optim.SGD(support.parameters())
    step = support.stepper(optimizer)
    step(support.gradient_arrays(0))
    with pytest.raises(ValueError, match=r"has been compiled; build .* statistics=True"):
        ms_optim.Monitor(tmp_path, optimizer)
    assert step(support.gradient_arrays(1))


def test_without_tensorboard_it_says_so_and_writes_csv(tmp_path):
    optimizer = sgd()
    with mock.patch.dict(sys.modules, tensorboard=None), pytest.warns(match="only CSV"):
        monitor = ms_optim.Monitor(tmp_path, optimizer)
    with monitor:
        feed(monitor, optimizer, [1])
    assert {each.suffix for each in tmp_path.iterdir()} == {".csv"}


@support.gpu_only
def test_logging_does_not_wait_for_the_gpu(tmp_path):
    gpu_sim, optimizer = pytest.importorskip("gpu_sim"), sgd()
    gradient = support.tensor([1.0])
    with ms_optim.Monitor(tmp_path, optimizer) as monitor, mock.patch("time.monotonic", float):
        feed(monitor, optimizer, [1, 2, 3])
        with gpu_sim.counting() as added:
            for _ in range(20):
                optimizer([gradient])
                monitor.log(gradient)
    assert added["syncs"] == added["d2h_copies"] == 0 and len(rows(tmp_path)) == 23


SCRIPT = """
import os
import mindspore as ms
from mindspore import nn
from tests import regression, support

os.chdir("/")
ms.set_context(mode=ms.GRAPH_MODE)
network = regression.network()
unused = nn.SGD(network.trainable_params())
optimizer = nn.Adam(network.trainable_params(), 0.01)
ms.Model(network, nn.MSELoss(), optimizer).train(3, regression.batches())
weight = support.parameter([1.0])
other = ms.experimental.optim.SGD([weight], 0.5)
for _ in range(2):
    other((weight * 2,))
raise RuntimeError("the script's own error")
"""


def test_an_unedited_script_is_logged_until_it_fails(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "ms_optim", "run", "--monitor", "logs", "train.py"]
    # Without a compiler a script keeps the stock classes, unless it asks for something of ours.
    environment = {**os.environ, "PYTHONPATH": str(support.ROOT), "CXX": "no-such-compiler"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "the script's own error" in done.stderr, done.stderr
    losses = column(tmp_path / "logs", "loss")
    assert len(losses) == 12 and losses[-4] < losses[0]
    assert column(tmp_path / "logs" / "optimizer-2", "gradient_norm") == [2, 0]
