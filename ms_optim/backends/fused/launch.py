"""One launch: an `ops.Custom` in a graph, a direct call from Python.

Eagerly `ops.Custom` costs some 10 µs for each input, hence the second route.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence

import mindspore as ms
import numpy as np

from ms_optim import devices
from ms_optim._mindspore import address_of, dtype_of
from ms_optim.backends import cuda, memory, transfer
from ms_optim.backends.fused.launcher import Buffer, Callback, Expected, Kernels, Plan, Role, words
from ms_optim.backends.generated import EagerCell
from ms_optim.backends.gradients import Checked
from ms_optim.language.nodes import Shape

# As in native/basics.h; 0 is "absent".
KINDS = {ms.float32: 1, ms.float16: 2, ms.bfloat16: 3, ms.float64: 4}

Form = tuple[Shape, str]  # A tensor's shape and dtype.
Tensors = tuple[ms.Tensor, ...]
Outputs = Sequence[Form] | Callable[[Shape], Shape]  # Or one of float32, given the last input's.
TOKEN: Form = ((1,), "float32")  # An output that only gives other ops something to wait for.


def no_gradient() -> ms.Tensor:
    """What a kernel takes for a missing gradient: a tensor that is not of floats."""
    return ms.Tensor(np.zeros(1, np.int32))


def _as_now(role: Role, tensors: Sequence[ms.Parameter], title: str = "") -> list[Expected]:
    return [
        Expected(role, memory.DTYPE_NAMES[each.dtype], each.shape, f"{title}{each.name!r}")
        for each in tensors
    ]


def _forms(tensors: Sequence[ms.Tensor]) -> list[Form]:
    return [(each.shape, memory.DTYPE_NAMES[each.dtype]) for each in tensors]


def _check_buffers(tensors: Sequence[ms.Tensor], forms: Sequence[Form]) -> None:
    for tensor, (shape, dtype) in zip(tensors, forms, strict=False):
        if tensor.size != math.prod(shape) or dtype_of(tensor) != memory.DTYPES[dtype]:
            raise ValueError(
                f"{getattr(tensor, 'name', 'a temporary')!r} must stay {dtype} of shape {shape}, "
                f"got {tensor.dtype} of shape {tensor.shape}"
            )
        transfer.own_memory(tensor)


def _addresses(tensors: Sequence[ms.Tensor], device: devices.Device) -> list[int] | None:
    """Once a kernel may use them; or None if MindSpore has yet to move one to the device."""
    device.wait_to_launch(tensors[0])
    if not device.is_host and any(devices.is_on_host(each) and each.size for each in tensors):
        return None
    addresses = list(map(address_of, tensors))
    return list(map(_address_of_filled, tensors)) if 0 in addresses else addresses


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


def _uninitialized(forms: Sequence[Form]) -> Tensors:
    return tuple(devices.current().empty(shape, memory.DTYPES[dtype]) for shape, dtype in forms)


def _graph_op(plan: Plan, outputs: Outputs, ordered: bool = True) -> Callable[..., ms.Tensor]:
    if callable(outputs):
        op = plan.op(lambda *shapes: outputs(tuple(shapes[-1])), ms.float32)
    else:
        shapes, dtypes = zip(*((shape, memory.DTYPES[dtype]) for shape, dtype in outputs))
        op = plan.op(shapes, dtypes) if len(outputs) > 1 else plan.op(shapes[0], dtypes[0])
    # Without this, a graph reorders reads and the update.
    return op.add_prim_attr("side_effect_mem", True) if ordered else op


class Launch(EagerCell):
    """`launch(gradients, temporaries)` gives a tuple: the new temporaries, then a token.

    The kernels' inputs are `buffers`, the weights, the gradients and the temporaries.
    """

    plan: Plan

    def __init__(
        self,
        kernels: Kernels,
        buffers: Sequence[ms.Parameter],
        weights: Sequence[ms.Parameter],
        taken: Sequence[Form] = (),
        made: Sequence[Form] = (),
        gradient_shapes: Sequence[Shape] | None = None,
    ) -> None:
        gradients = _as_now(Role.GRADIENT, weights, "the gradient of ")
        if gradient_shapes is not None:
            gradients = [x._replace(shape=shape) for x, shape in zip(gradients, gradient_shapes)]
        temporaries = [
            Expected(Role.BUFFER, d, shape, "a temporary") for shape, d in (*taken, *made)
        ]
        expected = [
            *_as_now(Role.BUFFER, buffers),
            *_as_now(Role.WEIGHT, weights, "parameter "),
            *gradients,
            *temporaries,
        ]
        plan = Plan(kernels, (*buffers, *weights), expected)
        super().__init__(
            plan=plan,
            op=_graph_op(plan, [*made, TOKEN]),
            leading=(plan.ticket, *buffers, *weights),
            has_outputs=bool(made),
            _fixed=(*buffers, *weights),
            _gradient_count=len(weights),
            _buffers=_forms(buffers),
            _taken=taken,
            _made=made,
            _device=devices.current(),
            _absent=no_gradient(),
            _found=((ctypes.c_void_p * len(expected))(), (ctypes.c_char * len(expected))()),
            _confirmed=False,
        )

    def construct(self, gradients: Tensors, temporaries: Tensors) -> Tensors:
        result = self.op(*(self.leading + gradients + temporaries))
        return result if self.has_outputs else (result,)

    def __call__(self, checked: Checked, temporaries: Tensors) -> tuple[ms.Tensor | None, ...]:
        temporaries = tuple(each.contiguous() for each in temporaries)
        _check_buffers(self._fixed, self._buffers)
        _check_buffers(temporaries, self._taken)
        outputs = _uninitialized(self._made)
        # A kernel does not read a missing gradient, so any tensor on the device can stand there.
        gradients = tuple(self._fixed[0] if each is None else each for each in checked)
        addresses = _addresses(self._fixed + gradients + temporaries + outputs, self._device)
        if addresses is None:
            gradients = tuple(self._absent if each is None else each for each in checked)
            return self.construct(gradients, temporaries)
        kinds = bytes(0 if each is None else KINDS[dtype_of(each)] for each in checked)
        self._run(words(addresses), (bytes(len(self._fixed)) + kinds).ljust(len(addresses), b"\0"))
        return (*outputs, None)

    def try_fast_launch(self, gradients: object) -> bool:
        """Launch if each weight is trainable, and has a gradient that a kernel can take as it is.

        The checks run in C++ and only say yes or no. On a no, those in Python name the cause.
        """
        launcher, fixed = self.plan.launcher, self._fixed
        if not (
            launcher.reads_tensors
            and isinstance(gradients, (tuple, list))
            and len(gradients) == self._gradient_count
        ):
            return False
        self._device.wait_to_launch(fixed[0])
        if not launcher.with_gil.Inspect(self.plan.handle, *self._found, fixed, tuple(gradients)):
            return False
        if not self._confirmed:  # Once, against what MindSpore's Python interface says.
            pairs = zip((*fixed, *gradients), self._found[0])
            if any(each.size and address_of(each) != address for each, address in pairs):
                return False
            self.__dict__["_confirmed"] = True
        self._run(*self._found)
        return True

    def _run(self, addresses: object, kinds: object) -> None:
        run, stream = self.plan.launcher.library.Run, self._device.stream()
        if status := run(self.plan.handle, addresses, kinds, stream):
            cuda.check(status, "the fused step")


class PythonLaunch(EagerCell):
    """`launch(*tensors)` calls a bound method on the memory of `fixed`, `tensors` and the outputs.

    It is for kernels whose arguments Python works out, without moving a tensor to the host.
    """

    def __init__(
        self,
        method: Callback,
        fixed: Sequence[ms.Parameter],
        outputs: Outputs = (TOKEN,),
        ordered: bool = True,
    ) -> None:
        plan = Plan(method, fixed, _as_now(Role.BUFFER, fixed))
        super().__init__(
            plan=plan,
            op=_graph_op(plan, outputs, ordered),
            leading=(plan.ticket, *fixed),
            _method=method,
            _forms=_forms(fixed),
            _outputs=outputs,
            _device=devices.current(),
        )

    def construct(self, *tensors: ms.Tensor) -> ms.Tensor | Tensors:
        return self.op(*(self.leading + tensors))

    def __call__(self, *tensors: ms.Tensor) -> ms.Tensor | Tensors:
        forms = self._outputs
        outputs = _uninitialized(
            [(forms(tensors[-1].shape), "float32")] if callable(forms) else forms
        )
        self._method(self.buffers(*tensors, *outputs), self._device.stream())
        return outputs if len(outputs) > 1 else outputs[0]

    def buffers(self, *tensors: ms.Tensor) -> list[Buffer]:
        """Of `fixed` and `tensors`, all on the device, for a launch that is queued at once."""
        fixed = self.leading[1:]
        _check_buffers(fixed, self._forms)
        device, given = self._device, [*fixed, *(each.contiguous() for each in tensors)]
        if (addresses := _addresses(given, device)) is None:
            for parameter in fixed:
                transfer.to_device(parameter)
            given[len(fixed) :] = map(transfer.on_device, given[len(fixed) :])
            addresses = _addresses(given, device) or []
        return [
            Buffer(address, each.shape, memory.DTYPE_NAMES[dtype_of(each)], each)
            for address, each in zip(addresses, given, strict=True)
        ]
