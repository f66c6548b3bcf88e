"""`install()`, `uninstall()` and `ms-optim run`."""

import importlib
import logging
import pickle
import subprocess
import sys
import types

import pytest
from mindspore import mint, nn
from mindspore.experimental import optim as experimental

import ms_optim
from ms_optim import torch_style
from tests import support
from tests.st.engine.ranks.launch import msrun


def names():
    modules = [
        nn,
        nn.optim,
        experimental,
        mint.optim,
        importlib.import_module("mindspore.nn.optim.sgd"),
    ]
    return [dict(vars(module)) for module in modules]


@pytest.mark.filterwarnings("ignore:ms_optim.install")
def test_names_are_replaced_and_given_back():
    before, base = names(), nn.Optimizer
    ms_optim.install()
    ms_optim.install()
    try:
        assert issubclass(nn.Momentum, ms_optim.Momentum) and nn.optim.Momentum is nn.Momentum
        assert importlib.import_module("mindspore.nn.optim.sgd").SGD is nn.SGD is nn.optim.sgd.SGD
        assert issubclass(experimental.RMSprop, torch_style.RMSprop)
        assert issubclass(mint.optim.AdamW, torch_style.AdamW)
        assert nn.Optimizer is base is nn.optim.optimizer.Optimizer
        optimizer = nn.SGD(support.parameters())
    finally:
        ms_optim.uninstall()
    assert names() == before
    support.assert_close(support.run(optimizer, 2), support.run(nn.SGD(support.parameters()), 2))


def test_isinstance_answers_as_before(request):
    stock, stock_style = nn.SGD, experimental.SGD
    request.getfixturevalue("installed")

    class Subclass(nn.SGD):
        pass

    for cls in (stock, ms_optim.SGD, nn.SGD, Subclass):
        optimizer = cls(support.parameters())
        assert isinstance(optimizer, nn.SGD) and not isinstance(optimizer, nn.Momentum)
        assert isinstance(optimizer, Subclass) is (cls is Subclass)
    assert stock_style(support.parameters(), 0.1).defaults["lr"] == 0.1


def test_what_is_built_under_it_is_logged_once_and_pickles(installed, caplog):
    with caplog.at_level(logging.INFO, "ms_optim"):
        optimizers = [nn.Adam(support.parameters(), backend="fused") for _ in "ab"]
        ms_optim.SGD(support.parameters())
    assert caplog.messages == ["ms_optim: replaced mindspore.nn.Adam, on the fused backend"]
    assert type(pickle.loads(pickle.dumps(optimizers[0]))) is nn.Adam


def test_a_toolkits_own_optimizer_stays_its_own(installed):
    class Own(nn.Optimizer):
        def __init__(self, params):
            super().__init__(0.1, params)
            self.init_params = {"params": params}

    lars = nn.LARS(Own(support.parameters()))
    assert isinstance(lars, nn.LARS) and not isinstance(lars, ms_optim.Optimizer)


def test_coming_late_is_reported(monkeypatch):
    early = types.ModuleType("early_bird")
    early.Adam = nn.Adam
    monkeypatch.setitem(sys.modules, "early_bird", early)
    with pytest.warns(UserWarning, match=r"too late for .*early_bird\.Adam"):
        ms_optim.install()
    ms_optim.uninstall()


SCRIPT = """
import sys
import mindspore as ms
from mindspore.nn import SGD
import neighbour

if "--ranks" in sys.argv:
    ms.communication.init()
weight = ms.Parameter([1.0], "w")
SGD([weight], 0.5)((ms.Tensor([1.0]),))
print(__name__, sys.argv[1:], weight.asnumpy(), flush=True)
if "--fail" in sys.argv:
    raise ValueError("the script's own")
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def ran(*words):
    command = [sys.executable, "-m", "ms_optim", "run", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, cwd=support.ROOT)


cpu_only = pytest.mark.skipif(support.DEVICE != "CPU", reason="a new process, on the CPU")


@cpu_only
def test_run_runs_a_script_as_python_would(script):
    done = ran(script, "--fail", "-m", "--help", "--", "x")
    assert "__main__ ['--fail', '-m', '--help', '--', 'x'] [0.5]" in done.stdout
    assert done.stderr.count("ms_optim: replaced mindspore.nn.SGD, on the fused backend") == 1
    assert done.returncode == 1 and "Traceback" in done.stderr and "the script's own" in done.stderr


@cpu_only
def test_run_says_when_it_replaced_nothing():
    done = ran("-m", "platform")
    assert done.returncode == 0 and done.stdout and "replaced nothing" in done.stderr


@cpu_only
def test_run_works_under_msrun(script, tmp_path):
    assert msrun(2, ["python", "-m", "ms_optim", "run", str(script), "--ranks"], tmp_path) == 0
    for rank in range(2):
        log = (tmp_path / f"worker_{rank}.log").read_text()
        assert "['--ranks'] [0.5]" in log and "replaced mindspore.nn.SGD" in log
