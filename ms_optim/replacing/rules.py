"""Our rules as a toolkit's class has them, where no setting gives its results."""

from ms_optim.arguments import Options, Params, Positive, Unpack
from ms_optim.language import Described, Functions, Scope, Settings, X
from ms_optim.optimizers import adam_family
from ms_optim.rules.moments import nesterov_step


class NAdam(adam_family.NAdam):
    """mindcv's. Its `mu` follows `global_step`, which stands still without a schedule.

    It never unscales the gradient, and adds a decay that is `decay_scale` times as large.
    """

    def __init__(self, params: Params, decay_scale: Positive = 1.0, **options: Unpack[Options]):
        super().configure(locals())

    @staticmethod
    def settings_for(settings: Settings, parameter: Described) -> Settings:
        numbers = settings["lr"], settings["weight_decay"]
        return {"is_scheduled": not all(isinstance(each, float) for each in numbers)}

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = g + s.weight_decay * s.decay_scale * p
        return p - nesterov_step(F, g, s, s.global_step + 2 if s.is_scheduled else 1)
