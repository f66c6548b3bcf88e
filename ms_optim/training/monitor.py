"""A callback that logs a run's statistics."""

from __future__ import annotations

import atexit
import importlib.util
import math
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path
from statistics import fmean

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.cell.optimizer import Optimizer
from ms_optim.compiler.statistics import DEPTH
from ms_optim.devices import FLOAT_DTYPES
from ms_optim.engine.engine import Engine
from ms_optim.engine.history import Attempt
from ms_optim.engine.ranks.job import ranks_of_job
from ms_optim.protocols import Tensor
from ms_optim.settings import checks
from ms_optim.training import logs
from ms_optim.training.logs import CsvLog, Row, TensorBoardLog, as_cell

_ATTEMPTS_BETWEEN_WRITES, _SECONDS_BETWEEN_WRITES = DEPTH // 4, 10.0
_OF_A_STEP = ("loss_scale", "gradient_norm", "weight_norm", "update_norm", "clip_factor")


class Monitor(ms.train.Callback):
    """Logs the loss, rates, loss scale, skips and `Statistics`, as CSV and for TensorBoard.

    Pass it to `Model.train` as a callback. In your own loop, give it the optimizer and call
    `log(loss)` after each step. `ms-optim report FOLDER` turns the log into findings and charts.

    It reads the device every 128 steps or ten seconds, and when it is closed or Python exits. A
    resumed run goes on in the same folder. Under `msrun`, only rank 0 writes.

    Args:
        folder: Where to write. It is created if need be.
        optimizer: By default, the one that the `Model` trains with. If it lacks `statistics=True`,
            the monitor switches that on, or says why it cannot.
        every: The steps between two rows of each tensor's statistics. By default it is 1 up to
            step 100, 10 up to step 10,000 and then 100. A step in which skips or NaNs begin or
            end always has such rows. The figures of the whole model are logged for every step.
        tensorboard: Whether to write TensorBoard's events too, which needs that package.

    Examples:
        >>> import tempfile, os
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt, folder = ms_optim.SGD([w]), tempfile.TemporaryDirectory()
        >>> with ms_optim.Monitor(folder.name, opt, tensorboard=False) as monitor:
        ...     for _ in range(3):
        ...         loss, updated = (w * w).sum(), opt([2 * w])
        ...         monitor.log(loss)
        >>> sorted(os.listdir(folder.name))
        ['parameters.csv', 'steps.csv', 'tensors.csv']
        >>> folder.cleanup()
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        optimizer: Optimizer | None = None,
        *,
        every: int | None = None,
        tensorboard: bool = True,
    ) -> None:
        super().__init__()
        self._every = None if every is None else checks.integer(at_least=1)("every", every)
        self._has_events = checks.flag("tensorboard", tensorboard) and _has_tensorboard()
        self.folder, self._given = Path(folder).absolute(), optimizer
        self.folder.mkdir(parents=True, exist_ok=True)
        self._tables = CsvLog(self.folder)
        self._events: TensorBoardLog | None = None
        self._optimizer: Optimizer | None = None
        if optimizer is not None:
            self._attach(optimizer)

    def _attach(self, optimizer: object) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"Monitor needs one of ms_optim's optimizers but LBFGS, got {optimizer!r:.80}; "
                "pass it as Monitor(folder, optimizer)"
            )
        optimizer._keep_statistics()
        self._optimizer, self._process = optimizer, os.getpid()
        self._written = optimizer._engine.history.count
        self._last: Attempt | None = None
        self._losses: list[tuple[int | ms.Tensor, float | ms.Tensor]] = []  # After their attempts.
        self._calls, self._calls_due, self._time = 0, 1, time.monotonic()
        optimizer._engine.surroundings.listeners.append(self._before_a_step)
        atexit.register(self.close)

    def log(self, loss: Tensor | float | Sequence[Tensor]) -> None:
        """Note the loss of the step that was just taken. It does not wait for the device.

        Of a tuple, the first item is the loss. The calls of one accumulation window are averaged.
        """
        if self._optimizer is None:
            raise ValueError("outside a Model, use an open Monitor(folder, optimizer)")
        if not self._log_if_a_loss(loss):
            raise TypeError(f"the loss must be a Tensor or a number, got {loss!r:.80}")

    def _log_if_a_loss(self, outputs: object) -> bool:
        """Note a step's outputs, unless it is one that returns something else."""
        loss = outputs[0] if isinstance(outputs, (tuple, list)) and outputs else outputs
        if self._optimizer is None or not isinstance(loss, (ms.Tensor, np.ndarray, Real)):
            return False
        self._losses.append((self._optimizer._engine.history.attempt_of_last_call(), loss))
        return True

    def on_train_begin(self, run_context: ms.train.RunContext) -> None:
        run = run_context.original_args()
        found = run.get("optimizer") or getattr(run.train_network, "optimizer", None)
        if self._optimizer is None:
            self._attach(found if self._given is None else self._given)

    def on_train_step_end(self, run_context: ms.train.RunContext) -> None:
        self._log_if_a_loss(run_context.original_args().net_outputs)

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Write what is left, and stop watching. A `Model` or a `with` block calls it."""
        if self._optimizer is None or self._process != os.getpid():
            return
        try:
            self.flush()
        finally:
            self._optimizer._engine.surroundings.listeners.remove(self._before_a_step)
            atexit.unregister(self.close)
            if self._events is not None:
                self._events.close()
            self._optimizer = self._events = None

    def _before_a_step(self) -> None:
        is_late = time.monotonic() - self._time > _SECONDS_BETWEEN_WRITES
        if self._calls >= self._calls_due or (is_late and self._calls):
            try:
                self.flush()
            except OSError as error:  # A full disk must not end the run.
                warnings.warn(f"cannot write to {self.folder}, for now: {error}", stacklevel=2)
        self._calls += 1

    def flush(self) -> None:
        """Write all steps so far. It waits for the device."""
        if self._optimizer is None:
            return
        engine = self._optimizer._engine
        count = engine.history.count
        if self._calls:  # One run of a graph may hold many steps.
            new = max(count - self._written, self._calls)
            self._calls_due = max(_ATTEMPTS_BETWEEN_WRITES * self._calls // new, 1)
        self._calls, self._time = 0, time.monotonic()
        attempts = engine.history.read(self._written, count)
        if missed := count - self._written - len(attempts):
            warnings.warn(
                f"the log lacks {missed} steps, since the device keeps only {DEPTH}; "
                "with dataset_sink_mode, lower sink_size to that",
                stacklevel=2,
            )
        losses = self._losses_by_attempt()
        if attempts and ranks_of_job().own == 0:
            numbers = range(count - len(attempts) + 1, count + 1)
            means = [fmean(losses[each]) if each in losses else None for each in numbers]
            self._write(engine, attempts, means)
        self._written = count
        self._losses = [(at, loss) for at in losses if at > count for loss in losses[at]]

    def _losses_by_attempt(self) -> dict[int, list[float]]:
        losses = defaultdict(list)
        for attempt, loss in self._losses:
            losses[int(attempt)].append(float(memory.to_numpy(loss).mean(dtype=np.float64)))
        return losses

    def _write(
        self, engine: Engine, attempts: Sequence[Attempt], losses: Sequence[float | None]
    ) -> None:
        if self._has_events and self._events is None:
            self._events = TensorBoardLog(self.folder)
        self._tables.describe(_parameters(engine))
        frozen = {*engine.names_of(at for at in engine.history.positions if _is_frozen(engine, at))}
        steps: list[Row] = []
        tensors: list[Row] = []

        def append() -> None:
            for table, rows in ((logs.TENSORS, tensors), (logs.STEPS, steps)):
                self._tables.append(table, rows)
                rows.clear()

        last, self._last = self._last, None  # After a failure, the next try starts by cutting.
        for attempt, loss in zip(attempts, losses):
            if last is None or attempt.step <= last.step:
                if last is not None:
                    append()
                self._start_at(attempt.step)
            scalars = _scalars(attempt, loss)
            steps.append(_row_of_step(attempt, loss))
            if last is None or self._is_detailed(attempt, last):
                for (name, each), rate in zip(
                    attempt.statistics.items(), attempt.table[:, -1].tolist()
                ):
                    if name not in frozen or each.gradient_norm != 0:
                        tensors.append((attempt.step, as_cell(name), rate, *each))
                        scalars.update({f"{k}/{name}": v for k, v in each._asdict().items()})
            if self._events is not None:
                self._events.add(attempt.step, scalars)
            last = attempt
        append()
        if self._events is not None:
            self._events.flush()
        self._last = last

    def _start_at(self, step: int) -> None:
        if self._tables.start_at(step) and step == 1:
            warnings.warn(
                f"a new run starts in {self.folder}; the earlier one's rows are now in "
                "*.replaced-*.csv",
                stacklevel=2,
            )
        if self._events is not None:
            self._events.start_at(step)

    def _is_detailed(self, attempt: Attempt, last: Attempt) -> bool:
        step = attempt.step
        every = self._every or (1 if step <= 100 else 10 if step <= 10_000 else 100)
        return step % every == 0 or _trouble(attempt) != _trouble(last)


def _has_tensorboard() -> bool:
    if not (is_there := importlib.util.find_spec("tensorboard") is not None):
        warnings.warn(
            "the monitor writes only CSV, since TensorBoard is not installed; "
            "pip install tensorboard, or pass tensorboard=False",
            stacklevel=3,
        )
    return is_there


def _trouble(attempt: Attempt) -> str | None:
    if attempt.outcome != "applied":
        return attempt.outcome
    return None if math.isfinite(attempt.gradient_norm + attempt.update_norm) else "unchecked NaN"


def _is_frozen(engine: Engine, position: int) -> bool:
    weight = engine.weights[position]
    return not weight.requires_grad or weight.dtype not in FLOAT_DTYPES


def _parameters(engine: Engine) -> Iterator[Row]:
    request, positions = engine.request, engine.history.positions
    kernels = (engine.program.kernels[member.kernel] for member in engine.program.members)
    weights = {position: kernel.weight for position, kernel in zip(request.dense, kernels)}
    for position, name in zip(positions, engine.names_of(positions)):
        table, group = request.tables.get(position), request.group_of_each[position]
        shape = (engine.weights[position] if table is None else table.weights).shape
        yield (
            as_cell(name),
            group.number if group.name is None else as_cell(group.label),
            "dense" if table is None else "sparse",
            str(list(shape)),
            weights[position].rounded_to if table is None else "float32",
        )


def _row_of_step(attempt: Attempt, loss: float | None) -> Row:
    name, share = attempt.largest_gradient or ("", None)
    values = {
        **vars(attempt),
        "loss": loss,
        "learning_rate": next(iter(attempt.learning_rates.values())),
        "largest_gradient": as_cell(name),
        "largest_share": share,
    }
    return [values[column] for column in logs.STEPS.columns]


def _scalars(attempt: Attempt, loss: float | None) -> dict[str, float]:
    return {
        **({} if loss is None else {"loss": loss}),
        **{name: getattr(attempt, name) for name in _OF_A_STEP},
        **{f"learning_rate/{group}": rate for group, rate in attempt.learning_rates.items()},
        "skipped_steps": attempt.step - attempt.global_step,
    }
