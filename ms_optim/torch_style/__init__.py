"""The classes of `mindspore.experimental.optim`: torch's arguments, and mutable `param_groups`.

All have the methods that are listed under `torch_style.AdamW`, and take the keywords of
`ms_optim.Optimizer`.
"""

from ms_optim.torch_style import lr_scheduler
from ms_optim.torch_style.classes import (
    ASGD,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    FusedAdamW,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "FusedAdamW",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "lr_scheduler",
]
