import gc
import os
import warnings
from pathlib import Path

import mindspore as ms
import pytest

import ms_optim
from tests import selection
from tests.support import BACKENDS, DEVICE, MODES, of_mindspores_api


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--full", action="store_true", help="run every case on every path")
    parser.addoption("--sample", action="store_true", help="run about one case of each test")


def pytest_configure(config):
    try:
        ms.set_device(DEVICE)
        (ms.Tensor([1.0]) + 1).asnumpy()
    except (RuntimeError, ValueError) as error:
        pytest.exit(f"MindSpore cannot run on {DEVICE}: {error}", returncode=1)


def pytest_collection_modifyitems(config, items):
    kept = [
        each for each in items if config.getoption("slow") or not each.get_closest_marker("slow")
    ]
    if config.getoption("sample"):
        kept = selection.sample(kept)
    elif not config.getoption("full"):
        system = {each for each in kept if each.nodeid.startswith("tests/st/")}
        chosen = selection.default(
            (each for each in kept if each in system), selection.current_share()
        )
        kept = [*chosen, *(each for each in kept if each not in system)]
    kept = set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_terminal_summary(terminalreporter, config):
    if not (config.getoption("full") or config.getoption("sample")):
        share = selection.current_share()
        terminalreporter.write_line(f"To run these cases again, set MS_OPTIM_TEST_SHARE={share}")


def pytest_runtest_setup(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    is_bfloat16 = item.get_closest_marker("bfloat16") or given.get("dtype") == ms.bfloat16
    if is_bfloat16 and (DEVICE, given.get("backend")) == ("GPU", "primitive"):
        pytest.skip("MindSpore has no bfloat16 kernels on GPU")


@pytest.fixture(autouse=True)
def freeze_what_outlives_a_test():
    """MindSpore collects garbage before each compile, which takes as long as the heap is large."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def pynative_unless_asked():
    yield
    ms.set_context(mode=ms.PYNATIVE_MODE)


@pytest.fixture(autouse=True)
def restore_the_syntax_level():
    """An export that fails leaves it strict."""
    before = ms.get_context("jit_syntax_level")
    yield
    if ms.get_context("jit_syntax_level") != before:
        ms.set_context(jit_syntax_level=before)


@pytest.fixture(autouse=True)
def stop_recording_gradients():
    """After any error under `grad`, PyNative goes on recording, which upsets later compiles."""
    yield
    executor = of_mindspores_api("_pynative_executor")
    if executor.grad_flag():
        executor.set_grad_flag(False)
        executor.clear_res()


@pytest.fixture(params=MODES)
def mode(request):
    """Sets MindSpore's mode, and gives its name."""
    ms.set_context(mode=MODES[request.param])
    return request.param


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def installed():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ms_optim.install.. came too late")  # Tests hold classes.
        ms_optim.install()
    yield
    ms_optim.uninstall()


@pytest.fixture
def data_folder():
    """Real data that is not part of the project."""
    folder = os.environ.get("MS_OPTIM_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MS_OPTIM_DATA names no folder")
    return Path(folder)
