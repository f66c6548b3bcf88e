"""Finds out whether the ranks train copies of the same weights.

The parallel mode says so, and so does a `DistributedGradReducer` in a loop that sets no mode.
MindSpore keeps no record of those, so that class is wrapped. For weights that no optimizer of this
library trains, it does what it always did.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import mindspore as ms
from mindspore import communication, nn

from ms_optim import devices
from ms_optim.engine.ranks.job import Ranks, is_data_parallel, ranks_met
from ms_optim.protocols import Parameter

_stock_init = nn.DistributedGradReducer.__init__


@dataclass
class _Known:
    is_trained: bool = False  # By an optimizer of this library.
    reduced_among: int = 0  # So many ranks, if a reducer was built for it.
    is_mean: bool = False


_KNOWN: dict[int, _Known] = {}  # By a Parameter's id.


def _known(weight: Parameter) -> _Known:
    if id(weight) not in _KNOWN:
        _KNOWN[id(weight)] = _Known()
        weakref.finalize(weight, _KNOWN.pop, id(weight))
    return _KNOWN[id(weight)]


def note_trained(weights: Iterable[Parameter]) -> None:
    for weight in weights:
        _known(weight).is_trained = True


def replicas_of(weights: Iterable[Parameter]) -> Ranks:
    """Return the job's ranks if all of them train these weights, or else this process alone."""
    ranks = ranks_met()
    if ranks.count == 1:
        return ranks
    among = {_known(weight).reduced_among for weight in weights} - {0}
    return ranks if among == {ranks.count} or (not among and is_data_parallel()) else Ranks()


def takes_the_mean(weights: Iterable[Parameter]) -> bool:
    """Tell whether these weights' gradients are averaged over the ranks, and not summed."""
    reduced = (each.is_mean for each in map(_known, weights) if each.reduced_among)
    return next(reduced, ms.get_auto_parallel_context("gradients_mean"))


@functools.wraps(_stock_init)
def _init(
    reducer: nn.DistributedGradReducer,
    parameters: Sequence[ms.Parameter],
    *args: object,
    **kwargs: object,
) -> None:
    _stock_init(reducer, parameters, *args, **kwargs)
    if ranks_met().count > 1:
        group = str(reducer.allgather.group)
        among = communication.get_group_size(group)
        for each in map(_known, parameters):
            each.reduced_among, each.is_mean = among, bool(reducer.mean)
        reducer.__dict__["_reduced"] = tuple(parameters)


def _call(reducer: nn.DistributedGradReducer, *args: object, **kwargs: object) -> object:
    """Hold a roll call first, or the AllReduce could meet another rank's save."""
    weights = reducer.__dict__.get("_reduced", ())
    if devices.current().is_host and any(_known(each).is_trained for each in weights):
        replicas_of(weights).require_same(
            "reducing gradients",
            [each.shape for each in weights if not each.layerwise_parallel],
            "all ranks must reduce the gradients of the same parameters, in the same order",
        )
    return nn.Cell.__call__(reducer, *args, **kwargs)


nn.DistributedGradReducer.__init__ = _init
nn.DistributedGradReducer.__call__ = _call
