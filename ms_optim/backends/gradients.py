"""Checks a step's gradients and weights before anything touches them, in both modes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import ops

from ms_optim import devices
from ms_optim.backends.transfer import own_memory

FLOAT_DTYPES = (ms.float32, ms.float16, ms.bfloat16)
_serial = itertools.count()

# Gradients that fit their weights: each is contiguous, or None for a weight to skip.
Checked = Sequence[ms.Tensor | None]


class GradientChecker:
    def __init__(self, weights: Sequence[ms.Parameter]) -> None:
        refuse_sliced_weights()
        self.weights = tuple(weights)
        self._shapes = [weight.shape for weight in weights]
        self._dtypes = [weight.dtype for weight in self.weights]

    def check(self, gradients: object) -> Checked:
        """For a step outside a graph."""
        listed = self._counted(gradients)
        self._check_weights()
        return [self._checked(index, gradient) for index, gradient in enumerate(listed)]

    def check_signature(
        self, shapes: Sequence[Sequence[int]], dtypes: Sequence[object]
    ) -> tuple[bool, ...]:
        """For a graph that is being compiled. Tells which weights the step updates."""
        refuse_sliced_weights()
        self._counted(dtypes)
        self._check_weights()
        for index, (shape, dtype) in enumerate(zip(shapes, dtypes)):
            if dtype is not None:
                if not hasattr(dtype, "element_type") or "Sparse" in type(dtype).__name__:
                    raise self._not_a_tensor(index, dtype)
                self._check_fit(index, tuple(shape), dtype.element_type())
        return tuple(
            dtype is not None and weight.requires_grad
            for weight, dtype in zip(self.weights, dtypes)
        )

    def _counted(self, gradients: object) -> Sequence[object]:
        if not isinstance(gradients, (tuple, list)):
            raise TypeError(
                "gradients must be a tuple with one entry for each parameter, "
                f"got {type(gradients).__name__}"
            )
        if len(gradients) != len(self.weights):
            raise ValueError(
                f"expected {len(self.weights)} gradients, one for each parameter, "
                f"got {len(gradients)}"
            )
        return gradients

    def _check_weights(self) -> None:
        for weight, shape, dtype in zip(self.weights, self._shapes, self._dtypes):
            if weight.shape != shape or weight.dtype != dtype:
                raise ValueError(
                    f"parameter {weight.name!r} was {dtype} of shape {shape} when the optimizer "
                    f"was built, and is now {weight.dtype} of shape {weight.shape}"
                )
            _check_device(f"parameter {weight.name!r}", weight)
            own_memory(weight)

    def _checked(self, index: int, gradient: object) -> ms.Tensor | None:
        if gradient is None:
            return None
        if not isinstance(gradient, ms.Tensor):
            raise self._not_a_tensor(index, type(gradient).__name__)
        self._check_fit(index, gradient.shape, gradient.dtype)
        _check_device(f"the gradient of {self.weights[index].name!r}", gradient)
        if not self.weights[index].requires_grad:
            return None
        return gradient.init_data().contiguous() if gradient.has_init else gradient.contiguous()

    def _check_fit(self, index: int, shape: tuple[int, ...], dtype: object) -> None:
        if shape != self._shapes[index]:
            raise ValueError(
                f"the gradient of {self.weights[index].name!r} must have shape "
                f"{self._shapes[index]}, got {shape}"
            )
        if dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"the gradient of {self.weights[index].name!r} must be float32, "
                f"float16 or bfloat16, got {dtype}"
            )

    def _not_a_tensor(self, index: int, found: object) -> TypeError:
        return TypeError(
            f"the gradient of {self.weights[index].name!r} must be a dense Tensor or "
            f"None, got {found}; for row gradients use ms_optim.sparse"
        )


def _check_device(what: str, tensor: ms.Tensor) -> None:
    if not (device := devices.current()).can_use(tensor):
        raise ValueError(f"{what} must be on {device.name}, got device {tensor.device!r}")


def refuse_sliced_weights() -> None:
    mode = ms.get_auto_parallel_context("parallel_mode")
    if mode in ("semi_auto_parallel", "auto_parallel"):
        raise ValueError(
            f"parallel_mode={mode!r} slices weights while a graph compiles, and ms_optim lays out "
            "its state for whole ones; use ParallelMode.DATA_PARALLEL, with shard=True to divide "
            "the state"
        )


class CheckWhileCompiling(ops.PrimitiveWithInfer):
    """Runs the checks once per graph, and leaves in it who is present, or () for all."""

    def __init__(self, checker: GradientChecker) -> None:
        super().__init__("CheckGradients")
        self.checker = checker
        # The compiler takes primitives with equal attributes for one and the same.
        self.add_prim_attr("serial", next(_serial))

    def __infer__(self, gradients: dict[str, Any]) -> dict[str, object]:
        present = self.checker.check_signature(gradients["shape"], gradients["dtype"])
        return {"dtype": None, "shape": None, "value": () if all(present) else present}
