"""Our rules as a toolkit's class has them, where no setting gives its results."""

from dataclasses import replace

from ms_optim.arguments import NonNegative, Options, Params, Positive, Unpack
from ms_optim.language import Described, Functions, Scope, Settings, X, with_settings
from ms_optim.optimizers import adam_family, came
from ms_optim.rules.factored import root_mean_square
from ms_optim.rules.moments import nesterov_step


class NAdam(adam_family.NAdam):
    """mindcv's. Its `mu` follows `global_step`, which stands still without a schedule.

    It never unscales the gradient, and adds a decay that is `decay_scale` times as large.
    """

    def __init__(
        self, params: Params, decay_scale: Positive = 1.0, **options: Unpack[Options]
    ) -> None:
        super().configure(locals())

    @staticmethod
    def settings_for(settings: Settings, parameter: Described) -> Settings:
        numbers = settings["lr"], settings["weight_decay"]
        return {"is_scheduled": not all(isinstance(each, float) for each in numbers)}

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = g + s.weight_decay * s.decay_scale * p
        return p - nesterov_step(F, g, s, s.global_step + 2 if s.is_scheduled else 1)


class CAME(came.CAME):
    """mindone's, which decays the weight after the step."""

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        stepped = came.CAME.rule(F, p, g, with_settings(s, weight_decay=0.0))
        return stepped * (1 - s.lr * s.weight_decay)


class Came(came.CAME):
    """mindformers', which takes `beta2` and the scale of its rate from AdaFactor."""

    def __init__(
        self,
        params: Params,
        decay_rate: NonNegative = 0.8,
        scale_parameter: bool = False,
        least_scale: NonNegative = 1e-3,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        lr = s.lr * F.maximum(s.least_scale, root_mean_square(F, p)) if s.scale_parameter else s.lr
        return came.CAME.rule(F, p, g, with_settings(s, lr=lr, beta2=1 - s.t**-s.decay_rate))


Came._declaration = replace(Came._declaration, name="CAME")  # So that `ms_optim.CAME` resumes it.
