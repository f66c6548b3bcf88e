"""Checks that the ranks train one model: when an optimizer is built, before steps, and in saves.

Messages carry no tag, so every rank checks at the same calls, whatever it has been told itself.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from mindspore import nn

from ms_optim import devices
from ms_optim._mindspore import requires_grad
from ms_optim.engine.ranks import comparing
from ms_optim.engine.ranks.job import Ranks, parallel_mode, ranks_met
from ms_optim.engine.ranks.replicas import note_trained, replicas_of
from ms_optim.protocols import Parameter
from ms_optim.schedules.base import Schedule

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine

CALLS_BETWEEN_CHECKS = 100  # Off the CPU, where a check makes the host wait for the device.
_STEP = "taking a step"
_OWN_CHOICE = {"backend", "offload", "compact_checkpoints", "use_locking"}  # Of each rank.
_PROBED_STEPS = np.unique(np.geomspace(1, 2**30, 400).round()) - 1
_ALIKE = "all ranks must build the same optimizer for the same parameters, and change it alike"
_LOADED, _STEPS = "what they loaded", "their counts of steps"
_RATES, _FROZEN = "their rates or loss scales", "their frozen parameters"
_ADVICE = {
    _LOADED: "load the same checkpoint on every rank",
    _STEPS: "load the same checkpoint on every rank, and call the optimizer equally often",
    _RATES: "set a rate on every rank, from numbers that are the same on all",
    _FROZEN: "set requires_grad on every rank or on none",
}


@dataclass
class Checked:
    """What the checks remember. It passes from each Engine to the next."""

    loaded: str = ""  # Identifies the last state that was loaded.
    is_new: bool = True  # The weights have not been compared since the last load or change.
    calls: int = 0
    untrained: Sequence[Parameter] = ()  # The network's other weights, until the first step.


class Agreement:
    """Compares an Engine with those of the other ranks. In a single process it does nothing."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._checked = engine, engine.surroundings.checked
        request = engine.request
        note_trained(engine.weights)
        self._shared = [at for at in request.dense if at not in request.slices]
        tables = (each for table in request.tables.values() for each in table.get_parameters())
        self._weights = [engine.weights[at] for at in self._shared]
        self._weights += [each for each in tables if not each.layerwise_parallel]

    @property
    def ranks(self) -> Ranks:
        engine = self._engine
        return engine.ranks if engine.ranks.count > 1 else replicas_of(engine.weights)

    def after_building(self) -> None:
        """Compare what the constructor was given. The weights may yet be loaded."""
        if (ranks := self.ranks).count > 1:
            task = "building an optimizer"
            _refuse(comparing.differences(ranks, task, self._built))
            self._checked.is_new = True
            if comparing.is_broadcasting():  # Now, since a loop has a gradient before its step.
                comparing.require_same_weights(ranks, task, self._weights)

    def before_a_step(self, gradients: object = None, always: bool = False) -> None:
        """Compare all that a step depends on: `always` or on CPU, and otherwise now and then."""
        if ranks_met().count == 1:
            return
        self._refuse_new_slices()
        if (ranks := self.ranks).count > 1:
            is_due = self._checked.calls % CALLS_BETWEEN_CHECKS == 0
            self._checked.calls += 1
            if always or is_due or devices.current().is_host:
                self._compare(ranks, gradients)

    def before_a_graph(self) -> None:
        """A graph's gradients cannot be seen, so something must vouch for them."""
        if self._engine.runs and replicas_of(self._engine.weights).count == 1:
            raise unreduced()
        self.before_a_step()

    def before_a_save(self, ranks: Ranks) -> None:
        """Refuse to join shares of different runs."""
        task = "calling save_shards()"
        step = self._engine.scalars.global_step
        ranks.require_same(task, step, "all ranks must call save_shards() after the same step")
        if self._engine.runs:
            _refuse(comparing.differences(ranks, task, {_LOADED: self._checked.loaded}))
            comparing.require_same_weights(ranks, task, self._weights, 0)

    def note_loaded(self, identity: str) -> None:
        self._checked.loaded, self._checked.is_new = identity, True

    def _compare(self, ranks: Ranks, gradients: object) -> None:
        engine, checked = self._engine, self._checked
        listed = dict(enumerate(gradients)) if isinstance(gradients, (tuple, list)) else {}
        trained = [at for at in self._shared if engine.weights[at].requires_grad]
        with ranks.waiting(_STEP):  # Reading a tensor waits for the AllReduces before it.
            given = comparing.samples(list(map(listed.get, trained)))
            weights = comparing.samples(self._weights)
            facts = {**self._built, **self._now()}
        # These decide what is compared next, so all ranks must know of a difference.
        leads = {"new": checked.is_new, "w": comparing.checksum(weights)}
        leads["g"] = comparing.checksum(given)
        found = comparing.differences(ranks, _STEP, {**facts, **leads})
        _refuse({name: differing for name, differing in found.items() if name not in leads})
        if checked.is_new or "new" in found:
            untrained = checked.untrained if engine.scalars.global_step == 0 else ()
            comparing.require_same_weights(ranks, _STEP, [*self._weights, *untrained])
            checked.is_new, checked.untrained = False, ()
        elif "w" in found:  # Gathered weights cannot drift.
            tolerance = 0 if engine.runs else comparing.DRIFT
            comparing.require_same_weights(ranks, _STEP, self._weights, tolerance)
        if "g" in found:
            comparing.require_same_gradients(
                ranks, _STEP, [engine.weights[at] for at in trained], given
            )

    @cached_property
    def _built(self) -> dict[str, object]:
        request = self._engine.request
        options = _described(request.options)
        if self._engine.ranks.count == 1:  # One rank may keep statistics for a Monitor.
            del options["statistics"]
        forms = [
            None if each.layerwise_parallel else (name, each.shape, str(each.dtype))
            for name, each in request.parameters
        ]
        rules = [group.declaration.name for group in request.group_of_each]
        groups = [_described(group.settings) for group in request.groups]
        facts = {
            "their parameters' names, shapes, dtypes or order": forms,
            "their rules or groups": (rules, [group.number for group in request.group_of_each]),
            **options,
            "their rates or other settings": groups,
            "their shares of the state, which follow what was frozen": self._engine.runs,
        }
        return {name: comparing.digest(fact) for name, fact in facts.items()}

    def _now(self) -> dict[str, object]:
        scalars = self._engine.scalars
        counts = (scalars[name] for name in ("global_step", "accumulated_calls") if name in scalars)
        return {
            _LOADED: self._checked.loaded,
            _STEPS: [each.asnumpy().item() for each in counts],
            _RATES: [comparing.checksum(scalars[name].asnumpy()) for name in self._settings],
            _FROZEN: list(map(requires_grad, self._engine.weights)),
        }

    @cached_property
    def _settings(self) -> list[str]:
        """The scalars that a step takes as given. Those that it computes may round differently."""
        program, scalars = self._engine.program, self._engine.scalars
        computed = {each.slot.name for each in program.stores} - {"current_loss_scale"}
        fed = [slot.name for slot in program.fed.values()]
        return [*(name for name in scalars.initial if name not in computed), *fed]

    def _refuse_new_slices(self) -> None:
        request = self._engine.request
        for at in request.dense:
            name, parameter = request.parameters[at]
            if parameter.layerwise_parallel != (at in request.slices):
                raise ValueError(
                    f"layerwise_parallel of {name!r} has changed, and with it the norms over the "
                    "ranks; set it before you build the optimizer"
                )


def unreduced() -> ValueError:
    return ValueError(
        "a sharded optimizer needs the same gradients on every rank, but the parallel mode "
        f"is {parallel_mode()!r}; first call ms.set_auto_parallel_context("
        "parallel_mode=ms.ParallelMode.DATA_PARALLEL, gradients_mean=True)"
    )


def _refuse(found: comparing.Differences) -> None:
    for name, differing in found.items():
        raise comparing.unlike(name, differing, _ADVICE.get(name, _ALIKE))


def _described(settings: Mapping[str, object]) -> dict[str, object]:
    return {name: _comparable(settings[name]) for name in sorted(settings.keys() - _OWN_CHOICE)}


def _comparable(value: object) -> object:
    """Return a setting in a form whose `repr` is the same in every process."""
    if isinstance(value, Schedule):
        return value(_PROBED_STEPS).astype(np.float32).tolist()
    if isinstance(value, nn.Cell):  # Its values are compared in each step.
        return type(value).__name__
    if isinstance(value, (tuple, list)):
        return list(map(_comparable, value))
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return re.sub(r" at 0x\w+", "", repr(value))
