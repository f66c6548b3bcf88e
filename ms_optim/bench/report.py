"""Results as a table and as a chart."""

from __future__ import annotations

import io
from collections.abc import Sequence

from ms_optim.bench.measure import Result

_COLUMNS = {
    "optimizer": 17,
    "workload": 8,
    "dtype": 8,
    "mode": 8,
    "ours ms": 8,
    "of limit": 8,
    "empty graph": 11,
    "torch ms": 23,
    "stock ms": 15,
    "deepspeed ms": 15,
    "first s (stock)": 15,
    "state MB": 8,
    "B/param": 7,
    "peak MB (stock)": 15,
    "weights": 7,
}
_COLOURS = {"limit": "#bbbbbb", "ours": "#0072b2", "torch": "#e69f00", "stock": "#cc79a7"}
_LABELS = {
    "limit": "moving the bytes",
    "ours": "ms_optim",
    "torch": "torch, fastest variant",
    "stock": "mindspore.nn",
}


def _line(cells: Sequence[str]) -> str:
    return " ".join(cell.ljust(width) for cell, width in zip(cells, _COLUMNS.values())).rstrip()


def heading() -> str:
    return _line(list(_COLUMNS))


def row(result: Result) -> str:
    def peer(name: str) -> str:
        time = getattr(result, name)
        return "-" if time is None else f"{time:.2f} ({result.ratios[name]:.2f}x)"

    def beside(ours: float | None, stock: float | None, unit: float, digits: int) -> str:
        texts = [f"{each / unit:.{digits}f}" for each in (ours, stock) if each is not None]
        return "-" if ours is None else " (".join(texts) + ")" * (len(texts) - 1)

    return _line(
        [
            result.optimizer,
            result.workload,
            result.dtype,
            result.mode,
            f"{result.ours:.2f}",
            f"{result.ratios['limit']:.0%}",
            "-" if result.empty_graph is None else f"{result.empty_graph:.2f}",
            f"{peer('torch')} {result.torch_variant or ''}",
            "fails" if result.stock_failure else peer("stock"),
            peer("deepspeed"),
            beside(result.first_step_seconds, result.stock_first_step_seconds, 1, 1),
            f"{result.state_bytes / 1e6:.0f}",
            beside(result.bytes_per_parameter, None, 1, 2),
            beside(result.peak_bytes, result.stock_peak_bytes, 1e6, 0),
            "right" if result.is_right else f"WRONG by {result.error:.2g}",
        ]
    )


def draw(results: Sequence[Result], image_format: str) -> bytes:
    """A panel for each workload and dtype, with a group of bars for each optimizer and mode."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels = list(dict.fromkeys((result.workload, result.dtype) for result in results))
    figure = Figure(
        figsize=(max(4 * len(panels), 7), 1.3 + 0.75 * len(results) / len(panels)),
        layout="constrained",
    )
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False, sharey=True)[0], panels):
        shown = [result for result in results if (result.workload, result.dtype) == panel]
        for offset, (field, colour) in enumerate(_COLOURS.items()):
            timed = {
                5 * position + offset: getattr(result, field)
                for position, result in enumerate(shown)
                if getattr(result, field) is not None
            }
            bars = axes.barh(list(timed), list(timed.values()), height=1, color=colour)
            axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
        axes.set_yticks(
            [5 * position + 1.5 for position in range(len(shown))],
            [f"{result.optimizer}\n{result.mode}" for result in shown],
        )
        axes.set(title=", ".join(panel), xlabel="ms per step", ylim=(5 * len(shown) - 1, -1))
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        handles=[Patch(color=_COLOURS[field], label=_LABELS[field]) for field in _COLOURS],
        loc="outside upper center",
        ncols=len(_COLOURS),
        frameon=False,
    )
    figure.savefig(image := io.BytesIO(), format=image_format, dpi=110)
    return image.getvalue()
