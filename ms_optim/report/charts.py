"""Draws a run with matplotlib. The results are SVG, so that names stay text."""

from __future__ import annotations

import io
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, to_rgba
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from ms_optim.report.run import Run

_POINTS, _COLUMNS = 600, 400  # Of a curve and of a heat map, however long the run.
_STRIP_COLUMNS = 180  # As in page.html, or the browser would drop a spike's column.
_MOST_LABELS, _LONGEST_LABEL, _MOST_RATES = 50, 48, 6
_RED, _ORANGE, _GREY = "#d62728", "#e08a00", "#c8c8c8"


@dataclass(frozen=True)
class HeatMap:
    svg: str
    png: bytes  # A line of pixels for each tensor.


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its fonts.
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def _label(name: str) -> str:
    name = name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]
    return name.replace("$", r"\$")  # Or matplotlib would typeset it.


def _show_steps(axes: Axes, run: Run) -> None:
    axes.set_xlim(run.steps["step"][0] - 0.5, run.steps["step"][-1] + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _curve(axes: Axes, steps: np.ndarray, values: np.ndarray, label: str = "") -> None:
    """Draw the means of runs of steps, in a band of their extremes, so that no spike is lost."""
    steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
    if not len(steps):
        return
    starts = np.arange(0, len(steps), -(-len(steps) // _POINTS))
    counts = np.diff(starts, append=len(steps))
    middles, means = (np.add.reduceat(each, starts) / counts for each in (steps, values))
    [line] = axes.plot(middles, means, "." if len(steps) == 1 else "-", lw=1.1, label=label)
    if len(starts) < len(steps):
        low, high = (each.reduceat(values, starts) for each in (np.minimum, np.maximum))
        axes.fill_between(middles, low, high, color=line.get_color(), alpha=0.3, lw=0.6)


def _rates(axes: Axes, run: Run) -> None:
    rows = {tensor.group: row for row, tensor in enumerate(run.tensors) if run.is_logged[row].any()}
    for group in sorted(rows, key=lambda label: (len(label.split()[0]), label)):
        _curve(
            axes, run.sampled, run.details["learning_rate"][rows[group]], _label(f"group {group}")
        )
    if 1 < len(rows) <= _MOST_RATES:
        axes.legend(fontsize=8)


def _skips(axes: Axes, run: Run) -> None:
    for outcome, label, color in (("nonfinite", "inf or NaN", _RED), ("spike", "spike", _ORANGE)):
        counts = np.cumsum(run.steps["outcome"] == outcome)
        shown = np.unique(np.linspace(0, len(counts) - 1, _POINTS).astype(int))
        axes.step(run.steps["step"][shown], counts[shown], where="post", label=label, color=color)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.legend(fontsize=8)


def curves(run: Run) -> str:
    steps = run.steps
    with np.errstate(all="ignore"):
        relative = np.where(run.is_applied, steps["update_norm"] / steps["weight_norm"], np.nan)
    candidates = {
        "Loss": (steps["loss"], run.has_loss.any()),
        "Gradient norm, before clipping": (steps["gradient_norm"], True),
        "Update norm / weight norm": (relative, True),
        "Weight norm": (steps["weight_norm"], True),
        "Loss scale": (steps["loss_scale"], (steps["loss_scale"] != 1).any()),
        "Clipping factor": (steps["clip_factor"], (steps["clip_factor"] != 1).any()),
    }
    shown = {title: values for title, (values, matters) in candidates.items() if matters}
    others = {"Learning rate": _rates, **({} if run.is_applied.all() else {"Skips so far": _skips})}
    rows = -(-(len(shown) + len(others)) // 3)
    figure = Figure(figsize=(11, 2.5 * rows), layout="constrained")
    for number, title in enumerate([*shown, *others], 1):
        axes = figure.add_subplot(rows, 3, number)
        if title in others:
            others[title](axes, run)
        else:
            values = shown[title]
            finite = values[np.isfinite(values) & (values != 0)]
            if finite.size and 0 < 20 * finite.min() < finite.max():
                axes.set_yscale("log")
                values = np.where(values > 0, values, np.nan)
            _curve(axes, steps["step"], values)
        axes.set_title(title, fontsize=10, loc="left")
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.25)
        _show_steps(axes, run)
    return _svg(figure)


def _binned(run: Run, values: np.ndarray, most: int) -> np.ndarray:
    """Return even runs of steps. Each has the greatest of its values, or else the latest one."""
    first, last = run.steps["step"][[0, -1]]
    count = min(most, last - first + 1)
    edges = first + np.arange(count + 1) * (last - first + 1) / count
    starts = np.searchsorted(run.sampled, edges)
    binned = np.full((len(values), count), np.nan)
    for column, (start, stop) in enumerate(pairwise(starts)):
        if start < stop:
            binned[:, column] = np.fmax.reduce(values[:, start:stop], axis=1)
        elif start:
            binned[:, column] = values[:, start - 1]
    return binned


def _pixels(values: np.ndarray, colors: ScalarMappable) -> np.ndarray:
    pixels = colors.to_rgba(np.where(np.isfinite(values) & (values > 0), values, 1))
    for chosen, color in ((values == 0, _GREY), (np.isinf(values), _RED), (np.isnan(values), "w")):
        pixels[chosen] = to_rgba(color)
    return pixels


def heat_map(run: Run, values: np.ndarray, flagged: Collection[str]) -> HeatMap:
    """Draw tensors against steps. Zero is grey, inf is red, and NaN, for no value, is blank."""
    binned = _binned(run, values, _COLUMNS)
    is_plain = np.isfinite(binned) & (binned > 0)
    low, high = np.quantile(binned[is_plain], (0.002, 1)) if is_plain.any() else (1, 1)
    colors = ScalarMappable(LogNorm(low, max(high, 10 * low)), "viridis")
    count, steps = len(run.tensors), run.steps["step"]
    figure = Figure(figsize=(11, 1.2 + 0.17 * min(count, _MOST_LABELS)), layout="constrained")
    axes = figure.add_subplot()
    extent = (steps[0] - 0.5, steps[-1] + 0.5, count - 0.5, -0.5)
    axes.imshow(_pixels(binned, colors), aspect="auto", interpolation="none", extent=extent)
    rows = _labelled([each.name in flagged for each in run.tensors])
    axes.set_yticks(rows, [_label(run.tensors[row].name) for row in rows])
    for row, text in zip(rows, axes.get_yticklabels()):
        text.set_color(_RED if run.tensors[row].name in flagged else "black")
    axes.tick_params(labelsize=8)
    axes.set_xlabel("step", fontsize=8)
    _show_steps(axes, run)
    figure.colorbar(colors, ax=axes, pad=0.01, fraction=0.03).ax.tick_params(labelsize=8)
    png = io.BytesIO()
    imsave(png, _pixels(_binned(run, values, _STRIP_COLUMNS), colors), format="png")
    return HeatMap(_svg(figure), png.getvalue())


def _labelled(is_flagged: list[bool]) -> list[int]:
    """Choose rows whose labels do not touch, the flagged ones first."""
    gap, rows = len(is_flagged) / _MOST_LABELS, list[int]()
    for row in sorted(range(len(is_flagged)), key=lambda row: not is_flagged[row]):
        if all(abs(row - other) >= gap for other in rows):
            rows.append(row)
    return sorted(rows)
