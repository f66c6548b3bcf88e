"""Writes matrix_peers.npz: the weights that pytorch-optimizer's matrix methods reach.

pip install --no-deps pytorch-optimizer==4.1.1
python -m tests.data.matrix_peers
"""

from pathlib import Path

import numpy as np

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
}  # fmt: skip


def stored(case):
    with np.load(FIGURES) as figures:
        return [figures[f"{case}/{index}"] for index in range(len(CASES[case][2]))]


def _run(name, shapes, settings):
    import pytorch_optimizer

    build = getattr(pytorch_optimizer, "ScalableShampoo" if name == "Shampoo" else name)
    return support.run_torch(lambda params: build(params, **settings), STEPS, shapes)[0]


if __name__ == "__main__":
    figures = dict(np.load(FIGURES))  # Only new cases are run.
    for case, (name, _, shapes, theirs) in CASES.items():
        if f"{case}/0" not in figures:
            weights = _run(name, shapes, theirs)
            figures.update({f"{case}/{index}": each for index, each in enumerate(weights)})
    np.savez(FIGURES, **figures)
