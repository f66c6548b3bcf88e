"""One row of the benchmark: an optimizer on a workload, beside its peers and its limit."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import mindspore as ms
import numpy as np

from ms_optim import devices
from ms_optim.backends.memory import to_numpy
from ms_optim.backends.scratch import folder_of_this_process
from ms_optim.bench import contenders, limit, workloads
from ms_optim.bench.contenders import gradients_of, in_mindspore, our_optimizer, parameters_of
from ms_optim.bench.timing import Contender, Following, in_turns
from ms_optim.cell.optimizer import Optimizer


def reset_peak() -> int | None:
    """Gives the bytes held now, or None where the peak cannot be reset."""
    if not devices.current().is_host:
        ms.runtime.reset_max_memory_allocated()
        return peak()
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)  # Or the step would reuse memory that is counted already.
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError):
        return None
    return peak()


def peak() -> int:
    if not devices.current().is_host:
        return ms.runtime.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


PEERS = ("torch", "stock", "deepspeed")
TOLERANCE = 1e-5
_Cell = TypeVar("_Cell", bound=ms.nn.Cell)


@dataclass
class Result:
    """Times are milliseconds for each step; None is a peer that does not exist or run."""

    optimizer: str
    workload: str
    dtype: str
    mode: str
    backend: str
    ours: float
    limit: float
    bytes_per_element: int
    empty_graph: float | None
    torch: float | None
    torch_variant: str | None
    stock: float | None
    stock_failure: str | None
    ratios: dict[str, float]  # Of the limit's and the peers' times to ours.
    first_step_seconds: float
    state_bytes: int
    peak_bytes: int | None
    error: float
    stock_first_step_seconds: float | None = None
    stock_peak_bytes: int | None = None
    deepspeed: float | None = None
    bytes_per_parameter: float | None = None  # Of weights, gradients and state.

    @property
    def is_right(self) -> bool:
        return self.error <= TOLERANCE


@contextlib.contextmanager
def in_mode(mode: str) -> Iterator[None]:
    before = ms.get_context("mode")
    ms.set_context(mode=contenders.MODES[mode])
    try:
        yield
    finally:
        ms.set_context(mode=before)


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    # The folder outlives the block: MindSpore opens a kernel's file whenever it compiles again.
    folder = tempfile.mkdtemp(dir=folder_of_this_process())
    before = os.environ.get("MS_OPTIM_CACHE")
    os.environ["MS_OPTIM_CACHE"] = folder
    try:
        yield
    finally:
        os.environ["MS_OPTIM_CACHE"] = before or ""  # Empty is as good as unset.


def measure(
    name: str,
    workload: str,
    dtype: str,
    mode: str,
    rounds: int,
    peers: tuple[str, ...] = PEERS,
    **options: object,
) -> Result:
    """`options` are for our optimizer alone."""
    shapes = workloads.WORKLOADS[workload]
    start, slopes = (workloads.arrays(shapes, seed) for seed in (0, 1))
    with in_mode(mode), empty_cache():
        weights, gradients = parameters_of(start, dtype=dtype), gradients_of(slopes, mode, dtype)
        start_mindspores_compiler(mode)
        ours, optimizer, first_step, peak = first_steps(name, weights, gradients, mode, **options)
        streams = limit.streams_of(optimizer)
        entrants = {
            "ours": ours,
            "limit": limit.moving_bytes(streams, sum(array.size for array in start)),
        }
        if mode == "graph":
            empty = in_mindspore(limit.EmptyUpdate(weights), gradients, mode)
            entrants["empty"] = Following(entrants["limit"], empty)
        variant = failure = stock_first_step = stock_peak = None
        if "torch" in peers and (found := contenders.fastest_in_torch(name, start, slopes, dtype)):
            variant, entrants["torch"] = found
        is_wanted = "deepspeed" in peers and dtype == "float32"
        if is_wanted and (deepspeed := contenders.in_deepspeed(name, start, slopes)):
            entrants["deepspeed"] = deepspeed
        if "stock" in peers and dtype == "float32":  # The stock classes have no master weights.
            try:
                if build := contenders.stock_optimizer(name, parameters_of(start, "stock")):
                    entrants["stock"], _, stock_first_step, stock_peak = _first_steps(
                        build, gradients, mode
                    )
            except (RuntimeError, ValueError, TypeError) as error:
                failure = next(line for line in str(error).splitlines() if line.strip("- "))
        turns = in_turns(entrants, rounds)
        times = {name: turns.milliseconds(name) for name in entrants}
        ratios = {name: turns.ratio(name, "ours") for name in ("limit", *PEERS) if name in entrants}
        entrants.clear()  # The replay needs their memory.
        error_of_weights = _replay_error(name, optimizer, start, slopes, options, ours.steps_taken)
    state_bytes = sum(entry.bytes for entry in optimizer._engine.entries)
    return Result(
        name,
        workload,
        dtype,
        mode,
        optimizer.backend,
        times["ours"],
        times["limit"],
        limit.bytes_per_element(streams),
        times.get("empty"),
        times.get("torch"),
        variant,
        times.get("stock"),
        failure,
        ratios,
        first_step,
        state_bytes,
        peak,
        error_of_weights,
        stock_first_step,
        stock_peak,
        times.get("deepspeed"),
        2 * weights[0].itemsize + state_bytes / sum(array.size for array in start),
    )


def first_steps(
    name: str,
    weights: ms.ParameterTuple,
    gradients: Sequence[ms.Tensor],
    mode: str,
    **options: object,
) -> tuple[Contender, Optimizer, float, int | None]:
    """Also the seconds to build and take one step, and the most memory that three steps added."""
    return _first_steps(partial(our_optimizer, name, weights, **options), gradients, mode)


def _first_steps(
    build: Callable[[], _Cell], gradients: Sequence[ms.Tensor], mode: str
) -> tuple[Contender, _Cell, float, int | None]:
    contenders.wait_for_mindspore()
    before, began = reset_peak(), time.perf_counter()
    optimizer = build()
    stepping = in_mindspore(optimizer, gradients, mode)
    stepping.seconds_per_step(1)
    seconds = time.perf_counter() - began
    stepping.seconds_per_step(2)
    return stepping, optimizer, seconds, None if before is None else peak() - before


def start_mindspores_compiler(mode: str) -> None:
    """A process's first graph is slow, whichever optimizer is in it."""
    one = [np.ones(1, np.float32)]
    stock = ms.nn.SGD(parameters_of(one, "first"))
    in_mindspore(stock, gradients_of(one, mode), mode).seconds_per_step(1)


def _replay_error(
    name: str,
    optimizer: Optimizer,
    start: list[np.ndarray],
    slopes: list[np.ndarray],
    options: Mapping[str, object],
    steps: int,
) -> float:
    """How far the timed weights are from the other backend's after as many steps."""
    sample = list(range(len(start)))
    if not any(kernel.terms for kernel in optimizer._engine.program.kernels):
        # Tensors do not affect each other, so some do for all.
        affordable = [index for index in sample if start[index].size <= 1_000_000]
        sample = sorted({max(affordable, key=lambda index: start[index].size), sample[-1]})
    other = "primitive" if optimizer.backend == "fused" else "fused"
    dtype = optimizer.parameters[0].dtype
    weights = [
        ms.Parameter(ms.Tensor(start[i], dtype), optimizer.parameters[i].name) for i in sample
    ]
    replay = our_optimizer(name, weights, **{**options, "backend": other})
    gradients = tuple(ms.Tensor(slopes[index], dtype) for index in sample)
    for _ in range(steps):
        replay(gradients)
    differences = [
        np.abs(to_numpy(optimizer.parameters[index]).astype(np.float32) - to_numpy(right))
        for index, right in zip(sample, replay.parameters)
    ]
    return float(np.max([np.max(each) for each in differences]))
