"""Muon and NorMuon."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Annotated, Literal

from ms_optim import devices
from ms_optim.arguments import Beta, NonNegative, Options, Params, Positive, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Described, Functions, Scope, Settings, State, X, with_settings
from ms_optim.optimizers.adam import AdamW
from ms_optim.rules import blocks, coefficients, newton_schulz
from ms_optim.rules.moments import average, moment_states
from ms_optim.rules.stacks import is_matrix, squarable
from ms_optim.settings import checks

_MOST_STEPS = 99  # Each is written out in the graph.
_STEPS, _COUNT = checks.integer(at_least=1, at_most=_MOST_STEPS), checks.integer(at_least=1)
_THREE_NUMBERS = checks.numbers(*[checks.FINITE] * 3)
_UNSPLIT = {"experts": False, "split_rows": 1, "split_columns": 1, "interleaved": False}


def _coefficients(name: str, value: object) -> object:
    if isinstance(value, str):
        return checks.one_of(*coefficients.NAMES)(name, value)
    if not isinstance(value, Sequence) or not value or isinstance(value[0], (Real, str)):
        return _THREE_NUMBERS(name, value)
    steps: list[object] = []
    for position, each in enumerate(value):
        is_repeated = (
            isinstance(each, Sequence) and len(each) == 2 and not isinstance(each[0], Real)
        )
        step, count = each if is_repeated else (each, 1)
        where = f"{name}[{position}]"
        steps += [_THREE_NUMBERS(where, step)] * _STEPS(f"the count of {where}", count)
    _STEPS(f"the number of steps in {name}", len(steps))
    return tuple(steps)


def _sizes(name: str, value: object) -> object:
    if not isinstance(value, Sequence) or isinstance(value, str) or not value:
        return _COUNT(name, value)
    return tuple(_COUNT(f"{name}[{position}]", each) for position, each in enumerate(value))


def _experts(name: str, value: object) -> object:
    return value if isinstance(value, bool) else _COUNT(name, value)


_Coefficients = Annotated[Sequence[float] | Sequence[Sequence[object]] | str, _coefficients]
_Steps = Annotated[int, _STEPS]
_Sizes = Annotated[int | Sequence[int], _sizes]
_Experts = Annotated[bool | int, _experts]
_Adjustment = Literal["original", "match_rms_adamw"]
_Half = Literal["float16", "bfloat16"]


class Muon(Optimizer):
    """Orthogonalized momentum for matrices, as `torch.optim.Muon`, and AdamW for the rest.

        m = momentum * m + (1 - momentum) * g
        x = momentum * m + (1 - momentum) * g if nesterov else m
        x = x / max(norm(x), eps)
        x = a * x + b * (x @ x.T) @ x + c * (x @ x.T) @ (x @ x.T) @ x  # ns_steps times
        w = w * (1 - lr * weight_decay) - lr * s * x

    A parameter of more than two dimensions is the matrix of its first by all the others, for `s`
    too. Vectors and scalars take `AdamW`'s step, at the same rate and decay. Embeddings and output
    layers do better with AdamW as well, and `group_for_muon` finds them.

    A matrix that is split into blocks moves as that many parameters would; a group can set the
    split. The iteration runs in float32 and torch's in bfloat16, so the two agree only up to
    bfloat16's rounding.

    Jordan et al., "Muon: an optimizer for hidden layers in neural networks" (2024); Liu et al.,
    "Muon is scalable for LLM training" (2025).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        weight_decay: Applies to all parameters, including those of norm layers.
        momentum: The decay of `m`, which is `opt.momentum_buffer`.
        nesterov: Look ahead along the momentum.
        ns_coefficients: `(a, b, c)` for all steps; a list with one for each step, or with pairs of
            one and a count; or `"polar_express"`, `"quintic"`, `"deepseek_v4"` or `"cubic"`.
        eps: The least norm that `x` is divided by.
        ns_steps: The number of Newton-Schulz steps: 5, unless a list has another.
        adjust_lr_fn: None or `"original"` for `s = sqrt(max(1, rows / columns))`, which wants a
            rate near 0.02. `"match_rms_adamw"` for `s = 0.2 * sqrt(max(rows, columns))`, with
            which AdamW's rate suits matrices and vectors alike.
        beta1: For AdamW's step: the decay of `opt.exp_avg`.
        beta2: For AdamW's step: the decay of `opt.exp_avg_sq`.
        adamw_eps: For AdamW's step: its `eps`.
        use_muon: With `False`, which is for a group, matrices take AdamW's step too.
        experts: The number of matrices that lie one after another in a parameter of any number of
            dimensions. `True` counts them by the first axis, in parameters of three dimensions.
        split_rows: Cut each matrix into this many runs of rows, or into runs of these sizes.
        split_columns: The same for its columns.
        interleaved: The sizes repeat, and each block takes its share of every repetition. A number
            of blocks then take one row or column each in turn.
        ns_dtype: Off the CPU, iterate in `"float16"` or, on Ascend, `"bfloat16"`.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([[1.0, -2.0], [3.0, 1.0]], "w")
        >>> opt = ms_optim.Muon([w], learning_rate=0.05)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().ravel().round(2))
        [ 0.79 -1.6   2.33  0.79]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        weight_decay: NonNegative = 0.1,
        momentum: Beta = 0.95,
        nesterov: bool = True,
        ns_coefficients: _Coefficients = coefficients.MUONS,
        eps: Positive = 1e-7,
        ns_steps: _Steps | None = None,
        adjust_lr_fn: _Adjustment | None = None,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        adamw_eps: NonNegative = 1e-8,
        *,
        use_muon: bool = True,
        experts: _Experts = False,
        split_rows: _Sizes = 1,
        split_columns: _Sizes = 1,
        interleaved: bool = False,
        ns_dtype: _Half | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = (
        State("momentum_buffer", when="use_muon"),
        *(replace(each, when=lambda given: not given["use_muon"]) for each in moment_states()),
    )

    @staticmethod
    def validate(settings: Settings) -> None:
        coefficients.steps_of(settings["ns_coefficients"], settings["ns_steps"])
        if settings["interleaved"] and settings["split_rows"] == settings["split_columns"] == 1:
            raise ValueError("interleaved=True needs split_rows or split_columns")
        dtype, device = settings["ns_dtype"], devices.current()
        if dtype and (device.is_host or (dtype == "bfloat16" and not device.has_bfloat16_ops)):
            advice = "leave it out" if device.is_host else 'use "float16"'
            raise ValueError(
                f"ns_dtype={dtype!r} needs a fast {dtype} matrix product, which MindSpore lacks on "
                f"{device.name}; {advice}"
            )

    @staticmethod
    def settings_for(settings: Settings, parameter: Described) -> Settings:
        if not (settings["use_muon"] and is_matrix(parameter.shape)):
            return {**_UNSPLIT, "use_muon": False}
        experts = settings["experts"]
        if isinstance(experts, bool):
            experts = blocks.ALONG_THE_FIRST_AXIS if experts and len(parameter.shape) == 3 else 1
        split = experts, settings["split_rows"], settings["split_columns"], settings["interleaved"]
        try:
            blocks.division(parameter.shape, split)
        except ValueError as error:
            raise ValueError(
                f"{parameter.name!r} has the shape {parameter.shape}: {error}"
            ) from None
        return {**_UNSPLIT, "split": split}

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        if not s.use_muon:
            return AdamW.rule(F, p, g, with_settings(s, eps=s.adamw_eps, amsgrad=False))
        x = F.matrix(newton_schulz.orthogonalized, _direction(F, g, s), s.eps, settings=_fixed(s))
        return p * (1 - s.lr * s.weight_decay) - s.lr * x


def _direction(F: Functions, g: X, s: Scope) -> X:
    s.momentum_buffer = m = average(s.momentum_buffer, g, s.momentum)
    return squarable(F, average(m, g, s.momentum) if s.nesterov else m)


def _fixed(s: Scope) -> tuple[coefficients.Steps, blocks.Split, str | None, str | None]:
    return coefficients.steps_of(s.ns_coefficients, s.ns_steps), s.split, s.adjust_lr_fn, s.ns_dtype


class NorMuon(Optimizer):
    """Muon whose rows take steps of like size, by a second moment for each row.

        m = momentum * m + (1 - momentum) * g
        x = momentum * m + (1 - momentum) * g if nesterov else m
        x = x / max(norm(x), eps)
        x = a * x + b * (x @ x.T) @ x + c * (x @ x.T) @ (x @ x.T) @ x  # ns_steps times
        v = row_beta * v + (1 - row_beta) * row_means(x ** 2)
        u = x / (sqrt(v) + row_eps)
        w = w * (1 - lr * weight_decay) - lr * s * u * norm(x) / norm(u)

    The paper scales `u` to a root mean square of 0.2 in place of `s`; with
    `adjust_lr_fn="match_rms_adamw"` it comes near that. Each block of a split matrix has its own
    `v` and its own norms.

    Li et al., "NorMuon: making Muon more efficient and scalable" (2025).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        weight_decay: As in `Muon`.
        momentum: As in `Muon`.
        nesterov: As in `Muon`.
        ns_coefficients: As in `Muon`.
        eps: As in `Muon`.
        ns_steps: As in `Muon`.
        adjust_lr_fn: As in `Muon`.
        beta1: As in `Muon`.
        beta2: As in `Muon`.
        adamw_eps: As in `Muon`.
        row_beta: The decay of `v`, which is `opt.second_moment`.
        row_eps: Added to the root of `v`.
        use_muon: As in `Muon`.
        experts: As in `Muon`.
        split_rows: As in `Muon`.
        split_columns: As in `Muon`.
        interleaved: As in `Muon`.
        ns_dtype: As in `Muon`.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([[1.0, -2.0], [3.0, 1.0]], "w")
        >>> opt = ms_optim.NorMuon([w], learning_rate=0.05)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().ravel().round(1))
        [ 0.7 -1.5  2.4  0.8]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        weight_decay: NonNegative = 0.1,
        momentum: Beta = 0.95,
        nesterov: bool = True,
        ns_coefficients: _Coefficients = coefficients.MUONS,
        eps: Positive = 1e-7,
        ns_steps: _Steps | None = None,
        adjust_lr_fn: _Adjustment | None = None,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        adamw_eps: NonNegative = 1e-8,
        *,
        row_beta: Beta = 0.95,
        row_eps: Positive = 1e-10,
        use_muon: bool = True,
        experts: _Experts = False,
        split_rows: _Sizes = 1,
        split_columns: _Sizes = 1,
        interleaved: bool = False,
        ns_dtype: _Half | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = (*Muon.states, State("second_moment", shape="rows_of_blocks", when="use_muon"))
    validate = staticmethod(Muon.validate)

    @staticmethod
    def settings_for(settings: Settings, parameter: Described) -> Settings:
        own = Muon.settings_for(settings, parameter)
        return (
            {**own, "rows_of_blocks": blocks.RowsOfBlocks(own["split"])} if "split" in own else own
        )

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        if not s.use_muon:
            return Muon.rule(F, p, g, s)
        x, v = _direction(F, g, s), s.second_moment
        values = x, s.eps, v, s.row_beta, 1 - s.row_beta, s.row_eps
        x, s.second_moment = F.matrix(
            newton_schulz.with_even_rows, *values, like=(x, v), settings=_fixed(s)
        )
        return p * (1 - s.lr * s.weight_decay) - s.lr * x
