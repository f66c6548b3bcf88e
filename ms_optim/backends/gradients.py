"""Checks a step's gradients and weights before anything touches them, in both modes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim._mindspore import dtype_of, is_view, requires_grad
from ms_optim.backends import memory
from ms_optim.backends.transfer import own_memory
from ms_optim.compiler.program import UNTOUCHED, Program
from ms_optim.devices import FLOAT_DTYPES, Device

_UNTOUCHED = ms.Tensor(UNTOUCHED, ms.float32)  # A graph takes so small a number for 0.
RowTensor = ms.RowTensor.__base__  # Autodiff gives the base class.


# Autodiff settles a gradient's kind late, and only this kind of function can wait for that.
densified, land = ops.MultitypeFuncGraph("densified"), ops.MultitypeFuncGraph("land")


@land.register("Tensor", "Tensor")
def _land(buffer: ms.Parameter, gradient: ms.Tensor) -> ms.Tensor:
    return ops.assign(buffer, ops.cast(gradient, buffer.dtype))


@densified.register("Tensor", "Tuple", "Bool")
def _as_it_is(gradient: ms.Tensor, shape: tuple[int, ...], marks: bool) -> ms.Tensor:
    return gradient


@densified.register("RowTensor", "Tuple", "Bool")
def dense_form(gradient: ms.RowTensor, shape: tuple[int, ...], marks: bool) -> ms.Tensor:
    """Repeated rows are summed. Those that it lacks are zeros, or have the mark."""
    ids = gradient.indices.reshape((-1,))
    dtype = ms.float64 if gradient.values.dtype == ms.float64 else ms.float32
    rows = ops.cast(gradient.values, dtype).reshape((-1,) + shape[1:])  # noqa: RUF005
    sums = ops.unsorted_segment_sum(rows, ids, shape[0])
    if not marks:
        return sums
    hits = ops.unsorted_segment_sum(ops.ones_like(rows), ids, shape[0])
    return ops.select(hits > 0, sums, hits + _UNTOUCHED)


_serial = itertools.count()

# Gradients that fit their weights: each is contiguous, or None for a weight to skip.
Checked = Sequence[ms.Tensor | None]


class GradientError(ValueError, TypeError, RuntimeError):
    """Gradients that do not fit. The stock classes raise one of these, by the fault and mode."""


class GradientChecker:
    def __init__(self, program: Program, weights: Sequence[ms.Parameter]) -> None:
        refuse_sliced_weights()
        self.weights = tuple(weights)
        self._spares_rows = [
            program.kernels[member.kernel].spares_rows for member in program.members
        ]
        self._shapes = [weight.shape for weight in weights]
        self.shapes = [member.gradient_shape for member in program.members]
        self._dtypes = [weight.dtype for weight in self.weights]

    def check(self, gradients: object) -> Checked:
        """For a step outside a graph."""
        listed = self._counted(gradients)
        device = devices.current()
        if self._needs_nothing(listed, device):
            return listed
        self._check_weights(device)
        return [self._checked(index, gradient, device) for index, gradient in enumerate(listed)]

    def _needs_nothing(self, gradients: Sequence[ms.Tensor], device: Device) -> bool:
        """Tell whether all is as in most steps. It runs no Python for each tensor."""
        if set(map(type, gradients)) != {ms.Tensor} or not all(map(requires_grad, self.weights)):
            return False
        both = (*self.weights, *gradients)
        one_on_each_device = dict(zip(map(attrgetter("device"), both), both))
        return (
            list(map(attrgetter("shape"), both)) == self._shapes + self.shapes
            and list(map(dtype_of, both)) == self._dtypes * 2
            and not any(map(is_view, both))
            and not any(map(attrgetter("has_init"), gradients))
            and all(map(device.can_use, one_on_each_device.values()))
        )

    def find_row_tensors(
        self, shapes: Sequence[Sequence[int]], dtypes: Sequence[object]
    ) -> tuple[tuple[object, ...], ...]:
        """For a graph that is being compiled: each one's index, and how to make it dense."""
        listed = enumerate(self._counted(dtypes))
        return tuple((i, *self._dense_form(i)) for i, dtype in listed if _may_be_rows(dtype))

    def _dense_form(self, index: int) -> tuple[tuple[int, ...], bool]:
        if (marks := self._spares_rows[index]) is None:
            raise GradientError(
                f"the gradient of {self.weights[index].name!r} is a RowTensor, whose rows this "
                "optimizer cannot accumulate; use ms_optim.sparse.Embedding"
            )
        return self._shapes[index], marks

    def check_signature(
        self, shapes: Sequence[Sequence[int]], dtypes: Sequence[object]
    ) -> tuple[bool, ...]:
        """For a graph that is being compiled. Tells which weights it updates, or () for all."""
        refuse_sliced_weights()
        self._counted(dtypes)
        self._check_weights(devices.current())
        for index, (shape, dtype) in enumerate(zip(shapes, dtypes)):
            if not (dtype is None or _may_be_rows(dtype) or is_stand_in(self.weights[index])):
                if not hasattr(dtype, "element_type") or "Sparse" in type(dtype).__name__:
                    raise self._not_a_tensor(index, dtype)
                self._check_fit(index, tuple(shape), dtype.element_type())
        present = tuple(
            dtype is not None and weight.requires_grad
            for weight, dtype in zip(self.weights, dtypes)
        )
        return () if all(present) else present

    def _counted(self, gradients: object) -> Sequence[object]:
        return counted(gradients, len(self.weights))

    def _check_weights(self, device: Device) -> None:
        for weight, shape, dtype in zip(self.weights, self._shapes, self._dtypes):
            if weight.shape != shape or not _is_same(weight.dtype, dtype):
                raise ValueError(
                    f"parameter {weight.name!r} was {dtype} of shape {shape} when the optimizer "
                    f"was built, and is now {weight.dtype} of shape {weight.shape}"
                )
            if not device.can_use(weight):
                raise _misplaced(f"parameter {weight.name!r}", weight)
            own_memory(weight)

    def _checked(self, index: int, gradient: object, device: Device) -> ms.Tensor | None:
        if gradient is None or is_stand_in(self.weights[index]):
            return None
        if isinstance(gradient, RowTensor):
            self._check_fit(index, tuple(gradient.dense_shape), gradient.values.dtype)
            gradient = dense_form(gradient, *self._dense_form(index))
        if not isinstance(gradient, ms.Tensor):
            raise self._not_a_tensor(index, type(gradient).__name__)
        self._check_fit(index, gradient.shape, gradient.dtype)
        if not device.can_use(gradient):
            raise _misplaced(f"the gradient of {self.weights[index].name!r}", gradient)
        if not self.weights[index].requires_grad:
            return None
        return gradient.init_data().contiguous() if gradient.has_init else gradient.contiguous()

    def _check_fit(self, index: int, shape: tuple[int, ...], dtype: object) -> None:
        if shape != self.shapes[index]:
            raise GradientError(
                f"the gradient of {self.weights[index].name!r} must have shape "
                f"{self.shapes[index]}, got {shape}"
            )
        if _is_same(dtype, self._dtypes[index]):
            return
        if dtype not in FLOAT_DTYPES or dtype == ms.float64:
            raise GradientError(
                f"the gradient of {self.weights[index].name!r} must be float32, "
                f"float16 or bfloat16, or float64 for a float64 parameter, got {dtype}"
            )

    def _not_a_tensor(self, index: int, found: object) -> GradientError:
        return GradientError(
            f"the gradient of {self.weights[index].name!r} must be a dense Tensor, a RowTensor "
            f"or None, got {found}"
        )


def counted(gradients: object, count: int) -> Sequence[object]:
    """Check that there is one gradient for each of `count` parameters."""
    if not isinstance(gradients, (tuple, list)):
        raise GradientError(
            "gradients must be a tuple with one entry for each parameter, "
            f"got {type(gradients).__name__}"
        )
    if len(gradients) != count:
        raise GradientError(
            f"expected {count} gradients, one for each parameter, got {len(gradients)}"
        )
    return gradients


def _may_be_rows(dtype: object) -> bool:
    return str(dtype).startswith(("RowTensor", "Undetermined"))


def stand_in_for(parameter: ms.Parameter) -> ms.Parameter:
    """What a step gets in the place of a parameter of integers: a frozen one of its shape."""
    stand_in = memory.buffer(np.zeros(parameter.shape, np.float32))
    stand_in.stands_in = True
    return stand_in


def is_stand_in(weight: ms.Parameter) -> bool:
    return "stands_in" in vars(weight)


def _is_same(dtype: object, other: object) -> bool:
    return dtype is other or dtype == other  # Comparing two dtypes takes microseconds.


def _misplaced(what: str, tensor: ms.Tensor) -> ValueError:
    return ValueError(f"{what} must be on {devices.current().name}, got device {tensor.device!r}")


def slicing_mode() -> str | None:
    """Return the parallel mode, if it is one that slices weights."""
    mode = ms.get_auto_parallel_context("parallel_mode")
    return mode if mode in ("semi_auto_parallel", "auto_parallel") else None


def refuse_sliced_weights() -> None:
    if mode := slicing_mode():
        raise ValueError(
            f"parallel_mode={mode!r} slices weights while a graph compiles, and ms_optim lays out "
            "its state for whole ones; use ParallelMode.DATA_PARALLEL, with shard=True to divide "
            "the state"
        )


class WhileCompiling(ops.PrimitiveWithInfer):
    """Calls `function(shapes, dtypes)` of its argument once per graph, and leaves its result."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__("CheckGradients")
        self.function = function
        # The compiler takes primitives with equal attributes for one and the same.
        self.add_prim_attr("serial", next(_serial))

    def __infer__(self, gradients: dict[str, object]) -> dict[str, object]:
        value = self.function(gradients["shape"], gradients["dtype"])
        return {"dtype": None, "shape": None, "value": value}
