"""What a pipeline file says about the update, as one of upstream's training loops reads it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from google.protobuf import text_format

from ms_optim.config import schema, source
from ms_optim.config.blocks import Block, parse
from ms_optim.config.rates import Rate, read_rate
from ms_optim.settings import checks

LOOPS = ("legacy", "tf1", "tf2")
_LONGEST_PATTERN = 100_000  # Compiling alternatives with a common start is quadratic.
_KINDS = {
    "rms_prop_optimizer": "RMSProp",
    "momentum_optimizer": "Momentum",
    "adam_optimizer": "Adam",
}
_READ_ONLY_BY = {
    "bias_grad_multiplier": ("legacy",),
    "freeze_variables": ("legacy", "tf1"),
    "update_trainable_variables": ("tf1",),
}


@dataclass(frozen=True)
class Pattern:
    """One entry of `freeze_variables` or `update_trainable_variables`."""

    entry: Block
    compiled: re.Pattern[str]
    from_start: bool

    def matches(self, name: str) -> bool:
        return (self.compiled.match if self.from_start else self.compiled.search)(name) is not None


@dataclass(frozen=True)
class Training:
    loop: str
    optimizer: str
    rate: Rate
    arguments: dict[str, object]  # Of the optimizer, but for the rate.
    frozen: list[Pattern]
    trained: list[Pattern]  # If there are any, all else is frozen.
    ignored: list[str]  # A remark on each field that only another loop would honour.
    num_steps: int | None


def read_train_config(path: str | os.PathLike[str]) -> Block:
    train_config = parse(source.from_file(path), "the file", "Pipeline").child("train_config")
    if not train_config.message.HasField("optimizer"):
        where = "train_config" if train_config.places else "the file, which has no train_config"
        raise train_config.error(f"there is no optimizer block in {where}; add one")
    return train_config


def rate_of(train_config: Block) -> Rate:
    return read_rate(train_config.child("optimizer").chosen().child("learning_rate"))


def read_training(path: str | os.PathLike[str], loop: str | None) -> Training:
    checks.optional(checks.one_of(*LOOPS))("loop", loop)
    train_config = read_train_config(path)
    if loop is None:
        loop = "tf2" if train_config.message.fine_tune_checkpoint_version == schema.V2 else "tf1"
    optimizer = train_config.child("optimizer")
    return Training(
        loop,
        _KINDS[optimizer.chosen().name],
        rate_of(train_config),
        {
            **_rule_arguments(optimizer.chosen(), loop),
            **_gradient_arguments(train_config, loop),
            **_average_arguments(optimizer, loop),
        },
        _patterns(train_config, "freeze_variables", loop),
        _patterns(train_config, "update_trainable_variables", loop),
        [
            train_config.source.located(
                train_config.line_of(name),
                f"{name} has no effect, since the {loop} loop ignores it; "
                f"the {' or the '.join(loops)} loop honours it",
            )
            for name, loops in _READ_ONLY_BY.items()
            if loop not in loops and getattr(train_config.message, name)
        ],
        _num_steps(train_config),
    )


def _rule_arguments(kind: Block, loop: str) -> dict[str, object]:
    if kind.name == "adam_optimizer":
        return {"beta1": 0.9, "beta2": 0.999, "eps": kind.number("epsilon")}
    arguments: dict[str, object] = {
        "momentum": kind.number("momentum_optimizer_value"),
        "convention": "tf2" if loop == "tf2" else "tf1",
    }
    if kind.name == "rms_prop_optimizer":
        arguments["decay"] = kind.number("decay", checks.FRACTION)
        arguments["epsilon"] = kind.number("epsilon", checks.POSITIVE)
    return arguments


def _gradient_arguments(train_config: Block, loop: str) -> dict[str, object]:
    arguments: dict[str, object] = {}
    if (limit := train_config.number("gradient_clipping_by_norm", checks.FINITE)) > 0:
        arguments["clip_each" if loop == "legacy" else "clip_norm"] = limit
    if loop == "legacy" and (multiplier := train_config.number("bias_grad_multiplier")):
        arguments["bias_multiplier"] = multiplier
    return arguments


def _average_arguments(optimizer: Block, loop: str) -> dict[str, object]:
    if not optimizer.message.use_moving_average:
        return {}
    form = {"ema_warmup": True, "ema_start": "zeros"} if loop == "tf2" else {}
    return {"ema": optimizer.number("moving_average_decay", checks.FRACTION), **form}


def _patterns(train_config: Block, name: str, loop: str) -> list[Pattern]:
    if loop not in _READ_ONLY_BY[name]:
        return []
    return [
        Pattern(entry, _compiled(entry), from_start=loop == "legacy")
        for entry in train_config.repeated(name)
        if entry.message or loop != "legacy"
    ]


def _compiled(entry: Block) -> re.Pattern[str]:
    if "\ufffd" in entry.message:
        raise entry.error(f"{entry.name} {entry.message!r} is garbled; save the file as UTF-8")
    if len(entry.message) > _LONGEST_PATTERN:
        raise entry.error(f"{entry.name} is over {_LONGEST_PATTERN:,} characters; split it in two")
    try:
        return re.compile(entry.message)
    except (re.error, OverflowError, RecursionError) as error:
        raise entry.error(
            f"{entry.name} {entry.message[:200]!r} is no regular expression: {error}"
        ) from None


def _num_steps(train_config: Block) -> int | None:
    """It only frames a plot, so like any field that we ignore it may hold a placeholder."""
    places = train_config.places_of("num_steps")
    try:
        return text_format.ParseInteger(places[-1].token.text) or None if places else None
    except ValueError:
        return None
