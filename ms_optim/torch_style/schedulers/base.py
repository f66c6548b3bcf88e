"""What all schedulers share: counters, the way to the optimizer's rates, and saving.

Public methods run in a graph too, so they leave the arithmetic to `OnHost`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, SupportsFloat, TypeAlias, TypeVar

import mindspore as ms
from mindspore.experimental import optim
from mindspore.experimental.optim import lr_scheduler as stock

from ms_optim.settings import checks
from ms_optim.state.numbers import Assign, Numbers, as_float
from ms_optim.support import scalars
from ms_optim.torch_style.schedulers import saving
from ms_optim.torch_style.schedulers.on_host import OnHost, counter, without_tensors
from ms_optim.torch_style.schedulers.rates import Rates, as_written

_Setting = TypeVar("_Setting")
TorchOptimizer: TypeAlias = optim.Optimizer


class Scheduler:
    """Counts epochs and sets rates."""

    _counter_names: ClassVar[tuple[str, ...]] = ("last_epoch",)
    last_epoch: ms.Parameter
    _is_initial = False  # During the step that building it takes, as in torch.

    def _attach(self, optimizer: TorchOptimizer) -> None:
        """Take the optimizer, and turn the numbers that the counters start at into Parameters."""
        _require_torch_style(optimizer)
        if "_exact_rates" not in vars(optimizer):
            has_begun = any(group.get("initial_lr") for group in optimizer.param_groups)
            has_begun = has_begun or "_has_loaded" in vars(optimizer)
            vars(optimizer)["_exact_rates"] = Rates(list(map(as_float, optimizer.lrs)), has_begun)
        self.optimizer = optimizer
        self._rates: Rates = vars(optimizer)["_exact_rates"]
        vars(self).update({name: counter(name, vars(self)[name]) for name in self._counter_names})
        self._connect()
        self._refresh()

    def _connect(self) -> None:
        self._counters = tuple(vars(self)[name] for name in self._counter_names)
        self._assign = Assign()
        self._count = OnHost(self._read, self._counted)
        self._record = OnHost(self._read, self._recorded)

    def _refresh(self) -> None:
        self._read(list(map(as_float, self.optimizer.lrs)), False)

    def _read(self, held: list[float], is_in_graph: bool) -> None:
        if len(held) != len(self.optimizer.param_groups):
            raise RuntimeError(
                "this graph steps a scheduler, and was compiled before add_param_group; "
                "build it again"
            )
        self._rates.read(held)
        self._last_lr, self._is_in_graph = self.optimizer.lrs, is_in_graph

    def _counted(self, is_given: float, epoch: float, *counters: float) -> list[float]:
        """Return the counters after a step, which `is_given` an epoch or not."""
        return [scalars.number("epoch", epoch, at_least=0) if is_given else counters[0] + 1]

    def _recorded(self, *rates: float) -> list[float]:
        return self._rates.record(rates, settles=not self._is_initial)

    def _advance(self, epoch: SupportsFloat | None) -> float | ms.Tensor:
        """Move the counters on, and return the epoch."""
        given = (0, 0) if epoch is None else (1, epoch)
        counters = self._count(self.optimizer.lrs, given + self._counters)
        self._assign(self._counters, counters)
        return counters[0]

    def _set_rates(self, rates: Numbers) -> bool:
        return self._assign(self.optimizer.lrs, self._record(self.optimizer.lrs, rates))

    def _prepare_rates(self, rates: Sequence[float]) -> None:
        """Set rates that a checkpoint's, if one has been loaded, are still to replace."""
        self._assign(self.optimizer.lrs, self._rates.record(rates, settles=False))

    def _of_group(self, name: str, group: int, values: Sequence[_Setting]) -> _Setting:
        """Return a group's setting. A group that joined takes the one that all others have."""
        if group < len(values):
            return values[group]
        if any(each != values[0] for each in values):
            raise ValueError(
                f"group {group} was added after {type(self).__name__} was built, and the others "
                f"differ in {name}; append its value to scheduler.{name}"
            )
        return values[0]

    def get_last_lr(self) -> list[ms.Tensor]:
        """Return each group's rate."""
        return [rate.value() for rate in self.optimizer.lrs]

    def state_dict(self) -> dict[str, float]:
        """Return its counters and rates as plain numbers, fit for JSON or `append_dict`."""
        self._refresh()
        return saving.saved_state(self, self._rates.exact)

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Load `state_dict()`'s result, a checkpoint that it was appended to, or torch's state.

        The optimizer's own state may be loaded before or after, and its rates hold.
        """
        restoring = saving.read_state(self, state_dict)
        self._rates.read(list(map(as_float, self.optimizer.lrs)))
        self._assign(self.optimizer.lrs, self._recorded(*self._rates.resumed(restoring.rates)))
        for write in restoring.writes:
            write()

    def __setattr__(self, name: str, value: object) -> None:
        """Keep a counter's Parameter, which graphs hold, when a number is assigned to it."""
        if name in self._counter_names and "_assign" in vars(self):
            self._assign([vars(self)[name]], [value])  # type: ignore[list-item]
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if not isinstance(v, (Assign, OnHost))}

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update(state)
        self._connect()


def _require_torch_style(optimizer: object) -> None:
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(
            f"optimizer must be one of ms_optim.torch_style, got {type(optimizer).__name__}; "
            "the main classes take ms_optim.schedules"
        )


def per_group(
    name: str, given: _Setting | Sequence[_Setting], optimizer: TorchOptimizer
) -> list[_Setting]:
    """Read a setting that is one value, or a list with one for each group."""
    _require_torch_style(optimizer)
    groups = len(optimizer.param_groups)
    if not isinstance(given, Sequence):
        return [given] * groups
    if len(given) != groups:
        raise ValueError(f"{name} has {len(given)} values for {groups} groups; give one for each")
    return list(given)


def numbers_per_group(
    name: str, given: float | Sequence[float], optimizer: TorchOptimizer
) -> list[float]:
    return [checks.NON_NEGATIVE.number(name, each) for each in per_group(name, given, optimizer)]


def checked_last_epoch(last_epoch: object) -> int:
    return checks.integer(at_least=-1)("last_epoch", last_epoch)


class LRScheduler(Scheduler, stock.LRScheduler):
    """The base for a scheduler of your own, which defines `get_lr()`.

    That can read `base_lrs`, the groups' first rates, and `last_epoch`, a float64 Parameter.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> class Halved(lr_scheduler.LRScheduler):
        ...     def get_lr(self):
        ...         return [rate / 2 for rate in self.base_lrs]
        >>> scheduler = Halved(opt)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    _resumes = False  # During a first step that finds the rates of a run under way.

    def __init__(self, optimizer: TorchOptimizer, last_epoch: int = -1) -> None:
        _require_torch_style(optimizer)
        if resumes := checked_last_epoch(last_epoch) >= 0:
            self._require_first_rates(optimizer)
        self.base_lrs: list[float] = []
        self.last_epoch = last_epoch
        self._attach(optimizer)
        self._begin(last_epoch + 1, resumes)

    def _require_first_rates(self, optimizer: TorchOptimizer) -> None:
        for number, group in enumerate(optimizer.param_groups):
            if "initial_lr" not in group and float(group["lr"]):
                raise KeyError(
                    f"last_epoch needs 'initial_lr' in group {number}; "
                    "load the optimizer's state first, or set that key"
                )

    def _base_of(self, group: int) -> float:
        """Return the rate that a group starts from. A checkpoint shows an unset one as 0."""
        given = float(self.optimizer.param_groups[group].get("initial_lr", 0))
        return as_written(given) or self._rates.first(group)

    def _read(self, held: list[float], is_in_graph: bool) -> None:
        """Also give a base to each group that has none."""
        super()._read(held, is_in_graph)
        self.groups_num = len(held)
        for number in range(len(self.base_lrs), len(held)):
            group = self.optimizer.param_groups[number]
            self.base_lrs.append(self._base_of(number))
            if not is_in_graph and not group.get("initial_lr"):
                group["initial_lr"] = self.base_lrs[number]

    def _begin(self, epoch: int, resumes: bool) -> None:
        self.last_epoch = epoch - 1
        self._is_initial, self._resumes = True, resumes
        try:
            self.step()
        finally:
            self._is_initial = self._resumes = False

    def step(self, epoch: SupportsFloat | None = None) -> bool:
        """Go to the next epoch, or to `epoch`, and set the rates. It works in a graph too."""
        self._advance(epoch)
        if epoch is not None and hasattr(self, "_get_closed_form_lr"):
            return self._set_rates(self._get_closed_form_lr())
        return self._set_rates(self.get_lr())


class Computed(LRScheduler):
    """A scheduler whose rates come from `_rate`, in double precision."""

    def _connect(self) -> None:
        super()._connect()
        self._compute = OnHost(self._read, self._computed)

    def _rate(self, group: int, epoch: float, *counters: float) -> float:
        raise NotImplementedError

    def _call(self, function: Callable[[int], SupportsFloat], argument: float) -> SupportsFloat:
        if self._is_in_graph:
            return without_tensors(function, int(argument))
        return function(int(argument))

    def _computed(self, *counters: float) -> list[float]:
        return [self._rate(group, *counters) for group in range(self.groups_num)]

    def get_lr(self) -> Numbers:
        lrs = self.optimizer.lrs
        return list(self._compute(lrs, self._counters)[: len(lrs)])
