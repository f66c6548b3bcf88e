"""Turns the workers' reports into progress bars, log lines and figures."""

from __future__ import annotations

import sys
from collections import defaultdict
from statistics import fmean

import numpy as np
from tqdm import tqdm

from ms_optim.kge.console import muted, outliving_its_reader, say
from ms_optim.kge.ranking.ranks import summarize
from ms_optim.kge.training.jobs import Intervals, Ranked, Ranking, Stepped

Figures = dict[str, float]

_SECONDS_BETWEEN_BARS_IN_A_LOG = 30


class _LogFile:
    """Gives each drawing of a bar a line, since a log cannot draw over the last one."""

    def write(self, text: str) -> None:
        if text.strip() and not muted.is_set():
            with outliving_its_reader(sys.stderr):
                print(text.strip(), file=sys.stderr, flush=True)


def _bar(title: str, total: int, unit: str, leave: bool, done: int = 0) -> tqdm:
    if sys.stderr.isatty():
        return tqdm(desc=title, total=total, initial=done, unit=unit, leave=leave, miniters=1)
    interval, file = _SECONDS_BETWEEN_BARS_IN_A_LOG, _LogFile()
    return tqdm(desc=title, total=total, initial=done, unit=unit, file=file, mininterval=interval)


class TrainingDisplay:
    """The bar follows the slowest worker. A log line has the mean of the losses since the last."""

    def __init__(self, intervals: Intervals, starts: list[int]) -> None:
        self.intervals, self.steps = intervals, starts
        self.losses: dict[int, list[float]] = defaultdict(list)
        self.bar: tqdm | None = None
        self.logged = min(starts) // intervals.log_interval

    def show(self, worker: int, event: Stepped) -> None:
        total, interval = self.intervals.max_step, self.intervals.log_interval
        if self.bar is None:
            self.bar = _bar("Training", total, "step", leave=True, done=min(self.steps))
        if event.loss is not None:
            self.losses[-(-event.step // interval)].append(event.loss)
            self.bar.set_postfix_str(f"loss {event.loss:.4f}", refresh=False)
        self.steps[worker] = event.step
        self.bar.update(min(self.steps) - self.bar.n)
        while self.logged < min(self.steps) // interval:
            self.logged += 1
            loss = fmean(self.losses.pop(self.logged))
            say(f"Step {self.logged * interval}/{total}: loss {loss:.4f}")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class RankingDisplay:
    def __init__(self, workers: int, triples: dict[str, int]) -> None:
        self.workers, self.triples = workers, triples
        self.ranks: list[np.ndarray] = []
        self.figures: dict[str, Figures] = {}  # The latest of each split.
        self.bar: tqdm | None = None

    def show(self, event: Ranking | Ranked) -> bool:
        """Gives whether this completed a split's figures."""
        if isinstance(event, Ranking):
            if self.bar is None and sys.stderr.isatty():
                self.bar = _bar(event.split, self.triples[event.split], "triple", leave=False)
            if self.bar is not None:
                self.bar.update(event.triples_done)
            return False
        self.ranks.append(event.ranks)
        if len(self.ranks) < self.workers:
            return False
        self.close()
        self.figures[event.split], self.ranks = summarize(np.concatenate(self.ranks)), []
        when = "" if event.step is None else f" at step {event.step}"
        for name, value in self.figures[event.split].items():
            say(f"{event.split} average {name}{when}: {value:.4f}")
        return True

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None
