"""Runs the Engine's checks before each run of a graph that holds its step.

A graph fixes which parameters train, some settings and, under `jit`, where memory lies.
MindSpore notices no change to those. It does look its graph up before each run, so `watch` wraps
that lookup, and has a graph compiled again once it is out of date. Other graphs are not affected.
"""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import TypeVar

import mindspore as ms

from ms_optim import _mindspore
from ms_optim.backends import transfer
from ms_optim.engine.engine import STALE, Engine
from ms_optim.engine.ranks.job import ranks_met
from ms_optim.stock import frames

_Result = TypeVar("_Result")


class _CompiledStep:
    """What a graph took for granted when it compiled an Engine's step."""

    def __init__(self, engine: Engine, holds_memory: bool) -> None:
        self.engine, self.retired = weakref.ref(engine), engine.retired
        self._is_replaced = engine.idle.is_replaced
        self._holds_memory = holds_memory
        self._is_for_export = frames.is_exporting()  # It may hold a copy of the state.
        for each in self._held(engine):  # The first run would move it, which is no change.
            transfer.to_device(each)
        self._facts = self._facts_of(engine)

    def _held(self, engine: Engine) -> tuple[ms.Parameter, ...]:
        if not self._holds_memory:
            return ()
        tables = (each.weights for each in engine.request.tables.values() if not each.has_own_rule)
        settled = engine.backend.settled_numbers()
        scalars = (each for name, each in engine.scalars.saved.items() if name not in settled)
        return (*engine.weights, *tables, *scalars)

    def _facts_of(self, engine: Engine) -> tuple[list[bool], list[int], Mapping[str, float]]:
        addresses = map(_mindspore.address_of, self._held(engine))
        trains = map(_mindspore.requires_grad, engine.weights)
        return list(trains), list(addresses), engine.backend.settled_numbers()

    def is_current(self) -> bool:
        if self._is_replaced.is_set():
            return False
        engine = self.engine()
        return engine is None or (self._facts_of(engine) == self._facts and not self._is_for_export)


class _Compiling(threading.local):
    engines: list[Engine] | None = None  # Those whose steps the running compilation has met.


_compiling = _Compiling()
_steps: dict[str, list[_CompiledStep]] = {}  # By MindSpore's name for the graph, its phase.
# What to call before each graph, with an optimizer, for as long as it returns true.
BEFORE_GRAPHS = weakref.WeakKeyDictionary[ms.nn.Cell, Callable[[ms.nn.Cell], bool]]()


def note_step(engine: Engine) -> None:
    """Record that the graph being compiled holds this Engine's step."""
    if _compiling.engines is not None:
        _compiling.engines.append(engine)


def holds(engine: Engine) -> bool:
    """Tell whether any graph has compiled this Engine's step."""
    return any(each.engine() is engine for steps in _steps.values() for each in steps)


def _checked(
    look_up: Callable[..., _Result], forget: Callable[[str, tuple[object, ...]], None], is_jit: bool
) -> Callable[..., _Result]:
    def phase_of(result: object) -> str:
        return str(result[0] if isinstance(result, tuple) else result)

    @functools.wraps(look_up)
    def checked(executor: object, *args: object, **kwargs: object) -> _Result:
        outer, met = _compiling.engines, list[Engine]()
        for optimizer, call in list(BEFORE_GRAPHS.items()) if outer is None else ():
            if not call(optimizer):
                BEFORE_GRAPHS.pop(optimizer, None)
        _compiling.engines = met
        try:
            result = look_up(executor, *args, **kwargs)
            steps = () if met else _steps.get(phase_of(result), ())
            if not all(each.is_current() for each in steps):
                forget(phase_of(result), args)
                result = look_up(executor, *args, **kwargs)
        finally:
            _compiling.engines = outer
        if met:
            _steps[phase_of(result)] = [_CompiledStep(each, is_jit) for each in dict.fromkeys(met)]
        elif any(each.retired.is_set() for each in steps):  # On Ascend no graph can stop itself.
            raise RuntimeError(STALE)
        else:
            for engine in filter(None, (each.engine() for each in steps)):
                engine.before_a_step()
        for engine in filter(None, (each.engine() for each in _steps.get(phase_of(result), ()))):
            if ranks_met().count > 1 and not frames.is_exporting():
                engine.agreement.before_a_graph()
                engine.settle_window()
        return result

    return checked


@functools.cache
def watch() -> None:
    """Start checking graphs, if that has not been done."""
    for executor, forget, is_jit in _mindspore.GRAPH_EXECUTORS:
        if executor is None:
            warnings.warn(
                f"ms_optim cannot check the graphs of MindSpore {ms.__version__}; build the "
                "training step again after changing requires_grad or loading weights",
                RuntimeWarning,
                stacklevel=2,
            )
        else:
            executor.compile = _checked(executor.compile, forget, is_jit)
