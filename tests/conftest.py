import gc
import os
from pathlib import Path

import mindspore as ms
import pytest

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
    unwanted = [name for name in ("slow", "full") if not config.getoption(name)]
    kept = [item for item in items if not any(map(item.get_closest_marker, unwanted))]
    if not config.getoption("full"):
        kept = list(selection.thin(selection.spread(kept)))
    kept = set(selection.sample(kept) if config.getoption("sample") else kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except TypeError as error:
        if "no bfloat16 kernels on GPU" in str(error):  # For weights, on the primitive backend.
            pytest.skip(str(error))
        raise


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
def data_folder():
    """Real data that is not part of the project."""
    folder = os.environ.get("MS_OPTIM_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MS_OPTIM_DATA names no folder")
    return Path(folder)
