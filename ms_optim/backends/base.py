"""What the engine asks of a backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import mindspore as ms

from ms_optim.backends import memory
from ms_optim.backends.generated import EagerCell, with_item
from ms_optim.backends.gradients import Checked, GradientChecker, WhileCompiling, densified, land
from ms_optim.backends.layout import Layout
from ms_optim.compiler.codecs import precision_of
from ms_optim.compiler.program import Program


class Backend(EagerCell):
    """Runs a program: `backend(gradients)`, from Python or inside a graph.

    A subclass provides `body(gradients, present)`, where `present` is a tuple of bools or empty
    for all, and `stand_ins`, which take the place of missing gradients in a graph.
    """

    name: str
    layout: Layout
    checker: GradientChecker

    needs_shapes = can_be_exported = False
    is_one_call = True  # From Python, so that no signal handler can run in its midst.

    def __init__(self, program: Program, weights: Sequence[ms.Parameter], layout: Layout) -> None:
        checker = GradientChecker(program, weights)
        super().__init__(
            layout=layout,
            checker=checker,
            check=WhileCompiling(checker.check_signature),
            find_row_tensors=WhileCompiling(checker.find_row_tensors),
        )

    def run_eagerly(self, gradients: Checked) -> None:
        raise NotImplementedError

    def refuse_graphs(self, reason: str | None) -> None:
        """Make the graphs that hold this backend fail with `reason`, or with None run again."""
        raise NotImplementedError

    def settled_numbers(self) -> Mapping[str, float]:
        """Return the scalars that the step holds as constants. It first takes in any change."""
        return {}

    def __getattr__(self, name: str) -> Any:
        if name != "landings":  # Only graphs with sparse lookups need them.
            return super().__getattr__(name)
        arrays = (  # Each graph asks for them, so they must take no memory until they are used.
            memory.zeros(each.shape, precision_of(memory.DTYPE_NAMES[each.dtype]))
            for each in self.checker.weights
        )
        return self.__dict__.setdefault(name, tuple(map(memory.buffer, arrays)))

    def __call__(self, gradients: object) -> None:
        self.run_eagerly(self.checker.check(gradients))

    def construct(self, gradients: Checked) -> ms.Tensor:
        for index, shape, marks in self.find_row_tensors(gradients):
            dense = densified(gradients[index], shape, marks)
            if self.needs_shapes:  # It has none while the graph starts to compile; a buffer has.
                land(self.landings[index], dense)
                dense = self.landings[index]
            gradients = with_item(gradients, index, dense)
        present = self.check(gradients)
        if present:
            gradients = [
                gradients[index] if present[index] else self.stand_ins[index]
                for index in range(len(present))
            ]
        return self.body(tuple(gradients), present)
