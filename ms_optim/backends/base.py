"""What the engine asks of a backend."""

from __future__ import annotations

from collections.abc import Sequence

import mindspore as ms

from ms_optim.backends.generated import EagerCell
from ms_optim.backends.gradients import Checked, CheckWhileCompiling, GradientChecker
from ms_optim.backends.layout import Layout


class Backend(EagerCell):
    """Runs a program: `backend(gradients)`, from Python or inside a graph.

    A subclass provides `body(gradients, present)`, where `present` is a tuple of bools or empty
    for all, and `stand_ins`, which take the place of missing gradients in a graph.
    """

    name: str

    def __init__(self, weights: Sequence[ms.Parameter], layout: Layout) -> None:
        checker = GradientChecker(weights)
        super().__init__(layout=layout, checker=checker, check=CheckWhileCompiling(checker))

    def run_eagerly(self, gradients: Checked) -> None:
        raise NotImplementedError

    def retire(self) -> None:
        """Make the graphs that hold this backend fail from now on."""
        raise NotImplementedError

    def __call__(self, gradients: object) -> None:
        self.run_eagerly(self.checker.check(gradients))

    def construct(self, gradients: Checked) -> ms.Tensor:
        present = self.check(gradients)
        if present:
            gradients = [
                gradients[index] if present[index] else self.stand_ins[index]
                for index in range(len(present))
            ]
        return self.body(tuple(gradients), present)
