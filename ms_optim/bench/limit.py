"""The floors under a step: moving its bytes, and MindSpore's cost for a graph of its inputs."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim.backends import memory
from ms_optim.backends.fused import cache, compilers, library
from ms_optim.backends.fused.backend import PREFETCH_BYTES
from ms_optim.backends.fused.c_text import native_text
from ms_optim.bench.contenders import wait_for_mindspore
from ms_optim.bench.timing import Contender
from ms_optim.cell.optimizer import Optimizer
from ms_optim.compiler.passes import arrange
from ms_optim.compiler.program import GRADIENT
from ms_optim.engine import readout
from ms_optim.language import host
from ms_optim.language.nodes import Level, Node, walk

_LINE = 64  # Bytes. A turn of the loop takes this many elements, so whole lines of any stream.
_LOOP = """
#include <stdint.h>
{pool}
typedef float Line __attribute__((vector_size({line})));

// As the step does, a large loop does not read what it overwrites.
static bool is_large;
static inline void overwrite(Line& to, const Line& x) {{
#if defined(__AVX2__)
  typedef float Half __attribute__((vector_size(32)));
  for (int half = 0; is_large && half < 2; half++) {{
    asm("vmovntps %1, %0" : "=m"(((Half*)&to)[half]) : "x"(((const Half*)&x)[half]));
  }}
  if (is_large) return;
#endif
  to = x;
}}

extern "C" void Move(Line** streams, int64_t turns) {{
  is_large = turns * {line} >= 1 << 22;
  int64_t grain = turns / (RUNS_PER_THREAD * threads) + 1;
  in_parallel(turns, grain, threads, [&](int64_t begin, int64_t end) {{
    {pointers}
    for (int64_t i = begin; i < end; i++) {{
      Line x = {{}};
      {body}
    }}
  }});
}}
"""
_NOTHING = 'extern "C" int Nothing(int, void**, int*, void*, void*, void*, void*) { return 0; }'


@dataclass(frozen=True)
class Stream:
    """An array that a step must pass over."""

    itemsize: int
    read: bool
    written: bool


def streams_of(optimizer: Optimizer) -> list[Stream]:
    """What the next step must read and write of its largest tensor, each counted once."""
    engine, members = optimizer._engine, optimizer._engine.program.members
    now, index = readout.now(engine), max(range(len(members)), key=lambda each: members[each].size)

    def leaf(found: Node) -> float:
        if found.op == "setting":
            return readout.current_setting(engine, now, index, found.attr)
        if found.op == "load" and found.level is Level.TENSOR and not found.attr.temporary:
            return engine.backend.layout.region(index, found.attr).read()[0]
        return float(now.get(found, 1.0))  # A gradient is present, and its sums are finite.

    def holds(condition: Node) -> bool:
        leaves = [
            found
            for found in walk([condition], lambda each: each.op != "dot")
            if found.op == "dot" or not (found.args or found.op == "const")
        ]
        return bool(host.evaluate(condition, {found: leaf(found) for found in leaves}))

    works = arrange(engine.program).kernels[members[index].kernel].values()
    read = {
        found.attr
        for work in works
        for found, needed in work.needed.items()
        if found.op == "load" and holds(needed)
    }
    written = {
        store.slot
        for work in works
        for store in work.stores
        if store.slot.level is Level.ELEMENT and holds(store.when)
    }
    return [
        Stream(
            optimizer.parameters[index].itemsize
            if slot == GRADIENT
            else memory.numpy_dtype(slot.dtype).itemsize,
            slot in read,
            slot in written,
        )
        for slot in sorted(read | written, key=lambda slot: slot.name)
        if not slot.per_block and not slot.temporary
    ]


def bytes_per_element(streams: Sequence[Stream]) -> int:
    return sum(stream.itemsize * (stream.read + stream.written) for stream in streams)


def _plain_loop(streams: Sequence[Stream]) -> str:
    lines = [
        (stream, f"s{index}[{stream.itemsize} * i + {part}]")
        for index, stream in enumerate(streams)
        for part in range(stream.itemsize)
    ]
    body = [
        f"__builtin_prefetch((char*)&{line} + {PREFETCH_BYTES});"
        for stream, line in lines
        if stream.read
    ]
    body += [f"x += {line};" for stream, line in lines if stream.read and not stream.written]
    body += [
        f"{line} += x;" if stream.read else f"overwrite({line}, x);"
        for stream, line in lines
        if stream.written
    ]
    pointers = [f"Line* s{index} = streams[{index}];" for index in range(len(streams))]
    return _LOOP.format(
        pool=native_text("thread_pool.h"),
        line=_LINE,
        pointers=" ".join(pointers),
        body=" ".join(body),
    )


def moving_bytes(streams: Sequence[Stream], elements: int) -> Contender:
    """A plain loop over flat arrays with the step's threads, or on a device a copy."""
    if not devices.current().is_host:
        floats = np.ones(bytes_per_element(streams) * elements // 8, np.float32)
        source, target = (ms.Parameter(ms.Tensor(floats), name=name) for name in ("from", "to"))
        return Contender(lambda: ops.assign(target, source), wait_for_mindspore)
    turns = -(-elements // _LINE)
    arrays = [memory.zeros(turns * _LINE * stream.itemsize // 4, "float32") for stream in streams]
    for array in arrays:
        array[:] = 1  # Untouched pages are all one page, which stays in the cache.
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    move = library.for_cpu(_plain_loop(streams)).Move
    return Contender(lambda keep=arrays: move(pointers, ctypes.c_int64(turns)))  # type: ignore[misc]


class EmptyUpdate(ms.nn.Cell):
    """A kernel that is given every weight and gradient, and does nothing."""

    def __init__(self, weights: ms.ParameterTuple) -> None:
        super().__init__(auto_prefix=False)
        path = cache.built(_NOTHING, compilers.cpu_compiler())
        self.weights = weights
        self.nothing = ops.Custom(f"{path}:Nothing", (1,), ms.float32, "aot")
        self.nothing.add_prim_attr("side_effect_mem", True)

    def construct(self, gradients: tuple[ms.Tensor, ...]) -> ms.Tensor:
        return self.nothing(*(self.weights + gradients))
