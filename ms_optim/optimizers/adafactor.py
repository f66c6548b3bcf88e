"""AdaFactor."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Annotated

from mindspore import nn

from ms_optim.arguments import Beta, NonNegative, Params, Positive, Scheduled, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Described, Functions, Scope, Settings, State, X
from ms_optim.optimizers import drop_in
from ms_optim.rules import stacks
from ms_optim.rules.factored import averaged_sides, clipping_factor, over_root, root_mean_square
from ms_optim.rules.moments import average
from ms_optim.settings import checks
from ms_optim.settings.declaration import NO_SETTING


def _or_one_number(state: State, factored: bool) -> tuple[State, State]:
    """The stock class keeps one unused number in place of what a parameter does not need."""
    state = replace(state, prefix=f"{state.attribute}_")
    unused = replace(state, axis=None, per="tensor", dtype="float32")
    return (
        replace(state, when=lambda settings: settings["factored"] == factored),
        replace(unused, when=lambda settings: settings["factored"] != factored),
    )


class AdaFactor(Optimizer, nn.AdaFactor):
    """Adafactor; a drop-in for `mindspore.nn.AdaFactor`.

        beta2 = 1 - t ** -decay_rate
        v = beta2 * v + (1 - beta2) * (g ** 2 + eps[0])
        rate = min(0.01, 1 / sqrt(t)) * max(eps[1], rms(w))
        u = g / sqrt(v)
        m = beta1 * m + (1 - beta1) * rate * u / max(1, rms(u) / clip_threshold)
        w = w * (1 - rate * weight_decay) - m

    A vector's `v` is `opt.exp_avg_sq`. Anything else keeps only the means of `v` along its last two
    axes, `opt.exp_avg_sq_row` and `opt.exp_avg_sq_col`, and uses `row * col / mean(row)`.

    Shazeer and Stern, "Adafactor: adaptive learning rates with sublinear memory cost" (2018).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: With `relative_step=False`, replaces `min(0.01, 1 / sqrt(t))`. As in the
            stock class, a list or a schedule turns `scale_parameter` off.
        eps: Two numbers, as above.
        clip_threshold: The greatest root mean square of `u`.
        decay_rate: The power in `beta2`.
        beta1: The decay of `m`, which is `opt.exp_avg`. With None or 0 there is no `m`.
        weight_decay: Applies to all parameters, including those of norm layers.
        scale_parameter: Multiply the rate by `max(eps[1], rms(w))`.
        relative_step: Take the rate from `t`.
        warmup_init: Use `1e-6 * t` in place of 0.01.
        compression: Makes `"bfloat16"` the default of `state_dtype`.
        loss_scale: What the gradients are divided by.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.AdaFactor([w], beta1=None)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.85 -1.85]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: Annotated[Scheduled | None, checks.NON_NEGATIVE] = None,
        eps: Annotated[Sequence[float], checks.numbers(*[checks.NON_NEGATIVE] * 2)] = (1e-30, 1e-3),
        clip_threshold: Positive = 1.0,
        decay_rate: Annotated[Scheduled, checks.POSITIVE_FRACTION] = 0.8,
        beta1: Beta | None = 0.9,
        weight_decay: NonNegative = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        compression: Annotated[bool, NO_SETTING] = False,
        loss_scale: drop_in.LossScale = 1.0,
        **options: Unpack[drop_in.Options],
    ) -> None:
        if learning_rate is None:
            if not checks.flag("relative_step", relative_step):
                raise ValueError("relative_step=False needs a learning_rate, got None")
            learning_rate = 0.0
        if checks.flag("compression", compression):
            options.setdefault("state_dtype", "bfloat16")
        if checks.flag("scale_parameter", scale_parameter):
            scale_parameter = isinstance(learning_rate, Real)
        super().configure(locals())

    stock = drop_in.Stock(
        exempts_norm_layers=False,
        counters=(drop_in.StockCounter("step", "afactor_step", (1,)),),
    )
    states = (
        *_or_one_number(State("rows", attribute="exp_avg_sq_row", axis=-1), True),
        *_or_one_number(State("columns", attribute="exp_avg_sq_col", axis=-2), True),
        *_or_one_number(State("v", attribute="exp_avg_sq", compress="nonnegative"), False),
        State("exp_avg", when="has_first_moment"),
    )

    @staticmethod
    def validate(settings: Settings) -> None:
        if settings["relative_step"] and settings["lr"] != 0:
            raise ValueError(
                f"relative_step=True sets the rate itself, got learning_rate={settings['lr']!r}; "
                "pass relative_step=False to use that"
            )
        if settings["warmup_init"] and not settings["relative_step"]:
            raise ValueError("warmup_init=True needs relative_step=True, got relative_step=False")

    @staticmethod
    def settings_for(settings: Settings, parameter: Described) -> Settings:
        has_first_moment = settings["beta1"] not in (None, 0)
        return {"factored": stacks.is_matrix(parameter.shape), "has_first_moment": has_first_moment}

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        lr, g = s.lr, stacks.squarable(F, g)
        if s.relative_step:
            lr = F.minimum(1e-6 * s.t if s.warmup_init else 1e-2, 1 / F.sqrt(s.t))
        if s.scale_parameter:
            lr = lr * F.maximum(s.eps[1], root_mean_square(F, p))
        beta2, square = 1 - s.t**-s.decay_rate, g * g + s.eps[0]
        if s.factored:
            s.rows, s.columns = averaged_sides(F, s.rows, s.columns, square, beta2)
            update = over_root(F, g, s.rows, s.columns)
        else:
            s.v = average(s.v, square, beta2)
            update = g / F.sqrt(s.v)
        update = lr * clipping_factor(F, update, s.clip_threshold) * update
        if s.has_first_moment:
            s.exp_avg = update = average(s.exp_avg, update, s.beta1)
        return p * (1 - lr * s.weight_decay) - update
