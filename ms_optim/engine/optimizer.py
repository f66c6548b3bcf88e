"""The Cell that every optimizer is."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import mindspore as ms
from mindspore import nn, ops

from ms_optim import _mindspore, devices
from ms_optim._mindspore import call_eagerly, own_parameters
from ms_optim.backends import transfer
from ms_optim.engine import hooks, loading, readout, stock_loader
from ms_optim.engine.assembly import Assembled, assemble
from ms_optim.engine.attributes import Attributes
from ms_optim.engine.built import Built, build
from ms_optim.engine.classes import declares_a_rule, read_declaration
from ms_optim.engine.copying import Packed, blank
from ms_optim.engine.interrupts import uninterrupted
from ms_optim.engine.loading import Loading, Strictness
from ms_optim.engine.sharding.ranks import ranks_that_share
from ms_optim.engine.stock import StockView
from ms_optim.language.rule import Settings
from ms_optim.protocols import Tensor
from ms_optim.settings.declaration import Declaration
from ms_optim.settings.loss_scale import DynamicLossScale
from ms_optim.settings.options import MODIFIERS, OPTIONS
from ms_optim.settings.request import Request, read_request

Gradients = Sequence[Tensor | None]
OBSERVERS: list[Callable[[Optimizer], None]] = []  # Told of each one that is built.
_Added = tuple[dict[str, object], dict[str, ms.Parameter], dict[str, nn.Cell]]  # By a subclass.
State = tuple[list[nn.Cell], Packed, dict[str, ms.Parameter], _Added]


class Optimizer(Attributes):
    """The base class of the optimizers, and the keywords and methods that they share.

    `opt(gradients)` takes one gradient for each of `opt.parameters`, in PyNative or graph mode. It
    returns a bool Tensor that says whether the weights were updated. A parameter that is frozen, or
    whose gradient is `None`, is left alone.

    The keywords up to `shard` apply to the whole step. Those from `maximize` on take effect in the
    order of this list, and a group can set them, or switch them off with `False` or `None`.
    `cautious` and `lookahead` change the weights after the optimizer has computed them, which does
    not suit `FTRL` or the schedule-free optimizers.

    `docs/memory.md` has the limits of the keywords that save memory. A subclass can declare a new
    optimizer: `docs/writing-a-rule.md` shows how.

    Args:
        backend: `"fused"` compiles a kernel or raises, and `"primitive"` uses MindSpore's own ops.
            `"auto"` is fused if possible, and otherwise warns once. `opt.backend` says which runs.
        clip_norm: Scale all gradients down to this global L2 norm.
        clip_value: Limit each element of the gradients to plus or minus this, after `clip_norm`.
        accumulate: Update once in this many calls, with the mean gradient.
        loss_scale: A number that the gradients are divided by, or a `DynamicLossScale`.
        skip_nonfinite: Drop an update whose gradients hold inf or NaN, and count it in
            `opt.skipped_steps`.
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

    Example:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.SGD([w], learning_rate=0.5, clip_value=1.0, accumulate=2)
        >>> print([bool(opt([2 * w])) for _ in range(2)], w.asnumpy())
        [False, True] [ 0.5 -1.5]
    """

    _declaration: ClassVar[Declaration]
    backend: str  # "fused" or "primitive": which one runs.

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if declares_a_rule(cls):
            cls._declaration = read_declaration(cls, reserved_attributes())

    def configure(self, arguments: Settings) -> None:
        """Build the optimizer. A class that declares a rule ends its `__init__` with this call.

        Args:
            arguments: `locals()`: `params`, the settings, and the other keywords as `options`.
        """
        names = {"learning_rate", *self._declared().arguments, *OPTIONS, *MODIFIERS} - {"lr"}
        given = {name: value for name, value in arguments.items() if name in names}
        Optimizer.__init__(self, arguments["params"], arguments.get("options", {}), **given)

    def __init__(self, params: object, options: Settings, **settings: object) -> None:
        given = {**settings, **options}
        params = list(params) if isinstance(params, Iterator) else params
        self._start(self._read_request(params, given))
        # What MindSpore's `boost` rebuilds an optimizer from.
        self.__dict__.update(
            init_params={"params": params},
            init_learning_rate=given.pop("learning_rate", self._request.defaults["lr"]),
            init_args=given,
        )
        for observer in OBSERVERS:
            observer(self)

    def _read_request(self, params: object, given: Settings) -> Request:
        request = read_request(self._declared(), params, given)
        return replace(request, hooks=frozenset(hooks.overridden(type(self))))

    def _start(self, request: Request) -> None:
        before = set(self.__dict__)
        nn.Cell.__init__(self, auto_prefix=False)  # The stock classes' own would add state.
        self.__dict__["_ranks"] = ranks_that_share(request.options["shard"])
        self._swap_in(request, self._build(request, None))
        self.add_flags(skip_auto_parallel_compile=True)
        self.__dict__.update(
            enable_tuple_broaden=True,  # Or a graph takes a tuple of gradients for a constant.
            _lock=threading.RLock() if request.defaults.get("use_locking") else None,
            _target=devices.current().name,
            _unique=True,
        )
        self.__dict__["_started_with"] = {*self.__dict__, "_started_with"} - before

    def _declared(self) -> Declaration:
        if not hasattr(self, "_declaration"):
            name = type(self).__name__
            raise TypeError(f"{name} has no rule; give it `@staticmethod def rule(F, p, g, s)`")
        return self._declaration

    def _build(self, request: Request, earlier: Built | None) -> Assembled:
        """Everything that depends on which parameters there are. It changes nothing."""
        return assemble(build(request, self._ranks, earlier))

    def _swap_in(self, request: Request, new: Assembled) -> None:
        built, named, view = new.built, dict(request.parameters), StockView(new.built, type(self))
        if taken := sorted(named.keys() & new.listed.keys()):
            raise ValueError(
                f"parameter {taken[0]!r} has the name of the optimizer's own state; rename it"
            )
        for key in self._assembled.listed if "_assembled" in self.__dict__ else ():
            own_parameters(self).pop(key, None)
        loss_scale = request.options["loss_scale"]
        is_dynamic = isinstance(loss_scale, DynamicLossScale)
        self.__dict__.update(
            _request=request,
            _assembled=new,
            _view=view,
            _hooks=tuple(request.hooks),
            _as_stock=request.as_stock,
            _decay_is_scaled=request.as_stock and not request.all_live,
            _adds_decay=request.declaration.stock.adds_decay,
            _loss_factor=built.scalars["current_loss_scale"]
            if is_dynamic
            else ms.Tensor(loss_scale, ms.float32),
            parameters=view.parameters,
            _parameters=view.parameters,
            loss_scale=loss_scale,
        )
        _mindspore.set_user_parameters(self, list(named))
        own_parameters(self).update({**named, **new.listed})
        for number, cell in enumerate(built.program.fed):
            self.insert_child_to_cell(f"schedule{number}", cell)
        if not request.as_stock:
            _ = view.learning_rate  # It may be held already, and is to show this build.

    def _rebuild(self, request: Request) -> None:
        earlier = self._built
        self._assembled.averaging.refuse("a change to the optimizer")
        self._assembled.counts.before_a_step()
        new = self._build(request, earlier)
        with uninterrupted():
            self._swap_in(request, new)
            for backend in (earlier.backend, earlier.accumulator):
                if backend is not None:  # Or a graph compiled for it would train abandoned state.
                    backend.retire()

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        # In GRAPH_MODE a Cell would compile itself, at a cost quadratic in the gradients' number.
        if self._assembled.is_one_call and not (self._lock or self._hooks):
            return call_eagerly(self, *args, **kwargs)
        with self._lock or contextlib.nullcontext(), uninterrupted():
            return call_eagerly(self, *args, **kwargs)

    def construct(
        self, gradients: Gradients | None = None, grads: Gradients | None = None
    ) -> Tensor:
        given = gradients if grads is None else grads  # The stock classes use both names.
        if self._hooks and given is not None:
            given = self._through_hooks(given)
            self._supply_settings()
        return self._engine_step(given)

    def flush(self) -> Tensor:
        """Update now with the gradients accumulated so far, as at the end of an epoch.

        Returns whether the weights were updated. With nothing accumulated, it does nothing.
        """
        scalars = self._built.scalars
        calls = int(scalars["accumulated_calls"].asnumpy()) if "accumulated_calls" in scalars else 0
        if not calls:
            return self._assembled.runner.answers[0]
        self._assembled.averaging.refuse("flush()")
        last = max(calls, self._request.options["accumulate"] - 1)
        with uninterrupted():
            self._supply_settings()
            transfer.write(scalars["accumulated_calls"], last)
            transfer.write(scalars["window_padding"], last + 1 - calls)
            return self._engine_step((None,) * len(self.parameters))

    def scale_loss(self, loss: ms.Tensor) -> ms.Tensor:
        """`loss` times the current loss scale, in float32 or float64. Differentiate this."""
        wide = loss if loss.dtype in (ms.float32, ms.float64) else ops.cast(loss, ms.float32)
        return wide * self._loss_factor

    def _lower_rates(self, lowered: Callable[[float], float], factor: float) -> bool:
        """For `schedules.ReduceOnPlateau`."""
        with uninterrupted():
            return self._assembled.rates.lower(lowered, factor)

    def _meet(self, network: nn.Cell) -> None:
        """`TrainStep` shows it the network, before it takes `parameters`."""

    def add_param_group(self, group: Mapping[str, object]) -> None:
        """Add a group of parameters, as when unfreezing layers. Their gradients go last.

        They start at their own first update, while schedules go on from `global_step`. A group with
        an `"lr"` starts at that rate, whatever callbacks have done to the others. A training step
        that was built before holds the old parameters, so build it again.
        """
        with uninterrupted():
            self._rebuild(self._request.with_group(group))
            self._assembled.rates.start(self._request.groups[-1])

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block the network has the averaged weights; afterwards, its own again.

        With `shard=True`, every rank must enter it.
        """
        self._assembled.counts.settle()
        with self._assembled.averaging.swapped():
            yield

    def explain(self) -> str:
        """A table of the groups: rule, backend, size, current rate and decay, state bytes."""
        title = (
            f"{self._request.declaration.name} after {self._built.scalars.global_step:,} updates"
        )
        return f"{title}\n{readout.table(self._built, self._request.groups)}"

    def state_dict(self, *args: object, **kwargs: object) -> dict[str, ms.Tensor]:
        """A copy of all state, by name. The network's weights are not part of it.

        With `shard=True`, every rank must call it, and each gets the whole.
        """
        if args or kwargs:  # An enclosing Cell is collecting its own.
            for window in self._assembled.windows.values():
                window.refreshed()
            return super().state_dict(*args, **kwargs)
        return self._assembled.snapshot()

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
        return loading.prepare(self._assembled, state, strictness, rename, network, has_own_step)

    def cells_and_names(
        self, cells: set[nn.Cell] | None = None, name_prefix: str = ""
    ) -> Iterator[tuple[str, nn.Cell]]:
        """As of any Cell, but for two of MindSpore's callers.

        `load_param_into_net` finds a stand-in that loads all or nothing, and `export` the buffers.
        """
        load = _mindspore.load_in_progress() if "_assembled" in self.__dict__ else None
        for name, cell in super().cells_and_names(cells, name_prefix):
            if cell is self and load is not None:
                prepare = partial(self._prepare_loading, load.saved, Strictness.MINDSPORE)
                cell = stock_loader.stand_in(self, self._assembled.listed, load, prepare)
            yield name, cell
        if "_assembled" in self.__dict__ and _mindspore.export_wants_parameters():
            yield f"{name_prefix}.unlisted", self._assembled.owner_of_buffers()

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
            if key in own and key not in self._assembled.listed:
                if own[key].shape == parameter.shape:
                    parameter.set_data(ms.Tensor(own[key].asnumpy(), parameter.dtype))
                else:
                    errors.append(f"{prefix + key} must have shape {parameter.shape}")

    def __reduce_ex__(
        self, protocol: object
    ) -> tuple[Callable[..., object], tuple[object, ...], State]:
        """A copy is built anew, for copies of the parameters, and loads the state."""
        self._assembled.averaging.refuse("a copy of the optimizer")
        ours = {*self._assembled.listed, *dict(self._request.parameters)}
        added = (
            {key: value for key, value in vars(self).items() if key not in self._started_with},
            {key: value for key, value in own_parameters(self).items() if key not in ours},
            dict(self.name_cells()),
        )
        state = self._owners(), Packed.of(self._request), self.state_dict(), added
        return blank, (type(self),), state

    def _owners(self) -> list[nn.Cell]:
        """Cells without which some of its parameters mean nothing."""
        return []

    def __setstate__(self, state: State) -> None:
        owners, packed, saved, (attributes, parameters, cells) = state
        self.__dict__.update(attributes)
        self._start(packed.unpacked(self._declared(), owners))
        own_parameters(self).update(parameters)
        for name, cell in cells.items():
            self.insert_child_to_cell(name, cell)
        self.load_state_dict(saved)


def reserved_attributes() -> set[str]:
    """What no state may be called. It does not grow, or a rule that was valid would be refused."""
    return {*dir(Optimizer), "backend"} - {"flush"}
