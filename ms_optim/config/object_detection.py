"""Schedules and optimizers from the configs of TensorFlow's Object Detection API."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable

from ms_optim.arguments import Params
from ms_optim.cell.optimizer import Optimizer
from ms_optim.config import pipeline, source, tensorflow_forms
from ms_optim.config.blocks import parse
from ms_optim.config.rates import read_rate
from ms_optim.config.variables import Variables
from ms_optim.schedules import Schedule


def learning_rate_from_text(text: str | bytes) -> Schedule:
    """The schedule that the body of a `learning_rate { ... }` message describes.

    Args:
        text: That body, in protobuf's text format.

    Raises:
        ValueError: With the line and the cause, if the text is empty or wrong.

    Examples:
        >>> text = "constant_learning_rate { learning_rate: 0.5 }"
        >>> ms_optim.config.learning_rate_from_text(text)(0)
        0.5
    """
    return read_rate(parse(source.from_text(text), "learning_rate", "LearningRate")).schedule


def learning_rate_from_pipeline(path: str | os.PathLike[str]) -> Schedule:
    """The schedule of the optimizer in a `pipeline.config`.

    Args:
        path: The file.

    Raises:
        ValueError: With the file, the line and the cause, if the file is wrong.

    Examples:
        >>> rate = "learning_rate { constant_learning_rate { learning_rate: 0.5 } }"
        >>> with open("pipeline.config", "w") as file:
        ...     print("train_config { optimizer { adam_optimizer {", rate, "} } }", file=file)
        >>> ms_optim.config.learning_rate_from_pipeline("pipeline.config")(0)
        0.5
    """
    return pipeline.rate_of(pipeline.read_train_config(path)).schedule


def optimizer_from_pipeline(
    path: str | os.PathLike[str],
    params: Params,
    loop: str | None = None,
    *,
    rename: Callable[[str], str] | None = None,
    **options: object,
) -> Optimizer:
    """The RMSProp, Momentum or Adam of a `pipeline.config`, with TensorFlow's update rule.

    It has the file's schedule, moving average, clipping and bias multiplier. Parameters that the
    file freezes are not among its `parameters`, which are the ones to differentiate by. Freezing
    wins over `update_trainable_variables`. The order in a step is bias multiplier, freezing,
    clipping, update, moving average.

    A pattern is tried on a parameter's name, both as it is and with `/` for each `.`; one that
    matches nothing gives a warning. A bias is a name whose last part is `bias`, or that matches
    `.*/biases`.

    Args:
        path: The file.
        params: Parameters, or groups of them.
        loop: Whose reading of the file to follow: `"tf2"` (`model_lib_v2.py`), `"tf1"`
            (`model_lib.py`) or `"legacy"` (`legacy/trainer.py`). By default `"tf2"` if the file
            says `fine_tune_checkpoint_version: V2`, else `"tf1"`.
        rename: Given a parameter's name, the name that the file's patterns know it by.
        **options: Arguments of the optimizer. They override the file's.

    Raises:
        ValueError: With the file, the line and the cause, if the file is wrong.

    Examples:
        >>> rate = "learning_rate { constant_learning_rate { learning_rate: 0.5 } }"
        >>> with open("pipeline.config", "w") as file:
        ...     print("train_config { optimizer { adam_optimizer {", rate, "} } }", file=file)
        >>> params = nn.Dense(2, 1).trainable_params()
        >>> opt = ms_optim.config.optimizer_from_pipeline("pipeline.config", params)
        >>> type(opt).__name__, float(opt.get_lr())
        ('Adam', 0.5)
    """
    training = pipeline.read_training(path, loop)
    for remark in training.ignored:
        warnings.warn(remark, stacklevel=2)
    from_file = {"learning_rate": training.rate.schedule, **training.arguments}
    if "ema" in options and options["ema"] is None:
        from_file = {name: from_file[name] for name in from_file if not name.startswith("ema")}
    arguments = {**from_file, **options}
    variables = Variables(params, rename)
    if arguments.get("bias_multiplier") is not None and "biases" not in options:
        arguments["biases"] = variables.biases()
    return tensorflow_forms.CLASSES[training.optimizer](variables.to_train(training), **arguments)
