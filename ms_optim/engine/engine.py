"""The Engine: one optimizer's step, its state, and what the host can ask of them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import mindspore as ms
import numpy as np

from ms_optim.backends import memory, transfer
from ms_optim.backends.base import Backend
from ms_optim.compiler.program import Program, Runs
from ms_optim.engine import explaining, readout, skips
from ms_optim.engine.averaging import Averaging
from ms_optim.engine.history import Attempt, History, Statistics
from ms_optim.engine.idle import Idle
from ms_optim.engine.qk_clip import ClippingStep
from ms_optim.engine.ranks.agreement import Agreement, Checked
from ms_optim.engine.ranks.exchanges import Exchange
from ms_optim.engine.ranks.job import Ranks
from ms_optim.engine.ranks.messages import gather_on_host
from ms_optim.engine.ranks.step import ShardedStep
from ms_optim.engine.rates import Rates
from ms_optim.engine.step import DenseStep, GuardedStep
from ms_optim.engine.tables import StepWithTables, TableUpdate
from ms_optim.protocols import Parameter
from ms_optim.settings.request import Request
from ms_optim.state.counts import Counts
from ms_optim.state.entries import StateEntry
from ms_optim.state.scalars import Scalars
from ms_optim.state.views import Copies

STALE = (
    "this graph was compiled before add_param_group or another change to the optimizer; "
    "build the training step again"
)


@dataclass
class Surroundings:
    """What others have told an optimizer. It passes from each Engine to the next."""

    places: dict[int, int] = field(default_factory=dict)  # In the network, by a Parameter's id.
    listeners: list[Callable[[], None]] = field(default_factory=list)  # Called before each step.
    has_stepped: bool = False
    checked: Checked = field(default_factory=Checked)
    exchange: Exchange | None = None  # If a TrainStep sends the gradients by one.


@dataclass(frozen=True, eq=False)
class Engine:
    """What `build_engine` makes of a request. A change to the optimizer makes another."""

    request: Request
    program: Program
    ranks: Ranks  # Those that share the state, or have slices of the weights.
    runs: Sequence[Runs]  # Of each parameter, if the state is sharded.
    scalars: Scalars
    backend: Backend
    accumulator: Backend | None  # For the calls that do not update, if that saves work.
    tables: Mapping[int, TableUpdate]  # By the positions of their handles.
    entries: Sequence[StateEntry]
    counts: Counts
    # Called whenever a graph compiles the step. It may return another Engine for that graph.
    check_graph: Callable[[Engine], Engine | None]
    surroundings: Surroundings
    idle_positions: frozenset[int]
    idle_writes: set[int]  # The positions whose `IdleEntry` has been written.

    @cached_property
    def step(self) -> GuardedStep:
        """The Cell that is one call of the optimizer, from Python or in a graph."""
        dense = ShardedStep(self) if self.runs else DenseStep(self)
        inner = StepWithTables(self, dense) if self.tables else dense
        return GuardedStep(self, ClippingStep(self, inner) if self.request.scalings else inner)

    @cached_property
    def averaging(self) -> Averaging:
        return Averaging(self)

    @cached_property
    def idle(self) -> Idle:
        return Idle(self)

    @cached_property
    def agreement(self) -> Agreement:
        return Agreement(self)

    @cached_property
    def backend_for_shares(self) -> Backend:
        """A backend over the same state, which takes only this rank's runs of the gradients."""
        members = tuple(replace(each, takes_its_run=True) for each in self.program.members)
        program, first = replace(self.program, members=members), self.backend
        return type(first)(program, first.checker.weights, [*self.scalars.values()], first.layout)  # type: ignore[arg-type, call-arg]

    @cached_property
    def rates(self) -> Rates:
        return Rates(self)

    @cached_property
    def retired(self) -> threading.Event:
        """Set once a later Engine has the state. It can be held without holding this Engine."""
        return threading.Event()

    @cached_property
    def copies(self) -> Copies:
        return Copies()

    @cached_property
    def weights(self) -> tuple[Parameter, ...]:
        return tuple(parameter for _, parameter in self.request.parameters)

    @cached_property
    def history(self) -> History:
        if not self.request.options["statistics"]:
            raise RuntimeError("this optimizer keeps no statistics; build it with statistics=True")
        return History(self)

    @cached_property
    def _skips(self) -> skips.SkipWatch | None:
        return skips.SkipWatch(self) if self.request.options["skip_nonfinite"] else None

    @cached_property
    def is_one_call(self) -> bool:
        """Whether a step from Python is one native call, which no signal handler can interrupt."""
        return self.backend.is_one_call and not (self.tables or self.runs or self.request.scalings)

    def before_a_step(self) -> None:
        """Refuse a step that must not run, and take in what the user has written to the state."""
        self.averaging.before_a_step()
        if self.idle.may_change:
            self.idle.before_a_step()
        self.copies.before_a_step()
        self.counts.before_a_step()
        self.backend.settled_numbers()
        if isinstance(self.step.inner, ClippingStep):
            self.step.inner.before_a_step()
        for listener in tuple(self.surroundings.listeners):
            listener()
        if self._skips is not None:
            self._skips.before_a_step()

    def refuse_graphs(self, reason: str | None) -> None:
        """Make the graphs that hold this step fail with `reason`, or with None run again."""
        for backend in (self.backend, self.accumulator):
            if backend is not None:
                backend.refuse_graphs(reason)

    def retire(self) -> None:
        """Keep graphs from training state that a later Engine has taken over."""
        self.retired.set()
        self.refuse_graphs(STALE)

    @property
    def accumulated_calls(self) -> int:
        held = self.scalars.get("accumulated_calls")
        return 0 if held is None else int(held.asnumpy())

    def count_a_call(self) -> None:
        """Stand in for a call within a window, whose gradients an Exchange keeps."""
        self.before_a_step()
        self.write_scalar("accumulated_calls", self.accumulated_calls + 1)
        self.write_scalar("applied", 0)

    def settle_window(self) -> None:
        """Reduce the sums that each rank has of its own, if there are any. All ranks must."""
        if (exchange := self.surroundings.exchange) is not None and exchange.is_local:
            self.agreement.ranks.barrier("reducing accumulated gradients")
            exchange.settle(self)

    def note_loaded(self, identity: str) -> None:
        self.agreement.note_loaded(identity)
        if self.surroundings.exchange is not None:
            self.surroundings.exchange.after_a_load(self)

    def flush(self) -> ms.Tensor:
        """Close the open window with a call that has no gradients."""
        self.settle_window()
        calls = self.accumulated_calls
        last = max(calls, self.request.options["accumulate"] - 1)
        transfer.write(self.scalars["accumulated_calls"], last)
        transfer.write(self.scalars["window_padding"], last + 1 - calls)
        return self.step((None,) * len(self.request.parameters))

    def write_scalar(self, name: str, value: object) -> None:
        transfer.write(self.scalars[name], memory.to_numpy(value))

    def gather_sharded_state(self, keys: Container[str]) -> dict[StateEntry, np.ndarray]:
        """Return the whole of each sharded entry with one of these keys. Every rank must ask."""
        if not self.runs:
            return {}
        self.ranks.require_same(
            "calling state_dict()",
            self.scalars.global_step,
            "all ranks must call state_dict() after the same step",
        )
        self.settle_window()
        sharded = [entry for entry in self.entries if entry.runs and entry.key in keys]
        own, runs = [each.read_own() for each in sharded], [each.runs for each in sharded]
        whole = gather_on_host(own, runs, self.ranks)
        return {entry: flat.reshape(entry.shape) for entry, flat in zip(sharded, whole)}

    def recompute(self, entries: Sequence[StateEntry]) -> None:
        """Give per-tensor numbers the values that the rule would have, at today's settings."""
        readout.recompute(self, entries)

    def explain(self) -> str:
        return explaining.explanation(self)

    def in_network_order(self, positions: Iterable[int]) -> list[int]:
        """Sort parameters as the network lists them, or else as the optimizer does."""
        places = self.surroundings.places
        return sorted(positions, key=lambda at: (places.get(id(self.weights[at]), len(places)), at))

    def names_of(self, positions: Iterable[int]) -> list[str]:
        """Return parameters' names of today or, if some have become equal, their first ones."""
        names = [each.name for each in self.weights]
        if len(set(names)) < len(names):
            names = [name for name, _ in self.request.parameters]
        return [names[position] for position in positions]

    def attempts(self, most: int | None = None) -> list[Attempt]:
        """Return the latest attempts that the device still holds."""
        count = self.history.count
        return self.history.read(0 if most is None else count - most, count)

    def statistics(self) -> dict[str, Statistics]:
        return next((each.statistics for each in self.attempts(1)), {})

    def culprits(self) -> list[str]:
        if not any(self.request.options[name] for name in ("skip_nonfinite", "statistics")):
            raise RuntimeError(
                "this optimizer does not look at its gradients; build it with skip_nonfinite=True "
                "or statistics=True"
            )
        return skips.culprits(self)
