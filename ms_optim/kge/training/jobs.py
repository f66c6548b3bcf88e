"""What a worker process does, from choosing its device to reporting its ranks."""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass, field

import mindspore as ms
import numpy as np

from ms_optim import sparse
from ms_optim.kge.data.sampling import Batch, batches
from ms_optim.kge.models.scores import ModelSpec
from ms_optim.kge.ranking.queries import PairQuery, TripleQuery
from ms_optim.kge.ranking.ranks import Questions, Ranker
from ms_optim.kge.saves.checkpoint import Position
from ms_optim.kge.saves.manifest import TableFile
from ms_optim.kge.training.team import HaltError, Link
from ms_optim.kge.training.trainer import Recipe, Share, Trainer

_SECONDS_BETWEEN_REPORTS = 0.2
_STEPS_BETWEEN_LOSSES = 200


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float | None = None


@dataclass(frozen=True)
class Paused:
    """The worker waits for a checkpoint, and all of its updates are in the shared tables."""

    position: Position
    is_final: bool


@dataclass(frozen=True)
class Halted:
    """The worker ends early, and all of its updates are in the shared tables."""

    position: Position


@dataclass(frozen=True)
class Trained:
    """Reports that all of the worker's updates are in the shared tables."""


@dataclass(frozen=True)
class Ranking:
    split: str
    triples_done: int


@dataclass(frozen=True)
class Ranked:
    split: str
    ranks: np.ndarray
    step: int | None = None


@dataclass(frozen=True)
class Runtime:
    mode: str
    gpu: int | None
    mix_cpu_gpu: bool
    threads: int

    @property
    def keeps_tables_on_gpu(self) -> bool:
        return self.gpu is not None and not self.mix_cpu_gpu

    def environment(self) -> dict[str, str]:
        """What a worker reads as it imports MindSpore and receives the tables."""
        quiet = {"GLOG_v": "3"}  # Errors only: MindSpore warns of the lone dispatch thread.
        return {**quiet, **os.environ, "MS_OPTIM_NUM_THREADS": str(self.threads)}

    def start(self) -> None:
        """Set MindSpore up, once in a process and before its first op."""
        try:
            ms.set_device("CPU") if self.gpu is None else ms.set_device("GPU", self.gpu)
            ms.device_context.cpu.op_tuning.threads_num(self.threads)
            if self.gpu is None:
                # Each result is needed at once, so handing ops to other threads only adds waits.
                ms.runtime.dispatch_threads_num(1)
                ms.runtime.launch_blocking()
            (ms.Tensor([1.0]) + 1).asnumpy()
        except (RuntimeError, ValueError) as error:
            device = "the CPU" if self.gpu is None else f"--gpu {self.gpu}"
            cause = str(error).strip().splitlines()[0]
            advice = "`ms-optim doctor` checks the installation"
            raise OSError(f"MindSpore cannot run on {device}: {cause}\n{advice}") from error
        self.set_mode()

    def set_mode(self) -> None:
        ms.set_context(mode=ms.GRAPH_MODE if self.mode == "graph" else ms.PYNATIVE_MODE)


@dataclass(frozen=True)
class Intervals:
    max_step: int
    log_interval: int
    eval_interval: int
    sync_interval: int | None
    checkpoint_interval: int | None = None


@dataclass(frozen=True)
class TrainingJob:
    runtime: Runtime
    recipe: Recipe
    intervals: Intervals
    share: Share
    seed: np.random.SeedSequence
    eval_batch_size: int
    valid: Questions | None
    test: Questions | None
    start: Position = field(default_factory=Position)
    first_meeting: int = 1  # The first step after which the workers may wait for each other.

    def run(self, shared: dict[str, sparse.HostTable], link: Link) -> None:
        self.runtime.start()
        self.train(shared, link)

    def train(self, tables: dict[str, sparse.HostTable], link: Link) -> None:
        worker = _Worker(self, tables, link)
        try:
            worker.train()
        except HaltError:
            link.report(Halted(worker.published(has_met=False)))
            return
        if self.test is not None:
            _rank(worker.ranker, self.test, "Test", link)

    def trainer_and_ranker(self, tables: dict[str, sparse.HostTable]) -> tuple[Trainer, Ranker]:
        placement = self.runtime.gpu is not None, self.runtime.keeps_tables_on_gpu
        trainer = Trainer(self.recipe, tables, self.share, *placement, self.start.private_updates)
        weights = [table.weights for table in tables.values()]
        return trainer, Ranker(self.recipe.model.build(), weights, self.eval_batch_size)


class _Worker:
    """Takes a job's steps, and meets the other workers between them."""

    def __init__(self, job: TrainingJob, tables: dict[str, sparse.HostTable], link: Link) -> None:
        self._job, self._entities, self._link = job, tables["entity"], link
        self._trainer, self.ranker = job.trainer_and_ranker(tables)
        self._place, self._reported = job.start.place, -math.inf

    def train(self) -> None:
        job, place, link = self._job, self._place, self._link
        entities, generator = self._trainer.entity_count, np.random.default_rng(job.seed)
        stream = batches(
            job.share.triples, entities, job.recipe.batch, generator, job.share.importance, place
        )
        is_resumed = place.step > 0
        # Workers take different times to start, and should train side by side.
        is_over = link.barrier() or self._meet()
        while not is_over:
            self._step(next(stream))
            is_over = self._meet()
        if job.intervals.checkpoint_interval or is_resumed:
            self._pause(is_final=True)
        self._trainer.publish()
        link.report(Trained())
        link.barrier()

    def published(self, has_met: bool = True) -> Position:
        """Put all updates into the shared tables, and return where the worker is."""
        self._trainer.publish()
        return Position(self._place, self._trainer.private_updates(), has_met)

    def _step(self, batch: Batch) -> None:
        step, intervals = self._place.step, self._job.intervals
        measured = step % intervals.log_interval == 0 or step % _STEPS_BETWEEN_LOSSES == 0
        loss = self._trainer.loss(batch) if measured or step == intervals.max_step else None
        if loss is not None and not math.isfinite(loss):
            raise ValueError(f"the loss is {loss} at step {step}; lower --lr or --gamma")
        self._trainer.step(batch)
        if loss is not None or time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
            self._link.report(Stepped(step, loss))
            self._reported = time.monotonic()

    def _meet(self) -> bool:
        """Do what the workers do together after this step. Return whether the training is over."""
        job, intervals, link, step = self._job, self._job.intervals, self._link, self._place.step
        is_over = step >= intervals.max_step
        if step < job.first_meeting:
            return is_over
        if intervals.sync_interval and step % intervals.sync_interval == 0:
            self._entities.flush()
            link.barrier()
        if job.valid is not None and (is_over or step % intervals.eval_interval == 0):
            self._trainer.publish()
            link.barrier()
            _rank(self.ranker, job.valid, "Valid", link, step)
            is_over = link.barrier() or is_over
        interval = intervals.checkpoint_interval
        if interval and step % interval == 0 and not is_over:
            self._pause(is_final=False)
        return is_over

    def _pause(self, is_final: bool) -> None:
        self._link.report(Paused(self.published(), is_final))
        self._link.barrier()


@dataclass(frozen=True)
class EvaluationJob:
    runtime: Runtime
    model: ModelSpec
    files: list[TableFile]
    batch_size: int
    test: Questions

    def run(self, shared: None, link: Link) -> None:
        self.runtime.start()
        tables = [file.open() for file in self.files]
        resident = self.runtime.keeps_tables_on_gpu
        ranker = Ranker(self.model.build(), tables, self.batch_size, resident)
        _rank(ranker, self.test, "Test", link)


@dataclass(frozen=True)
class QueryJob:
    runtime: Runtime
    query: TripleQuery | PairQuery
    files: list[TableFile]

    def run(self, shared: None, link: Link) -> None:
        self.runtime.start()
        link.report(self.query.answer([file.open() for file in self.files]))


def _rank(
    ranker: Ranker, questions: Questions, split: str, link: Link, step: int | None = None
) -> None:
    ranks = ranker.ranks(questions, lambda count: link.report(Ranking(split, count)))
    link.report(Ranked(split, ranks, step))
