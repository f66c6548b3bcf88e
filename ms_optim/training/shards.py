"""Checkpoints that every rank writes its share of, and that any number of ranks can resume."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ms_optim._mindspore import own_parameters
from ms_optim.backends import memory, transfer
from ms_optim.cell.optimizer import Optimizer
from ms_optim.checkpoints import row_shares, shard_files
from ms_optim.checkpoints.loading import Strictness
from ms_optim.checkpoints.saved import StateError, Unread, require_match
from ms_optim.checkpoints.shard_files import Key, Part
from ms_optim.engine.ranks.job import Ranks, ranks_of_job
from ms_optim.settings import checks
from ms_optim.state.entries import DerivedEntry, StateEntry
from ms_optim.state.views import StateView
from ms_optim.support.signals import signals_held

_STATE, _WEIGHTS = "state", "weights"
_OF_RANK = re.compile(r"(\w+) of rank (\d+) of (\d+)")  # A section for a rank's own slices.


def save_shards(
    folder: str | os.PathLike[str], optimizer: Optimizer, network: nn.Cell | None = None
) -> None:
    """Save the optimizer's state and its weights. Every rank must call it, after the same step.

    Each rank writes its own share, so nothing is gathered. The folder's earlier checkpoint stays
    until this one is complete. It works without `shard=True` too, and in a single process.

    The folder holds `manifest.json`, which names the last complete save, and a subfolder such as
    `shards-000002` with a file such as `rank-0-of-2.zip` for each rank. Sharded, each has its share
    of the state and of the weights, and rank 0's the counters too. Compressed state is saved as
    float32, and loads exactly.

    Args:
        folder: One that all ranks see. It is made if need be.
        optimizer: An optimizer of this library.
        network: Its other Parameters, such as running statistics, are saved too, from rank 0.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> ms_optim.save_shards("run", ms_optim.Adam([w], shard=True))
        >>> import os
        >>> sorted(os.listdir("run"))
        ['manifest.json', 'shards-000001']
    """
    weights, ranks = _weights(optimizer, network), ranks_of_job()
    optimizer._engine.averaging.refuse("a checkpoint of the optimizer")
    optimizer._engine.agreement.before_a_save(ranks)
    optimizer._engine.settle_window()
    shard_files.write(Path(folder), ranks, _parts(optimizer, weights, ranks))


def load_shards(
    folder: str | os.PathLike[str],
    optimizer: Optimizer,
    network: nn.Cell | None = None,
    strict: bool = True,
    *,
    rename: Mapping[str, str] | None = None,
) -> tuple[list[str], list[str]]:
    """Load what `save_shards` wrote, from any number of ranks. Every rank must call it.

    Each rank reads its own share. If that fails on one rank, nothing is loaded on any.

    Args:
        folder: As given to `save_shards`.
        optimizer: Gets the state, and its parameters get their weights.
        network: Gets its other Parameters.
        strict: With `False`, what is missing keeps its value and what is surplus is ignored.
        rename: From the saved names of the optimizer's parameters to today's.

    Returns:
        The names of what is missing, and of what is surplus.

    Raises:
        FileNotFoundError: If a shard is missing, or no save was completed. After a save that was
            cut off, it warns and loads the one before.
        ValueError: If a shard is truncated or fails its checksum.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> ms_optim.save_shards("run", ms_optim.Adam([w]))
        >>> blank = ms.Parameter([0.0, 0.0], "w")
        >>> ms_optim.load_shards("run", ms_optim.Adam([blank]))
        ([], [])
        >>> print(blank.asnumpy())
        [ 1. -2.]
    """
    weights, strict = _weights(optimizer, network), checks.flag("strict", strict)
    optimizer._engine.averaging.refuse("loading weights")
    ranks = ranks_of_job()
    with shard_files.read(Path(folder), ranks) as everything:
        with ranks.together("loading shards"):
            saved = _with_own_slices(everything, ranks)
            state = {name: value for (section, name), value in saved.items() if section == _STATE}
            strictness = Strictness.STRICT if strict else Strictness.LENIENT
            loading = optimizer._prepare_loading(state, strictness, rename=rename)
            met = {each.name: name for name, each in optimizer._engine.request.parameters}
            names = {old: met.get(new, new) for old, new in (rename or {}).items()}
            whole = {name: value for (section, name), value in saved.items() if section == _WEIGHTS}
            found = {
                names.get(x, x): value for x, value in (whole | row_shares.joined(saved)).items()
            }
            missing = [name for name in weights if name not in found]
            unexpected = [name for name in found if name not in weights]
            if strict:
                receiver = (
                    "an optimizer without its `network`" if network is None else "the network"
                )
                # Earlier releases saved a sparse table only with its network.
                needed = (
                    weights if network is not None else dict(optimizer._engine.request.parameters)
                )
                require_match([name for name in missing if name in needed], unexpected, receiver)
            writes = [_checked(name, found[name], weights[name]) for name in found.keys() & weights]
        with signals_held():
            for write in writes:
                write()
            loading.finish()
    return loading.missing + missing, loading.unexpected + unexpected


def _weights(optimizer: Optimizer, network: nn.Cell | None) -> dict[str, ms.Parameter]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be one of ms_optim's, got {type(optimizer).__name__}")
    if network is not None and not isinstance(network, nn.Cell):
        raise TypeError(f"network must be a Cell or None, got {type(network).__name__}")
    weights = dict(optimizer._engine.request.parameters)
    known = {id(parameter) for parameter in own_parameters(optimizer).values()}
    cells = [*optimizer._engine.request.tables.values(), *([] if network is None else [network])]
    for parameter in (each for cell in cells for each in cell.get_parameters()):
        if id(parameter) not in known:
            known.add(id(parameter))
            if parameter.name in weights:
                raise ValueError(f"two parameters are named {parameter.name!r}; rename one")
            weights[parameter.name] = parameter
    return weights


def _parts(optimizer: Optimizer, weights: dict[str, ms.Parameter], ranks: Ranks) -> Iterator[Part]:
    """What all ranks hold and none owns comes from the first. Stock state is left out."""
    engine, is_first = optimizer._engine, ranks.own == 0
    own = f" of rank {ranks.own} of {ranks.count}" if ranks.count > 1 else ""
    for key, listed in optimizer._state.listed.items():
        entry = listed.entry if isinstance(listed, StateView) else None
        if isinstance(entry, StateEntry) and entry.runs:
            if entry.own.stop > 0 if 0 not in entry.shape else is_first:
                yield Part((_STATE, key), entry.shape, entry.own.start, entry.read_own())
        elif isinstance(entry, StateEntry) and entry.position in engine.request.slices:
            yield Part((_STATE + own, key), listed.shape, 0, listed.asnumpy())
        elif is_first and not (isinstance(entry, DerivedEntry) and entry.attribute):
            yield Part((_STATE, key), listed.shape, 0, listed.asnumpy())
    runs = {name: each for (name, _), each in zip(engine.request.parameters, engine.runs)}
    for name, parameter in weights.items():
        if share := row_shares.share_in(parameter):
            yield from share.parts(name)
        elif name in runs and parameter.size:
            if (run := slice(*runs[name][ranks.own])).stop:
                values = memory.to_numpy(transfer.read(parameter, run))
                yield Part((_WEIGHTS, name), parameter.shape, run.start, values)
        elif is_first or parameter.layerwise_parallel:
            section = _WEIGHTS + own if parameter.layerwise_parallel else _WEIGHTS
            yield Part((section, name), parameter.shape, 0, memory.to_numpy(parameter.init_data()))


def _with_own_slices(saved: Mapping[Key, Unread], ranks: Ranks) -> dict[Key, Unread]:
    """Put this rank's slices among the other tensors, and leave the other ranks' out."""
    own = {}
    for (section, name), value in saved.items():
        if (match := _OF_RANK.fullmatch(section)) is None:
            own[section, name] = value
        elif int(match[3]) != ranks.count:
            raise StateError(
                f"{name!r} was saved as the slices of {match[3]} ranks (layerwise_parallel), and "
                f"loads only on as many; there are {ranks.count}"
            )
        elif int(match[2]) == ranks.own:
            own[match[1], name] = value
    return own


def _checked(name: str, value: Unread, parameter: ms.Parameter) -> Callable[[], None]:
    """Read a saved value, and return the call that writes it to the Parameter."""
    if share := row_shares.share_in(parameter):
        share.check(name, value)
        return partial(share.load, value)
    if value.shape != parameter.shape:
        raise StateError(f"{name!r} must have shape {parameter.shape}, got {value.shape}")
    return partial(_overwrite, parameter, value.whole())


def _overwrite(parameter: ms.Parameter, value: np.ndarray) -> None:
    parameter = parameter.init_data()
    if parameter.dtype in memory.DTYPE_NAMES:
        transfer.write(parameter, memory.from_float32(value, memory.DTYPE_NAMES[parameter.dtype]))
    else:
        ops.assign(parameter, ms.Tensor(value, parameter.dtype))
