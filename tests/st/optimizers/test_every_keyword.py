"""A keyword that an optimizer accepts has an effect."""

import inspect

import numpy as np
import pytest

import ms_optim
from ms_optim.settings.checks import range_of
from tests import support
from tests.table import ROWS

SHAPES = ((5, 7), (9,), (2, 3, 4))
SPLITTABLE = ((4, 6), (9,), (4, 3, 4))
STEPS = 12
# These change how a step runs, which other tests show, and are to leave its result alone.
NOT_IN_RESULTS = {"use_locking", "use_lazy", "use_offload"}
NOT_IN_RESULTS |= {"ns_dtype"}  # The CPU refuses it.
# What a keyword needs beside it to matter, and values that cannot be guessed from the default.
NEEDS = {
    **{name: {"weight_decay": 0.1} for name in ("decoupled_weight_decay", "no_prox")},
    **{name: {"eps": 0.1} for name in ("eps_in_max", "eps_in_root")},
    "exclude_from_weight_decay": {"weight_decay": 0.1, "exclude_from_weight_decay": ["layer0"]},
    "adjust_lr_fn": {"adjust_lr_fn": "match_rms_adamw"},
    "ns_coefficients": {"ns_coefficients": "polar_express"},
    "ns_steps": {"ns_steps": 2},
    "split_rows": {"split_rows": (1, 3)},
    "split_columns": {"split_columns": 2},
    "interleaved": {"split_columns": 2},
    "convention": {"convention": "torch"},
    "etas": {"etas": (0.3, 1.5)},
    "step_sizes": {"step_sizes": (0.02, 0.03)},
    "graft": {"graft": "sgd"},
    "growth_rate": {"growth_rate": 1.0},
    "weight_lr_power": {"warmup_steps": 5},
    "warmup_steps": {"warmup_steps": 5},
    "relative_step": {"relative_step": False, "learning_rate": 0.1},
    "warmup_init": {"relative_step": True, "learning_rate": None},
    "ASGD t0": {"t0": 100},
    "safeguard_warmup": {"learning_rate": 0.5},
    "AdaFactor eps": {"eps": (0.1, 0.1)},
    **{f"{name} eps": {"eps": 100.0} for name in ("Muon", "NorMuon")},
}


def other_value(argument, usual):
    if isinstance(usual, bool):
        return not usual
    if isinstance(usual, int):
        return 1 if usual != 1 else 2
    bounds = range_of(argument.check)
    if bounds is not None:
        return next(
            each for each in (0.37, 0.61, -0.37, 3.0) if each != usual and bounds._holds(each)
        )
    pytest.fail(f"give a value in NEEDS; the usual one is {usual!r}")


def keywords():
    for row in ROWS:
        if row.name in ms_optim.names() and not row.make:
            cls = getattr(ms_optim, row.name)
            for name in (
                cls._declaration.arguments.keys()
                & inspect.signature(cls.__init__).parameters.keys()
            ):
                if name not in NOT_IN_RESULTS:
                    yield row.name, name


def weights(cls, settings):
    """Return the weights and any average. The gradients drift one way, as Prodigy needs."""
    shapes = SPLITTABLE if "Muon" in cls.__name__ else SHAPES
    optimizer = cls(support.parameters(shapes), **settings)
    for step in range(STEPS):
        optimizer([support.tensor(each + 1) for each in support.gradient_arrays(step, shapes)])
    found = support.values([*optimizer.parameters, *getattr(optimizer, "ax", ())])
    return np.concatenate([each.ravel() for each in found])


@pytest.mark.some(12)
@pytest.mark.parametrize(("title", "name"), sorted(keywords()))
def test_a_keyword_changes_the_weights(title, name):
    [row] = [each for each in ROWS if each.name == title]
    cls, needs = getattr(ms_optim, title), dict(NEEDS.get(f"{title} {name}", NEEDS.get(name, {})))
    argument = cls._declaration.arguments[name]
    value = (
        needs.pop(name)
        if name in needs
        else other_value(argument, row.settings.get(name, argument.default))
    )
    settings = {**row.settings, **needs}
    usual = {} if name == "relative_step" else settings  # It takes the rate's place.
    assert not np.array_equal(weights(cls, usual), weights(cls, {**settings, name: value}))
