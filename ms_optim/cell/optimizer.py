"""The Cell that every optimizer is."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import mindspore as ms
from mindspore import nn, ops

from ms_optim import devices
from ms_optim._mindspore import call_eagerly, own_parameters
from ms_optim.cell import assignment, thawing
from ms_optim.cell.copying import Packed, blank
from ms_optim.cell.declaring import read_declaration
from ms_optim.checkpoints import loading
from ms_optim.checkpoints.listing import Listing
from ms_optim.checkpoints.loading import Loading, Strictness
from ms_optim.engine.building import build_engine
from ms_optim.engine.engine import Engine
from ms_optim.engine.history import Attempt, Statistics
from ms_optim.engine.step import GuardedStep
from ms_optim.language.rule import Settings
from ms_optim.protocols import Tensor
from ms_optim.settings import checks
from ms_optim.settings.declaration import Declaration
from ms_optim.settings.loss_scale import DynamicLossScale
from ms_optim.settings.options import MODIFIERS, OPTIONS
from ms_optim.settings.request import Request, read_request
from ms_optim.stock import export, frames, graphs, hooks, loader
from ms_optim.stock.attributes import StockView
from ms_optim.support.signals import signals_held

Gradients = Sequence[Tensor | None]
OBSERVERS: list[Callable[[Optimizer], None]] = []  # Told of each one that is built.
_Added = tuple[dict[str, object], dict[str, ms.Parameter], dict[str, nn.Cell]]  # By a subclass.
State = tuple[list[nn.Cell], Packed, dict[str, ms.Parameter], _Added]
_NEEDS = {
    "grad_norm": "clip_norm (inf will do) or skip_nonfinite",
    "skipped_steps": "clip_norm, skip_nonfinite or a DynamicLossScale",
    "skipped_spikes": "skip_spikes or skip_norm",
}


def _while_compiling(engine: Engine) -> Engine | None:
    graphs.note_step(engine)
    return export.stand_in_for(engine)


class Optimizer(hooks.StockOptimizer):
    """The base class of the optimizers, and the keywords and methods that they share.

    `opt(gradients)` takes one gradient for each of `opt.parameters`, in PyNative or graph mode. It
    returns a bool Tensor that says whether the weights were updated. A parameter that is frozen, or
    whose gradient is `None`, is left alone.

    An attribute that `mindspore.nn.Optimizer` has means what it does there. `opt.rate_scale` is a
    Parameter that starts at 1 and multiplies every group's rate.

    The keywords up to `shard` apply to the whole step. Those from `maximize` on take effect in the
    order of this list, and a group can set them, or switch them off with `False` or `None`.
    `cautious` and `lookahead` change the weights after the optimizer has computed them, which does
    not suit `FTRL` or the schedule-free optimizers.

    `docs/memory.md` has the limits of the keywords that save memory. A subclass can declare a new
    optimizer: `docs/writing-a-rule.md` shows how.

    Args:
        backend: `"fused"` compiles a kernel or raises, and `"primitive"` uses MindSpore's own ops.
            `"auto"` is fused if possible, and otherwise warns once. `opt.backend` says which runs.
        clip_norm: Scale all gradients down to this global L2 norm. It implies `skip_nonfinite`.
        clip_value: Limit each element of the gradients to plus or minus this, after `clip_norm`.
        accumulate: Update once in this many calls, with the mean gradient.
        accumulate_dtype: How their sum is stored: `"float32"`, or `"bfloat16"` in half the memory.
        loss_scale: A number that the gradients are divided by, or a `DynamicLossScale`.
        skip_nonfinite: Drop an update whose gradients hold inf or NaN, and count it in
            `opt.skipped_steps`. After 100 in a row, not counting those that lower a dynamic loss
            scale, a step raises `FloatingPointError` and names the parameters.
        skip_spikes: Drop an update whose global gradient norm is more than 6 standard deviations
            above the mean of the last 128, once there are 64. A lasting rise is accepted after a
            few updates. Like `skip_norm` and `zclip`, it implies `skip_nonfinite`.
        skip_norm: Drop an update whose global gradient norm is above this.
        zclip: Scale the gradients down where their global norm is far above its moving average
            (Kumar et al., 2025).
        qk_clip: The network, whose `QKClip` layers say which rows to scale down after an update.
        statistics: Measure each parameter's gradient, weights and update, for `opt.statistics()`.
        master_weights: Update float16 and bfloat16 parameters through a float32 copy.
        master_bits: With 24, a master is its weight and one more byte, in place of four more.
        compact_checkpoints: Save small state and 24-bit masters as they lie, and not as float32.
        offload: On a GPU, keep state and masters on the host, and update the weights there.
        seed: Seeds the random rounding of state and weights that have fewer than 32 bits.
        shard: Under `msrun`, each rank keeps and updates only its share of the state.
        maximize: Negate the gradient. Weight decay still shrinks the weights.
        grad_centralization: Subtract from the gradient its mean over all axes but the first (Yong
            et al., 2020). Decay that is added to the gradient is centralized too. Vectors, and
            tensors with one weight for each output, are left alone.
        cautious: Drop the elements of a step that do not descend the current gradient, and divide
            the rest by the share that was kept (Liang et al., 2024). Decoupled decay and the state
            are not affected. It costs a second pass over the weights.
        cautious_decay: Decay only the weights that the step does not move away from 0 (Chen et al.,
            2025). Like the next keyword, it needs decoupled decay.
        corrected_decay: The learning rate's peak. The decay is multiplied by `lr` over this, for
            layers that a normalization follows (Defazio, 2025). It takes a group's `lr_scale`.
        lookahead: After every so many updates, move a slow copy of the weights towards them, and
            reset them to it (Zhang et al., 2019).
        lookahead_alpha: The share of the distance that the slow copy moves.
        swa_start: Keep the plain mean of the weights after updates `swa_start + swa_every`,
            `swa_start + 2 * swa_every`, and so on (Izmailov et al., 2018). Not with `ema`.
        swa_every: The updates between two terms of that mean.
        ema: Keep a moving average: `average += (1 - ema) * (weight - average)`.
        ema_warmup: In update `n`, limit `ema` to `(1 + n) / (10 + n)`, as TensorFlow does.
        ema_start: Start the average from the `"weights"` at the first update, or from `"zeros"`.
        state_dtype: How moments and the like are stored: `"float32"`, `"bfloat16"` or `"int8"`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.SGD([w], learning_rate=0.5, clip_value=1.0, accumulate=2)
        >>> print([bool(opt([2 * w])) for _ in range(2)], w.asnumpy())
        [False, True] [ 0.5 -1.5]
    """

    _declaration: ClassVar[Declaration]
    backend: str  # "fused" or "primitive": which one runs.
    rate_scale: ms.Parameter
    _engine: Engine
    _state: Listing
    _step: GuardedStep
    _is_building = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "rule" in vars(cls):
            cls._declaration = read_declaration(cls, reserved_attributes())

    def configure(self, arguments: Settings) -> None:
        """Build the optimizer. A class that declares a rule ends its `__init__` with this call.

        Args:
            arguments: `locals()`: `params`, the settings, and the other keywords as `options`.
        """
        names = {"learning_rate", *self._declared().arguments, *OPTIONS, *MODIFIERS} - {"lr"}
        given = {name: value for name, value in arguments.items() if name in names}
        Optimizer.__init__(self, arguments["params"], **{**given, **arguments.get("options", {})})

    def __init__(self, params: object, **given: object) -> None:
        params = list(params) if isinstance(params, Iterator) else params
        self._start(self._read_request(params, given))
        self._engine.agreement.after_building()
        # What MindSpore's `boost` rebuilds an optimizer from.
        self.__dict__.update(
            init_params={"params": params},
            init_learning_rate=given.pop("learning_rate", self._engine.request.defaults["lr"]),
            init_args=given,
        )
        for observer in OBSERVERS:
            observer(self)

    def _read_request(self, params: object, given: Settings) -> Request:
        request = read_request(self._declared(), params, given)
        has_own_step = type(self).construct is not Optimizer.construct
        overridden = frozenset(hooks.overridden(type(self)))
        return replace(request, hooks=overridden, keeps_all_state=has_own_step)

    def _start(self, request: Request) -> None:
        before = set(self.__dict__)
        nn.Cell.__init__(self, auto_prefix=False)  # The stock classes' own would add state.
        graphs.watch()
        self._adopt(build_engine(request, None, _while_compiling))
        self.add_flags(skip_auto_parallel_compile=True)
        self.__dict__.update(
            enable_tuple_broaden=True,  # Or a graph takes a tuple of gradients for a constant.
            _lock=threading.RLock() if request.defaults.get("use_locking") else None,
            _target=devices.current().name,
            _unique=True,
            _batch_norm=(),  # The network's running statistics, once a training step shows them.
        )
        self.__dict__["_started_with"] = {*self.__dict__, "_started_with"} - before

    def _declared(self) -> Declaration:
        if not hasattr(self, "_declaration"):
            name = type(self).__name__
            raise TypeError(f"{name} has no rule; give it `@staticmethod def rule(F, p, g, s)`")
        return self._declaration

    def _adopt(self, engine: Engine) -> None:
        """Hold an Engine, and copy onto the Cell what a graph must read of it."""
        state, step, named = Listing(engine), engine.step, dict(engine.request.parameters)
        if taken := sorted(named.keys() & state.listed.keys()):
            raise ValueError(
                f"parameter {taken[0]!r} has the name of the optimizer's own state; rename it"
            )
        for key in self._state.listed if "_state" in self.__dict__ else ():
            own_parameters(self).pop(key, None)
        scale = engine.request.options["loss_scale"]
        is_dynamic = isinstance(scale, DynamicLossScale)
        factor = (
            engine.scalars["current_loss_scale"] if is_dynamic else ms.Tensor(scale, ms.float32)
        )
        self.__dict__.update(_engine=engine, _state=state, _step=step, _loss_factor=factor)
        graphs.BEFORE_GRAPHS[self] = thawing.follow_freezing
        self._show(engine, StockView(engine, type(self)))
        own_parameters(self).update({**named, **state.listed})
        for number, cell in enumerate(engine.program.fed):
            self.insert_child_to_cell(f"schedule{number}", cell)

    def _rebuild(self, request: Request) -> None:
        earlier = self._engine
        earlier.averaging.refuse("a change to the optimizer")
        earlier.copies.write_back()
        self.__dict__["_is_building"] = True
        try:
            engine = build_engine(request, earlier, _while_compiling)
            with signals_held():
                self._adopt(engine)
                earlier.retire()
        finally:
            del self.__dict__["_is_building"]

    def __getattr__(self, name: str) -> Any:
        """Look a name up in the state, and then among the stock attributes."""
        state: Listing | None = self.__dict__.get("_state")
        if state is not None:
            if name == "learning_rate":  # The scalar of that name may be one rate of several.
                return self._view.learning_rate
            if name in state.attributes:
                return state.attribute(name)
            if name in state.scalars:
                return state.engine.scalars[state.scalars[name]]
        if name in _NEEDS and name not in own_parameters(self):
            raise AttributeError(f"{name} is kept only with {_NEEDS[name]}")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        if "_started_with" not in self.__dict__ or assignment.assign(self, name, value):
            super().__setattr__(name, value)

    def _change_setting(self, name: str, value: object) -> None:
        assignment.change_setting(self, name, value)

    def _refuse_assignment(self, name: str) -> None:
        """Raise for a setting that an assignment would not change."""
        if name == "lr":
            raise AttributeError("there is no lr; set learning_rate or rate_scale")
        raise AttributeError(
            f"{name} is fixed once the optimizer is built; build another, "
            "and load this one's state_dict()"
        )

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        if self._engine.idle.may_change:
            thawing.follow_freezing(self)
        # In GRAPH_MODE a Cell would compile itself, at a cost quadratic in the gradients' number.
        if self._engine.is_one_call and not (self._lock or self._hooks):
            return call_eagerly(self, *args, **kwargs)
        with self._lock or contextlib.nullcontext(), signals_held():
            return call_eagerly(self, *args, **kwargs)

    def construct(
        self, gradients: Gradients | None = None, grads: Gradients | None = None
    ) -> Tensor:
        given = gradients if grads is None else grads  # The stock classes use both names.
        if self._hooks and given is not None:
            given = self._through_hooks(given)
            self._supply_settings()
        return self._step(given)

    def flush(self) -> Tensor:
        """Update now with the gradients accumulated so far, as at the end of an epoch.

        Returns whether the weights were updated. With nothing accumulated, it does nothing.
        """
        if not self._engine.accumulated_calls:
            return ms.Tensor(False)
        self._engine.averaging.refuse("flush()")
        thawing.follow_freezing(self)
        with signals_held():
            self._supply_settings()
            return self._engine.flush()

    def scale_loss(self, loss: ms.Tensor) -> ms.Tensor:
        """Return `loss` times the current loss scale, in float32 or float64. Differentiate this."""
        wide = loss if loss.dtype in (ms.float32, ms.float64) else ops.cast(loss, ms.float32)
        return wide * self._loss_factor

    def _lower_rates(self, lowered: Callable[[float], float], factor: float) -> bool:
        """Lower every group's rate, for `schedules.ReduceOnPlateau`."""
        with signals_held():
            return self._engine.rates.lower(lowered, factor)

    def add_param_group(self, group: Mapping[str, object], *more: Mapping[str, object]) -> None:
        """Add groups of parameters, as when unfreezing layers. Their gradients go last.

        A call builds the optimizer again and copies all of its state, so add several at once.

        They start at their own first update, while schedules go on from `global_step`. A group with
        an `"lr"` starts at that rate times `rate_scale`. A training step that was built before
        holds the old parameters, so build it again.
        """
        with signals_held():
            self._engine.settle_window()
            self._rebuild(self._engine.request.with_groups([group, *more]))
            self._engine.surroundings.exchange = None
            for added in self._engine.request.groups[-1 - len(more) :]:
                self._engine.rates.start(added)
        self._engine.agreement.after_building()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the averaged weights into the network for a block, and its own back afterwards.

        With `shard=True`, every rank must enter it.
        """
        with self._engine.averaging.swapped(self._batch_norm):
            yield

    def explain(self) -> str:
        """Return a table of the groups: name, rule, backend, size, rate, decay and bytes of state.

        Its first line has the counts of updates and skips, and the loss scale.
        """
        return self._engine.explain()

    def statistics(self) -> dict[str, Statistics]:
        """Return each parameter's `Statistics` by name, for the last update or attempt at one.

        It needs `statistics=True`, and waits for the device. Before any attempt it is empty.
        """
        return self._engine.statistics()

    def statistics_history(self, after: int = 0) -> list[Attempt]:
        """Return the last 512 attempts at an update, the oldest first. Needs `statistics=True`.

        Args:
            after: Leave out those whose `step` is this or less.
        """
        after = checks.integer(at_least=0)("after", after)
        return [each for each in self._engine.attempts() if each.step > after]

    def _keep_statistics(self) -> None:
        """Switch them on for a `Monitor`, where a rebuild breaks nothing."""
        engine, request = self._engine, self._engine.request
        if request.options["statistics"]:
            return
        obstacles = {
            "its step has been compiled": graphs.holds(engine),
            "it has a sparse embedding": bool(engine.tables),
            "it is sharded": engine.ranks.count > 1,
        }
        for obstacle in filter(obstacles.get, obstacles):
            raise ValueError(
                f"statistics cannot be switched on now, since {obstacle}; "
                "build the optimizer with statistics=True"
            )
        self._rebuild(replace(request, options={**request.options, "statistics": True}))

    def culprits(self) -> list[str]:
        """Name the parameters whose gradients were at fault in the last attempt at an update.

        They are those with inf or NaN, in the network's order. For a dropped spike, they are the
        fewest that make up 90% of the squared norm, the largest first. Otherwise there are none.
        """
        return self._engine.culprits()

    def state_dict(self, *args: object, **kwargs: object) -> dict[str, ms.Tensor]:
        """Return a copy of all state, by name. The network's weights are not part of it.

        With `shard=True`, every rank must call it, and each gets the whole.
        """
        if args or kwargs:  # An enclosing Cell is collecting its own.
            thawing.list_given_state(self)
            for view in self._state.views.values():
                view.refreshed()
            return super().state_dict(*args, **kwargs)
        return self._state.snapshot()

    def load_state_dict(
        self,
        state_dict: Mapping[str, object],
        strict: bool = True,
        *,
        rename: Mapping[str, str] | Mapping[int, str] | None = None,
    ) -> tuple[list[str], list[str]]:
        """Load all of a saved state, or nothing. `docs/checkpoints.md` says what may have changed.

        Args:
            state_dict: `state_dict()`'s result, a loaded checkpoint of ours, of MindSpore's or of
                a toolkit's optimizer, or the `state_dict()` of torch's.
            strict: With `False`, missing state keeps its value and surplus state is ignored.
            rename: From the saved names of parameters, or torch's numbers, to today's names.

        Returns:
            The keys of what is missing, and of what is surplus.
        """
        strictness = Strictness.STRICT if strict else Strictness.LENIENT
        prepared = self._prepare_loading(state_dict, strictness, rename=rename)
        prepared.finish()
        return prepared.missing, prepared.unexpected

    def _prepare_loading(
        self,
        state: object,
        strictness: Strictness,
        network: Collection[str] = (),
        rename: object = None,
    ) -> Loading:
        has_own_step = type(self).construct is not Optimizer.construct
        return loading.prepare(self._state, state, strictness, rename, network, has_own_step)

    def cells_and_names(
        self, cells: set[nn.Cell] | None = None, name_prefix: str = ""
    ) -> Iterator[tuple[str, nn.Cell]]:
        """List the Cells as any Cell does, but for three of MindSpore's callers.

        `load_param_into_net` finds a stand-in that loads all or nothing, and `export` the buffers.
        Saving and loading also find the sparse tables, as they find the dense weights.
        """
        thawing.list_given_state(self)
        load = frames.load_in_progress() if "_engine" in self.__dict__ else None
        for name, cell in super().cells_and_names(cells, name_prefix):
            if cell is self and load is not None:
                prepare = partial(self._prepare_loading, load.saved, Strictness.MINDSPORE)
                cell = loader.stand_in(self, self._state.listed, load, prepare)
            yield name, cell
        tables = self._engine.request.tables if "_engine" in self.__dict__ else {}
        if tables and (load is not None or frames.is_saving()):
            yield from ((f"{name_prefix}.table{at}", table) for at, table in tables.items())
        if "_engine" in self.__dict__ and frames.export_wants_parameters():
            yield f"{name_prefix}.unlisted", export.owner_of_buffers(self._engine)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, ms.Tensor],
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """An enclosing Cell's `load_state_dict` calls this. Its keys are paths."""
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        prepared = self._prepare_loading(own, Strictness.MINDSPORE)
        prepared.finish()
        missing += [prefix + key for key in prepared.missing]
        unexpected += [prefix + key for key in prepared.unexpected]
        for key, parameter in own_parameters(self).items():
            if key in own and key not in self._state.listed:
                if own[key].shape == parameter.shape:
                    parameter.set_data(ms.Tensor(own[key].asnumpy(), parameter.dtype))
                else:
                    errors.append(f"{prefix + key} must have shape {parameter.shape}")

    def __reduce_ex__(
        self, protocol: object
    ) -> tuple[Callable[..., object], tuple[object, ...], State]:
        """Copy by building anew, for copies of the parameters, and loading the state."""
        self._engine.averaging.refuse("a copy of the optimizer")
        ours = {*self._state.listed, *dict(self._engine.request.parameters)}
        added = (
            {key: value for key, value in vars(self).items() if key not in self._started_with},
            {key: value for key, value in own_parameters(self).items() if key not in ours},
            dict(self.name_cells()),
        )
        tables = list(self._engine.request.tables.values())  # A handle means nothing without one.
        state = tables, Packed.of(self._engine.request), self.state_dict(), added
        return blank, (type(self),), state

    def __setstate__(self, state: State) -> None:
        owners, packed, saved, (attributes, parameters, cells) = state
        self.__dict__.update(attributes)
        self._start(packed.unpacked(self._declared(), owners))
        own_parameters(self).update(parameters)
        for name, cell in cells.items():
            self.insert_child_to_cell(name, cell)
        self.load_state_dict(saved)


def reserved_attributes() -> set[str]:
    """Return the names that no state may have."""
    return {*dir(Optimizer), "backend", "rate_scale"}
