"""The Cell that every optimizer is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import mindspore as ms
from mindspore import nn, ops

from ms_optim import devices
from ms_optim._mindspore import call_eagerly, host_only
from ms_optim.backends import memory, transfer
from ms_optim.engine import readout
from ms_optim.engine.plan import Plan
from ms_optim.engine.rollback import all_or_nothing
from ms_optim.engine.runner import Runner
from ms_optim.engine.settings.checks import NON_NEGATIVE
from ms_optim.engine.settings.groups import (
    Group,
    default_settings,
    read_group,
    read_groups,
    refuse_repeats,
)
from ms_optim.engine.settings.loss_scale import DynamicLossScale
from ms_optim.engine.settings.options import OPTION_NAMES, Options
from ms_optim.engine.settings.rates import Rates
from ms_optim.engine.settings.recipe import Recipe
from ms_optim.engine.sharding.ranks import ranks_that_share
from ms_optim.engine.sharding.runner import ShardedRunner
from ms_optim.engine.state import checkpoint
from ms_optim.engine.state.entries import Derived, Stored
from ms_optim.engine.state.scalars import Scalars
from ms_optim.engine.state.windows import Window
from ms_optim.engine.step import StepTracer

_NEEDS = {
    "grad_norm": "clip_norm (inf will do) or skip_nonfinite",
    "skipped_steps": "skip_nonfinite or a DynamicLossScale",
}


class Optimizer(nn.Optimizer):
    """The base of all optimizers here. `opt(gradients)` takes a step, in either mode.

    It returns a bool Tensor: whether the weights were updated, as opposed to the gradients being
    accumulated or skipped. A `None` gradient or a frozen parameter is left out of the step.

    Every optimizer takes these keyword options; `docs/options.md` has the details.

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

    _recipe: ClassVar[Recipe]
    _plan: Plan
    _vetoes = False

    def __init__(self, params: Any, options: Mapping[str, Any], **settings: Any) -> None:
        nn.Cell.__init__(self, auto_prefix=False)  # nn.Optimizer's own would add state of its own.
        given = {**settings, **options}
        self._options = Options(**{name: given[name] for name in OPTION_NAMES & given.keys()})
        self._defaults = default_settings(
            self._recipe, {name: given[name] for name in given if name not in OPTION_NAMES}
        )
        params = list(params) if isinstance(params, Iterator) else params
        groups, parameters = read_groups(params, self._recipe, self._name, self._defaults)
        self._scalars = Scalars()
        step = self._scalars.declare("global_step", "int32", shape=(1,))
        self._rates = Rates(self._scalars, step, self._defaults["lr"])
        self._ranks = ranks_that_share(self._options.shard)
        self._tracer = StepTracer(
            self._options, self._scalars, self._rates, step, self._ranks.count > 1, self._vetoes
        )
        self._named: dict[str, Any] = {}
        self._adopt(groups, parameters)

        self.enable_tuple_broaden = True  # Or a graph takes a tuple of gradients for a constant.
        self.add_flags(skip_auto_parallel_compile=True)
        # What MindSpore's `boost` rebuilds an optimizer from.
        self.__dict__.update(
            init_params={"params": params},
            init_learning_rate=given.pop("learning_rate"),
            init_args=given,
        )

    @property
    def _name(self) -> str:
        """The class that defines the mathematics; a user's subclass resumes its checkpoints."""
        owners = [each for each in type(self).__mro__ if "_recipe" in vars(each)]
        return (owners[0] if owners else type(self)).__name__

    def _as_built(self) -> tuple[list[Any], dict[str, Any]]:
        """`params` and keyword arguments that would build this optimizer again."""
        arguments = {
            name: self._defaults.get(name, value) for name, value in self.init_args.items()
        }
        arguments["learning_rate"] = self._defaults["lr"]
        if len(self._groups) == 1 and not self.is_group:
            return list(self.parameters), arguments
        groups = [
            {
                "params": group.parameters,
                "rule": group.rule_class,
                **{name: group.settings[name] for name in group.own},
            }
            for group in self._groups
        ]
        return [*groups, {"order_params": self.parameters}], arguments

    def _derived_state(self) -> list[Derived]:
        """State that the stock class of this name keeps, and that follows from ours."""
        return []

    def _adopt(self, groups: list[Group], added: list[ms.Parameter]) -> None:
        """Build everything that depends on which parameters there are."""
        for parameter in added:
            parameter.init_data()
        self._number_unnamed(added)
        named = {**self._named, **{parameter.name: parameter for parameter in added}}
        parts = self._options, self._scalars, self._rates, self._tracer, self._ranks
        plan = Plan(groups, named, *parts, self._plan.runs if self._named else ())
        runner = (ShardedRunner if plan.runs else Runner)(plan, self._scalars, self._rates)
        self._plan, self._groups, self._named = plan, groups, named
        self._entries: list[Stored | Derived] = [
            *self._plan.entries,
            *self._derived_state(),
            *checkpoint.identity(self._name),
        ]
        windows = [Window.onto(entry) for entry in self._entries]
        self._windows: dict[str, list[Window]] = {}
        for window in windows:
            self._windows.setdefault(window.entry.attribute, []).append(window)
        for key, parameter in (
            *named.items(),
            *self._scalars.saved.items(),
            *((window.entry.key, window) for window in windows),
        ):
            if key in named and parameter is not named[key]:
                raise ValueError(f"parameter {key!r} has the name of the optimizer's own state")
            self._params[key] = parameter
        self._user_parameters += [parameter.name for parameter in added]
        for number, cell in enumerate(self._rates.cells):
            self.insert_child_to_cell(f"schedule{number}", cell)
        parameters = ms.ParameterTuple(named.values())
        is_dynamic = isinstance(self._options.loss_scale, DynamicLossScale)
        self.__dict__.update(
            parameters=parameters,
            _parameters=parameters,
            param_length=len(parameters),
            learning_rate=self._rates.parameter,
            loss_scale=self._options.loss_scale,
            is_group=groups[0].explicit,
            is_group_lr=any("lr" in group.own for group in groups),
            dynamic_lr=any(not isinstance(group.settings["lr"], float) for group in groups),
            use_parallel=False,
            _target=devices.current().name,
            _unique=True,
            _runner=runner,
            _loss_factor=(
                self._scalars["current_loss_scale"]
                if is_dynamic
                else ms.Tensor(self._options.loss_scale, ms.float32)
            ),
            _rate_cell=self._defaults["lr"] if isinstance(self._defaults["lr"], nn.Cell) else None,
        )

    def _number_unnamed(self, added: list[ms.Parameter]) -> None:
        """MindSpore's made-up names count the whole process's Parameters, so they never recur."""
        for number, parameter in enumerate(added, len(self._named)):
            if parameter.name.startswith("Parameter#"):
                parameter.name = f"Parameter${number}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # In GRAPH_MODE a Cell would compile itself, at a cost quadratic in the gradients' number.
        return call_eagerly(self, *args, **kwargs)

    def construct(self, gradients: Any) -> ms.Tensor:
        return self._runner(gradients)

    def scale_loss(self, loss: ms.Tensor) -> ms.Tensor:
        """`loss` times the current loss scale, in float32. Differentiate this."""
        return (
            loss if loss.dtype == ms.float32 else ops.cast(loss, ms.float32)
        ) * self._loss_factor

    @property
    def backend(self) -> str:
        """`"fused"` or `"primitive"`: which one runs."""
        return self._plan.backend.name

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        if name in own.get("_windows", ()):
            windows = [window.refreshed() for window in own["_windows"][name]]
            return windows[0] if windows[0].entry.key == name else ms.ParameterTuple(windows)
        if "_scalars" in own and name in own["_scalars"]:
            return own["_scalars"][name]
        if name in own.get("_defaults", ()):
            return own["_defaults"][name]
        if name in _NEEDS:
            raise AttributeError(f"{name} is kept only with {_NEEDS[name]}")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = self.__dict__
        if "_runner" in own and (name == "learning_rate" or name in own["_scalars"]):
            if name == "learning_rate" or name in self._recipe.live:
                checks = {**self._recipe.checks, "learning_rate": NON_NEGATIVE}
                value = checks[name].number(name, value)  # type: ignore[attr-defined]
            transfer.write(getattr(self, name), memory.to_numpy(value))
        elif "_runner" in own and (name in own["_defaults"] or name in OPTION_NAMES):
            raise AttributeError(
                f"{name} is fixed once the optimizer is built; pass a schedule, or "
                "build another optimizer and load this one's state_dict()"
            )
        else:
            super().__setattr__(name, value)

    def _now(self) -> readout.Now:
        return {**self._scalars.now(), **self._rates.cells_now()}

    def get_lr(self) -> Any:
        """The rate of the next update or, if groups have their own, one for each parameter."""
        if self.is_group_lr:
            return self._settings_now("lr")
        if self._rate_cell is None:
            return self.learning_rate
        return self._rate_cell(self.global_step).reshape(())

    def get_weight_decay(self) -> Any:
        """The decay of the next update or, with groups, one for each parameter."""
        decays = self._settings_now("weight_decay")
        return decays if self.is_group else max(decays, key=float)

    @host_only
    def _settings_now(self, name: str) -> tuple[ms.Tensor, ...]:
        now = self._now()
        return tuple(
            ms.Tensor(readout.current_setting(self._plan, now, index, name), ms.float32)
            for index in range(self.param_length)
        )

    def get_lr_parameter(self, param: Any) -> Any:
        """The Parameter that holds the rate of `param`'s group; a list gives a list."""
        if isinstance(param, list):
            return [self.get_lr_parameter(each) for each in param]
        for planned in self._plan.parameters:
            if planned.parameter is param:
                rate = self._rates.parameter_of(planned.group)
                if rate is None:
                    raise ValueError(f"the rate of {param.name!r} is its group's own schedule")
                return rate
        raise ValueError(f"{param!r} is not a parameter of this optimizer")

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Add parameters, to unfreeze layers. Their gradients go last, and they start at `t = 1`.

        A training step that was built before holds the old parameters, so build it again.
        """
        added = read_group(
            group, self._groups[-1].number + 1, self._recipe, self._name, self._defaults
        )
        refuse_repeats([*self.parameters, *added.parameters])
        earlier, runner = self._plan, self._runner
        scalars = vars(self._scalars).values()
        with all_or_nothing(self.__dict__, self._params, self._rates.cells, *scalars):
            self._adopt([*self._groups, added], added.parameters)
            self._plan.take_over(earlier, int(self.global_step.asnumpy()[0]))
        runner.retire()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block the network has the averaged weights; afterwards, its own again.

        With `shard=True`, every rank must enter it.
        """
        averages = readout.averaged_weights(self._plan, self._now())
        if not averages:
            raise ValueError(f"{self._name} keeps no average of the weights; pass ema=")
        own = {index: transfer.read(self.parameters[index]).copy() for index in averages}
        with self._runner.paused():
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
        return (
            f"{self._name} after {int(self.global_step.asnumpy()[0]):,} updates\n"
            + readout.table(self._plan, self._groups, self._now())
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, ms.Tensor]:
        """A copy of all state, by name. The network's weights are not part of it.

        With `shard=True`, every rank must call it, and each gets the whole.
        """
        if args or kwargs:  # An enclosing Cell is collecting its own.
            for window in (window for each in self._windows.values() for window in each):
                window.refreshed()
            return super().state_dict(*args, **kwargs)
        return checkpoint.snapshot(self._scalars, self._entries, self._ranks)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Load `state_dict()`'s result, or a checkpoint of ours or the stock class: all or nothing.

        With `strict=False`, missing state keeps its value and surplus state is ignored. Returns
        the keys of both.
        """
        loading = checkpoint.prepare(state_dict, self._scalars, self._entries, self._named, strict)
        loading.finish()
        return loading.missing, loading.unexpected
