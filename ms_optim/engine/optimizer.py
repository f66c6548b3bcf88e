"""The Cell that every optimizer is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import mindspore as ms
from mindspore import nn, ops

from ms_optim import devices
from ms_optim._mindspore import call_eagerly, host_only, own_parameters
from ms_optim.backends import memory, transfer
from ms_optim.compiler.rates import rate_name
from ms_optim.engine import readout
from ms_optim.engine.assembly import Assembled, assemble
from ms_optim.engine.built import Built, build
from ms_optim.engine.classes import declares_a_rule, read_declaration
from ms_optim.engine.sharding.ranks import ranks_that_share
from ms_optim.language.rule import Settings
from ms_optim.protocols import Parameter, Tensor
from ms_optim.settings.checks import NON_NEGATIVE
from ms_optim.settings.declaration import Declaration
from ms_optim.settings.loss_scale import DynamicLossScale
from ms_optim.settings.options import MODIFIERS, OPTIONS
from ms_optim.settings.request import Request, read_request
from ms_optim.state import checkpoint
from ms_optim.state.entries import Derived, Stored
from ms_optim.state.windows import Window

_NEEDS = {
    "grad_norm": "clip_norm (inf will do) or skip_nonfinite",
    "skipped_steps": "skip_nonfinite or a DynamicLossScale",
}


class Optimizer(nn.Optimizer):
    """The base of all optimizers here. `opt(gradients)` takes a step, in either mode.

    It returns a bool Tensor: whether the weights were updated, as opposed to the gradients being
    accumulated or skipped. A `None` gradient or a frozen parameter is left out of the step.

    A subclass with `@staticmethod def rule(F, p, g, s)` declares a new optimizer; see
    `docs/writing-a-rule.md`. Every optimizer takes these options, as `docs/options.md` details.

    Args:
        backend: `"fused"`, `"primitive"`, or `"auto"`: fused if possible, else one warning.
        clip_norm: Scale the gradients down to this global L2 norm.
        clip_value: Limit each element of the gradients to plus or minus this.
        accumulate: Update once in this many calls, with the mean gradient.
        loss_scale: A number that gradients are divided by, or a `DynamicLossScale`.
        skip_nonfinite: Count and drop an update whose gradients hold inf or NaN.
        master_weights: Update float16 and bfloat16 parameters through a float32 copy.
        state_dtype: `"float32"`, `"bfloat16"` or `"int8"`.
        seed: Of stochastic rounding.
        shard: Under `msrun`, each rank keeps and updates only its share of the state.
        ema: The decay of a moving average of the weights, for `averaged()`.
        maximize: Climb the gradient.
    """

    _declaration: ClassVar[Declaration]
    _request: Request
    _built: Built
    _entries: Sequence[Stored | Derived]

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if declares_a_rule(cls):
            cls._declaration = read_declaration(cls, dir(Optimizer))

    def configure(self, arguments: Settings) -> None:
        """Build the optimizer. A class that declares a rule ends its `__init__` with this call.

        Args:
            arguments: `locals()`: `params`, the settings, and the other keywords as `options`.
        """
        names = {"learning_rate", *self._declared().arguments, *OPTIONS, *MODIFIERS} - {"lr"}
        given = {name: value for name, value in arguments.items() if name in names}
        Optimizer.__init__(self, arguments["params"], arguments.get("options", {}), **given)

    def __init__(self, params: object, options: Settings, **settings: object) -> None:
        nn.Cell.__init__(self, auto_prefix=False)  # nn.Optimizer's own would add state of its own.
        given = {**settings, **options}
        params = list(params) if isinstance(params, Iterator) else params
        request = read_request(self._declared(), params, given)
        self._ranks = ranks_that_share(request.options["shard"])
        self._swap_in(request, self._build(request, None))
        self.enable_tuple_broaden = True  # Or a graph takes a tuple of gradients for a constant.
        self.add_flags(skip_auto_parallel_compile=True)
        # What MindSpore's `boost` rebuilds an optimizer from.
        self.__dict__.update(
            init_params={"params": params},
            init_learning_rate=given.pop("learning_rate", request.defaults["lr"]),
            init_args=given,
        )

    def _declared(self) -> Declaration:
        if not hasattr(self, "_declaration"):
            name = type(self).__name__
            raise TypeError(f"{name} has no rule; give it `@staticmethod def rule(F, p, g, s)`")
        return self._declaration

    def _build(self, request: Request, earlier: Built | None) -> Assembled:
        """Everything that depends on which parameters there are. It changes nothing."""
        return assemble(build(request, self._ranks, earlier))

    def _swap_in(self, request: Request, new: Assembled) -> None:
        built, rate, named = new.built, request.defaults["lr"], dict(request.parameters)
        windows = {entry.key: Window.onto(entry) for entry in new.entries}
        if taken := sorted(named.keys() & {*windows, *built.scalars.saved}):
            raise ValueError(f"parameter {taken[0]!r} has the name of the optimizer's own state")
        by_attribute: dict[str, list[Window]] = {}
        for window in sorted(windows.values(), key=lambda each: getattr(each.entry, "member", 0)):
            by_attribute.setdefault(window.entry.attribute, []).append(window)
        parameters, loss_scale = ms.ParameterTuple(named.values()), request.options["loss_scale"]
        is_dynamic = isinstance(loss_scale, DynamicLossScale)
        self.__dict__.update(
            _request=request,
            _built=built,
            _assembled=new,
            _entries=new.entries,
            _step=new.step,
            _windows=by_attribute,
            _loss_factor=built.scalars["current_loss_scale"]
            if is_dynamic
            else ms.Tensor(loss_scale, ms.float32),
            _rate_cell=rate if isinstance(rate, nn.Cell) else None,
            # The rest is what MindSpore reads from an optimizer.
            parameters=parameters,
            _parameters=parameters,
            _user_parameters=list(named),
            param_length=len(parameters),
            learning_rate=built.scalars[rate_name(not isinstance(rate, float))],
            loss_scale=loss_scale,
            is_group=request.groups[0].explicit,
            is_group_lr=any("lr" in group.own for group in request.groups),
            dynamic_lr=any(not isinstance(group.settings["lr"], float) for group in request.groups),
            use_parallel=False,
            _target=devices.current().name,
            _unique=True,
        )
        own_parameters(self).update({**named, **built.scalars.saved, **windows})
        for number, cell in enumerate(built.program.fed):
            self.insert_child_to_cell(f"schedule{number}", cell)

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        # In GRAPH_MODE a Cell would compile itself, at a cost quadratic in the gradients' number.
        return call_eagerly(self, *args, **kwargs)

    def construct(self, gradients: Sequence[Tensor | None]) -> Tensor:
        return self._step(gradients)

    def scale_loss(self, loss: ms.Tensor) -> ms.Tensor:
        """`loss` times the current loss scale, in float32. Differentiate this."""
        wide = loss if loss.dtype == ms.float32 else ops.cast(loss, ms.float32)
        return wide * self._loss_factor

    @property
    def backend(self) -> str:
        """`"fused"` or `"primitive"`: which one runs."""
        return self._built.backend.name

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        if name in own.get("_windows", ()):
            windows = [window.refreshed() for window in own["_windows"][name]]
            return windows[0] if windows[0].entry.key == name else ms.ParameterTuple(windows)
        if "_built" in own:
            for values in (self._built.scalars, self._request.defaults):
                if name in values:
                    return values[name]
        if name in _NEEDS:
            raise AttributeError(f"{name} is kept only with {_NEEDS[name]}")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        is_built = "_built" in self.__dict__
        if is_built and (name == "learning_rate" or name in self._built.scalars):
            if name == "learning_rate" or name in self._declaration.stock.live:
                value = NON_NEGATIVE.number(name, value)
            transfer.write(getattr(self, name), memory.to_numpy(value))
        elif is_built and (name in self._request.defaults or name in OPTIONS):
            raise AttributeError(
                f"{name} is fixed once the optimizer is built; pass a schedule, or "
                "build another optimizer and load this one's state_dict()"
            )
        else:
            super().__setattr__(name, value)

    def get_lr(self) -> ms.Tensor | tuple[ms.Tensor, ...]:
        """The rate of the next update or, if groups have their own, one for each parameter."""
        if self.is_group_lr:
            return self._settings_now("lr")
        if self._rate_cell is None:
            return self.learning_rate
        return self._rate_cell(self.global_step).reshape(())

    def get_weight_decay(self) -> ms.Tensor | tuple[ms.Tensor, ...]:
        """The decay of the next update or, with groups, one for each parameter."""
        decays = self._settings_now("weight_decay")
        return decays if self.is_group else max(decays, key=float)

    @host_only
    def _settings_now(self, name: str) -> tuple[ms.Tensor, ...]:
        now = readout.now(self._built)
        return tuple(
            ms.Tensor(readout.current_setting(self._built, now, index, name), ms.float32)
            for index in range(self.param_length)
        )

    def get_lr_parameter(self, param: Parameter | list[Parameter]) -> ms.Parameter:
        """The Parameter that holds the rate of `param`'s group; a list gives a list."""
        if isinstance(param, list):
            return [self.get_lr_parameter(each) for each in param]
        for parameter, group in zip(self.parameters, self._request.group_of_each):
            if parameter is param:
                if "lr" in group.own and group.rate_name not in self._built.scalars:
                    raise ValueError(f"the rate of {param.name!r} is its group's own schedule")
                return self._built.scalars.get(group.rate_name, self.learning_rate)
        raise ValueError(f"{param!r} is not a parameter of this optimizer")

    def add_param_group(self, group: Mapping[str, object]) -> None:
        """Add parameters, to unfreeze layers. Their gradients go last, and they start at `t = 1`.

        A training step that was built before holds the old parameters, so build it again.
        """
        request, earlier = self._request.with_group(group), self._built
        self._swap_in(request, self._build(request, earlier))
        earlier.backend.retire()  # Or a graph compiled for it would train on abandoned state.

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block the network has the averaged weights; afterwards, its own again.

        With `shard=True`, every rank must enter it.
        """
        averages = readout.averaged_weights(self._built)
        if not averages:
            raise ValueError(f"{self._declaration.name} keeps no average of the weights; pass ema=")
        own = {index: transfer.read(self.parameters[index]).copy() for index in averages}
        with self._assembled.runner.paused():
            try:
                for index, average in averages.items():
                    dtype = memory.DTYPE_NAMES[self.parameters[index].dtype]
                    transfer.write(self.parameters[index], memory.from_float32(average, dtype))
                yield
            finally:
                for index, weights in own.items():
                    transfer.write(self.parameters[index], weights)

    def explain(self) -> str:
        """A table of the groups: rule, backend, size, current rate and decay, state bytes."""
        title = f"{self._declaration.name} after {self._built.scalars.global_step:,} updates"
        return f"{title}\n{readout.table(self._built, self._request.groups)}"

    def state_dict(self, *args: object, **kwargs: object) -> dict[str, ms.Tensor]:
        """A copy of all state, by name. The network's weights are not part of it.

        With `shard=True`, every rank must call it, and each gets the whole.
        """
        if args or kwargs:  # An enclosing Cell is collecting its own.
            for window in (window for each in self._windows.values() for window in each):
                window.refreshed()
            return super().state_dict(*args, **kwargs)
        return readout.snapshot(self._built, self._entries)

    def load_state_dict(
        self, state_dict: Mapping[str, object], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Load `state_dict()`'s result, or a checkpoint of ours or the stock class: all or nothing.

        With `strict=False`, missing state keeps its value and surplus state is ignored. Returns
        the keys of both.
        """
        loading = self._prepare_loading(state_dict, strict)
        loading.finish()
        return loading.missing, loading.unexpected

    def _prepare_loading(self, state: Mapping[str, object], strict: bool) -> checkpoint.Loading:
        names = dict(self._request.parameters)
        return checkpoint.prepare(state, self._built.scalars, self._entries, names, strict)
