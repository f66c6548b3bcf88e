"""CAME."""

from ms_optim.arguments import Beta, NonNegative, Options, Params, Positive, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Described, Functions, Scope, Settings, State, X
from ms_optim.optimizers.drop_in import Imports
from ms_optim.rules.factored import averaged_sides, clipping_factor, over_root
from ms_optim.rules.moments import average
from ms_optim.rules.stacks import is_matrix, squarable


class CAME(Optimizer):
    """CAME: Adafactor's steps, shortened where they stray from their own average.

        v = beta2 * v + (1 - beta2) * (g ** 2 + eps1)
        u = g / sqrt(v)
        u = u / max(1, rms(u) / clip_threshold)
        m = beta1 * m + (1 - beta1) * u
        w = w * (1 - lr * weight_decay) - lr * m

    That is a vector's step, and its `v` is `opt.exp_avg_sq`. Anything else keeps only the means of
    `v` along its last two axes, `opt.exp_avg_sq_row` and `opt.exp_avg_sq_col`, and uses
    `row * col / mean(row)`. It keeps an average `r` of `(u - m) ** 2 + eps2` in the same way, as
    `opt.exp_avg_res_row` and `opt.exp_avg_res_col`, and steps by `m / sqrt(r)`. So a matrix has
    half of Adam's state. A 1 by 1 convolution has more, since each of its weights is a matrix.

    Luo et al., "CAME: confidence-guided adaptive memory efficient optimization" (2023).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`.
        beta3: The decay of `r`.
        eps1: Added to the squared gradient.
        eps2: Added to the squared distance of `u` from `m`.
        clip_threshold: The greatest root mean square of `u`.
        weight_decay: Decoupled; applies to all parameters, including those of norm layers.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.CAME([w], learning_rate=0.05)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.79 -1.79]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 2e-4,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        beta3: Beta = 0.9999,
        eps1: NonNegative = 1e-30,
        eps2: NonNegative = 1e-16,
        clip_threshold: Positive = 1.0,
        weight_decay: NonNegative = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    _imports = Imports(
        prefixes={  # mindformers'.
            "exp_avg_sq_": "exp_avg_sq",
            "exp_avg_sq_row_": "exp_avg_sq_row",
            "exp_avg_sq_col_": "exp_avg_sq_col",
            "exp_avg_insta_row_": "exp_avg_res_row",
            "exp_avg_insta_col_": "exp_avg_res_col",
        },
        suffixes={  # mindone's.
            "_m": "exp_avg.",
            "_v": "exp_avg_sq.",
            "_v_row": "exp_avg_sq_row.",
            "_v_col": "exp_avg_sq_col.",
            "_v_res_row": "exp_avg_res_row.",
            "_v_res_col": "exp_avg_res_col.",
        },
    )
    states = (
        State("m", attribute="exp_avg", prefix="exp_avg."),
        State("exp_avg_sq", compress="nonnegative", when=lambda settings: not settings["factored"]),
        State("exp_avg_sq_row", axis=-1, when="factored"),
        State("exp_avg_sq_col", axis=-2, when="factored"),
        State("exp_avg_res_row", axis=-1, when="factored"),
        State("exp_avg_res_col", axis=-2, when="factored"),
    )

    @staticmethod
    def settings_for(settings: Settings, parameter: Described) -> Settings:
        return {"factored": is_matrix(parameter.shape)}

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = squarable(F, g)
        square = g * g + s.eps1
        if s.factored:
            sides = averaged_sides(F, s.exp_avg_sq_row, s.exp_avg_sq_col, square, s.beta2)
            s.exp_avg_sq_row, s.exp_avg_sq_col = sides
            u = over_root(F, g, *sides)
        else:
            s.exp_avg_sq = average(s.exp_avg_sq, square, s.beta2)
            u = F.where(g == 0, 0, g / F.sqrt(s.exp_avg_sq))
        u = clipping_factor(F, u, s.clip_threshold) * u
        s.m = direction = average(s.m, u, s.beta1)
        if s.factored:
            strays = (u - s.m) ** 2 + s.eps2
            sides = averaged_sides(F, s.exp_avg_res_row, s.exp_avg_res_col, strays, s.beta3)
            s.exp_avg_res_row, s.exp_avg_res_col = sides
            direction = over_root(F, s.m, *sides)
        return p * (1 - s.lr * s.weight_decay) - s.lr * direction
