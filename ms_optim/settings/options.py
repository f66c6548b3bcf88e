"""The keywords that every optimizer takes: each one's type, check and default."""

from __future__ import annotations

import math
import os
from collections.abc import Container
from typing import Annotated, TypedDict, get_args, get_type_hints

from ms_optim import devices
from ms_optim.language.rule import Settings
from ms_optim.protocols import Cell
from ms_optim.settings import checks
from ms_optim.settings.checks import Scheduled, flag, integer, one_of, optional
from ms_optim.settings.declaration import Argument
from ms_optim.settings.loss_scale import DynamicLossScale
from ms_optim.settings.qk_clip import clips_in

_PEAK_RATE = checks.Range(0, includes_low=False, fixed=True)
_LIMIT = optional(checks.Range(0, math.inf, includes_low=False, includes_high=True))


def requested_backend(value: object = "auto") -> str:
    """The `backend` argument, checked. `MS_OPTIM_BACKEND` says what "auto" stands for."""
    origin = "backend"
    if value == "auto":
        origin, value = "MS_OPTIM_BACKEND", os.environ.get("MS_OPTIM_BACKEND") or "auto"
    return one_of("auto", "fused", "primitive")(origin, value)


def _loss_scale(name: str, value: object) -> float | DynamicLossScale:
    return value if isinstance(value, DynamicLossScale) else checks.POSITIVE.number(name, value)


LossScale = Annotated[float | DynamicLossScale, _loss_scale, 1.0]


class _Modifiers(TypedDict, total=False):
    """The keywords that change the rule or its state, and that a group can override."""

    maximize: Annotated[bool, flag, False]
    grad_centralization: Annotated[bool, flag, False]
    cautious: Annotated[bool, flag, False]
    cautious_decay: Annotated[bool, flag, False]
    corrected_decay: Annotated[float | None, optional(_PEAK_RATE), None]
    lookahead: Annotated[int | None, optional(integer(at_least=1)), None]
    lookahead_alpha: Annotated[Scheduled, checks.POSITIVE_FRACTION, 0.5]
    swa_start: Annotated[int | None, optional(integer(at_least=0)), None]
    swa_every: Annotated[int, integer(at_least=1), 1]
    ema: Annotated[Scheduled | None, optional(checks.FRACTION), None]
    ema_warmup: Annotated[bool, flag, False]
    ema_start: Annotated[str, one_of("weights", "zeros"), "weights"]
    state_dtype: Annotated[str, one_of("float32", "bfloat16", "int8"), "float32"]


class OptionsButLossScale(_Modifiers, total=False):
    """The keywords of a class that has `loss_scale` among its own arguments."""

    backend: Annotated[str, lambda _, value: requested_backend(value), "auto"]
    clip_norm: Annotated[Scheduled | None, _LIMIT, None]
    clip_value: Annotated[Scheduled | None, _LIMIT, None]
    accumulate: Annotated[int, integer(at_least=1), 1]
    accumulate_dtype: Annotated[str, one_of("float32", "bfloat16"), "float32"]
    skip_nonfinite: Annotated[bool, flag, False]
    skip_spikes: Annotated[bool, flag, False]
    skip_norm: Annotated[Scheduled | None, _LIMIT, None]
    zclip: Annotated[bool, flag, False]
    qk_clip: Annotated[Cell | None, clips_in, None]
    statistics: Annotated[bool, flag, False]
    master_weights: Annotated[bool, flag, True]
    master_bits: Annotated[int, one_of(24, 32), 32]
    compact_checkpoints: Annotated[bool, flag, False]
    offload: Annotated[bool, flag, False]
    seed: Annotated[int, integer(at_least=0), 0]
    shard: Annotated[bool, flag, False]


class Options(OptionsButLossScale, total=False):
    """The keywords that every optimizer takes, for `**options: Unpack[Options]`."""

    loss_scale: LossScale


def _listed(keywords: type) -> dict[str, Argument]:
    hints = get_type_hints(keywords, include_extras=True)
    return {name: Argument(*get_args(hint)[1:]) for name, hint in hints.items()}


MODIFIERS = _listed(_Modifiers)
OPTIONS = {name: each for name, each in _listed(Options).items() if name not in MODIFIERS}
PRESET: dict[str, object] = {}  # What `ms-optim run` passes to each optimizer of a script.
NORM_LIMITS = ("clip_norm", "skip_spikes", "skip_norm", "zclip")
_NEEDS = {
    "lookahead_alpha": ("lookahead", "the number of updates between two meetings"),
    "swa_every": ("swa_start", "the number of updates before averaging starts"),
    "ema_warmup": ("ema", "the average's decay"),
    "ema_start": ("ema", "the average's decay"),
}


def read_options(given: Settings) -> Settings:
    """Check the keywords that apply to the optimizer as a whole."""
    given = {**PRESET, **given}
    options = {
        name: each.check(name, given.get(name, each.default)) for name, each in OPTIONS.items()
    }
    # Each has the norm already, and can do nothing right with one that is not finite.
    has_limit = any(options[name] != OPTIONS[name].default for name in NORM_LIMITS)
    if has_limit or isinstance(options["loss_scale"], DynamicLossScale):
        options["skip_nonfinite"] = True
    if options["accumulate_dtype"] != "float32" and options["accumulate"] == 1:
        raise ValueError("accumulate_dtype needs accumulate, the number of calls for each update")
    if options["master_bits"] != 32 and not options["master_weights"]:
        raise ValueError("master_bits=24 needs master_weights=True; leave one of the two out")
    if options["offload"] and devices.current().is_host:
        raise ValueError("on CPU the state lies on the host already, so leave offload out")
    if given.get("use_offload") is True and not devices.current().is_host:  # The stock Adam's.
        options["offload"] = True
    if options["offload"] and options["backend"] == "primitive":
        raise ValueError("offload runs the fused kernel on the host, so it needs backend='fused'")
    if options["offload"] and options["qk_clip"]:
        raise ValueError("offload=True does not work with qk_clip; keep one")
    for name in ("offload", "compact_checkpoints"):
        if options[name] and options["shard"]:
            raise ValueError(f"{name}=True does not work with shard=True; keep one")
    return options


def validate_modifiers(settings: Settings, given: Container[str]) -> None:
    """Refuse a `given` keyword that cannot take effect without its main one."""
    for name, (main, meaning) in _NEEDS.items():
        if name in given and settings[main] is None and settings[name] != MODIFIERS[name].default:
            raise ValueError(f"{name}={settings[name]!r} needs {main}, {meaning}")
    if settings["ema"] is not None and settings["swa_start"] is not None:
        raise ValueError(
            f"averaged() gives one average, so pass either ema={settings['ema']!r} "
            f"or swa_start={settings['swa_start']!r}"
        )
