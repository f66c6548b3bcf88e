"""What an optimizer holds beyond its state, on the host."""

import ctypes
import gc
import os
import tracemalloc

import pytest

import ms_optim
from tests import support

pytestmark = pytest.mark.skipif(support.DEVICE != "CPU", reason="about the host's memory")


class MallocFigures(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_size_t * 10)]


def allocated_bytes():
    """By malloc: MindSpore's kernels keep their tables there, and tensors in a pool apart."""
    report = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    report.restype = MallocFigures
    figures = report().figures
    return figures[4] + figures[7]  # Mapped, and in use on the heap.


def resident_bytes():
    with open("/proc/self/statm") as figures:
        return int(figures.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("name", "options", "most"), [("SGD", {}, 1), ("AdamW", {"state_dtype": "int8"}, 3)]
)
def test_state_that_is_unused_or_compressed_takes_no_more_memory(name, options, most):
    shapes = [(30_000,)] * 300
    weights = support.parameters(shapes)
    gradients = [support.tensor(array) for array in support.gradient_arrays(0, shapes)]
    ms_optim.create(name, support.parameters(shapes[:1]), backend="fused", **options)(gradients[:1])
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = resident_bytes()
    optimizer = ms_optim.create(name, weights, backend="fused", **options)
    optimizer(gradients)
    assert (resident_bytes() - before) / (300 * 30_000) < most


@pytest.mark.parametrize("shapes", [[(4_000_000,)], [(1_000_000,)] * 4])
def test_the_primitive_backend_keeps_no_tables_for_broadcasts(shapes):
    optimizers = [
        ms_optim.AdamW(support.parameters(shapes), backend=backend) for backend in support.BACKENDS
    ]
    fused = support.run(optimizers[0], 2)
    before = resident_bytes()
    primitive = support.run(optimizers[1], 2)
    assert (resident_bytes() - before) / 4_000_000 < 50
    support.assert_close(primitive, fused, 1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdaFactor", {}), ("SGD", {"grad_centralization": True}), ("Shampoo", {})],
)
def test_matrix_rules_keep_no_tables_for_broadcasts(name, options):
    def stepped():
        optimizer = ms_optim.create(name, weights, backend="fused", **options)
        support.run(optimizer, 1)
        return optimizer

    weights = support.parameters([(256, 256)] * 48)
    kept = [stepped()]  # This one also fills MindSpore's pool.
    gc.collect()
    before = allocated_bytes()
    kept.append(stepped())
    gc.collect()
    assert (allocated_bytes() - before) / (48 * 256 * 256) < 8


def test_steps_allocate_nothing_that_lasts():
    optimizer = ms_optim.Lamb(
        support.parameters([(20_000,)]), 1e-3, skip_nonfinite=True, backend="fused"
    )
    gradients = [support.tensor(array) for array in support.gradient_arrays(0, [(20_000,)])]
    optimizer(gradients)
    before = resident_bytes()
    for _ in range(10_000):
        optimizer(gradients)
    assert resident_bytes() - before < 500_000
    tracemalloc.start()
    optimizer(gradients)
    assert tracemalloc.get_traced_memory()[1] < 10_000
    tracemalloc.stop()
