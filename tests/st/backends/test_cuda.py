"""What can be known of the kernels' speed without a card: their registers and their accesses."""

import locale
import re
import shutil

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from benchmarks import machine_code
from ms_optim import sparse
from ms_optim.backends import cuda, fallback
from ms_optim.backends.fused import library, nvrtc
from ms_optim.backends.fused.tables import CHUNK
from tests import support
from tests.table import every_row

pytestmark = support.gpu_only

NEW_DRIVER = (13, 0)
EVERYTHING = {
    "clip_norm": 1.0,
    "clip_value": 0.5,
    "accumulate": 2,
    "ema": 0.9,
    "loss_scale": ms_optim.DynamicLossScale(4, 2),
}


@pytest.fixture
def sources(monkeypatch):
    """Each text that is built for the GPU."""
    found, build = [], library.for_gpu
    monkeypatch.setattr(library, "for_gpu", lambda source: found.append(source) or build(source))
    return found


def assert_fit_for_a_card(source, architectures=(70, 80, 90)):
    for architecture in architectures:
        ptx, log = nvrtc.translate(source, f"-arch=sm_{architecture}", "--ptxas-options=-v")
        spills = re.findall(r"(\d+) bytes spill", log)
        assert spills and set(spills) == {"0"}, log
    for kernel in ptx.decode().split(".entry ")[1:]:
        if kernel.startswith(("PASS", "update_rows", "gather", "post")):
            assert re.search(r"\bld(\.\w+)*\.v4\.[ufb]32", kernel), kernel[:20]
    assert re.search(r"\bst(\.\w+)*\.v4\.[ufb]32", ptx.decode())


@every_row
@pytest.mark.some(6)
def test_a_rule_spills_nothing_and_moves_128_bits_at_a_time(row, sources):
    row.build(support.parameters(), backend="fused")
    assert_fit_for_a_card(sources[-1])


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_so_do_all_options_together(state_dtype, sources):
    params = support.parameters([(4096,)], ms.float16)
    ms_optim.Lamb(params, [0.1, 0.05], backend="fused", state_dtype=state_dtype, **EVERYTHING)
    assert_fit_for_a_card(*sources)


@pytest.mark.parametrize("optimizer", [sparse.RowAdagrad, ms_optim.LazyAdam])
def test_so_do_row_updates(optimizer, sources):
    sparse.DeviceTable(np.ones((1, 1), np.float32), optimizer, backend="fused")
    assert len(sources) == 2
    for source in sources:
        assert_fit_for_a_card(source)


@pytest.mark.skipif(not shutil.which("nvdisasm"), reason="pip install nvidia-cuda-nvdisasm")
@pytest.mark.parametrize("case", machine_code.CASES)
def test_a_whole_turn_waits_for_memory_once_or_with_int8_state_twice(case):
    passes = machine_code.passes_of(case)
    assert {(each.waits, each.spilled_bytes) for each in passes} == {(1 + ("int8" in case), 0)}


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [ms.float32, ms.float16])
def test_whole_turns_give_the_bits_of_the_loop_that_tests_each_access(dtype, state_dtype):
    def outcome(*gradient_dtypes):
        params = support.parameters([(2500,)], dtype)
        optimizer = ms_optim.AdamW(params, clip_norm=1.0, state_dtype=state_dtype, backend="fused")
        for step, each in enumerate(gradient_dtypes):
            eighths = np.round(8 * support.gradient_arrays(step, [(2500,)])[0]) / 8
            optimizer([support.tensor(eighths, each)])
        return [*support.values(params), *support.state_of(optimizer).values()]

    # No loop of whole turns takes bfloat16 gradients for these weights.
    support.assert_same(outcome(ms.float32, dtype), outcome(ms.bfloat16, ms.bfloat16))


def test_a_norm_of_more_chunks_than_a_warp_has_threads():
    shapes = [(3,), (35 * CHUNK + 5,), (0,), (2 * CHUNK,)]
    optimizer = ms_optim.SGD(support.parameters(shapes), 1, clip_norm=1.0, backend="fused")
    for step in range(2):
        support.run(optimizer, 1, first=step)
        every = np.concatenate(support.gradient_arrays(step, shapes), dtype=np.float64)
        assert optimizer.grad_norm.asnumpy() == np.float32(np.linalg.norm(every))


def test_a_card_newer_than_nvrtc_gets_its_newest_ptx():
    assert nvrtc.for_card(75, NEW_DRIVER).architecture == 75
    assert 80 <= nvrtc.for_card(199, NEW_DRIVER).architecture < 199
    with pytest.raises(ms_optim.FusedUnavailableError, match=r"compute capability 3\.5"):
        nvrtc.for_card(35, NEW_DRIVER)


def test_a_driver_older_than_nvrtc_gets_machine_code(monkeypatch):
    images = []
    monkeypatch.setattr(library, "_modules", {})
    monkeypatch.setattr(cuda, "Module", images.append)
    monkeypatch.setattr(cuda, "compute_capability", lambda: 75)
    own = tuple(map(int, nvrtc.for_this_card().version.split(".")))
    for release in ((11, 0), own):
        monkeypatch.setattr(cuda, "driver_release", lambda release=release: release)
        library.for_gpu('extern "C" __global__ void fill(float* x) { *x = 1; }')
    machine_code, ptx = images
    assert machine_code.startswith(b"\x7fELF") and b".text.fill" in machine_code
    assert nvrtc.for_card(75, (11, 0)).target == "sm_75"
    assert b".target sm_75" in ptx and b".entry fill" in ptx


def test_subnormals_are_flushed_as_on_the_cpu():
    weight = support.parameter([0, 0])
    optimizer = ms_optim.SGD([weight], 0.25, backend="fused")
    optimizer([support.tensor([2.0**-125, 2.0**-124])])
    assert weight.asnumpy().tolist() == [0, -(2.0**-126)]


def test_compiling_leaves_the_locale_alone():
    before = locale.setlocale(locale.LC_CTYPE)
    try:
        chosen = locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
        assert nvrtc.translate("")[0]
        assert locale.setlocale(locale.LC_CTYPE) == chosen
        assert locale.nl_langinfo(locale.CODESET) == "UTF-8"
    finally:
        locale.setlocale(locale.LC_CTYPE, before)


def refuse_the_module(image):
    raise OSError("cuModuleLoadData gave CUDA error 222")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda patch: patch.setenv("CXX", "no-such-compiler"), "no-such-compiler"),
        (lambda patch: patch.setattr(nvrtc, "_LIBRARIES", ("libnone.so",)), "does not load"),
        (lambda patch: patch.setattr(library.cuda, "Module", refuse_the_module), "error 222"),
    ],
    ids=["no compiler", "no NVRTC", "an old driver"],
)
def test_whatever_fails_gives_one_warning_and_the_primitive_backend(spoil, cause, monkeypatch):
    monkeypatch.setattr(fallback, "_reasons_given", set())
    monkeypatch.setattr(library, "_modules", {})
    for cached in ("_library", "for_card"):
        monkeypatch.setattr(nvrtc, cached, getattr(nvrtc, cached).__wrapped__)
    spoil(monkeypatch)
    embedding = sparse.Embedding(2, 1, embedding_table="zeros")
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        optimizer = ms_optim.SGD(embedding.trainable_params(), 1)
    assert len(warned) == 1 and optimizer.backend == "primitive"
    ms.nn.TrainOneStepCell(embedding, optimizer)(ms.Tensor([1]))
    assert embedding.embedding_table.asnumpy().tolist() == [[0], [-1]]
