"""Sorts a network's parameters into Muon's matrices and those that do better with AdamW."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

import mindspore as ms
from mindspore import nn

from ms_optim._mindspore import own_parameters
from ms_optim.language import Settings
from ms_optim.optimizers.flow import Uses, is_embedding, uses_in
from ms_optim.optimizers.grouping import matching, weights_of
from ms_optim.protocols import table_behind
from ms_optim.settings import checks

_SHORTEST, _MOST_OBLONG = 4, 128  # timm's limits.
_MUON, _ADAMW = "Muon: ", "AdamW: "


class MuonGroups(list[Settings]):
    """Groups whose names say why their parameters are there."""

    def explain(self) -> str:
        """Return a line for each parameter: its name, its shape, its rule and the reason."""
        *groups, order = self
        reasons = {id(each): group["name"] for group in groups for each in group["params"]}
        rows = [
            (weights_of(each).name, str(weights_of(each).shape), reasons[id(each)])
            for each in order["order_params"]
        ]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def group_for_muon(
    network: nn.Cell, *, muon: str | Sequence[str] = (), adamw: str | Sequence[str] = ()
) -> MuonGroups:
    """Return groups for `Muon` or `NorMuon`, in which only hidden matrices take Muon's step.

    AdamW's step goes to vectors, tables and whatever is tied to them, output layers, and thin or
    depthwise kernels. An output layer is one whose product reaches the network's output and no
    other matrix, which is found by reading the source of each `construct`. The result's `explain()`
    gives each choice with its reason, and the groups are named after those.

    Args:
        network: The whole network, with or without its loss. Its trainable parameters are grouped.
        muon: Regular expressions for the names of matrices that are to take Muon's step anyway.
        adamw: The same for AdamW's.

    Raises:
        ValueError: If a pattern matches no parameter, or both lists match one.

    Examples:
        >>> net = nn.SequentialCell(nn.Embedding(9, 8), nn.Dense(8, 8), nn.Dense(8, 9))
        >>> groups = ms_optim.group_for_muon(net)
        >>> print(groups.explain())
        0.embedding_table  (9, 8)  AdamW: table
        1.weight           (8, 8)  Muon: hidden matrix
        1.bias             (8,)    AdamW: vector
        2.weight           (9, 8)  AdamW: output layer
        2.bias             (9,)    AdamW: vector
        >>> opt = ms_optim.Muon(groups, adjust_lr_fn="match_rms_adamw")
    """
    if not isinstance(network, nn.Cell):
        raise TypeError(f"network must be a Cell, got {type(network).__name__}")
    parameters = network.trainable_params()
    wishes: dict[int, str] = {}
    for name, patterns, rule in (("muon", muon, _MUON), ("adamw", adamw, _ADAMW)):
        for pattern in checks.patterns(name, patterns):
            for each in matching(pattern, parameters):
                if wishes.setdefault(id(each), rule) != rule:
                    raise ValueError(f"both muon and adamw match {each.name!r}; keep it in one")
    uses = uses_in(network)
    cells = (cell for _, cell in network.cells_and_names() if is_embedding(cell))
    uses.looked_up.update(id(each) for cell in cells for each in own_parameters(cell).values())
    if not adamw:
        _warn_of_a_missing_output(uses)
    members: dict[str, list[ms.Parameter]] = {}
    for each in parameters:
        is_chosen = id(each) in wishes and each.ndim > 1 and not table_behind(each)
        reason = f"{wishes[id(each)]}as asked" if is_chosen else _reason(each, uses)
        members.setdefault(reason, []).append(each)
    groups = (
        {"params": listed, "name": name, **({"use_muon": False} if name.startswith(_ADAMW) else {})}
        for name, listed in members.items()
    )
    return MuonGroups([*groups, {"order_params": parameters}])


def _warn_of_a_missing_output(uses: Uses) -> None:
    if uses.unread:
        cause = f"the source of {', '.join(sorted(uses.unread))} cannot be read"
    elif uses.multiplied and not uses.outputs:
        cause = "every matrix seems to feed another"
    else:
        return
    warnings.warn(
        f"group_for_muon may have missed the output layer, since {cause}; name it with adamw=",
        stacklevel=3,
    )


def _reason(parameter: ms.Parameter, uses: Uses) -> str:
    shape, key = parameter.shape, id(parameter)
    if table := table_behind(parameter):
        return "its own rule: host table" if table.has_own_rule else f"{_ADAMW}table"
    if sum(side > 1 for side in shape) < 2:
        return f"{_ADAMW}vector"
    short, long = sorted((shape[0], math.prod(shape[1:])))
    reasons = {
        "table, tied to a product": key in uses.looked_up and key in uses.multiplied,
        "table": key in uses.looked_up or key in uses.added - uses.multiplied or shape[0] == 1,
        "output layer": key in uses.outputs,
        "depthwise kernel": shape[1] == 1,
        "thin matrix": short < _SHORTEST or long > _MOST_OBLONG * short,
    }
    return next((_ADAMW + each for each in reasons if reasons[each]), f"{_MUON}hidden matrix")
