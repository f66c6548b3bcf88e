"""How many bytes a run needs, from the Program and the layout that its optimizer would have."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import NoReturn

import mindspore as ms
from mindspore import nn

from ms_optim import devices
from ms_optim.arguments import Params
from ms_optim.backends import memory
from ms_optim.backends.fused.emit import Code
from ms_optim.backends.fused.tables import bytes_of_lines
from ms_optim.backends.layout import blocks_in, into_buckets
from ms_optim.cell.copying import blank
from ms_optim.cell.optimizer import Optimizer
from ms_optim.compiler.program import Program, Runs
from ms_optim.compiler.step import trace
from ms_optim.config.registry import arguments_for, class_named
from ms_optim.engine.building import dense_entries, loads_of, program_of_rank
from ms_optim.engine.idle import idle_in
from ms_optim.engine.ranks.messages import message_size, size_of
from ms_optim.engine.ranks.owners import buckets
from ms_optim.engine.ranks.partition import partition
from ms_optim.language.rule import Settings
from ms_optim.settings import checks
from ms_optim.settings.request import Request, spec_of
from ms_optim.state.entries import Role
from ms_optim.state.idle import IdleEntry


@dataclass(frozen=True)
class Footprint:
    """What `estimate` returns, in bytes. The first four are those of the fullest rank.

    Args:
        weights: All of the network's parameters, frozen or not.
        gradients: One for each parameter that the optimizer has. With `shard=True`, what
            `TrainStep` holds of them in MindSpore's present mode.
        state: The optimizer's, with master weights, accumulated gradients and averages.
        total: What the device holds of those three, which with `offload` is not the state.
        checkpoint: The weights and all ranks' state, as `ms.save_checkpoint` writes them or, if the
            state is sharded, `save_shards`.

    Examples:
        >>> print(ms_optim.estimate(nn.Dense(1000, 1000), "Lion"))
        weights       4.0 MB
        gradients     4.0 MB
        state         4.0 MB
        total        12.0 MB
        checkpoint    8.0 MB
    """

    weights: int
    gradients: int
    state: int
    total: int
    checkpoint: int

    def __str__(self) -> str:
        unit, size = ("GB", 1e9) if self.total >= 1e10 else ("MB", 1e6)
        rows = ((each.name, getattr(self, each.name) / size) for each in fields(self))
        return "\n".join(f"{name:<10}{amount:7.1f} {unit}" for name, amount in rows)


def estimate(
    params: nn.Cell | Params, name: str | type[Optimizer], *, ranks: int = 1, **options: object
) -> Footprint:
    """Return the bytes of weights, gradients, state and a checkpoint, and allocate none of them.

    It leaves out activations, and the working memory of matrix optimizers such as `Muon`.

    Args:
        params: A network, or parameters or groups. Under `mindspore.nn.utils.no_init_parameters()`,
            a network is built without memory for its weights.
        name: One of `names()`, or an optimizer's class.
        ranks: The number of data-parallel ranks. With `shard=True` they divide the state.
        **options: As for `create`.

    Examples:
        >>> with nn.utils.no_init_parameters():
        ...     net = nn.Dense(100_000, 100_000)
        >>> needs = ms_optim.estimate(net, "AdamW", state_dtype="bfloat16", shard=True, ranks=8)
        >>> round(needs.weights / 1e9), round(needs.state / 1e9)
        (40, 5)
    """
    optimizer = name if isinstance(name, type) else class_named(name)
    if not issubclass(optimizer, Optimizer) or not hasattr(optimizer, "_declaration"):
        raise TypeError(f"estimate takes a class of ms_optim's that has a rule, got {name!r}")
    ranks = checks.integer(at_least=1)("ranks", ranks)
    offloads = checks.flag("offload", options.pop("offload", False))  # Also where no GPU is.
    request = _request_of(optimizer, *arguments_for(optimizer, params, options))
    for table in request.tables.values():
        raise ValueError(
            f"estimate does not count sparse embeddings, such as {table.weights.name!r}; "
            "pass the other parameters"
        )
    ranks = ranks if request.options["shard"] else 1
    traced, idle = trace(spec_of(request, ranks, {})), idle_in(request, None)
    runs = partition(loads_of(traced, request, idle), ranks) if ranks > 1 else []
    programs = [program_of_rank(traced, request, idle, runs, rank) for rank in range(ranks)]

    own = [parameter for _, parameter in request.parameters]
    every = list(params.get_parameters()) if isinstance(params, nn.Cell) else own
    weights, code = _bytes(every), Code(programs[0])
    is_divided = runs and optimizer.construct is Optimizer.construct
    gradients = _sharded_gradients(request, runs) if is_divided else _bytes(own)
    state = max(_held_state(each, code) for each in programs)
    held = weights + gradients + (0 if offloads or request.options["offload"] else state)
    saved = weights + _saved_state(request, programs[0])
    if ranks > 1:  # Shards hold bfloat16 as float32, and nothing that only a stock class needs.
        saved += _bytes(each for each in every if each.dtype == ms.bfloat16)
    else:
        stepped = (each for at, each in enumerate(own) if at not in idle)
        saved += 4 * sum(each.size for each in stepped) * len(request.declaration.stock.derived)
    return Footprint(weights, gradients, state, held, saved)


class _Read(Exception):
    """Ends a constructor once it has read its arguments."""


def _request_of(optimizer: type[Optimizer], params: Params, arguments: Settings) -> Request:
    def stop(request: Request) -> NoReturn:
        raise _Read(request)

    unbuilt = blank(optimizer)
    vars(unbuilt)["_start"] = stop
    construct: Callable[..., None] = optimizer.__init__
    try:
        construct(unbuilt, params, **arguments)
    except _Read as read:
        return read.args[0]
    raise TypeError(f"{optimizer.__name__}.__init__ does not call that of its base class")


def _bytes(parameters: Iterable[ms.Parameter]) -> int:
    return sum(each.size * each.itemsize for each in parameters)


def _sharded_gradients(request: Request, runs: Sequence[Runs]) -> int:
    """Return the most that a rank holds under a `ShardedExchange`, whose own are float32."""
    weights = [parameter for _, parameter in request.parameters]
    trained = [at for at, each in enumerate(weights) if each.requires_grad][::-1]
    sums = 4 * sum(weights[at].size for at in trained) if request.options["accumulate"] > 1 else 0
    if ms.get_context("mode") == ms.GRAPH_MODE:  # A graph hands all over at its end.
        return _bytes(weights) + sums
    of_ranks = zip(*(runs[at] for at in trained))
    shares = 4 * max((size_of([own]) for own in of_ranks), default=0)
    waiting = buckets(runs, trained, message_size(size_of(runs)), not devices.current().is_host)
    bucket = max((_bytes(weights[at] for at in each) for each in waiting), default=0)
    return max(sums, shares) + bucket + _bytes(each for each in weights if not each.requires_grad)


def _held_state(program: Program, code: Code) -> int:
    arranged = into_buckets(program)[0]
    counts = [(math.prod(each.shape), each.slot) for each in program.scalars]
    for bucket in arranged:
        counts += [(bucket.count(slot), slot) for slot in program.kernels[bucket.kernel].slots]
    held = sum(memory.bytes_of(count, slot.dtype) for count, slot in counts)
    return held + bytes_of_lines(arranged, code)


def _saved_state(request: Request, program: Program) -> int:
    total = 0
    for entry in dense_entries(request, program, None, (), 0, set()):
        if entry.role is Role.UNSAVED or isinstance(entry, IdleEntry):
            continue
        size = math.prod(entry.shape)
        if request.options["compact_checkpoints"]:
            for slot in entry.codec.slots:
                total += memory.bytes_of(blocks_in(size) if slot.per_block else size, slot.dtype)
        else:
            total += memory.bytes_of(size, entry.dtype)
    return total
