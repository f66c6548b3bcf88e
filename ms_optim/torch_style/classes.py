"""Each class is ours of the same rule, with the arguments and defaults of `torch.optim`'s."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from mindspore.experimental import optim as stock

from ms_optim.arguments import Params
from ms_optim.language import Functions, Scope, X, with_settings
from ms_optim.optimizers import adagrad, adam, adam_family, rmsprop, sgd, sign
from ms_optim.settings.declaration import Argument, Declaration
from ms_optim.torch_style.base import TorchStyle

Pair = tuple[float, float]
_BETAS = {"betas": ("beta1", "beta2")}


class SGD(TorchStyle, sgd.SGD, stock.SGD):
    """`ms_optim.SGD` with the arguments, defaults and results of `torch.optim.SGD`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.SGD([w], lr=0.1, momentum=0.9).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.8 -1.6]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: object,
    ) -> None:
        self._configure_as_torch(locals())

    _count_name = None


class Adam(TorchStyle, adam.Adam, stock.Adam):
    """`ms_optim.Adam` with the arguments, defaults and results of `torch.optim.Adam`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.Adam([w], lr=0.1).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.9 -1.9]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: object,
    ) -> None:
        self._configure_as_torch(locals())

    _names: ClassVar = {**_BETAS, "amsgrad": "use_amsgrad"}
    _fixed: ClassVar = {"eps_after_correction": True}
    _state_names: ClassVar = {"m": "exp_avg", "v": "exp_avg_sq", "vhat": "max_exp_avg_sq"}
    _count_name = "state_step"


class AdamW(TorchStyle, adam.AdamW, stock.AdamW):
    """`ms_optim.AdamW` with the arguments, defaults and results of `torch.optim.AdamW`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.AdamW([w], lr=0.1).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.9 -1.9]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: object,
    ) -> None:
        self._configure_as_torch(locals())

    _names = _BETAS
    _count_name = "state_step"


class FusedAdamW(AdamW):
    """`torch_style.AdamW`, under the name that `mindspore.mint.optim` has for a fused one.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.FusedAdamW([w], lr=0.1).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.9 -1.9]
    """


class Adamax(TorchStyle, adam_family.AdaMax, stock.Adamax):
    """`ms_optim.AdaMax` with the arguments, defaults and results of `torch.optim.Adamax`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.Adamax([w], lr=0.1).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.9 -1.9]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: object,
    ) -> None:
        self._configure_as_torch(locals())

    _names = _BETAS
    _fixed: ClassVar = {"eps_in_max": True}
    _state_names: ClassVar = {"m": "exp_avg", "v": "exp_inf"}


class NAdam(TorchStyle, adam_family.NAdam, stock.NAdam):
    """`ms_optim.NAdam` with the arguments, defaults and results of `torch.optim.NAdam`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.NAdam([w], lr=0.1).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.89 -1.89]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: object,
    ) -> None:
        self._configure_as_torch(locals())

    _names = _BETAS


class RAdam(TorchStyle, adam_family.RAdam, stock.RAdam):
    """`ms_optim.RAdam` with the arguments, defaults and results of `torch.optim.RAdam`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.RAdam([w], lr=0.1).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.8 -1.6]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: object,
    ) -> None:
        self._configure_as_torch(locals())

    _names = _BETAS


class ASGD(TorchStyle, sgd.ASGD, stock.ASGD):
    """`ms_optim.ASGD` with the arguments, defaults and results of `torch.optim.ASGD`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.ASGD([w], lr=0.1).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.8 -1.6]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0.0,
        maximize: bool = False,
        **options: object,
    ) -> None:
        self._configure_as_torch(locals())

    _state_names: ClassVar = {"ax": "ax"}


class Adagrad(TorchStyle, adagrad.Adagrad, stock.Adagrad):
    """`ms_optim.Adagrad` with the arguments, defaults and results of `torch.optim.Adagrad`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.Adagrad([w], lr=0.1).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.9 -1.9]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **options: object,
    ) -> None:
        self._configure_as_torch(locals())

    _names: ClassVar = {"initial_accumulator_value": "accum"}
    _fixed: ClassVar = {"eps_in_root": False}


class Adadelta(TorchStyle, adagrad.Adadelta, stock.Adadelta):
    """`ms_optim.Adadelta` with the arguments, defaults and results of `torch.optim.Adadelta`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.Adadelta([w], eps=1e-2).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.69 -1.68]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: object,
    ) -> None:
        self._configure_as_torch(locals())

    _names: ClassVar = {"eps": "epsilon"}
    _count_name = None


class RMSprop(TorchStyle, rmsprop.RMSProp, stock.RMSprop):
    """`ms_optim.RMSProp` with the arguments, defaults and results of `torch.optim.RMSprop`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.RMSprop([w], lr=0.01).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.9 -1.9]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        maximize: bool = False,
        **options: object,
    ) -> None:
        self._configure_as_torch(locals())

    _names: ClassVar = {"alpha": "decay", "eps": "epsilon"}
    _fixed: ClassVar = {"convention": "torch"}
    _state_names: ClassVar = {"mean_square": "mean_square", "mean_grad": "mean_grad"}
    _count_name = None


class Rprop(TorchStyle, sign.Rprop, stock.Rprop):
    """`ms_optim.Rprop` with the arguments, defaults and results of `torch.optim.Rprop`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = ms_optim.torch_style.Rprop([w], lr=0.1).step([2 * w])
        >>> print(w.asnumpy().round(2))
        [ 0.9 -1.9]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        etas: Pair = (0.5, 1.2),
        step_sizes: Pair = (1e-6, 50),
        *,
        maximize: bool = False,
        **options: object,
    ) -> None:
        self._configure_as_torch(locals())

    _names: ClassVar = {"etas": ("shrink", "grow"), "step_sizes": ("least", "most")}

    def _declared(self) -> Declaration:
        """With each pair as two numbers, which can change without a new build."""
        own = super()._declared()

        def rule(F: Functions, p: X, g: X, s: Scope) -> X:
            pairs = {"etas": (s.shrink, s.grow), "step_sizes": (s.least, s.most)}
            return sign.Rprop.rule(F, p, g, with_settings(s, **pairs))

        ranges = zip(("shrink", "grow", "least", "most"), (*sign.ETAS, *sign.STEP_SIZES))
        arguments = {**own.arguments, **{name: Argument(check) for name, check in ranges}}
        return replace(own, arguments=arguments, rule=replace(own.rule, update=rule))
