from dataclasses import replace

from tests.table.matrix import stored_peers
from tests.table.row import Row, on_gpu, stock, torch_peer

BAD_BETAS = [("beta1", 1.0), ("beta1", -0.1), ("beta2", 1.5), ("eps", -1e-8)]
# The stock class ignores use_nesterov on CPU, and on GPU if there are several parameters.
STOCK_NESTEROV = stock("Momentum", learning_rate=0.05, momentum=0.9, use_nesterov=True)

ROWS = [
    Row(
        "SGD",
        {"learning_rate": 0.05, "momentum": 0.5},
        [
            stock("SGD", learning_rate=0.1, momentum=0.9, dampening=0.2, weight_decay=0.01),
            stock("SGD", learning_rate=0.1, momentum=0.8, nesterov=True, loss_scale=8.0),
            torch_peer({"learning_rate": 0.1}, "SGD", lr=0.1),
        ],
        [("momentum", -0.5), ("dampening", -1), ("nesterov", "yes")],
    ),
    Row(
        "Momentum",
        {"learning_rate": 0.05, "momentum": 0.5},
        [
            stock("Momentum", learning_rate=0.05, momentum=0.9, weight_decay=0.01, loss_scale=4.0),
            stock("Momentum", learning_rate=[0.05, 0.01] * 25, momentum=0.9),
            *on_gpu(replace(STOCK_NESTEROV, shapes=((5, 7),))),
            torch_peer(
                {"learning_rate": 0.05, "momentum": 0.9, "use_nesterov": True},
                "SGD",
                lr=0.05,
                momentum=0.9,
                nesterov=True,
            ),
        ],
        [("momentum", -0.5)],
    ),
    Row(
        "ASGD",
        {"learning_rate": 0.1, "t0": 2},
        [
            stock("ASGD", learning_rate=0.1, lambd=0.01, alpha=0.6, t0=10.0, weight_decay=0.01),
            stock("ASGD", learning_rate=[0.1, 0.03] * 25),
            torch_peer({"learning_rate": 0.05, "lambd": 0.1}, "ASGD", lr=0.05, lambd=0.1),
        ],
        [("lambd", -1.0), ("alpha", float("nan")), ("t0", -1)],
    ),
    Row(
        "Adam",
        {"learning_rate": 0.03},
        [
            stock("Adam", learning_rate=0.01, eps=1e-3, weight_decay=0.1),
            stock("Adam", learning_rate=0.01, beta1=0.8, beta2=0.9, use_nesterov=True),
            stock("Adam", learning_rate=0.01, beta2=0.9, use_amsgrad=True),
        ],
        [*BAD_BETAS, ("use_offload", "yes")],
    ),
    Row(
        "AdamW",
        {"learning_rate": 0.03},
        [
            torch_peer({"learning_rate": 0.01, "eps": 1e-3}, "AdamW", lr=0.01, eps=1e-3),
            torch_peer(
                {"beta2": 0.9, "weight_decay": 0.5, "amsgrad": True, "maximize": True},
                "AdamW",
                betas=(0.9, 0.9),
                weight_decay=0.5,
                amsgrad=True,
                maximize=True,
            ),
            *stored_peers("AdamW"),
        ],
        BAD_BETAS,
    ),
    Row(
        "AdamWeightDecay",
        {"learning_rate": 0.01},
        [
            stock("AdamWeightDecay", weight_decay=0.1),
            stock("AdamWeightDecay", learning_rate=0.01, beta1=0.5, beta2=0.9, eps=1e-3),
        ],
        BAD_BETAS,
    ),
]
