"""Adam, AdamW and AdamWeightDecay."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ms_optim.engine import readout
from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, stock_decay_filter
from ms_optim.engine.state.entries import Derived
from ms_optim.language.rule import Rule, State
from ms_optim.rules import adam

ADAM_CHECKS = {
    "beta1": checks.BETA,
    "beta2": checks.BETA,
    "eps": checks.NON_NEGATIVE,
    "weight_decay": checks.NON_NEGATIVE,
}


def moment_states(
    attributes: tuple[str, str], prefixes: tuple[str, str] | None = None
) -> tuple[State, State]:
    """`m` and `v`, under the names that users and checkpoints know them by."""
    first, second = prefixes or attributes
    return (
        State("m", attribute=attributes[0], prefix=f"{first}."),
        State("v", attribute=attributes[1], prefix=f"{second}.", compress="nonnegative"),
    )


ADAMW_MOMENTS = moment_states(("exp_avg", "exp_avg_sq"))


def beta_powers(
    optimizer: Optimizer, betas: tuple[str, ...], shape: tuple[int, ...]
) -> list[Derived]:
    """`beta1_power` and its like, which the stock classes need to resume from our checkpoints."""
    own = [
        index
        for index, each in enumerate(optimizer._plan.parameters)
        if each.group.recipe is optimizer._recipe
    ]

    def power(name: str) -> float:
        beta = readout.current_setting(optimizer._plan, optimizer._now(), own[0], name)
        return beta ** int(optimizer.global_step.asnumpy()[0])

    return [
        Derived(f"{name}_power", f"{name}_power", shape, "float32", partial(power, name))
        for name in (betas if own else ())
    ]


def _with_optional_peak(
    function: Callable[..., Any], moments: tuple[str, str], flag: str, peak: str
) -> Callable[..., Rule]:
    plain = Rule(function, moment_states(moments))
    # A maximum would ratchet up on every upward rounding.
    amsgrad = Rule(
        function,
        (*plain.states, State("vhat", attribute=peak, prefix=f"{peak}.", compress="unsafe")),
    )
    return lambda settings, _: amsgrad if settings[flag] else plain


def _only_false(reason: str) -> checks.Check:
    def check(name: str, value: Any) -> bool:
        if checks.flag(name, value):
            raise ValueError(f"{name}=True is not supported: {reason}")
        return False

    return check


NO_LOCKING = _only_false("a step takes no lock; call it from one thread at a time")


class Adam(Optimizer):
    """Adam; a drop-in for `mindspore.nn.Adam`.

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w = w - lr * sqrt(1 - beta2 ** t) / (1 - beta1 ** t) * m / (sqrt(v) + eps)

    Kingma and Ba, "Adam: a method for stochastic optimization" (2015).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        beta1: The decay of `m`, which is `opt.moment1`.
        beta2: The decay of `v`, which is `opt.moment2`.
        eps: Added to the root of the uncorrected `v`.
        use_locking: Must be False.
        use_nesterov: Step along `beta1 * m + (1 - beta1) * g`.
        weight_decay: The L2 penalty. With a flat list, not for names with `beta` or `gamma`.
        loss_scale: What the gradients are divided by.
        use_amsgrad: Divide by the greatest `v` so far, `opt.vhat` (Reddi et al., 2018).
        use_lazy: Must be False; `ms_optim.sparse` updates rows.
        use_offload: Must be False.
        eps_after_correction: Add `eps` to the root of the corrected `v`, as torch does.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, and leave `g` alone.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        _with_optional_peak(adam.adam, ("moment1", "moment2"), "use_amsgrad", "vhat"),
        {
            **ADAM_CHECKS,
            "use_nesterov": checks.flag,
            "use_amsgrad": checks.flag,
            "eps_after_correction": checks.flag,
            "decoupled_weight_decay": checks.flag,
            "use_locking": NO_LOCKING,
            "use_lazy": _only_false("use ms_optim.sparse for row updates"),
            "use_offload": _only_false("state_dtype and shard save device memory instead"),
        },
        per_parameter=stock_decay_filter,
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        eps: Any = 1e-8,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: Any = 0.0,
        loss_scale: Any = 1.0,
        use_amsgrad: bool = False,
        *,
        use_lazy: bool = False,
        use_offload: bool = False,
        eps_after_correction: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            use_locking=use_locking,
            use_nesterov=use_nesterov,
            weight_decay=weight_decay,
            loss_scale=loss_scale,
            use_amsgrad=use_amsgrad,
            use_lazy=use_lazy,
            use_offload=use_offload,
            eps_after_correction=eps_after_correction,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _derived_state(self) -> list[Derived]:
        return beta_powers(self, ("beta1", "beta2"), shape=())


class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w = w * (1 - lr * weight_decay)
        w = w - lr * m / (1 - beta1 ** t) / (sqrt(v / (1 - beta2 ** t)) + eps)

    Loshchilov and Hutter, "Decoupled weight decay regularization" (2019).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of the corrected `v`.
        weight_decay: Applies to every parameter that a group does not exempt.
        amsgrad: Divide by the greatest `v` so far, `opt.max_exp_avg_sq` (Reddi et al., 2018).
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        _with_optional_peak(adam.adamw, ("exp_avg", "exp_avg_sq"), "amsgrad", "max_exp_avg_sq"),
        {**ADAM_CHECKS, "amsgrad": checks.flag},
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        eps: Any = 1e-8,
        weight_decay: Any = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
        )


class AdamWeightDecay(Optimizer):
    """BERT's Adam, which has no bias correction; a drop-in for `mindspore.nn.AdamWeightDecay`.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w = w - lr * (m / (sqrt(v) + eps) + weight_decay * w)

    Devlin et al., "BERT: pre-training of deep bidirectional transformers for language
    understanding" (2019).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        beta1: The decay of `m`, which is `opt.moments1`.
        beta2: The decay of `v`, which is `opt.moments2`.
        eps: Added to the root of `v`.
        weight_decay: Decoupled. With a flat list, not for names with `beta` or `gamma`.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(adam.adam_weight_decay, moment_states(("moments1", "moments2"), ("adam_m", "adam_v"))),
        ADAM_CHECKS,
        per_parameter=stock_decay_filter,
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        eps: Any = 1e-6,
        weight_decay: Any = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            weight_decay=weight_decay,
        )
