"""MindSpore's schedulers, with torch's results and `state_dict()`.

Their arguments are those of `mindspore.experimental.optim.lr_scheduler`, and all have the methods
of `LRScheduler`.
"""

from ms_optim.torch_style.schedulers.base import LRScheduler
from ms_optim.torch_style.schedulers.curves import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from ms_optim.torch_style.schedulers.functions import LambdaLR, MultiplicativeLR
from ms_optim.torch_style.schedulers.periodic import CosineAnnealingWarmRestarts, CyclicLR
from ms_optim.torch_style.schedulers.plateau import ReduceLROnPlateau
from ms_optim.torch_style.schedulers.sequential import SequentialLR

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
