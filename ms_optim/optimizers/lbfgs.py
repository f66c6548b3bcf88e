"""LBFGS: the one optimizer that is no rule, since it calls the loss itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim._mindspore import own_parameters
from ms_optim.backends import memory, transfer
from ms_optim.checkpoints.loading import Loading
from ms_optim.checkpoints.saved import StateError, require_match
from ms_optim.engine.ranks import comparing
from ms_optim.engine.ranks.job import Ranks
from ms_optim.engine.ranks.replicas import note_trained, replicas_of, takes_the_mean
from ms_optim.protocols import Parameter, table_behind
from ms_optim.rules.lbfgs import Limits, Memory, minimize
from ms_optim.settings import checks
from ms_optim.settings.groups import as_list, refuse_repeats
from ms_optim.state.varying import VaryingView
from ms_optim.stock import frames, loader

_NUMBER = checks.NON_NEGATIVE
_TASK = "taking a step of LBFGS"
_HISTORY = "lbfgs.history"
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
    It takes no groups, schedules or options. Its checkpoints hold the history, and so grow with it.
    Under data parallelism the closure reduces the gradients, and `step` reduces the loss.

    After a `step`, `opt.iterations` and `opt.evaluations` count its moves and its calls of the
    closure. `opt.stop_reason` names the argument that ended it: `"max_iter"` or `"max_eval"` if
    there is more to do, and `"tolerance_grad"` or `"tolerance_change"` if it has converged.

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
        >>> print(opt.iterations, opt.stop_reason.startswith("tolerance"))
        2 True
    """

    iterations, evaluations = 0, 0
    stop_reason: str | None = None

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
        note_trained(self.parameters)
        self.__dict__.update(_limits=limits, _memory=Memory())
        kept = {key: memory.parameter_over(start, key) for key, start in self._starts().items()}
        kept[_HISTORY] = VaryingView.onto(_HISTORY, self._history, self._take_history)
        own_parameters(self).update(kept)
        self.__dict__["_kept"] = list(kept.values())

    def construct(self, gradients: object) -> None:
        raise TypeError("LBFGS evaluates the loss itself: call step(closure), outside any graph")

    def step(self, closure: Callable[[], tuple[ms.Tensor, Sequence[ms.Tensor | None]]]) -> float:
        """Take up to `max_iter` iterations, and return the loss from before the first.

        `closure()` returns the loss and the gradients at the current weights. If it raises, or a
        point that must be accepted is not finite, the weights and the history are as before.
        """
        if not callable(closure):
            raise TypeError(f"closure must be a function of no arguments, got {closure!r}")

        ranks = replicas_of(self.parameters)
        if ranks.count > 1:
            self._compare_with(ranks)

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            self._set_weights(x)
            loss, gradient = self._read(closure())
            return self._loss_of_all(ranks, loss, gradient) if ranks.count > 1 else loss, gradient

        x = start = np.concatenate([_flat(each) for each in self.parameters])
        rate = float(self.learning_rate.asnumpy())
        try:
            x, self.__dict__["_memory"], progress = minimize(
                objective, start, self._memory, rate, self._limits
            )
        finally:
            self._set_weights(x)
        transfer.write(self.global_step, self.global_step.asnumpy() + 1)
        self.iterations, self.evaluations = progress.iterations, progress.evaluations
        self.stop_reason = progress.stop_reason
        return progress.first_loss

    def _compare_with(self, ranks: Ranks) -> None:
        """Refuse ranks that would make different moves, and so different numbers of calls."""
        for each in self.parameters:
            if each.layerwise_parallel:
                raise ValueError(
                    f"{each.name!r} is one rank's slice (layerwise_parallel), and LBFGS needs all "
                    "weights on every rank"
                )
        numbers = [each.asnumpy().item() for each in (self.learning_rate, self.global_step)]
        forms = [(each.shape, each.requires_grad) for each in self.parameters]
        facts = self._limits, numbers, forms, len(self._memory.pairs)
        complaint = "all ranks must give LBFGS the same parameters, settings and checkpoint"
        ranks.require_same(_TASK, facts, complaint)
        comparing.require_same_weights(ranks, _TASK, self.parameters, comparing.DRIFT)

    def _loss_of_all(self, ranks: Ranks, loss: float, gradient: np.ndarray) -> float:
        """Reduce the loss as the closure has reduced the gradients, unless it has done that too."""
        starts = np.cumsum([each.size for each in self.parameters])[:-1]
        sampled = comparing.samples(list(map(ms.Tensor.from_numpy, np.split(gradient, starts))))
        comparing.require_same_gradients(ranks, _TASK, self.parameters, sampled)
        losses = ranks.gather_objects(_TASK, loss)
        if len(set(losses)) == 1:
            return loss
        return sum(losses) / (ranks.count if takes_the_mean(self.parameters) else 1)

    def explain(self) -> str:
        """Return a line that says how far the last `step` went, and why it stopped."""
        line = f"LBFGS after {self.global_step.asnumpy().item():,} steps"
        if self.stop_reason is None:
            return line
        return (
            f"{line}; the last took {self.iterations:,} iterations and {self.evaluations:,} "
            f"evaluations, and met {self.stop_reason}"
        )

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

    def _starts(self) -> dict[str, np.ndarray]:
        ends = np.cumsum([each.size for each in self.parameters], dtype=np.int64)
        return {_START + p.name: np.array(end - p.size) for p, end in zip(self.parameters, ends)}

    def _history(self) -> np.ndarray:
        """Return the pairs, and then the last move with the gradient from before it, or a 0."""
        pairs, last = self._memory.pairs, self._memory.last
        return np.array([*pairs, last]) if last else np.zeros(1)

    def _checked_history(self, saved: object) -> np.ndarray:
        size, history = sum(each.size for each in self.parameters), memory.to_numpy(saved)
        if history.size == 1:
            return np.zeros((0, 2, size))
        if history.shape[1:] != (2, size):
            raise StateError(f"{_HISTORY!r} must have shape (n, 2, {size}), got {history.shape}")
        return history

    def _take_history(self, history: np.ndarray) -> None:
        rows = [(row[0], row[1]) for row in self._checked_history(history).astype(np.float64)]
        pairs = tuple(rows[:-1][-self._limits.history_size :])
        self.__dict__["_memory"] = Memory(pairs, rows[-1] if rows else None)

    def _listed(self) -> dict[str, ms.Parameter]:
        """Return the Parameters that show the state, by their keys in `state_dict()`."""
        scalars = {"global_step": self.global_step, "learning_rate": self.learning_rate}
        return {**scalars, **dict(zip([*self._starts(), _HISTORY], self._kept))}

    def state_dict(self, *args: object, **kwargs: object) -> dict[str, ms.Parameter]:
        """A copy of the history, the rate and the count. `ms.save_checkpoint` takes it."""
        if args or kwargs:  # An enclosing Cell is collecting its own.
            return super().state_dict(*args, **kwargs)
        listed = self._listed().items()
        return {key: memory.parameter_over(np.array(each.asnumpy()), key) for key, each in listed}

    def load_state_dict(
        self, state_dict: Mapping[str, object], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Load `state_dict()`'s result, all or nothing. Returns the missing and surplus keys."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state must be a dict, as state_dict() gives, got {state_dict!r}")
        loading = self._prepare_loading(state_dict, strict)
        loading.finish()
        return loading.missing, loading.unexpected

    def cells_and_names(
        self, cells: set[nn.Cell] | None = None, name_prefix: str = ""
    ) -> Iterator[tuple[str, nn.Cell]]:
        """List the Cells, with a stand-in for `load_param_into_net`: the history's size varies."""
        load = frames.load_in_progress() if "_kept" in self.__dict__ else None
        for name, cell in super().cells_and_names(cells, name_prefix):
            if cell is self and load is not None:
                names = {key: each.name for key, each in self._listed().items()}
                prepare = partial(self._prepare_part, load.saved, names)
                cell = loader.stand_in(self, self._listed(), load, prepare)
            yield name, cell

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, ms.Tensor],
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """An enclosing Cell's `load_state_dict` calls this. Its keys are paths."""
        paths = {id(each): prefix + key for key, each in own_parameters(self).items()}
        names = {key: paths[id(each)] for key, each in self._listed().items()}
        loading = self._prepare_part(state_dict, names)
        loading.finish()
        missing += [names[key] for key in loading.missing]
        for each in self.parameters:
            if (saved := state_dict.get(paths[id(each)])) is None:
                missing.append(paths[id(each)])
            elif saved.shape == each.shape:
                transfer.write(each, saved.asnumpy())
            else:
                errors.append(f"{paths[id(each)]} must have shape {each.shape}")

    def _prepare_part(
        self, saved: Mapping[str, object], names: Mapping[str, str], _: object = None
    ) -> Loading:
        """Check our part of a larger file. `names` has what the file calls each of our keys."""
        own = {key: saved[name] for key, name in names.items() if name in saved}
        return dataclasses.replace(self._prepare_loading(own, False), used={names[k] for k in own})

    def _prepare_loading(self, state_dict: Mapping[str, object], strict: bool) -> Loading:
        scalars = {"global_step": self.global_step, "learning_rate": self.learning_rate}
        starts = list(self._starts())
        known = {*scalars, _HISTORY, *starts, *(each.name for each in self.parameters)}
        is_named = any(key.startswith(_START) for key in state_dict)  # Format 1 goes by position.
        missing = [
            key for key in (*scalars, *(starts if is_named else ())) if key not in state_dict
        ]
        surplus = [key for key in state_dict if key not in known]
        if strict:
            require_match(missing, surplus, "LBFGS")
        history = self._checked_history(state_dict.get(_HISTORY, 0))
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

        def finish() -> None:
            for key, number in numbers.items():
                transfer.write(scalars[key], number)
            self._take_history(history)

        return Loading(missing, surplus, state_dict.keys() & known, finish)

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
        if not isinstance(each, ms.common.Parameter):
            raise TypeError(f"LBFGS takes Parameters, and no groups, got {type(each).__name__}")
        if each.dtype not in (ms.float32, ms.float64):
            raise TypeError(f"parameter {each.name!r} must be float32 or float64, got {each.dtype}")
        if table_behind(each) is not None:
            raise TypeError(f"LBFGS needs whole gradients; use nn.Embedding for {each.name!r}")
        each.init_data()
    refuse_repeats(listed)
    return listed
