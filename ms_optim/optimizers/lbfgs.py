"""LBFGS: the one optimizer that is no rule, since it calls the loss itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim.backends import memory, transfer
from ms_optim.checkpoints.saved import StateError, require_match
from ms_optim.protocols import Parameter, table_of
from ms_optim.rules.lbfgs import Limits, Memory, minimize
from ms_optim.settings import checks
from ms_optim.settings.groups import as_list, refuse_repeats

_NUMBER = checks.NON_NEGATIVE
_START = "lbfgs.start."  # Of a parameter's run in the history.
_COUNT = checks.integer(at_least=1)


class LBFGS(nn.Optimizer):
    """Limited-memory BFGS, for smooth losses on full batches, as `torch.optim.LBFGS`.

        w = w - lr * H @ g

    That is one iteration. `H` estimates the inverse Hessian from the last moves and the changes in
    the gradient that they made. On smooth problems it evaluates the same points as torch's class.
    Its line search backs away from a loss that is not finite.

    Call `step(closure)` yourself: `Model` cannot drive this optimizer. The closure may be compiled,
    but `step` runs on the host, in float64, and keeps `16 * history_size` bytes for each weight.
    It takes no groups, schedules or options. Its history is only in `state_dict()`, so save that.

    Liu and Nocedal, "On the limited memory BFGS method for large scale optimization" (1989).

    Args:
        params: Parameters, in float32 or float64.
        learning_rate: The length of a move, or the first that a line search tries; a number.
        max_iter: The most iterations in one `step`.
        max_eval: A `step` ends with the iteration that reaches this many calls of the closure.
            None is `max_iter * 5 // 4`.
        tolerance_grad: A `step` ends when no element of the gradient is greater.
        tolerance_change: A `step` ends when the loss or the weights change by no more.
        history_size: How many moves are remembered.
        line_search_fn: `"strong_wolfe"`, or None for moves of a fixed length.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.LBFGS([w], line_search_fn="strong_wolfe")
        >>> first_loss = opt.step(lambda: (((w - 3) ** 2).sum(), [2 * (w - 3)]))
        >>> print(first_loss, w.asnumpy().round(2))
        29.0 [3. 3.]
    """

    def __init__(
        self,
        params: Iterable[Parameter],
        learning_rate: float = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        limits = Limits(
            _COUNT("max_iter", max_iter),
            max_iter * 5 // 4 if max_eval is None else _COUNT("max_eval", max_eval),
            _NUMBER.number("tolerance_grad", tolerance_grad),
            _NUMBER.number("tolerance_change", tolerance_change),
            _COUNT("history_size", history_size),
            checks.one_of(None, "strong_wolfe")("line_search_fn", line_search_fn),
        )
        super().__init__(_NUMBER.number("learning_rate", learning_rate), _parameters(params))
        self.__dict__.update(_limits=limits, _memory=Memory())

    def construct(self, gradients: object) -> None:
        raise TypeError("LBFGS evaluates the loss itself: call step(closure), outside any graph")

    def step(self, closure: Callable[[], tuple[ms.Tensor, Sequence[ms.Tensor | None]]]) -> float:
        """Take up to `max_iter` iterations, and return the loss from before the first.

        `closure()` returns the loss and the gradients at the current weights. If it raises, or a
        point that must be accepted is not finite, the weights and the history are as before.
        """
        if not callable(closure):
            raise TypeError(f"closure must be a function of no arguments, got {closure!r}")

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            self._set_weights(x)
            return self._read(closure())

        x = start = np.concatenate([_flat(each) for each in self.parameters])
        rate = float(self.learning_rate.asnumpy())
        try:
            x, self.__dict__["_memory"], loss = minimize(
                objective, start, self._memory, rate, self._limits
            )
        finally:
            self._set_weights(x)
        transfer.write(self.global_step, self.global_step.asnumpy() + 1)
        return loss

    def _set_weights(self, x: np.ndarray) -> None:
        ends = np.cumsum([each.size for each in self.parameters])
        for each, part in zip(self.parameters, np.split(x, ends[:-1])):
            if each.requires_grad:
                transfer.write(each, part.astype(memory.DTYPE_NAMES[each.dtype]))

    def _read(self, result: object) -> tuple[float, np.ndarray]:
        pair = result if isinstance(result, (tuple, list)) else ()
        if len(pair) != 2 or not isinstance(pair[1], (tuple, list)):
            raise TypeError(
                f"closure must return (loss, gradients), as ms.value_and_grad does, got {result!r}"
            )
        loss, gradients = pair
        if isinstance(loss, (tuple, list)) or memory.to_numpy(loss).size != 1:
            raise ValueError(f"the loss must be one number, got {loss!r}")
        if len(gradients) != len(self.parameters):
            raise ValueError(f"expected {len(self.parameters)} gradients, got {len(gradients)}")
        parts = []
        for each, gradient in zip(self.parameters, gradients):
            if gradient is not None and getattr(gradient, "shape", None) != each.shape:
                raise ValueError(
                    f"the gradient of {each.name!r} must have shape {each.shape}, "
                    f"got {getattr(gradient, 'shape', gradient)!r}"
                )
            is_moving = gradient is not None and each.requires_grad
            parts.append(_flat(gradient) if is_moving else np.zeros(each.size))
        return float(_flat(loss)[0]), np.concatenate(parts)

    def state_dict(self, *args: object, **kwargs: object) -> dict[str, ms.Parameter]:
        """A copy of the history, the rate and the count. `ms.save_checkpoint` takes it."""
        if args or kwargs:  # An enclosing Cell is collecting its own.
            return super().state_dict(*args, **kwargs)
        arrays = {name: getattr(self, name).asnumpy() for name in ("global_step", "learning_rate")}
        if self._memory.last:
            # The rows are the pairs, and then the last move with the gradient from before it.
            arrays["lbfgs.history"] = np.array([*self._memory.pairs, self._memory.last])
            ends = np.cumsum([each.size for each in self.parameters], dtype=np.int64)
            for each, end in zip(self.parameters, ends):
                arrays[_START + each.name] = end - each.size
        return {key: memory.parameter_over(np.array(array), key) for key, array in arrays.items()}

    def load_state_dict(
        self, state_dict: Mapping[str, object], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Load `state_dict()`'s result, all or nothing. Returns the missing and surplus keys."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state must be a dict, as state_dict() gives, got {state_dict!r}")
        scalars = {"global_step": self.global_step, "learning_rate": self.learning_rate}
        starts = [_START + each.name for each in self.parameters]
        known = {*scalars, "lbfgs.history", *starts, *(each.name for each in self.parameters)}
        is_named = any(key.startswith(_START) for key in state_dict)  # Format 1 goes by position.
        missing = [
            key for key in (*scalars, *(starts if is_named else ())) if key not in state_dict
        ]
        surplus = [key for key in state_dict if key not in known]
        if strict:
            require_match(missing, surplus, "LBFGS")
        size = sum(each.size for each in self.parameters)
        history = memory.to_numpy(state_dict.get("lbfgs.history", np.zeros((0, 2, size))))
        if history.shape[1:] != (2, size):
            raise StateError(f"'lbfgs.history' must have shape (n, 2, {size}), got {history.shape}")
        numbers = {
            key: memory.to_numpy(state_dict[key])
            for key in (*scalars, *starts)
            if key in state_dict
        }
        for key, number in numbers.items():
            if number.size != 1 or number.dtype.kind not in "fiu" or not 0 <= number < np.inf:
                raise StateError(
                    f"{key!r} must be one number, finite and 0 or more, got {number!r}"
                )
        if is_named:
            runs = [
                (numbers.pop(key, None), each.size) for key, each in zip(starts, self.parameters)
            ]
            whole = [int(start) + np.arange(size) for start, size in runs if start is not None]
            # A history of other parameters says nothing of these.
            is_whole = len(whole) == len(runs)
            history = history.take(np.concatenate(whole), -1) if is_whole else history[:0]

        for key, number in numbers.items():
            transfer.write(scalars[key], number.astype(memory.DTYPE_NAMES[scalars[key].dtype]))
        rows = [(row[0], row[1]) for row in history.astype(np.float64)]
        pairs = tuple(rows[:-1][-self._limits.history_size :])
        self.__dict__["_memory"] = Memory(pairs, rows[-1] if rows else None)
        return missing, surplus

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object, ...], object]:
        arguments = list(self.parameters), 0.0, *dataclasses.astuple(self._limits)
        return type(self), arguments, self.state_dict()

    def __setstate__(self, state: Mapping[str, object]) -> None:
        self.load_state_dict(state)


def _flat(tensor: object) -> np.ndarray:
    return memory.to_numpy(tensor).astype(np.float64).reshape(-1)


def _parameters(params: object) -> list[ms.Parameter]:
    listed = as_list("params", params)
    for each in listed:
        if not isinstance(each, ms.Parameter):
            raise TypeError(f"LBFGS takes Parameters, and no groups, got {type(each).__name__}")
        if each.dtype not in (ms.float32, ms.float64):
            raise TypeError(f"parameter {each.name!r} must be float32 or float64, got {each.dtype}")
        if table_of(each) is not None:
            raise TypeError(f"LBFGS needs whole gradients; use nn.Embedding for {each.name!r}")
        each.init_data()
    refuse_repeats(listed)
    return listed
