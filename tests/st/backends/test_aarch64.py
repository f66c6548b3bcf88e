"""The CPU's kernels, compiled for a Kunpeng 920 and run under qemu, give x86-64's bytes."""

import ctypes
import platform
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim._mindspore import address_of
from ms_optim.backends.fused import cache, compilers, library
from ms_optim.backends.fused.launch import KINDS
from ms_optim.kge.models.fused import kernel_source
from tests import support

CROSS, QEMU, OBJDUMP = "aarch64-linux-gnu-g++", "qemu-aarch64", "aarch64-linux-gnu-objdump"
SHAPES = [(70_001,), (7,), (33, 100)]  # Enough for two threads, with whole blocks and tails.
CHUNKS, WORKSPACE = 1, 3  # Of `Input` in call.h.

pytestmark = pytest.mark.skipif(
    (support.DEVICE, platform.machine()) != ("CPU", "x86_64")
    or not all(map(shutil.which, (CROSS, QEMU))),
    reason="needs x86-64 and: apt install g++-aarch64-linux-gnu qemu-user",
)


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def compiler_with(*target, **changes):
    native = compilers.cpu_compiler()
    flags = [flag for flag in native.flags if flag != "-march=native"]
    return replace(native, flags=(*flags, *target), **changes)


class Kunpeng:
    def __init__(self, folder):
        self.folder, self.caller = folder, folder / "call_kernel"
        version = output_of(CROSS, "--version")
        self.compiler = compiler_with("-mcpu=tsv110", command=(CROSS,), version=version)
        self.root = (
            Path(output_of(CROSS, "-print-file-name=libc.so.6").strip()).resolve().parents[1]
        )
        output_of(CROSS, Path(__file__).with_name("call_kernel.cc"), "-ldl", "-o", self.caller)

    def instructions(self, source):
        listing = output_of(OBJDUMP, "-d", cache.built(source, self.compiler))
        return set(re.findall(r"\t(\w+)\tv\d+\.", listing))

    def call(self, source, function, buffers, *arguments):
        """The buffers after the call. Those and the arguments are bytes or numbers."""
        given = [*arguments, "--", *buffers]
        words = list(given)
        for index, each in enumerate(given):
            if isinstance(each, bytes):
                words[index] = self.folder / str(index)
                words[index].write_bytes(each)
        built = cache.built(source, self.compiler)
        output_of(QEMU, "-L", self.root, self.caller, built, function, *map(str, words))
        places = words[-len(buffers) :]
        return [each.read_bytes() if isinstance(each, Path) else each for each in places]


@pytest.fixture(scope="module")
def kunpeng(tmp_path_factory):
    return Kunpeng(tmp_path_factory.mktemp("aarch64"))


def bytes_of(tensors):
    ms.runtime.synchronize()
    return [ctypes.string_at(address_of(each), each.nbytes) for each in tensors]


def assert_same_bytes(actual, expected):
    support.assert_same(
        *([np.frombuffer(each, np.uint8) for each in x] for x in (actual, expected))
    )


@pytest.mark.parametrize(
    ("dtype", "options", "size", "instructions"),
    [
        pytest.param(ms.float32, {}, 1, {"fsqrt", "fdiv"}, id="float32"),
        pytest.param(ms.float32, {"clip_norm": 1.0}, 1, {"fcvtl2"}, id="clipped"),
        pytest.param(ms.float32, {"state_dtype": "bfloat16"}, 1, {"shll"}, id="bfloat16 state"),
        pytest.param(ms.float32, {"state_dtype": "int8"}, 1, {"sxtl", "xtn"}, id="int8 state"),
        pytest.param(ms.float16, {}, 1, {"fcvtl", "fcvtn"}, id="float16 weights"),
        pytest.param(ms.float32, {"eps": 1e-30}, 1e-18, set(), id="subnormal squares"),
        pytest.param(ms.float32, {"eps": 1e-30}, 1e-38, set(), id="subnormal gradients"),
    ],
)
def test_a_dense_step(dtype, options, size, instructions, kunpeng):
    optimizer = ms_optim.AdamW(support.parameters(SHAPES, dtype), backend="fused", **options)
    backend = optimizer._engine.backend
    fixed = backend.only.leading[1:]
    kinds = bytes([0] * len(fixed) + [KINDS[dtype]] * len(SHAPES))
    emulated = bytes_of(fixed)
    for step in range(3):
        arrays = support.gradient_arrays(step, SHAPES)
        gradients = [support.tensor(size * each, dtype) for each in arrays]
        given = emulated[: len(fixed)] + bytes_of(gradients)
        emulated = kunpeng.call(backend.text, "Segment0", given, kinds, fixed[CHUNKS].shape[0])
        optimizer(gradients)
    native = bytes_of([*fixed, *gradients])
    # Its partial sums are in float64, over as many lanes as the processor has.
    del native[WORKSPACE], emulated[WORKSPACE]
    assert_same_bytes(emulated, native)
    assert instructions <= kunpeng.instructions(backend.text)


def test_the_products_of_a_knowledge_graph_step(kunpeng, monkeypatch):
    if " fma " not in compilers.cpu_compiler().processor:
        pytest.skip("needs a processor that fuses a product and a sum")
    # Four lanes, as aarch64 has: their number decides the order of the sums outside the products.
    narrow = compiler_with("-march=x86-64", "-mfma")
    monkeypatch.setattr(compilers, "cpu_compiler", lambda: narrow)
    sizes = triples, entities, chunks, drawn, width = 74, 50, 2, 61, 90  # Panels of each width.
    shapes = [(entities, width), (chunks, drawn, width), (triples, width)]
    ends = np.random.default_rng(0).integers(entities, size=(2, triples), dtype=np.int32)
    settings = np.array([1, 0, 1, 1e-3, 3, 0, 0, 0, 0, 0, 0], np.float32)  # ComplEx.
    slopes = [np.zeros(shape, np.float32) for shape in shapes]
    rows = [each / 4 for each in support.random_arrays(shapes)]
    arrays = [*ends, *rows, *[None] * 4, settings, *slopes]

    given = [0 if each is None else each.tobytes() for each in arrays]
    emulated = kunpeng.call(kernel_source(), "Differentiate", given, *sizes)
    data = (ctypes.c_void_p * len(arrays))(*(0 if a is None else a.ctypes.data for a in arrays))
    assert library.for_cpu(kernel_source()).Differentiate(data, *map(ctypes.c_int64, sizes)) == 0
    assert all(np.isfinite(each).all() and each.all() for each in slopes)
    assert_same_bytes(emulated[-3:], [each.tobytes() for each in slopes])
    assert "fmla" in kunpeng.instructions(kernel_source())
