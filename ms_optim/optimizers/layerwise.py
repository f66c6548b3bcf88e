"""Lamb and LARS, the optimizers for large batches."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Annotated

from mindspore import nn

from ms_optim._mindspore import set_lars_of_boost
from ms_optim.arguments import Beta, NonNegative, Options, Params, Positive, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.checkpoints.saved import OPTIMIZER_KEY
from ms_optim.language import Described, Functions, Scope, Settings, X, with_settings
from ms_optim.optimizers import drop_in
from ms_optim.protocols import Parameter
from ms_optim.rules.moments import average, corrected_direction, moment_states
from ms_optim.settings import checks
from ms_optim.settings.declaration import Declaration, arguments_of

STOCK_LARS = nn.LARS  # `install()` replaces that name.


class Lamb(Optimizer, nn.Lamb):
    """LAMB as NVIDIA's BERT recipe has it, with the arguments and state of `mindspore.nn.Lamb`.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        u = 1 / (1 - beta1 ** t) * m / (sqrt(v / (1 - beta2 ** t)) + eps) + weight_decay * w
        trust = norm(w) / norm(u)  # 1 if either norm is 0
        w = w - lr * trust * u

    You et al., "Large batch optimization for deep learning: training BERT in 76 minutes" (2020).
    The recipe also clips the gradients first: pass `clip_norm=1.0`. For the results of the stock
    class, pass `max_trust_ratio=10, eps_in_norm_root=True`.

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.moments1`.
        beta2: The decay of `v`, which is `opt.moments2`.
        eps: Added to the root of the corrected `v`.
        weight_decay: Part of `u`, and so scaled by the ratio.
        exclude_from_weight_decay: Regular expressions, searched for in each name. A match is not
            decayed, but keeps its ratio. If None, and without groups, `beta` and `gamma`.
        max_trust_ratio: The greatest `|w| / |u|`, or None for no limit.
        eps_in_norm_root: In `|u|`, though not in the step, add `eps` under the root.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.Lamb([w], learning_rate=0.1, clip_norm=1.0)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [-0.03 -0.9 ]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        eps: NonNegative = 1e-6,
        weight_decay: NonNegative = 0.0,
        exclude_from_weight_decay: Annotated[Iterable[str], checks.patterns] | None = None,
        *,
        max_trust_ratio: Positive | None = None,
        eps_in_norm_root: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    stock = drop_in.Stock()
    states = moment_states(("moments1", "moments2"), ("lamb_m", "lamb_v"))

    @staticmethod
    def settings_for(settings: Settings, parameter: Described) -> Settings:
        if (excluded := settings["exclude_from_weight_decay"]) is None:
            return {}
        is_excluded = any(re.search(pattern, parameter.name) for pattern in excluded)
        return {"weight_decay": 0.0 if is_excluded else settings["weight_decay"]}

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        s.m, s.v = average(s.m, g, s.beta1), average(s.v, g * g, s.beta2)
        update = measured = corrected_direction(F, s.m, s.v, s) + s.weight_decay * p
        if s.eps_in_norm_root:
            root = F.sqrt(1 / (1 - s.beta2**s.t) * s.v + s.eps)
            measured = 1 / (1 - s.beta1**s.t) * s.m / root + s.weight_decay * p
        weight_norm, update_norm = F.norm(p), F.norm(measured)
        trust = F.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1)
        if s.max_trust_ratio is not None:
            trust = F.minimum(trust, s.max_trust_ratio)
        return p - s.lr * trust * update


def _is_neither_bias_nor_layer_norm(parameter: Parameter) -> bool:
    return "LayerNorm" not in parameter.name and "bias" not in parameter.name


def _scaled_by_layer(inner: Declaration, applies_to: Callable[..., bool]) -> Declaration:
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        if not s.is_scaled_by_layer:
            return inner.rule.update(F, p, g, s)
        weight_norm, gradient_norm = F.norm(p), F.norm(g)
        ratio = (
            s.coefficient * weight_norm / (gradient_norm + s.weight_decay * weight_norm + s.epsilon)
        )
        if s.use_clip:
            ratio = F.where(ratio < s.lr, ratio / s.lr, 1)
        trust = F.where((weight_norm > 0) & (gradient_norm > 0), ratio, 1)
        g = trust * (g + s.weight_decay * p)
        return inner.rule.update(F, p, g, with_settings(s, weight_decay=0.0))

    def settings_for(settings: Settings, parameter: Described) -> Settings:
        applies = bool(applies_to(parameter))
        own = {**inner.settings_for(settings, parameter), "is_scaled_by_layer": applies}
        return own if applies else {**own, "weight_decay": 0.0}

    return replace(
        inner,
        arguments={
            **inner.arguments,
            **arguments_of(LARS.__init__, {"self", "optimizer", "lars_filter"}),
        },
        rule=replace(inner.rule, update=rule),
        stock=replace(inner.stock, derived=(), counters=(), adds_decay=False),
        settings_for=settings_for,
    )


def _as_built(optimizer: Optimizer) -> tuple[list[object], Settings]:
    """`params` and keyword arguments that would build it again."""
    request = optimizer._engine.request
    arguments = {
        name: request.defaults.get(name, value) for name, value in optimizer.init_args.items()
    }
    arguments["learning_rate"] = request.defaults["lr"]
    if not optimizer.is_group:
        return list(optimizer.parameters), arguments
    groups = [
        {
            "params": group.parameters,
            "name": group.name,
            "rule": group.rule_class,
            **{name: group.settings[name] for name in group.own},
        }
        for group in request.groups
    ]
    return [*groups, {"order_params": optimizer.parameters}], arguments


class LARS(Optimizer, nn.LARS):
    """Layer-wise rate scaling around another optimizer, with the arguments of `mindspore.nn.LARS`.

        divisor = norm(g) + weight_decay * norm(w) + epsilon
        trust = coefficient * norm(w) / divisor  # 1 if either norm is 0
        g = trust * (g + weight_decay * w)

    `optimizer`'s rule then takes this gradient, with no decay of its own.
    You et al., "Large batch training of convolutional networks" (2017).

    Args:
        optimizer: One of this library's, usually `Momentum`; not `RMSProp` or `Adadelta`. LARS
            takes over its parameters, settings, options and a copy of its state; step and save
            LARS, not `optimizer`.
        epsilon: Keeps the ratio finite.
        coefficient: The trust coefficient.
        use_clip: Use `min(trust / lr, 1)`, so that `lr` is the greatest rate.
        lars_filter: Given a parameter, whether to scale it. The others get no ratio and no decay.
        **options: The keywords of `ms_optim.Optimizer`; these override `optimizer`'s.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.LARS(ms_optim.Momentum([w], 1.0, 0.9), coefficient=0.01)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.62 -1.24]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        epsilon: NonNegative = 1e-5,
        coefficient: Positive = 1e-3,
        use_clip: bool = False,
        lars_filter: Callable[[Parameter], bool] = _is_neither_bias_nor_layer_norm,
        **options: object,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, LARS):
            raise TypeError(
                "optimizer must be another of ms_optim's, such as ms_optim.Momentum, "
                f"got {type(optimizer).__module__}.{type(optimizer).__name__}"
            )
        inner = optimizer._engine.request.declaration
        if "weight_decay" not in inner.arguments or {"epsilon", "coefficient"} & set(
            inner.arguments
        ):
            raise TypeError(
                f"LARS cannot wrap {type(optimizer).__name__}: it needs an optimizer "
                "with weight_decay, and with no epsilon or coefficient of its own, such as Momentum"
            )
        if not callable(lars_filter):
            raise TypeError(f"lars_filter must be a function of a parameter, got {lars_filter!r}")
        self.__dict__.update(_inner=optimizer, _filter=lars_filter)
        params, arguments = _as_built(optimizer)
        super().configure({**locals(), "options": {**arguments, **options}})
        self.__dict__["init_args"] = {
            "epsilon": epsilon,
            "coefficient": coefficient,
            "use_clip": use_clip,
            "lars_filter": lars_filter,
            **options,
        }
        state = optimizer.state_dict()
        del state[OPTIMIZER_KEY]
        self.load_state_dict(state, strict=False)

    def _declared(self) -> Declaration:
        inner = self._inner._engine.request.declaration
        return replace(_scaled_by_layer(inner, self._filter), name=type(self).__name__)

    @property
    def lars_flag(self) -> tuple[bool, ...]:
        """For each parameter, whether it is scaled."""
        return tuple(each["is_scaled_by_layer"] for each in self._engine.request.settings_of_each)

    @property
    def opt(self) -> Optimizer:
        """The optimizer that it was given. MindSpore's `boost` reads it, to build both again."""
        set_lars_of_boost(_EitherLARS)
        return self._inner


class _EitherLARS(metaclass=drop_in.StandsIn):
    """Ours around one of ours, since the stock class has no kernel on CPU or GPU."""

    _replaces = STOCK_LARS

    def __new__(cls, optimizer: nn.Optimizer, **arguments: object) -> nn.Optimizer:
        lars: Callable[..., nn.Optimizer] = LARS if isinstance(optimizer, Optimizer) else STOCK_LARS
        return lars(optimizer, **arguments)
