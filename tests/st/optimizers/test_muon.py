"""Muon's iteration, its lists of coefficients, and split matrices."""

import contextlib
import platform
import shutil
from dataclasses import replace

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim.backends.fused import compilers
from ms_optim.rules.coefficients import MUONS, steps_of
from tests import support
from tests.support import assert_close, parameter, paths

EAGER, OPS = ("pynative", "fused"), ("graph", "primitive")
on_gpu = pytest.mark.skipif(support.DEVICE != "GPU", reason="needs a GPU")


def directions(gradients, **settings):
    """Return the steps that Muon takes at a rate of 1."""
    weights = [parameter(np.zeros(each.shape), f"w{i}") for i, each in enumerate(gradients)]
    support.stepper(ms_optim.Muon(weights, 1.0, momentum=0.0, **settings))(gradients)
    return [-each for each in support.values(weights)]


def exactly(gradient, steps=(MUONS,) * 5):
    left, x, right = np.linalg.svd(np.float32(gradient).astype(np.float64), full_matrices=False)
    x /= np.linalg.norm(x)
    for a, b, c in steps:
        x = a * x + b * x**3 + c * x**5
    return left * x @ right * max(1, gradient.shape[0] / gradient.shape[1]) ** 0.5


def spectra(shape):
    """Constant, of rank one, and with singular values that fall slowly, and beyond float32."""
    left, right = (
        np.linalg.qr(x)[0] for x in support.random_arrays([(n, min(shape)) for n in shape])
    )
    sizes = [np.arange(min(shape)) == 0, 1 / np.arange(1, min(shape) + 1)]
    sizes.append(np.logspace(0, -5, min(shape)))
    return [np.full(shape, 0.37), *(left * each @ right.T for each in sizes)]


def greatest_error(gradients, steps=(MUONS,) * 5, **settings):
    pairs = zip(directions(gradients, **settings), (exactly(each, steps) for each in gradients))
    return max(np.linalg.norm(ours - exact) / np.linalg.norm(exact) for ours, exact in pairs)


@paths(EAGER, OPS)
def test_the_iteration_is_within_a_thousandth_of_float64(mode, backend):
    """The shapes have ragged tiles, and the last is too large for one thread."""
    shapes = [(16, 64), (70, 33), (96, 96), *[(300, 1000)] * (support.DEVICE == "CPU")]
    assert (
        greatest_error([each for shape in shapes for each in spectra(shape)], backend=backend)
        < 1e-3
    )


@pytest.mark.some(2)
@pytest.mark.parametrize(
    ("given", "count"),
    [("polar_express", 5), ("polar_express", 9), ("quintic", 5), ("cubic", 5), (MUONS, 15)],
)
def test_a_list_is_its_polynomials_on_the_singular_values(given, count):
    steps = steps_of(given, count)
    assert len(steps) == count
    assert (
        greatest_error(spectra((16, 64))[2:], steps, ns_coefficients=given, ns_steps=count) < 2e-3
    )


@pytest.mark.parametrize(
    ("settings", "low", "high"),
    [
        ({"ns_coefficients": "polar_express"}, 0.84, 1.16),
        ({"ns_coefficients": "polar_express", "ns_steps": 9}, 0.9999, 1.0001),
        ({"ns_coefficients": "deepseek_v4"}, 0.999, 1.001),
        ({"ns_coefficients": [[list(MUONS), 8], [[2, -1.5, 0.5], 2]]}, 0.999, 1.001),
        ({"ns_coefficients": "cubic"}, 0.77, 1.301),
    ],
)
def test_a_list_brings_the_singular_values_as_near_to_1_as_it_is_meant_to(settings, low, high):
    [step] = directions(spectra((24, 40))[2:3], **settings)
    values = np.linalg.svd(step, compute_uv=False)
    assert low < values.min() and values.max() < high


def test_a_list_has_its_own_number_of_steps():
    with pytest.raises(ValueError, match="lists 10 steps, so leave out ns_steps=5"):
        ms_optim.Muon(support.parameters(), ns_coefficients="deepseek_v4", ns_steps=5)
    with pytest.raises(ValueError, match=r"count of ns_coefficients\[0\] must be at least 1"):
        ms_optim.Muon(support.parameters(), ns_coefficients=[[MUONS, 0]])


@paths(EAGER, OPS)
def test_a_kernel_is_scaled_by_its_flattened_shape(mode, backend):
    pattern = np.eye(2, 8)
    [step] = directions(
        [pattern.reshape(2, 2, 2, 2)], adjust_lr_fn="match_rms_adamw", backend=backend
    )
    np.testing.assert_allclose(step.reshape(2, 8), 0.6268 * pattern, rtol=0, atol=1e-4)


# A shape, its split, and what takes the blocks out of an array.
SPLITS = {
    "qkv": ((48, 33), {"split_rows": (40, 7, 1)}, lambda x: np.split(x, [40, 47])),
    "heads": ((12, 9), {"split_rows": 3}, lambda x: np.split(x, 3)),
    "output": ((9, 72), {"split_columns": 2}, lambda x: np.split(x, 2, 1)),
    "gates": ((10, 6), {"split_rows": 2, "interleaved": True}, lambda x: [x[::2], x[1::2]]),
    "periods": (
        (5, 12),
        {"split_columns": (1, 2, 1), "interleaved": True},
        lambda x: [x[:, ::4], x[:, [1, 2, 5, 6, 9, 10]], x[:, 3::4]],
    ),
    "experts-2d": (
        (12, 10),
        {"experts": 3, "split_columns": 2},
        lambda x: [half for expert in np.split(x, 3) for half in np.split(expert, 2, 1)],
    ),
    "experts-3d": ((3, 12, 5), {"experts": True}, list),
    "experts-4d": (
        (2, 2, 7, 5),
        {"experts": 4, "split_rows": (3, 4)},
        lambda x: [part for expert in x.reshape(4, 7, 5) for part in np.split(expert, [3])],
    ),
}


@pytest.mark.some(2)
@pytest.mark.parametrize("cls", [ms_optim.Muon, ms_optim.NorMuon])
@paths(EAGER, OPS)
def test_a_split_matrix_moves_as_separate_parameters(cls, mode, backend):
    """Two parameters have each split. In each, one block is idle and one has large gradients."""
    cases = [*SPLITS.values()] * 2
    shapes = [shape for shape, _, _ in cases]

    def cut(arrays):
        return [block for x, (_, _, blocks) in zip(arrays, cases) for block in blocks(x)]

    whole = support.parameters(shapes)
    apart = [parameter(x, f"b{i}") for i, x in enumerate(cut(support.random_arrays(shapes)))]
    groups = [{"params": [each], **split} for each, (_, split, _) in zip(whole, cases)]
    settings = {"learning_rate": 0.1, "adjust_lr_fn": "match_rms_adamw"}
    step = support.stepper(cls(groups, **settings, backend=backend))
    step_apart = support.stepper(cls(apart, **settings))
    for number in range(3):
        gradients = support.gradient_arrays(number, shapes)
        for x, (shape, _, blocks) in zip(gradients, cases):
            first, *_, last = blocks(np.arange(x.size).reshape(shape))
            x.flat[first.ravel()], x.flat[last.ravel()] = 0, 1e3 * x.flat[last.ravel()]
        step(gradients)
        step_apart(cut(gradients))
    assert_close(cut(support.values(whole)), support.values(apart))


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"split_rows": 5}, "split_rows=5 must divide its 12 rows"),
        ({"split_rows": (3, 3)}, "must add up to its 12 rows"),
        ({"split_columns": (2, 1), "interleaved": True}, "add up to a divisor of its 10 columns"),
        ({"experts": 5}, "experts=5 must divide the rows"),
    ],
)
def test_a_split_that_does_not_fit_names_the_parameter(split, message):
    with pytest.raises(ValueError, match=rf"'qkv' has the shape \(12, 10\): .*{message}"):
        ms_optim.Muon([parameter(np.zeros((12, 10)), "qkv")], **split)


@pytest.mark.skipif(support.DEVICE != "CPU", reason="the CPU's kernel has its own products")
def test_the_cpus_step_is_one_launch_and_does_not_depend_on_the_threads(monkeypatch):
    def run(threads):
        monkeypatch.setenv("MS_OPTIM_NUM_THREADS", str(threads))
        shapes = [(64, 100)] * 7 + [(700, 260), (9,)]
        optimizer = ms_optim.NorMuon(support.parameters(shapes), backend="fused")
        assert len(optimizer._engine.backend.launches) == 1
        return support.run(optimizer, 2)

    support.assert_same(run(3), run(1))


@pytest.mark.some(1)
@pytest.mark.skipif((support.DEVICE, platform.machine()) != ("CPU", "x86_64"), reason="about x86")
@pytest.mark.parametrize(
    ("command", "flags"), [("g++", "-march=x86-64"), ("g++", "-mno-avx512f"), ("clang++", "")]
)
def test_other_vectors_and_compilers_have_the_same_products_and_sums(command, flags, monkeypatch):
    def run():
        groups = [{"params": support.parameters([(70, 100), (130, 33)])}]
        groups.append({"params": [parameter(np.ones((50, 37)), "own")], "rule": ms_optim.CAME})
        return support.run(ms_optim.NorMuon(groups, 0.02, backend="fused"), 3)

    if not shutil.which(command):
        pytest.skip(f"needs {command}")
    expected = run()
    monkeypatch.setenv("CXX", command)
    native = compilers.cpu_compiler()
    monkeypatch.setattr(
        compilers, "cpu_compiler", lambda: replace(native, flags=(*native.flags, *flags.split()))
    )
    assert_close(run(), expected)


@contextlib.contextmanager
def tf32():
    allow = ms.device_context.gpu.op_precision.matmul_allow_tf32
    allow(True)
    yield
    allow(False)


@on_gpu
def test_the_iteration_is_within_a_hundredth_under_tf32():
    gradients = [each for shape in [(64, 256), (192, 64), (64, 64)] for each in spectra(shape)]
    with tf32():
        assert 1e-4 < greatest_error(gradients) < 1e-2


@on_gpu
def test_the_iteration_can_run_in_half_precision(backend):
    assert (
        1e-4 < greatest_error(spectra((64, 256))[2:3], ns_dtype="float16", backend=backend) < 2e-2
    )


def test_a_half_precision_that_the_device_lacks_is_refused():
    with pytest.raises(ValueError, match=f"lacks on {support.DEVICE}"):
        ms_optim.Muon(support.parameters(), ns_dtype="bfloat16")
