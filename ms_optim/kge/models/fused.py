"""`RowGradients` for DistMult and ComplEx on CPU, as one kernel.

As a graph of 40 ops the step at best draws level with torch, and eagerly it is far behind. The
kernel is called directly in either mode, like a table's: running a graph would double a small step.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

import numpy as np
from mindspore import Tensor

from ms_optim import devices
from ms_optim._mindspore import address_of
from ms_optim.backends.fallback import fused_or_none
from ms_optim.backends.fused import library
from ms_optim.backends.fused.c_text import native_text
from ms_optim.kge.models.objective import LossSpec
from ms_optim.settings.options import requested_backend

Gradients = Callable[..., Sequence[Tensor]]

_INPUTS = 9
_MODELS = ("DistMult", "ComplEx")
_HEADERS = (
    ("multiply_add.h", "ms_optim.backends.fused"),
    ("products.h", "ms_optim.kge.models"),
    ("thread_pool.h", "ms_optim.backends.fused"),
    ("gradients.h", "ms_optim.kge.models"),
)


def kernel_source() -> str:
    return "\n".join(native_text(*header) for header in _HEADERS)


def fused_gradients(
    model: str, loss: LossSpec, corrupts_heads: bool, backend: str = "auto"
) -> Gradients | None:
    """Build the kernel, or return None where ops are to run. It takes contiguous host tensors."""
    backend = requested_backend(backend)
    if model not in _MODELS or not devices.current().is_host:
        return None
    built = fused_or_none(backend, lambda: library.for_cpu(kernel_source()))
    if built is None:
        return None
    settings = [  # As in native/gradients.h. At temperature 0 the softmax is uniform.
        *(model == "ComplEx", corrupts_heads, loss.temperature or 0),
        *(loss.penalty_factor, loss.regularization_norm),
        *(loss.is_hinge, loss.margin, loss.pairwise, loss.by_degree, loss.n3, loss.offset),
    ]
    return _Kernel(built, np.array(settings, np.float32))


class _Kernel:
    def __init__(self, built: ctypes.CDLL, settings: np.ndarray) -> None:
        self.kernel, self.settings = built.Differentiate, settings
        self.kernel.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 5]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        entities, negatives, relations = shapes = [rows.shape for rows in inputs[2:5]]
        gradients = [np.empty(shape, np.float32) for shape in shapes]
        addresses = [0 if each is None else address_of(each) for each in inputs]
        addresses += [0] * (_INPUTS - len(inputs))
        addresses += [array.ctypes.data for array in (self.settings, *gradients)]
        data = (ctypes.c_void_p * len(addresses))(*addresses)
        if self.kernel(data, relations[0], entities[0], *negatives):
            raise MemoryError(f"no memory is left for the scores of {relations[0]} triples")
        return [Tensor.from_numpy(each) for each in gradients]
