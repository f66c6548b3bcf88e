"""Lion and Rprop."""

from typing import Annotated

from mindspore import nn

from ms_optim.arguments import Beta, NonNegative, Options, Params, Range, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Functions, Scope, State, X
from ms_optim.optimizers import drop_in
from ms_optim.rules.moments import average
from ms_optim.settings import checks


def _rising_pair(first: Range, second: Range) -> checks.Check:
    def check(name: str, value: object) -> tuple[float, float]:
        low, high = checks.numbers(first, second)(name, value)
        if low > high:
            raise ValueError(f"{name} must give the lesser number first, got {value!r}")
        return low, high

    return check


ETAS = Range(0, 1, includes_low=False), Range(1, includes_low=False)
STEP_SIZES = checks.NON_NEGATIVE, Range(0, includes_high=True)
_ETAS, _STEP_SIZES = _rising_pair(*ETAS), _rising_pair(*STEP_SIZES)


class Lion(Optimizer):
    """Lion: the sign of a momentum, with half of Adam's state.

        w = w * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Chen et al., "Symbolic discovery of optimization algorithms" (2023).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`. Take a third
            to a tenth of AdamW's, and raise the decay by the same factor.
        beta1: The share of `m` in the step.
        beta2: The decay of `m`, which is `opt.exp_avg`.
        weight_decay: Decoupled; applies to all parameters, including those of norm layers.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.Lion([w], learning_rate=0.05)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.5 -1.5]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-4,
        beta1: Beta = 0.9,
        beta2: Beta = 0.99,
        weight_decay: NonNegative = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    _imports = drop_in.Imports({"lion_m.": "exp_avg"})
    states = (State("exp_avg"),)

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        direction = F.sign(average(s.exp_avg, g, s.beta1))
        s.exp_avg = average(s.exp_avg, g, s.beta2)
        return p * (1 - s.lr * s.weight_decay) - s.lr * direction


class Rprop(Optimizer, nn.Rprop):
    """Resilient backpropagation, for full batches; a drop-in for `mindspore.nn.Rprop`.

        step_size = lr  # at the start
        g = g + weight_decay * w
        factor = etas[1] if g * prev > 0 else etas[0] if g * prev < 0 else 1
        step_size = clip(step_size * factor, step_sizes[0], step_sizes[1])
        prev = 0 if g * prev < 0 else g
        w = w - sign(prev) * step_size

    Riedmiller and Braun, "A direct adaptive method for faster backpropagation learning: the RPROP
    algorithm" (1993). `torch.optim.Rprop` is the same, with a default rate of 0.01.

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: Where `opt.step_size` starts. Only the first update reads it.
        etas: What a step size is multiplied by when the sign flips, and when it holds.
        step_sizes: The least and the greatest step size.
        weight_decay: The L2 penalty. Without groups, names with `beta` or `gamma` are exempt.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.Rprop([w], learning_rate=0.01)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.74 -1.74]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 0.1,
        etas: Annotated[tuple[float, float], _ETAS] = (0.5, 1.2),
        step_sizes: Annotated[tuple[float, float], _STEP_SIZES] = (1e-6, 50.0),
        weight_decay: NonNegative = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    stock = drop_in.Stock(adds_decay=True)
    # Rounding would lose the sign of a small gradient, and the smallest step sizes.
    states = (State("prev", compress="unsafe"), State("step_size", compress="unsafe"))

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = g + s.weight_decay * p
        agreement = g * s.prev
        factor = F.where(agreement > 0, s.etas[1], F.where(agreement < 0, s.etas[0], 1))
        s.step_size = F.clip(F.where(s.t == 1, s.lr, s.step_size) * factor, *s.step_sizes)
        s.prev = F.where(agreement < 0, 0, g)  # It rests for a step after a change of sign.
        return p - F.sign(s.prev) * s.step_size
