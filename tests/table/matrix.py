from dataclasses import replace
from unittest import mock

from tests import support
from tests.data import matrix_peers
from tests.data.matrix_peers import MATRICES
from tests.table.row import Peer, Row, stock


def torch_muon(settings, in_bfloat16=False):
    """`torch.optim.Muon`. Its one cast to bfloat16 is made a copy, unless `in_bfloat16`."""
    theirs = {"lr" if name == "learning_rate" else name: settings[name] for name in settings}

    def weights(steps, shapes):
        import torch

        cast = torch.Tensor.bfloat16 if in_bfloat16 else torch.Tensor.clone
        with mock.patch.object(torch.Tensor, "bfloat16", cast):
            return support.run_torch(lambda p: torch.optim.Muon(p, **theirs), steps, shapes)[0]

    if in_bfloat16:
        return Peer(settings, weights, 5e-3, "torch iterates in bfloat16", MATRICES)
    return Peer(settings, weights, shapes=MATRICES)


def stored_peers(name):
    return [
        Peer(ours, lambda *_, case=case: matrix_peers.stored(case), shapes=shapes)
        for case, (owner, ours, shapes, _) in matrix_peers.CASES.items()
        if owner == name
    ]


ROWS = [
    Row(
        "Muon",
        {"learning_rate": 0.03, "weight_decay": 0.01, "momentum": 0.8},
        [
            torch_muon({"learning_rate": 0.02}),
            torch_muon(
                {
                    "learning_rate": 0.02,
                    "momentum": 0.8,
                    "nesterov": False,
                    "ns_coefficients": (1.875, -1.25, 0.375),
                    "ns_steps": 7,
                    "adjust_lr_fn": "match_rms_adamw",
                }
            ),
            torch_muon({"learning_rate": 0.02, "ns_coefficients": (1.5, -0.5, 0), "ns_steps": 3}),
            torch_muon({"learning_rate": 0.005}, in_bfloat16=True),
            *stored_peers("Muon"),
        ],
        [
            ("momentum", 1.0),
            ("eps", 0.0),
            ("ns_steps", 0),
            ("ns_steps", 100),
            ("ns_coefficients", (1.0, 2.0)),
            ("ns_coefficients", [(1.0, 2.0), (1.0, 2.0, 3.0)]),
            ("ns_coefficients", "septic"),
            ("adjust_lr_fn", "rms"),
            ("split_rows", 0),
            ("split_columns", [1.5, 2]),
            ("experts", -1),
            ("interleaved", True),
            ("ns_dtype", "float8"),
        ],
    ),
    Row(
        "NorMuon",
        {"learning_rate": 0.03, "weight_decay": 0.01, "momentum": 0.8},
        stored_peers("NorMuon"),
        [("row_beta", 1.0), ("row_eps", 0.0), ("ns_steps", 0)],
    ),
    Row(
        "Shampoo",
        {"learning_rate": 0.02, "precondition_frequency": 3},
        stored_peers("Shampoo"),
        [
            ("momentum", 1.0),
            ("beta2", 1.5),
            ("graft", "adam"),
            ("matrix_eps", 0.0),
            ("precondition_frequency", 0),
            ("max_precondition_dim", 2.5),
        ],
    ),
    Row(
        "SOAP",
        {"learning_rate": 0.03, "precondition_frequency": 3},
        stored_peers("SOAP"),
        [("beta1", 1.0), ("shampoo_beta", 1.0), ("eps", 0.0), ("precondition_frequency", 0)],
    ),
    Row(
        "CAME",
        {"learning_rate": 0.02, "beta3": 0.9},
        stored_peers("CAME"),
        [("beta3", 1.0), ("eps1", -1.0), ("clip_threshold", 0.0)],
    ),
    Row(
        "AdaFactor",
        {"learning_rate": 0.03, "relative_step": False, "scale_parameter": False},
        [
            stock("AdaFactor", weight_decay=0.1),
            stock("AdaFactor", warmup_init=True, eps=(1e-3, 500.0), decay_rate=0.5),
            stock("AdaFactor", learning_rate=[0.02, 0.01] * 25, relative_step=False),
            replace(
                stock(
                    "AdaFactor",
                    learning_rate=0.01,
                    relative_step=False,
                    beta1=None,
                    clip_threshold=0.5,
                ),
                shapes=((4, 3, 3, 2), (2, 5, 3), (1, 6), (1,)),
            ),
        ],
        [
            ("eps", (1e-3,)),
            ("decay_rate", 0.0),
            ("clip_threshold", 0.0),
            ("beta1", 1.0),
            ("warmup_init", True),
            ("relative_step", True),
        ],
    ),
]
