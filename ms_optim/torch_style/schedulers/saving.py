"""A scheduler's state: ours is flat, and torch's is the scheduler's attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import mindspore as ms

from ms_optim.checkpoints.saved import StateError, listing, require_match
from ms_optim.state.numbers import Assign, as_float
from ms_optim.torch_style.schedulers.rates import as_written

if TYPE_CHECKING:
    from ms_optim.torch_style.schedulers.base import Scheduler

_PREFIX, _RATES = "scheduler.", "scheduler.last_lr."
# The keys that tell torch's classes apart.
_MARKS = {
    *("step_size", "gamma", "milestones", "factor", "start_factor", "power", "T_max", "T_0"),
    *("lr_lambdas", "max_lrs", "patience", "total_iters", "total_steps", "_schedulers"),
}
_OUR_NAMES = {"num_bad_epochs": "wait"}


@dataclass
class Restoring:
    """State that has been read and checked."""

    rates: list[float]
    writes: list[Callable[[], object]] = field(default_factory=list)


def family(scheduler: object, path: str = _PREFIX) -> Iterator[tuple[str, object]]:
    """Yield a scheduler and those inside it, each with what precedes its keys."""
    yield path, scheduler
    for index, part in enumerate(getattr(scheduler, "_schedulers", ())):
        yield from family(part, f"{path}{index}.")


def saved_state(scheduler: Scheduler, rates: Sequence[float]) -> dict[str, float]:
    state: dict[str, float] = {f"{_RATES}{group}": rate for group, rate in enumerate(rates)}
    for path, member in family(scheduler):
        for name, held in _parameters(member).items():
            # A checkpoint file rounds a float to float32, and keeps an int.
            value = as_float(held)
            state[path + name] = int(value) if value.is_integer() and abs(value) < 2**53 else value
        bases = enumerate(getattr(member, "base_lrs", ()))
        state.update({f"{path}base_lrs.{group}": float(base) for group, base in bases})
    return state


def read_state(scheduler: Scheduler, state: Mapping[str, object]) -> Restoring:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict, as state_dict() gives, got {state!r}")
    if "_last_lr" not in state:
        return _read_ours(scheduler, state)
    restoring = Restoring(_numbers(state["_last_lr"]))
    if len(restoring.rates) > len(scheduler.optimizer.param_groups):
        raise StateError(
            f"torch's scheduler had {len(restoring.rates)} groups, and this optimizer has "
            f"{len(scheduler.optimizer.param_groups)}; add the others first"
        )
    restoring.writes += _torchs_writes(scheduler, state)
    return restoring


def _read_ours(scheduler: Scheduler, state: Mapping[str, object]) -> Restoring:
    unread = {key: value for key, value in state.items() if key.startswith(_PREFIX)}
    groups = range(len(scheduler.optimizer.param_groups))

    def of_groups(prefix: str) -> list[float]:
        return [as_float(unread.pop(f"{prefix}{n}")) for n in groups if f"{prefix}{n}" in unread]

    restoring, missing = Restoring(of_groups(_RATES)), list[str]()  # Release 0.1 has no rates.
    for path, member in family(scheduler):
        for name, held in _parameters(member).items():
            if path + name in unread:
                restoring.writes.append(partial(_assign, held, as_float(unread.pop(path + name))))
            else:
                missing.append(path + name)
        if (own := getattr(member, "base_lrs", None)) is not None:
            bases = list(map(as_written, of_groups(f"{path}base_lrs.")))
            lacking = range(max(len(bases), len(restoring.rates)), len(own))
            missing += [f"{path}base_lrs.{group}" for group in lacking]
            restoring.writes.append(partial(own.__setitem__, slice(len(bases)), bases))
    require_match(missing, list(unread), type(scheduler).__name__, "build it as the saved run did")
    return restoring


def _torchs_writes(scheduler: object, state: Mapping[str, object]) -> list[Callable[[], object]]:
    """Take every attribute that both have, settings too, as torch's `load_state_dict` does."""
    own, writes = vars(scheduler), list[Callable[[], object]]()
    _check_class(scheduler, state)
    for part, inner in zip(own.get("_schedulers", ()), _listed(state.get("_schedulers", ()))):
        writes += _torchs_writes(part, inner)
    for key, value in state.items():
        if (name := _OUR_NAMES.get(key, key)) not in own or name.startswith("_"):
            continue
        if isinstance(own[name], ms.common.Parameter):
            writes.append(partial(_assign, own[name], as_float(value)))
        elif name == "lr_lambdas":  # The attributes of those that are objects.
            pairs = zip(own[name], _listed(value))
            writes += [partial(vars(each).update, held) for each, held in pairs if held]
        elif name == "milestones" and isinstance(value, Mapping):  # JSON makes its keys text.
            writes.append(partial(own.update, {name: {int(k): n for k, n in value.items()}}))
        else:
            is_per_group = name.endswith(("_lrs", "_momentums"))
            writes.append(partial(own.update, {name: _numbers(value) if is_per_group else value}))
    return writes


def _check_class(scheduler: object, state: Mapping[str, object]) -> None:
    title, own = type(scheduler).__name__, vars(scheduler)
    ours = _MARKS & {name for name in own if name != "milestones" or "_schedulers" not in own}
    if odd := sorted(ours ^ (_MARKS & state.keys())) or {"last_epoch"} - state.keys():
        raise StateError(
            listing(f"the state is of another torch scheduler than {title}: only one has", odd)
            + "; build the class that saved it"
        )
    if "_schedulers" in own and _listed(state.get("_milestones", ())) != own["milestones"]:
        raise StateError(
            f"torch's {title} had milestones={state.get('_milestones')}, and this one has "
            f"{own['milestones']}; build it as the saved run did"
        )


def _parameters(member: object) -> dict[str, ms.Parameter]:
    return {
        name: each for name, each in vars(member).items() if isinstance(each, ms.common.Parameter)
    }


def _assign(parameter: ms.Parameter, value: float) -> None:
    Assign()([parameter], [value])


def _listed(value: object) -> list:
    if not isinstance(value, (list, tuple)):
        raise StateError(f"torch's scheduler saves a list where the state has {value!r}")
    return list(value)


def _numbers(value: object) -> list[float]:
    return list(map(as_float, _listed(value)))
