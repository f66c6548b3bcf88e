"""What is wrong with a run, in sentences. docs/debugging.md lists the thresholds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ms_optim.report.run import Run, Tensor

_FEWEST = 10  # Logged steps that a verdict on a tensor rests on.
_TOO_SMALL, _TOO_LARGE = 1e-6, 0.5  # An update's norm over its weight's.
_TYPICAL_WEIGHT = 0.1  # For a bias or another tensor whose own size says nothing.
_WINDOW, _SHORTEST_WINDOW = 100, 20  # Of the norms before a spike.
_SPIKE, _DROPPED_SPIKE = 5, 2  # Times the ninth decile of those, and times their median.
_SCALE_FALL, _MOSTLY = 64, 0.9
_LISTED = 8  # Steps of spikes.


@dataclass(frozen=True)
class Finding:
    title: str
    text: str
    tensors: list[str]
    remedy: str


def findings_of(run: Run) -> list[Finding]:
    """Return the findings, the gravest first."""
    checks = (_first_nan, _falling_scale, _spikes, _no_gradient, _too_large, _too_small, _clipping)
    return [finding for check in checks for finding in check(run)]


def _count(items: int, noun: str) -> str:
    return f"{items:,} {noun}{'' if items == 1 else 's'}"


def _usual(names: Iterable[str]) -> list[str]:
    """Return the fewest names that make up nine in ten, the most frequent first."""
    counts = Counter(str(name) for name in names if name).most_common()
    totals = np.cumsum([0, *(count for _, count in counts)])
    return [name for (name, _), before in zip(counts, totals) if before < _MOSTLY * totals[-1]]


def _first_nan(run: Run) -> Iterator[Finding]:
    steps, scale = run.steps, run.steps["loss_scale"]
    bad_loss = run.has_loss & ~np.isfinite(steps["loss"])
    bad_gradient = ~np.isfinite(steps["gradient_norm"])
    # A dynamic scale overflows on purpose, and then falls. The last step's next scale is unknown.
    falls = np.append(scale[1:] < scale[:-1], scale[-1] > 1 and np.ptp(scale) > 0)
    is_routine = falls & ~run.is_applied
    is_bad = bad_loss | (bad_gradient & ~is_routine) | ~np.isfinite(steps["update_norm"])
    if not is_bad.any():
        return
    first = is_bad.argmax()
    step = steps["step"][first]
    # The details are those of the step that began this run of NaNs.
    column = slice(max((stop := np.searchsorted(run.sampled, step, "right")) - 1, 0), stop)
    if bad_gradient[first]:
        tensors = run.names((run.details["nonfinite"][:, column] > 0).any(1))
        text = (
            f"At step {step:,}, the gradient of {_count(len(tensors), 'tensor')} held inf or NaN."
        )
        remedy = (
            "The loss was not finite either, so check that batch and the forward pass."
            if bad_loss[first]
            else "The backward pass carries a NaN towards the input, so look first at the layer of "
            "the last tensor, for a root, logarithm or division at zero."
        )
    elif bad_loss[first]:
        tensors, text = [], f"At step {step:,}, the loss was not finite, but the gradients were."
        remedy = "Check that batch, and any term of the loss that has no gradient."
    else:
        is_broken = run.is_logged & ~np.isfinite(run.details["update_norm"])
        tensors = run.names(is_broken[:, column].any(1))
        text = f"At step {step:,}, finite gradients gave weights that are not finite."
        remedy = "Lower the rate, raise eps, or keep master weights."
    if not run.is_applied[first]:
        text += " The update was skipped."
    elif bad_gradient[first]:
        text += " The update was applied."
        remedy += " Resume from an earlier checkpoint with skip_nonfinite=True."
    if later := int(is_bad.sum()) - 1:
        text += f" Inf or NaN came in {_count(later, 'later step')} too."
    yield Finding("The first NaN", text, tensors, remedy)


def _falling_scale(run: Run) -> Iterator[Finding]:
    """A fall from the first scale to one that works is no fault, unless that is 1."""
    scale, step = run.steps["loss_scale"], run.steps["step"]
    worked = np.where(run.is_applied, scale, 0)
    top = worked.argmax() if scale[-1] > 1 else scale.argmax()
    if scale[top] < _SCALE_FALL * scale[-1] or (scale[-1] > 1 and not worked.any()):
        return
    overflowed = (run.details["nonfinite"] > 0)[:, run.sampled >= step[top]].sum(1)
    yield Finding(
        "The loss scale keeps falling",
        f"It fell from {scale[top]:,.10g} at step {step[top]:,} to {scale[-1]:,.10g}. "
        "These gradients overflowed most often.",
        run.names((overflowed > 0) & (overflowed >= _MOSTLY * overflowed.max())),
        "Their values are growing, or are NaN at any scale. Lower the rate, or compute the layer "
        "of the last tensor in float32.",
    )


def _spikes(run: Run) -> Iterator[Finding]:
    norm = run.steps["gradient_norm"]
    rows = np.flatnonzero(np.isfinite(norm) & (norm > 0))
    if not rows.size:
        return
    norms, is_dropped = norm[rows], run.steps["outcome"][rows] == "spike"
    windows = sliding_window_view(np.append(np.full(_WINDOW, np.nan), norms[:-1]), _WINDOW)
    median, decile = np.full((2, len(rows)), np.inf)
    for start, stop, quantile in (
        (_SHORTEST_WINDOW, _WINDOW, np.nanquantile),
        (_WINDOW, len(rows), np.quantile),
    ):
        if (some := windows[start:stop]).size:
            median[start:stop], decile[start:stop] = quantile(some, (0.5, 0.9), axis=1)
    is_spike = (norms > _SPIKE * decile) | (is_dropped & (norms > _DROPPED_SPIKE * median))
    if is_dropped.mean() > 0.01:  # A limit that is too tight.
        is_spike |= is_dropped
    if not is_spike.any():
        return
    at, heights = rows[is_spike], (norms / median)[is_spike]
    listed = "; ".join(f"{step:,}" for step in run.steps["step"][at[:_LISTED]])
    listed += "; …" if len(at) > _LISTED else ""
    dropped, worst = int(is_dropped[is_spike].sum()), at[heights.argmax()]
    text = f"The gradient norm jumped in {_count(len(at), 'step')}: {listed}."
    if heights.max() > 1:
        text += (
            f" At step {run.steps['step'][worst]:,} it was {heights.max():,.1f} times the usual, "
            f"and {run.steps['largest_gradient'][worst]} held "
            f"{run.steps['largest_share'][worst]:.0%} of its square."
        )
    text += f" Updates dropped: {dropped:,}."
    remedy = "Look at the batches of those steps. " + (
        "If they are sound, lower the rate or raise the limit."
        if dropped
        else "Pass skip_spikes=True to drop such updates, or zclip=True to shrink them."
    )
    yield Finding("Spikes", text, _usual(run.steps["largest_gradient"][at]), remedy)


def _no_gradient(run: Run) -> Iterator[Finding]:
    never, stopped, since = [], [], []
    for tensor, norms, is_logged in zip(run.tensors, run.details["gradient_norm"], run.is_logged):
        idle = np.logical_and.accumulate(norms[is_logged][::-1] == 0).sum()
        if not tensor.size or idle < max(_FEWEST, is_logged.sum() / 2):
            continue
        if idle == is_logged.sum():
            never.append(tensor.name)
        else:
            stopped.append(tensor.name)
            since.append(run.sampled[is_logged][-idle])
    if never:
        yield Finding(
            "No gradient",
            f"{_count(len(never), 'tensor')} had no gradient in any logged step.",
            never,
            "Check that the loss depends on each, with no stop_gradient or asnumpy() between. If "
            "one is meant to stay as it is, set its requires_grad to False.",
        )
    if stopped:
        yield Finding(
            "The gradient has stopped",
            f"{_count(len(stopped), 'tensor')} had no gradient from step {max(since):,} on.",
            stopped,
            "Look for dead or saturated activations after them, and lower the rate. In float16, "
            "use a loss scale.",
        )


def _scale_of(tensor: Tensor, weights: np.ndarray) -> float:
    """Return the norm to hold updates against. Large ones soon inflate the weights themselves."""
    if tensor.is_sparse:
        return float(np.median(weights)) or np.inf
    is_matrix = len(tensor.shape) > 1 and weights[0] > 0
    return weights[0] if is_matrix else max(weights[0], _TYPICAL_WEIGHT * tensor.size**0.5)


def _too_large(run: Run) -> Iterator[Finding]:
    found = {}
    for row, tensor in enumerate(run.tensors):
        updates, weights = (
            run.details[f"{x}_norm"][row, run.is_update[row]] for x in ("update", "weight")
        )
        if tensor.size and len(updates) >= _FEWEST:
            ratios = updates / _scale_of(tensor, weights)
            # A table's rows each take a large first step, whenever they are first looked up.
            needed = max(_FEWEST, len(ratios) / 2) if tensor.is_sparse else _FEWEST
            if (ratios > _TOO_LARGE).sum() >= needed:
                found[tensor.name] = ratios.max()
    if found:
        yield Finding(
            "Updates are far too large",
            f"Single updates moved {_count(len(found), 'tensor')} by up to "
            f"{max(found.values()):,.0%} of the weights' first size. About 0.1% is usual.",
            list(found),
            "Lower the rate of their group or warm it up, or start them with larger weights.",
        )


def _too_small(run: Run) -> Iterator[Finding]:
    lost, small = {}, {}
    is_meant = (run.details["gradient_norm"] > 0) & (run.details["learning_rate"] > 0)
    for tensor, ratios, meant in zip(run.tensors, run.relative_update, is_meant):
        if len(ratios := ratios[meant & ~np.isnan(ratios)]) < _FEWEST:
            continue
        # A weight that moves at all moves by about eps of itself. So below that, most stand still.
        if (ratio := np.quantile(ratios, _MOSTLY)) < np.finfo(tensor.rounded_to).eps / 4:
            lost[tensor.name] = tensor.rounded_to
        elif ratio < _TOO_SMALL:
            small[tensor.name] = ratio
    if lost:
        yield Finding(
            "Updates are lost to rounding",
            f"Most weights of {_count(len(lost), 'tensor')} have a gradient but do not change, "
            f"since their updates are finer than {' or '.join(sorted({*lost.values()}))} can hold.",
            list(lost),
            "Leave master_weights=True, or raise their rate."
            if "float16" in lost.values()
            else "Raise the rate of their group, or find why their gradients are so small.",
        )
    if small:
        yield Finding(
            "Updates are far too small",
            f"Nine updates in ten moved {_count(len(small), 'tensor')} by less than "
            f"{max(small.values()):.1e} of the weights' size. About 1e-03 is usual.",
            list(small),
            "Raise the rate of their group. If their gradients vanish, add normalization or "
            "residual connections after them, or lower eps.",
        )


def _clipping(run: Run) -> Iterator[Finding]:
    factors = run.steps["clip_factor"][run.is_applied]
    if len(factors) >= _SHORTEST_WINDOW and (share := np.mean(factors < 1)) >= _MOSTLY:
        yield Finding(
            "Nearly every step is clipped",
            f"{share:.0%} of the updates were clipped, typically to {np.median(factors):.2g} of "
            "their norm. These gradients were most often the largest.",
            _usual(run.steps["largest_gradient"][run.is_applied][factors < 1]),
            "Clipping now sets the size of the gradients, and no longer only catches outliers. "
            "Unless that is meant, raise clip_norm to about "
            f"{np.quantile(run.steps['gradient_norm'][run.is_applied], _MOSTLY):.2g}.",
        )
