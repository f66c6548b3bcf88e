"""RMSProp."""

from dataclasses import replace
from typing import Annotated

from mindspore import nn

from ms_optim.arguments import Fraction, NonNegative, Params, Positive, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Described, Functions, Scope, Settings, State, X
from ms_optim.optimizers import drop_in
from ms_optim.rules.moments import average
from ms_optim.settings import checks

_FIRST_MEAN_SQUARE = {"mindspore": 1.0, "torch": 0.0, "tf1": 1.0, "tf2": 0.0}
_MEAN_SQUARE = State("mean_square", init="first_mean_square", attribute="ms")


class RMSProp(Optimizer, nn.RMSProp):
    """RMSProp; a drop-in for `mindspore.nn.RMSProp`, that also has other libraries' forms.

        ms = 1  # at the start
        g = g + weight_decay * w
        ms = decay * ms + (1 - decay) * g ** 2
        mg = decay * mg + (1 - decay) * g if centered else 0
        moment = momentum * moment + lr * g / sqrt(ms - mg ** 2 + epsilon)
        w = w - moment

    `convention` chooses where `ms` starts, and where `epsilon` and the rate enter:

    - `"mindspore"` and `"tf1"` are as above.
    - `"tf2"` starts `ms` at 0. With `momentum=0`, it adds `epsilon` after the root.
    - `"torch"` starts `ms` at 0, and adds `epsilon` after the root. It keeps `moment` without the
      rate, and subtracts `lr * moment`.

    With `centered`, a variance that rounding takes below 0 counts as 0, and `state_dtype` must be
    float32.

    Tieleman and Hinton, "Neural networks for machine learning", lecture 6.5 (2012). Graves,
    "Generating sequences with recurrent neural networks" (2013), for the centered form.

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        decay: The decay of `ms` and `mg`; torch's `alpha` and Keras's `rho`.
        momentum: The decay of `moment`.
        epsilon: Keeps the divisor from zero.
        use_locking: Let one thread at a time call the optimizer.
        centered: Divide by the gradient's standard deviation.
        loss_scale: What the gradients are divided by.
        weight_decay: The L2 penalty. Without groups, names with `beta` or `gamma` are exempt.
        convention: Whose form to follow. The defaults of the other arguments stay MindSpore's.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.RMSProp([w], learning_rate=0.05)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.44 -1.27]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 0.1,
        decay: Fraction = 0.9,
        momentum: NonNegative = 0.0,
        epsilon: Positive = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        loss_scale: drop_in.LossScale = 1.0,
        weight_decay: NonNegative = 0.0,
        *,
        convention: Annotated[str, checks.one_of(*_FIRST_MEAN_SQUARE)] = "mindspore",
        **options: Unpack[drop_in.Options],
    ) -> None:
        super().configure(locals())

    _imports = drop_in.Imports(
        {"square_avg.": "mean_square", "momentum_buffer.": "moment", "grad_avg.": "mean_grad"},
        when=lambda settings: settings["convention"] == "torch",
    )
    stock = drop_in.Stock(adds_decay=True)
    states = (
        replace(
            _MEAN_SQUARE, compress="nonnegative", when=lambda settings: not settings["centered"]
        ),
        # A variance is a small difference of the two means, which rounding would swamp.
        replace(_MEAN_SQUARE, compress="unsafe", when="centered"),
        State("moment"),
        State("mean_grad", attribute="mg", compress="unsafe", when="centered"),
    )

    @staticmethod
    def settings_for(settings: Settings, parameter: Described) -> Settings:
        return {"first_mean_square": _FIRST_MEAN_SQUARE[settings["convention"]]}

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = g + s.weight_decay * p
        s.mean_square = spread = average(s.mean_square, g * g, s.decay)
        if s.centered:
            s.mean_grad = average(s.mean_grad, g, s.decay)
            # Rounding can take the variance of a steady gradient below zero.
            spread = F.maximum(spread - s.mean_grad**2, 0)
        inside, outside = F.sqrt(spread + s.epsilon), F.sqrt(spread) + s.epsilon
        if s.convention == "torch":
            s.moment = s.momentum * s.moment + g / outside
            return p - s.lr * s.moment
        root = F.where(s.momentum > 0, inside, outside) if s.convention == "tf2" else inside
        s.moment = s.momentum * s.moment + s.lr * g / root
        return p - s.moment
