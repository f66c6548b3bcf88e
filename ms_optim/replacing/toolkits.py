"""The toolkits' own optimizers that we replace: each one's arguments and keys, as ours.

To add a version, test it as `tests/st/replacing/test_toolkit_classes.py` does, and take its digest
from `edits.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ms_optim import devices
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language.rule import Settings
from ms_optim.optimizers import adam, sign
from ms_optim.optimizers.drop_in import StockCounter, beta_power
from ms_optim.replacing import rules
from ms_optim.settings import checks
from ms_optim.settings.declaration import Stock


@dataclass(frozen=True)
class Replacement:
    ours: type[Optimizer]
    digest: str  # Of the files that were tested.
    # From its arguments, with its defaults filled in, to ours. `dict` keeps them all.
    arguments: Callable[..., Settings]
    # For each state of ours that it names otherwise: its attribute, and the prefix of its keys.
    names: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    stock: Stock = field(default_factory=Stock)
    ignored_keys: tuple[str, ...] = ("grad_centralization",)  # Of a group.
    steps_in_get_lr: bool = False  # Its `get_lr()` advances a schedule, and nothing else does.
    holds_constant_step: bool = False  # Its results need `global_step` to stay without one.
    unless: Callable[[Settings], str | None] = lambda arguments: None  # Why to leave it.


def _clip(clip: bool, **same: object) -> Settings:
    return {**same, "clip_norm": 5.0 if clip else None}


def _mindcv_nadam(loss_scale: float, schedule_decay: float, **same: object) -> Settings:
    return {**same, "decay_scale": loss_scale, "momentum_decay": schedule_decay}


def _without_fusing(enable_fuse: bool, **same: object) -> Settings:
    return same


def _betas(betas: object, count: int) -> Settings:
    checked = checks.numbers(*[checks.FINITE] * count)("betas", betas)
    return {f"beta{number}": beta for number, beta in enumerate(checked, 1)}


def _mindformers_adamw(betas: object, swap: bool, **same: object) -> Settings:
    return {**same, **_betas(betas, 2), "offload": bool(swap) and devices.current().is_cuda}


def _mindone_came(eps: object, betas: object, **same: object) -> Settings:
    eps1, eps2 = checks.numbers(*[checks.NON_NEGATIVE] * 2)("eps", eps)
    return {**same, **_betas(betas, 3), "eps1": eps1, "eps2": eps2}


def _mindformers_came(eps: object, **rest: object) -> Settings:
    eps1, least_scale, eps2 = checks.numbers(*[checks.NON_NEGATIVE] * 3)("eps", eps)
    unread = ("relative_step", "warmup_init", "compression", "loss_scale")  # By its step.
    same = {name: value for name, value in rest.items() if name not in unread}
    return {**same, "eps1": eps1, "eps2": eps2, "least_scale": least_scale}


def _came_cannot_train(arguments: Settings) -> str | None:
    flags = [name for name in ("relative_step", "warmup_init", "compression") if arguments[name]]
    for name in (*flags, *(n for n in ("learning_rate", "beta1") if arguments[n] is None)):
        return f"it cannot train with {name}={arguments[name]!r}"
    return None if arguments["beta1"] else "it cannot train with beta1=0"


_POWERS = beta_power("beta1", (1,)), beta_power("beta2", (1,))
_DECAYS_ALL = Stock(exempts_norm_layers=False)

REPLACEMENTS = {
    "mindcv.optim.adamw.AdamW": Replacement(
        adam.AdamW,
        "d7b5ee772737e2ba",
        _clip,
        {"m": ("moments1", "adam_m."), "v": ("moments2", "adam_v.")},
        Stock(counters=_POWERS),
        steps_in_get_lr=True,
    ),
    "mindcv.optim.lion.Lion": Replacement(
        sign.Lion,
        "52f0b2f64d765089",
        _clip,
        {"exp_avg": ("moments1", "lion_m.")},
        Stock(counters=_POWERS),
        steps_in_get_lr=True,
    ),
    "mindcv.optim.nadam.NAdam": Replacement(
        rules.NAdam,
        "1d9b27f3e66d5f29",
        _mindcv_nadam,
        {"m": ("moments1", "nadam_m."), "v": ("moments2", "nadam_v.")},
        Stock(counters=_POWERS[1:], adds_decay=True, shared=(("mu_schedule", "mu_product"),)),
        steps_in_get_lr=True,
        holds_constant_step=True,
    ),
    "mindone.trainers.adamw_mint.AdamW": Replacement(
        adam.AdamW, "9a62ccb478a2aa3b", dict, stock=_DECAYS_ALL
    ),
    "mindone.trainers.adamw_bf16.BF16AdamW": Replacement(
        adam.AdamW,
        "333424214ef964c5",
        dict,
        stock=Stock(exempts_norm_layers=False, saves_every_master=True),
    ),
    "mindone.transformers.mindspore_adapter.adamw.AdamWeightDecay": Replacement(
        adam.AdamWeightDecay, "2440cb8ae36fb694", _without_fusing
    ),
    "mindone.trainers.came.CAME": Replacement(
        rules.CAME,
        "f72782ee87f06eb4",
        _mindone_came,
        {
            "m": ("m", "exp_avg."),
            "exp_avg_sq": ("v", "exp_avg_sq."),
            "exp_avg_sq_row": ("v_row", "exp_avg_sq_row."),
            "exp_avg_sq_col": ("v_col", "exp_avg_sq_col."),
            "exp_avg_res_row": ("v_res_row", "exp_avg_res_row."),
            "exp_avg_res_col": ("v_res_col", "exp_avg_res_col."),
        },
        Stock(saves_every_state=True, saves_suffixes=True),
    ),
    "mindformers.core.optim.adamw.AdamW": Replacement(
        adam.AdamW,
        "fe2d29e1425d2906",
        _mindformers_adamw,
        {"m": ("exp_avg", "adam_m."), "v": ("exp_avg_sq", "adam_v.")},
        _DECAYS_ALL,
    ),
    "mindformers.core.optim.came.Came": Replacement(
        rules.Came,
        "4040405ba1029bb2",
        _mindformers_came,
        {
            "exp_avg_sq": ("exp_avg_sq", "exp_avg_sq_"),
            "exp_avg_sq_row": ("exp_avg_sq_row", "exp_avg_sq_row_"),
            "exp_avg_sq_col": ("exp_avg_sq_col", "exp_avg_sq_col_"),
            "exp_avg_res_row": ("exp_avg_insta_row", "exp_avg_insta_row_"),
            "exp_avg_res_col": ("exp_avg_insta_col", "exp_avg_insta_col_"),
        },
        Stock(
            exempts_norm_layers=False,
            counters=(StockCounter("step", "afactor_step", (1,)),),
            saves_every_state=True,
        ),
        ignored_keys=("grad_centralization", "weight_decay"),
        unless=_came_cannot_train,
    ),
}
