"""One launch of a built kernel: an `ops.Custom` in a graph, a direct call from Python.

Eagerly `ops.Custom` costs some 10 µs for each input, hence the second route.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import mint

from ms_optim._mindspore import address_of, current_stream, dtype_of, wait_for_queued_ops
from ms_optim.backends import memory
from ms_optim.backends.fused.library import graph_op
from ms_optim.backends.generated import EagerCell
from ms_optim.backends.gradients import Checked

_KINDS = {ms.float32: 1, ms.float16: 2, ms.bfloat16: 3}  # As in native/basics.h; 0 is "absent".


def no_gradient() -> ms.Tensor:
    """What a kernel takes for a missing gradient: a tensor that is not of floats."""
    return ms.Tensor(np.zeros(1, np.int32))


class Launch(EagerCell):
    """`launch(gradients, temporaries)` gives a tuple: the new temporaries, then a token.

    The kernel's inputs are `leading`, the weights, the gradients and the temporaries.
    """

    def __init__(
        self,
        path: Path,
        library: ctypes.CDLL,
        segment: int,
        leading: Sequence[ms.Parameter],
        weights: Sequence[ms.Parameter],
        outputs: Sequence[tuple[int, str]],
    ) -> None:
        shapes = (*((count,) for count, _ in outputs), (1,))
        dtypes = (*(memory.DTYPES[dtype] for _, dtype in outputs), ms.float32)
        op = graph_op(path, f"Step{segment}", *((shapes, dtypes) if outputs else ()))
        run = library.Run
        run.argtypes = [
            ctypes.c_int,
            ctypes.c_int,
            ctypes.c_void_p,
            ctypes.c_char_p,
            ctypes.c_int64,
            ctypes.c_void_p,
        ]
        super().__init__(
            op=op,
            leading=tuple(leading),
            fixed=(*leading, *weights),
            has_outputs=bool(outputs),
            _run=run,
            _segment=segment,
            _outputs=list(zip(shapes, dtypes))[:-1],
            _chunks=leading[1].shape[0],
            _on_gpu=memory.device_target() == "GPU",
            _absent=no_gradient(),
        )

    def construct(
        self, gradients: tuple[ms.Tensor, ...], temporaries: tuple[ms.Tensor, ...]
    ) -> Any:
        result = self.op(*(self.fixed + gradients + temporaries))
        return result if self.has_outputs else (result,)

    def __call__(self, checked: Checked, temporaries: tuple[ms.Tensor, ...]) -> Any:
        gradients = tuple(self._absent if each is None else each for each in checked)
        kinds = bytes(_KINDS.get(dtype, 0) for dtype in map(dtype_of, gradients))
        temporaries = tuple(each.contiguous() for each in temporaries)
        outputs = tuple(mint.empty(shape, dtype=dtype) for shape, dtype in self._outputs)
        tensors = self.fixed + gradients + temporaries + outputs
        wait_for_queued_ops()
        if self._on_gpu and any(
            each.device == "CPU" for each in tensors if each is not self._absent
        ):
            return self.construct(gradients, temporaries)  # MindSpore moves the inputs to the GPU.
        addresses = array("Q", map(address_of, tensors))
        if 0 in addresses:
            addresses = array("Q", map(_address_of_filled, tensors))
        kinds = bytes(len(self.fixed)) + kinds + bytes(len(temporaries) + len(outputs))
        self.run_at(addresses.buffer_info()[0], kinds)
        return (*outputs, None)

    def run_at(self, addresses: Any, kinds: Any) -> None:
        """Launch on inputs that have been checked, given the address and kind of each."""
        stream = current_stream() if self._on_gpu else None
        if status := self._run(self._segment, len(kinds), addresses, kinds, self._chunks, stream):
            raise RuntimeError(f"the fused step failed with CUDA error {status}")


def _address_of_filled(tensor: ms.Tensor) -> int:
    if tensor.has_init:  # An initializer has no memory until it is asked for.
        tensor.init_data()
    address = address_of(tensor)
    if not address and tensor.size:
        raise ValueError(
            f"{getattr(tensor, 'name', 'a gradient')!r} of shape {tensor.shape} has "
            "no memory; it may have been offloaded or freed"
        )
    return address
