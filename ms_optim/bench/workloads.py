"""The shapes of the parameters that a step is timed on."""

from __future__ import annotations

import numpy as np

from ms_optim.language.nodes import Shape


def _resnet50() -> list[Shape]:
    def convolution(outputs: int, inputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]  # With its BatchNorm.

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(4 * width, inputs, 1)
        for _ in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def _bert_base() -> list[Shape]:
    def dense(outputs: int, inputs: int) -> list[Shape]:
        return [(outputs, inputs), (outputs,)]

    norm: list[Shape] = [(768,), (768,)]
    layer = 4 * dense(768, 768) + norm + dense(3072, 768) + dense(768, 3072) + norm
    return [(30522, 768), (512, 768), (2, 768), *norm, *12 * layer, *dense(768, 768)]


WORKLOADS: dict[str, list[Shape]] = {
    "resnet50": _resnet50(),
    "bert": _bert_base(),
    "small": [(1024,)] * 500,
    "many": [(1024,)] * 1600,
}


def arrays(shapes: list[Shape], seed: int, dtype: str = "float32") -> list[np.ndarray]:
    """Uniform within 0.5 of zero."""
    generator = np.random.default_rng(seed)
    return [(generator.random(shape, np.float32) - 0.5).astype(dtype) for shape in shapes]
