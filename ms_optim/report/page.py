"""Puts a run's findings and charts into one HTML page, which needs no script and no other file."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterator, Sequence
from html import escape
from importlib import resources
from string import Template

import numpy as np

from ms_optim.report import charts
from ms_optim.report.findings import Finding
from ms_optim.report.run import Run

_SHOWN = 12  # Names of a finding. The others unfold.
_STRIP_PIXELS = 12  # As in page.html.


def summary(run: Run) -> str:
    steps, outcomes = run.steps["step"], run.steps["outcome"]
    return (
        f"Steps {steps[0]:,} to {steps[-1]:,}: {run.is_applied.sum():,} applied, "
        f"{(outcomes == 'nonfinite').sum():,} skipped for inf or NaN, and "
        f"{(outcomes == 'spike').sum():,} for a spike. Tensors: {len(run.tensors):,}, with "
        f"{sum(each.size for each in run.tensors):,} weights, logged in {len(run.sampled):,} steps."
    )


def _finding(finding: Finding) -> str:
    names = [f"<code>{escape(name)}</code>" for name in finding.tensors]
    rest = names[_SHOWN:]
    more = f"<details><summary>{len(rest):,} more</summary>{' '.join(rest)}</details>"
    return (
        f'<section class="finding"><h3>{escape(finding.title)}</h3><p>{escape(finding.text)}</p>'
        f"<p>{' '.join(names[:_SHOWN])}</p>{more if rest else ''}"
        f"<p><b>Remedy.</b> {escape(finding.remedy)}</p></section>"
    )


def _median(values: np.ndarray) -> str:
    finite = values[np.isfinite(values)]
    return f"{np.median(finite):.3g}" if finite.size else "-"


def _rows(run: Run, flagged: Collection[str]) -> Iterator[str]:
    for row, tensor in enumerate(run.tensors):
        place = f'style="background-position:0 -{row * _STRIP_PIXELS}px"'
        cells = [
            escape(tensor.name),
            escape(tensor.group),
            " &times; ".join(map(str, tensor.shape)),
            _median(run.details["weight_norm"][row]),
            _median(run.details["gradient_norm"][row]),
            f'<div class="strip gradient" {place}></div>',
            _median(run.relative_update[row]),
            f'<div class="strip update" {place}></div>',
        ]
        mark = ' class="flagged"' if tensor.name in flagged else ""
        yield f"<tr{mark}>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def page(title: str, run: Run, findings: Sequence[Finding]) -> str:
    flagged = {name for finding in findings for name in finding.tensors}

    def drawn(values: np.ndarray, norm: str) -> charts.HeatMap:
        is_broken = run.is_logged & ~np.isfinite(run.details[norm])
        return charts.heat_map(run, np.where(is_broken, np.inf, values), flagged)

    gradients = drawn(run.details["gradient_norm"], "gradient_norm")
    updates = drawn(run.relative_update, "update_norm")
    nothing = '<section class="finding none"><p>None of the checks found a fault.</p></section>'
    template = (resources.files("ms_optim.report") / "page.html").read_text(encoding="utf-8")
    return Template(template).substitute(
        title=escape(title),
        summary=summary(run),
        findings="\n".join(map(_finding, findings)) or nothing,
        curves=charts.curves(run),
        gradient_map=gradients.svg,
        update_map=updates.svg,
        gradient_strips=base64.b64encode(gradients.png).decode(),
        update_strips=base64.b64encode(updates.png).decode(),
        strips_height=len(run.tensors) * _STRIP_PIXELS,
        rows="\n".join(_rows(run, flagged)),
    )
