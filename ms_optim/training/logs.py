"""The files that a Monitor writes: three tables as CSV, and TensorBoard's events."""

from __future__ import annotations

import csv
import io
import os
import re
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ms_optim.support.files import write_atomically

Row = Sequence[str | float | None]
_READ_AS_A_VALUE = re.compile(r"\s*[=+\-@']|[\d\s.,:/%eE+\-]+$|(true|false)$", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    file: str
    columns: tuple[str, ...]

    @property
    def header(self) -> bytes:
        return _lines([self.columns])


STEPS = Table(
    "steps.csv",
    (
        *("step", "global_step", "outcome", "loss", "learning_rate", "loss_scale"),
        *("gradient_norm", "weight_norm", "update_norm", "clip_factor", "spike_limit"),
        *("largest_gradient", "largest_share"),
    ),
)
TENSORS = Table(
    "tensors.csv",
    ("step", "name", "learning_rate", "gradient_norm", "weight_norm", "update_norm", "nonfinite"),
)
PARAMETERS = Table("parameters.csv", ("name", "group", "kind", "shape", "rounded_to"))


def as_cell(text: str) -> str:
    """Return text that a spreadsheet takes for neither a formula nor a number, on one line."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    return f"'{text}" if _READ_AS_A_VALUE.match(text) else text


def from_cell(cell: str) -> str:
    return cell.removeprefix("'")


def _lines(rows: Iterable[Row]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"{each:.7g}" if isinstance(each, float) else each for each in row] for row in rows
    )
    return text.getvalue().encode()


class CsvLog:
    """Appends to the tables in a folder. Each has its steps in order, and once."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._parameters = folder, b""
        for table in (STEPS, TENSORS, PARAMETERS):
            if (path := folder / table.file).exists():
                with path.open("rb") as file:
                    if not table.header.startswith(file.readline()):
                        raise ValueError(f"{path} is not a Monitor's log; choose another folder")

    def start_at(self, step: int) -> bool:
        """Move the rows from `step` on into files of their own. Returns whether there were any."""
        return any([self._cut(table, step) for table in (STEPS, TENSORS)])

    def _cut(self, table: Table, step: int) -> bool:
        path = self._folder / table.file
        if not path.exists() or path.stat().st_size < len(table.header):
            write_atomically(path, table.header)
        with path.open("r+b") as file:
            end, line = len(file.readline()), b""
            for line in file:  # A process that was killed may have left half a line.
                if not line.endswith(b"\n") or int(line.partition(b",")[0]) >= step:
                    break
                end += len(line)
            has_rows = end < path.stat().st_size and line.endswith(b"\n")
            if has_rows:
                file.seek(end)
                kept = path.with_suffix(f".replaced-{time.time_ns()}.csv")
                with kept.open("xb") as other:
                    other.write(table.header)
                    shutil.copyfileobj(file, other)
            file.truncate(end)
        return has_rows

    def describe(self, parameters: Iterable[Row]) -> None:
        if (content := PARAMETERS.header + _lines(parameters)) != self._parameters:
            write_atomically(self._folder / PARAMETERS.file, content)
            self._parameters = content

    def append(self, table: Table, rows: Iterable[Row]) -> None:
        with (self._folder / table.file).open("ab") as file:
            file.write(_lines(rows))


class TensorBoardLog:
    """Writes scalars with TensorBoard's own writer. Raises ImportError without that package."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        # TensorBoard reads files in the order of their names, which start with the second.
        if any(folder.glob(f"events.out.tfevents.{int(time.time()):010d}.*")):
            time.sleep(1 - time.time() % 1)
        self._events, self._writer = event_pb2, EventFileWriter(os.fspath(folder))

    def start_at(self, step: int) -> None:
        """Make TensorBoard forget what it has from `step` on."""
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        self._writer.add_event(
            self._events.Event(wall_time=time.time(), step=step, session_log=start)
        )

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        event = self._events.Event(wall_time=time.time(), step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
