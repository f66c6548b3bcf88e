"""Builds a Cell from lines of Python, so that one straight-line function serves both modes.

Loops and recursion over hundreds of tensors are slow to compile, or exceed MindSpore's call depth.
"""

from __future__ import annotations

import hashlib
import linecache
import re
from collections.abc import Callable, Sequence
from typing import Any

from mindspore import nn

from ms_optim.backends.scratch import folder_of_this_process
from ms_optim.support.files import write_atomically

_VARIABLE = re.compile(r"\bv\d+\b")
_INPUTS = ("gradients", "present")
_PART_LINES = 100  # MindSpore's time to compile a function is quadratic in its length.

Line = tuple[list[str], str]  # Variables, and the expression assigned to them.


class EagerCell(nn.Cell):
    """A Cell that runs in Python when called from Python, in either mode."""

    def __init__(self, **attributes: object) -> None:
        super().__init__(auto_prefix=False)
        # Not through `setattr`, which would list our buffers among the Cell's parameters.
        self.__dict__.update(attributes)

    def __call__(self, *args: Any) -> Any:
        return self.construct(*args)


class OwnGraph(EagerCell):
    """Runs a built Cell as a graph even when called from Python, and waits for the device.

    Unlike `jit`, it follows a Parameter to the memory that `set_data` gives it.
    """

    def __init__(self, body: EagerCell) -> None:
        super().__init__(body=body)
        self.enable_tuple_broaden = True

    def construct(self, present: object, *gradients: object) -> object:
        return self.body(gradients, present)

    def __call__(self, gradients: Sequence[object], present: object) -> object:
        # One by one: a run goes through a whole tuple for each item that it takes from it.
        return self.compile_and_run(present, *gradients)


class Source:
    """The body of a `construct`. It holds our own names and numbers only, never a user's text."""

    def __init__(self) -> None:
        self._lines: list[Line] = []
        self._objects: dict[str, object] = {}
        self._names: dict[int, str] = {}
        self._effects: set[str] = set()

    def ref(self, value: object) -> str:
        """An expression for a Python object."""
        name = self._names.setdefault(id(value), f"held{len(self._names)}")
        self._objects[name] = value
        return f"self.{name}"

    def call(self, function: Callable[..., object], *arguments: object) -> str:
        """Add a call that only computes, and return the variable that holds its result."""
        return self.assign(f"{self.ref(function)}({', '.join(map(str, arguments))})")

    def effect(self, function: Callable[..., object], *arguments: object) -> str:
        """Add a call that writes to memory, and so is made even if its result is not used."""
        variable = self.call(function, *arguments)
        self._effects.add(variable)
        return variable

    def assign(self, expression: str) -> str:
        self._lines.append(([f"v{len(self._lines)}"], expression))
        return self._lines[-1][0][0]

    def _live_lines(self, result: str) -> list[Line]:
        """MindSpore takes an unused variable for a lost side effect, and warns."""
        used, lines = set(_VARIABLE.findall(result)), []
        for [variable], expression in reversed(self._lines):
            if variable in used or variable in self._effects:
                lines.append(([variable] if variable in used else [], expression))
                used.update(_VARIABLE.findall(expression))
        return lines[::-1]

    def build(self, result: str) -> EagerCell:
        """A Cell whose `construct(gradients, present)` runs the lines and returns `result`."""
        functions = _in_parts(self._live_lines(result), result)
        text = "\n".join(
            f"def {name}({', '.join(['self', *_INPUTS, *arguments])}):\n"
            + "".join(
                f"    {', '.join(targets)}{' = ' if targets else ''}{value}\n"
                for targets, value in lines
            )
            + f"    return {returned}\n"
            for name, (arguments, lines, returned) in functions.items()
        )
        namespace: dict[str, object] = {"__name__": __name__}
        exec(compile(text, _file_holding(text), "exec"), namespace)
        methods = {name: namespace[name] for name in functions}
        return type("Step", (EagerCell,), methods)(**self._objects)


def _file_holding(text: str) -> str:
    """MindSpore parses a function from its file, and logs errors if there is none."""
    path = folder_of_this_process() / f"step_{hashlib.sha256(text.encode()).hexdigest()[:16]}.py"
    if not path.exists():
        write_atomically(path, text.encode())
    # With no time, the entry outlasts the file, which a cleaner may remove before a graph compiles.
    linecache.cache[str(path)] = (len(text), None, text.splitlines(True), str(path))
    return str(path)


def with_item(items: Sequence[object], index: int, item: object) -> tuple:
    """A graph cannot compile the assignment of None to an item of a list."""
    return tuple(items[:index]) + (item,) + tuple(items[index + 1 :])  # noqa: RUF005


def sequence(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _last_uses(lines: list[Line]) -> dict[str, int]:
    return {
        name: number
        for number, (targets, expression) in enumerate(lines)
        for name in (*targets, *_VARIABLE.findall(expression))
    }


def _in_parts(lines: list[Line], result: str) -> dict[str, tuple[list[str], list[Line], str]]:
    """Functions by name: their arguments, lines and result."""
    if len(lines) <= _PART_LINES:
        return {"construct": ([], lines, result)}
    last_use = _last_uses([*lines, ([], result)])
    functions: dict[str, tuple[list[str], list[Line], str]] = {}
    calls: list[Line] = []
    for start in range(0, len(lines), _PART_LINES):
        part, name = lines[start : start + _PART_LINES], f"part{len(functions)}"
        made = [target for targets, _ in part for target in targets]
        taken = [variable for variable in _last_uses(part) if variable not in made]
        kept = [variable for variable in made if last_use[variable] >= start + len(part)]
        functions[name] = (taken, part, ", ".join(kept) or "True")
        calls.append((kept, f"self.{name}({', '.join([*_INPUTS, *taken])})"))
    return {**functions, "construct": ([], calls, result)}
