"""RMSProp, Momentum and Adam, with the further settings that Object Detection's loops need."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from ms_optim.arguments import Params
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Described, Functions, Scope, Settings, State, X, with_settings
from ms_optim.optimizers import adam, rmsprop, sgd
from ms_optim.settings import checks
from ms_optim.settings.declaration import Argument
from ms_optim.settings.groups import as_list

_LEGACY = {
    "clip_each": Argument(checks.optional(checks.POSITIVE), None),
    "bias_multiplier": Argument(checks.optional(checks.NON_NEGATIVE), None),
    "biases": Argument(lambda name, names: tuple(as_list(name, names)), ()),
}


def _with_legacy_gradients(cls: type[Optimizer]) -> type[Optimizer]:
    """The legacy trainer scales a bias's gradient, and then clips each tensor alone."""
    inner = cls._declaration

    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        if s.bias_multiplier is not None:
            g = g * s.bias_multiplier
        if s.clip_each is not None:
            g = g * (s.clip_each / F.maximum(F.norm(g), s.clip_each))
        return inner.rule.update(F, p, g, s)

    def settings_for(settings: Settings, parameter: Described) -> Settings:
        own = inner.settings_for(settings, parameter)
        is_as_given = settings["bias_multiplier"] is None or parameter.name in settings["biases"]
        return own if is_as_given else {**own, "bias_multiplier": 1.0}

    cls._declaration = replace(
        inner,
        arguments={**inner.arguments, **_LEGACY},
        rule=replace(inner.rule, update=rule),
        settings_for=settings_for,
    )
    return cls


@_with_legacy_gradients
class RMSProp(rmsprop.RMSProp):
    """`ms_optim.RMSProp`, as a pipeline file describes it."""


@_with_legacy_gradients
class Momentum(sgd.Momentum):
    """`ms_optim.Momentum`, as a pipeline file describes it. With `convention="tf2"`:

    moments = momentum * moments + lr * g
    w = w - moments
    """

    def __init__(
        self, params: Params, convention: Literal["tf1", "tf2"], **options: object
    ) -> None:
        super().configure(locals())

    # Keras's buffer is in other units, so under another name no checkpoint of the other form loads.
    states = (
        State("moments", when=lambda settings: settings["convention"] == "tf1"),
        State("moments", prefix="velocity.", when=lambda settings: settings["convention"] == "tf2"),
    )

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        if s.convention == "tf2":  # The buffer adds up steps, so a new rate arrives gradually.
            g, s = s.lr * g, with_settings(s, weight_decay=s.lr * s.weight_decay, lr=1.0)
        return sgd.Momentum.rule(F, p, g, s)


@_with_legacy_gradients
class Adam(adam.Adam):
    """`ms_optim.Adam`, whose rule is TensorFlow's, as a pipeline file describes it."""


CLASSES: dict[str, Callable[..., Optimizer]] = {
    each.__name__: each for each in (RMSProp, Momentum, Adam)
}
