"""What MindSpore's devices differ in. No other module compares a device's name."""

from __future__ import annotations

from dataclasses import dataclass

import mindspore as ms

from ms_optim import _mindspore

# Those of the weights and gradients that a step takes.
FLOAT_DTYPES: dict[object, str] = {
    ms.float32: "float32",
    ms.float16: "float16",
    ms.bfloat16: "bfloat16",
    ms.float64: "float64",
}


@dataclass(frozen=True)
class Device:
    name: str
    code: int  # MindSpore's number for it in C++.
    is_host: bool = False  # Its tensors lie in memory that NumPy can use.
    is_cuda: bool = False
    has_float64: bool = True
    has_bfloat16_ops: bool = True
    sends_bfloat16: bool = False  # Its collectives take bfloat16.
    has_assert: bool = True
    has_eigh: bool = True

    def held_as(self, dtype: str) -> str:
        """The dtype that it has for `dtype`."""
        return "float32" if dtype == "float64" and not self.has_float64 else dtype

    def can_use(self, tensor: ms.Tensor) -> bool:
        # MindSpore leaves a new tensor on the host until an op needs it.
        return is_on_host(tensor) or tensor.device.split(":")[0] == self.name

    def empty(self, shape: tuple[int, ...], dtype: object) -> ms.Tensor:
        # The op has no name for the GPU. Given no name, MindSpore 2.7 takes Ascend for the CPU.
        return _mindspore.empty(shape, dtype, self.name if self.is_host else None)

    def stream(self) -> int | None:
        """The stream that MindSpore queues its kernels on."""
        return _mindspore.current_stream() if self.is_cuda else None

    def wait_to_launch(self, tensor: ms.Tensor) -> None:
        """Afterwards a direct launch follows all ops so far. A stream needs them only queued."""
        if self.is_cuda:
            _mindspore.address_of(tensor)  # Of any tensor: it waits for MindSpore's threads alone.
        else:
            _mindspore.wait_for_queued_ops()


CPU = Device("CPU", 1, is_host=True)
GPU = Device("GPU", 3, is_cuda=True, has_bfloat16_ops=False)
ASCEND = Device(
    "Ascend", 2, has_float64=False, sends_bfloat16=True, has_assert=False, has_eigh=False
)
WITH_FUSED_KERNELS = (CPU, GPU)
_BY_NAME = {device.name: device for device in (CPU, GPU, ASCEND)}


def current() -> Device:
    return _BY_NAME[ms.get_current_device()[0]]


def is_on_host(tensor: ms.Tensor) -> bool:
    return tensor.device == CPU.name
