"""`ms-optim schedule`: the optimizer and the rates that an Object Detection config describes."""

from __future__ import annotations

import argparse
import io
import sys
from pathlib import Path

import numpy as np

from ms_optim.cli.outputs import check_plot, write_whole
from ms_optim.config.pipeline import LOOPS, Training, read_training
from ms_optim.schedules import Schedule
from ms_optim.support.files import printable

_COLUMNS, _ROWS = 64, 13
_PLOTTED_POINTS = 2000
_OPEN_ENDED_STEPS = 1000  # Shown of a constant rate, if the file does not say how long it runs.
_MOST_STEPS = 2**53


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: ms-optim schedule pipeline.config --plot rate.png"
    parser.add_argument("file", help="the pipeline.config to read")
    parser.add_argument(
        "--loop",
        choices=LOOPS,
        help="which of TensorFlow's training loops to follow (default: tf2 if the file names a "
        "V2 checkpoint, else tf1)",
    )
    parser.add_argument(
        "--steps", type=int, metavar="N", help="how many steps to show (default: num_steps)"
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw the curve to this .png, .svg or .pdf file instead",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps is not None and not 1 <= arguments.steps <= _MOST_STEPS:
        raise ValueError(f"--steps must be from 1 to {_MOST_STEPS:,}, got {arguments.steps}")
    if arguments.plot is not None:
        check_plot(arguments.plot)
        if arguments.plot.exists() and arguments.plot.samefile(arguments.file):
            raise ValueError(f"--plot {arguments.plot} is the config itself; name another file")
    training = read_training(arguments.file, arguments.loop)
    horizon = arguments.steps or training.num_steps or _past_the_last_landmark(training)
    print(printable(_summary(training)), _rates(training, horizon), sep="\n\n", end="\n\n")
    if arguments.plot is None:
        print(_curve(training.rate.schedule, horizon))
    else:
        _plot(training, horizon, printable(Path(arguments.file).name), arguments.plot)
        print(printable(f"wrote {arguments.plot}"))
    return 0


def _past_the_last_landmark(training: Training) -> int:
    return max(training.rate.landmarks, default=0) * 11 // 10 or _OPEN_ENDED_STEPS


def _summary(training: Training) -> str:
    rows = [
        ("learning_rate", training.rate.schedule),
        *training.arguments.items(),
        *((each.entry.name, ascii(each.entry.message)) for each in training.frozen),
        *((each.entry.name, ascii(each.entry.message)) for each in training.trained),
    ]
    width = max(len(name) for name, _ in rows)
    return "\n".join(
        [
            f"{training.optimizer}, as the {training.loop} loop builds it",
            *(f"  {name:{width}}  {value}" for name, value in rows),
            *(f"warning: {remark}" for remark in training.ignored),
        ]
    )


def _rates(training: Training, horizon: int) -> str:
    events = {0: ["first update"]}
    for step, event in training.rate.landmarks.items():
        events.setdefault(step, []).append(event)
    if training.num_steps:
        events.setdefault(training.num_steps - 1, []).append("last update")
    if horizon != training.num_steps:
        events.setdefault(horizon, [])
    width = max(len(f"{max(events):,}"), len("step"))
    lines = [f"{'step':>{width}}  rate"]
    steps = sorted(events)
    for step, rate in zip(steps, training.rate.schedule(np.array(steps, float))):
        is_late = training.num_steps is not None and step >= training.num_steps
        remark = ", ".join([*events[step], "after the run"] if is_late else events[step])
        lines.append(f"{step:>{width},}  {rate:<12.6g}  {remark}".rstrip())
    return "\n".join(lines)


def _curve(schedule: Schedule, horizon: int) -> str:
    """Each column is filled over the range that the rate covers in it, so no peak is missed."""
    rates = schedule(np.floor(np.linspace(0, horizon, _COLUMNS * 32))).reshape(_COLUMNS, -1)
    top = rates[np.isfinite(rates)].max() or 1.0
    levels = np.rint(np.minimum(rates / top, 1) * (_ROWS - 1))
    lines = []
    for row in reversed(range(_ROWS)):
        label = f"{top * row / (_ROWS - 1):.3g}" if row % 4 == 0 else ""
        filled = (levels.min(axis=1) <= row) & (row <= levels.max(axis=1))
        lines.append(f"{label:>9} |{''.join(np.where(filled, '*', ' '))}".rstrip())
    return "\n".join([*lines, f"{'':9} +{'-' * _COLUMNS}", f"{'0':>12}{horizon:>{_COLUMNS - 1},}"])


def _plot(training: Training, horizon: int, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    landmarks = [step for step in training.rate.landmarks if 0 < step <= horizon]
    corners = [*landmarks, *(step - 1 for step in landmarks)]
    steps = np.union1d(np.floor(np.linspace(0, horizon, _PLOTTED_POINTS)), corners)
    axes = figure.subplots()
    axes.plot(steps, training.rate.schedule(steps))
    title, families = _drawable(title)
    axes.set_title(title, parse_math=False, fontfamily=families)
    axes.set(xlabel="step", ylabel="learning rate", xlim=(0, horizon), ylim=(0, None))
    axes.grid(alpha=0.3)
    image = io.BytesIO()
    try:
        figure.savefig(image, format=path.suffix[1:].lower(), dpi=120)
    except RuntimeError as error:  # A format such as .pgf needs another program.
        raise ValueError(f"cannot draw {path}: {error}") from error
    write_whole(path, image.getvalue())


def _drawable(title: str) -> tuple[str, list[str]]:
    """The title, with escapes for what no font has, and the fonts that it needs."""
    from matplotlib import font_manager

    fonts = font_manager.fontManager.ttflist
    regular = {each.name for each in fonts if (each.style, each.weight) == ("normal", 400)}
    # Last Resort has a box for every character.
    others = sorted(name for name in regular if not name.startswith("Last Resort"))
    usual, families, missing = font_manager.FontProperties().get_name(), [], set(title)
    for family in (usual, *others):
        wanted = font_manager.FontProperties(family=[family])
        font = font_manager.get_font(font_manager.findfont(wanted))
        found = {each for each in missing if font.get_char_index(ord(each))}
        if found or family == usual:
            families.append(family)
        if not (missing := missing - found):
            return title, families
    print(f"note: no font has {''.join(sorted(missing))!r}; the title has escapes", file=sys.stderr)
    return "".join(ascii(each)[1:-1] if each in missing else each for each in title), families
