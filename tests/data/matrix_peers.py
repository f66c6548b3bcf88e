"""Writes matrix_peers.npz: the weights that other libraries' methods reach.

pip install --no-deps --ignore-requires-python pytorch-optimizer==4.1.1 heavyball==3.2.1 \
    emerging-optimizers==0.3.0 absl-py
python -m tests.data.matrix_peers
"""

import sys
import typing
from pathlib import Path
from unittest import mock

import numpy as np

from ms_optim import schedules
from ms_optim.rules.coefficients import LISTS
from tests import support

FIGURES = Path(__file__).with_suffix(".npz")
STEPS = 50

# SOAP's first basis is of one gradient. If the sides differ by more than 1, part of it is a null
# space, in which each eigensolver makes its own choice; no two implementations then agree.
NEAR_SQUARE = ((6, 6), (5, 6), (6, 6), (4, 3))
ONE_LONG_SIDE = ((4, 12), (20, 5), (4, 12))
WIDE = ((4, 12), (6, 9))
STACKS = ((4, 3, 3, 2), (2, 5, 3), (1, 6), (3, 2, 1, 1), (1,), (5, 7))
MIXED = ((5, 7), (9,), (5, 7), (12, 4))

_SHAMPOO = {
    "moving_average_for_momentum": True,
    "decoupled_weight_decay": True,
    "start_preconditioning_step": 1,
    "shape_interpretation": False,
    "use_svd": True,
    "nesterov": False,
    "diagonal_eps": 1e-8,
    "matrix_eps": 1e-12,  # Theirs is where the statistics start, so both are made negligible.
}

# Near square and far from it, wide and tall, and two of one shape.
MATRICES = ((5, 7), (12, 4), (5, 7), (3, 16), (6, 6))
TALL = ((7, 5), (12, 4), (40, 35))  # For a wide matrix, their NorMuon keeps columns' moments.
_MUON = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.1, "nesterov": True,
         "scale_mode": "shape_scaling", "fp32_matmul_prec": "highest"}  # fmt: skip
HALVING = 0.5 ** (1 / 20)  # The rate's factor in each step, where it has a schedule.

# Our class and settings, the shapes, and their settings.
CASES = {
    "soap": ("SOAP", {}, NEAR_SQUARE, {}),
    "soap-often": (
        "SOAP",
        {"beta1": 0.8, "beta2": 0.99, "shampoo_beta": 0.9, "precondition_frequency": 3,
         "weight_decay": 0.5, "eps": 1e-3},
        NEAR_SQUARE,
        {"betas": (0.8, 0.99), "shampoo_beta": 0.9, "precondition_frequency": 3,
         "weight_decay": 0.5, "eps": 1e-3},
    ),
    "soap-one-side": (
        "SOAP",
        {"learning_rate": 0.01, "max_precondition_dim": 8},
        ONE_LONG_SIDE,
        {"lr": 0.01, "max_precondition_dim": 8},
    ),
    "shampoo": (
        "Shampoo",
        {"learning_rate": 0.01, "weight_decay": 0.1, "matrix_eps": 1e-12},
        MIXED,
        {**_SHAMPOO, "lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1, "graft_type": 3,
         "preconditioning_compute_steps": 10},
    ),
    "shampoo-adagrad": (
        "Shampoo",
        {"learning_rate": 0.05, "momentum": 0.5, "beta2": 0.9, "graft": "adagrad",
         "nesterov": True, "precondition_frequency": 4, "matrix_eps": 1e-12},
        MIXED,
        {**_SHAMPOO, "lr": 0.05, "betas": (0.5, 0.9), "graft_type": 2, "nesterov": True,
         "preconditioning_compute_steps": 4},
    ),
    "shampoo-one-side": (
        "Shampoo",
        {"learning_rate": 0.02, "graft": None, "max_precondition_dim": 8,
         "precondition_frequency": 1, "matrix_eps": 1e-12},
        WIDE,
        {**_SHAMPOO, "lr": 0.02, "betas": (0.9, 0.99), "graft_type": 0, "pre_conditioner_type": 1,
         "preconditioning_compute_steps": 1},
    ),
    "shampoo-sgd": (
        "Shampoo",
        {"learning_rate": 0.02, "graft": "sgd", "matrix_eps": 1e-12},
        MIXED,
        {**_SHAMPOO, "lr": 0.02, "betas": (0.9, 0.99), "graft_type": 1,
         "preconditioning_compute_steps": 10},
    ),
    "came": ("CAME", {}, MIXED, {}),
    "came-stacks": (
        "CAME",
        {"learning_rate": 0.01, "beta1": 0.8, "beta2": 0.9, "beta3": 0.95, "eps1": 1e-3,
         "eps2": 1e-2, "clip_threshold": 0.5, "weight_decay": 0.1},
        STACKS,
        {"lr": 0.01, "betas": (0.8, 0.9, 0.95), "eps1": 1e-3, "eps2": 1e-2, "clip_threshold": 0.5,
         "weight_decay": 0.1},
    ),
    "muon-quintic": (
        "Muon", {"learning_rate": 0.02, "ns_coefficients": "quintic"}, MATRICES,
        {**_MUON, "coefficient_type": "quintic"},
    ),
    "muon-deepseek": (
        "Muon", {"learning_rate": 0.02, "ns_coefficients": "deepseek_v4"}, MATRICES,
        {**_MUON, "coefficient_type": "deepseekv4", "num_ns_steps": 10},
    ),
    "muon-cubic": (
        "Muon", {"learning_rate": 0.02, "ns_coefficients": "cubic"}, MATRICES,
        {**_MUON, "coefficient_type": "cubic"},
    ),
    "normuon": (
        "NorMuon", {"learning_rate": 0.02, "row_beta": 0.9, "row_eps": 1e-8}, TALL,
        {**_MUON, "coefficient_type": "simple", "moment2_method": "normuon", "beta2": 0.9},
    ),
    "cautious-decay": (
        "AdamW", {"learning_rate": 0.02, "weight_decay": 0.5, "cautious_decay": True}, MIXED,
        {"lr": 0.02, "betas": (0.9, 0.999), "weight_decay": 0.5, "cautious_weight_decay": True},
    ),
    "corrected-decay": (
        "AdamW",
        {"learning_rate": schedules.Schedule(lambda F, step: 0.02 * HALVING**step),
         "weight_decay": 0.5, "corrected_decay": 0.02},
        MIXED,
        {"lr": 0.02, "weight_decay": 0.5, "foreach": False},
    ),
}  # fmt: skip


def stored(case):
    with np.load(FIGURES) as figures:
        return [figures[f"{case}/{index}"] for index in range(len(CASES[case][2]))]


def _emerging(name):
    typing.override = lambda method: method  # Python 3.12's.
    sys.modules["emerging_optimizers.triton_kernels"] = mock.Mock()
    from emerging_optimizers import orthogonalized_optimizers as theirs

    # They have no cubic list, so only their iteration checks ours.
    theirs.muon_utils._COEFFICIENT_SETS["cubic"] = LISTS["cubic"]
    return theirs.AdaptiveMuon if name == "NorMuon" else theirs.Muon


def _adamc(params, **settings):
    from pytorch_optimizer import AdamC

    optimizer = AdamC([{"params": params, "normalized": True}], **settings)
    [group] = optimizer.param_groups
    optimizer.register_step_post_hook(lambda *_: group.update(lr=group["lr"] * HALVING))
    return optimizer


def _run(case, name, shapes, settings):
    import heavyball
    import pytorch_optimizer

    heavyball.utils.compile_mode = None
    if "Muon" in name:
        build = _emerging(name)
    elif name == "AdamW":
        build = heavyball.AdamW if case == "cautious-decay" else _adamc
    else:
        build = getattr(pytorch_optimizer, "ScalableShampoo" if name == "Shampoo" else name)
    return support.run_torch(lambda params: build(params, **settings), STEPS, shapes)[0]


if __name__ == "__main__":
    figures = dict(np.load(FIGURES))  # Only new cases are run.
    for case, (name, _, shapes, theirs) in CASES.items():
        if f"{case}/0" not in figures:
            weights = _run(case, name, shapes, theirs)
            figures.update({f"{case}/{index}": each for index, each in enumerate(weights)})
    np.savez(FIGURES, **figures)
