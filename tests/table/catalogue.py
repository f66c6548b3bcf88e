from tests import support
from tests.data import catalogue_peers
from tests.table.first_order import BAD_BETAS
from tests.table.row import Peer, Row, on_gpu, stock, torch_peer

BAD_DECAY = ("weight_decay", -0.1)
DECAYED = {"learning_rate": 0.01, "weight_decay": 0.3}
DECOUPLED = {**DECAYED, "decoupled_weight_decay": True}
STOCK_ADAGRAD = {"eps": 0} if support.DEVICE == "GPU" else {}  # Only the CPU kernel adds one.


def stored_peers(name):
    return [
        Peer(ours, lambda *_, case=case: catalogue_peers.stored(case))
        for case, (owner, ours, _, _) in catalogue_peers.CASES.items()
        if owner == name
    ]


def like_torch(name, shared, ours=None, **theirs):
    """`shared` are the settings that have one name in both, and the rate."""
    renamed = {"lr" if key == "learning_rate" else key: shared[key] for key in shared}
    return torch_peer({**shared, **(ours or {})}, name, **renamed, **theirs)


ROWS = [
    Row(
        "Adagrad",
        {"learning_rate": 0.1},
        [
            stock("Adagrad", learning_rate=0.1, weight_decay=0.1, loss_scale=4.0),
            stock("Adagrad", STOCK_ADAGRAD, accum=0.0, learning_rate=[0.1, 0.03] * 25),
            like_torch(
                "Adagrad",
                {**DECAYED, "eps": 0.1, "lr_decay": 0.05},
                {"accum": 0, "eps_in_root": False},
            ),
            *stored_peers("Adagrad"),
        ],
        [("accum", -0.1), ("eps", -1.0), ("lr_decay", -1.0), ("update_slots", "no"), BAD_DECAY],
    ),
    Row(
        "ProximalAdagrad",
        {"learning_rate": 0.1, "l1": 1e-3},
        [
            stock("ProximalAdagrad", learning_rate=0.1, l1=0.3, l2=0.2),
            stock(
                "ProximalAdagrad", accum=1.0, learning_rate=0.2, weight_decay=0.1, loss_scale=2.0
            ),
        ],
        [("accum", -0.1), ("l1", -1.0), ("l2", -1.0), ("use_locking", "yes")],
    ),
    Row(
        "FTRL",
        {"learning_rate": 0.3, "initial_accum": 0.01},
        [
            # With l1, the stock CPU kernel has the wrong sign for positive weights.
            stock("FTRL", learning_rate=0.1, l2=0.1, weight_decay=0.1),
            stock("FTRL", initial_accum=0.5, learning_rate=0.05, lr_power=-0.7, loss_scale=2.0),
            *on_gpu(stock("FTRL", learning_rate=0.1, l1=0.3, l2=0.1)),
            *stored_peers("FTRL"),
        ],
        [("initial_accum", -0.1), ("lr_power", 0.5), ("l1", -1.0), ("use_locking", "yes")],
        refuses=("state_dtype",),
    ),
    Row(
        "Adadelta",
        {"learning_rate": 1.0, "epsilon": 1e-4},
        [
            stock("Adadelta", weight_decay=0.1, loss_scale=2.0),
            stock("Adadelta", learning_rate=0.5, rho=0.6, epsilon=1e-2),
            like_torch("Adadelta", {"learning_rate": 2.0, "rho": 0.95, "weight_decay": 0.3}),
        ],
        [("rho", 1.1), ("epsilon", 0.0), BAD_DECAY],
    ),
    Row(
        "AdaMax",
        {"learning_rate": 0.03},
        [
            stock("AdaMax", learning_rate=0.01, weight_decay=0.1, loss_scale=2.0),
            stock("AdaMax", learning_rate=0.01, beta1=0.5, beta2=0.9, eps=0.1),
            like_torch(
                "Adamax",
                {**DECAYED, "eps": 0.1},
                {"beta2": 0.9, "eps_in_max": True},
                betas=(0.9, 0.9),
            ),
        ],
        [*BAD_BETAS, ("eps_in_max", 1)],
    ),
    Row(
        "Rprop",
        {"learning_rate": 0.02},
        [
            stock("Rprop", weight_decay=0.1),
            stock("Rprop", learning_rate=0.01, etas=(0.8, 1.5), step_sizes=(0.005, 0.03)),
            like_torch("Rprop", {"learning_rate": 0.01}),
        ],
        [("etas", 0.5), ("etas", (0.5, 1.2, 2.0)), ("step_sizes", (1.0, 0.1)), BAD_DECAY],
        refuses=("state_dtype",),
    ),
    Row(
        "NAdam",
        {"learning_rate": 0.03},
        [
            like_torch("NAdam", DECAYED),
            like_torch(
                "NAdam",
                {**DECOUPLED, "eps": 1e-2, "momentum_decay": 0.5},
                {"beta1": 0.8, "beta2": 0.9},
                betas=(0.8, 0.9),
            ),
        ],
        [*BAD_BETAS, ("momentum_decay", -1.0)],
    ),
    Row(
        "RAdam",
        {"learning_rate": 0.1, "beta2": 0.99},
        [
            like_torch("RAdam", DECAYED),
            like_torch(
                "RAdam", {**DECOUPLED, "eps": 1e-2}, {"beta1": 0.8, "beta2": 0.9}, betas=(0.8, 0.9)
            ),
            # So short a memory is never trusted, and the unused ratio has no root.
            like_torch("RAdam", DECAYED, {"beta2": 0.5}, betas=(0.9, 0.5)),
        ],
        [*BAD_BETAS, ("decoupled_weight_decay", "yes")],
    ),
    Row(
        "Lion",
        {"learning_rate": 0.01},
        stored_peers("Lion"),
        [("beta1", 1.0), ("beta2", -0.1), BAD_DECAY],
    ),
    Row(
        "AdaBelief",
        {"learning_rate": 0.02},
        stored_peers("AdaBelief"),
        [*BAD_BETAS, ("rectify", 1)],
    ),
    Row("Adan", {"learning_rate": 0.03}, stored_peers("Adan"), [*BAD_BETAS, ("beta3", 1.0)]),
    Row(
        "ADOPT",
        {"learning_rate": 0.03},
        stored_peers("ADOPT"),
        [*BAD_BETAS, ("eps", 0.0), ("clip_power", -1.0)],
    ),
    Row(
        "AdEMAMix",
        {"learning_rate": 0.03, "slow_warmup_steps": 10},
        stored_peers("AdEMAMix"),
        [*BAD_BETAS, ("beta3", 1.0), ("alpha", -1.0), ("slow_warmup_steps", 2.5)],
    ),
    Row(
        "Prodigy",
        {"learning_rate": 1.0, "d0": 1e-3},
        stored_peers("Prodigy"),
        [*BAD_BETAS, ("beta3", 1.0), ("d0", 0.0), ("d_coef", 0.0), ("growth_rate", 0.5)],
    ),
    Row(
        "ScheduleFreeAdamW",
        {"learning_rate": 0.05, "warmup_steps": 2},
        stored_peers("ScheduleFreeAdamW"),
        [("beta1", 0.0), ("beta1", [0.9, 0.8]), ("beta2", 1.0), ("warmup_steps", -1)],
    ),
    Row(
        "ScheduleFreeSGD",
        {"learning_rate": 0.1},
        stored_peers("ScheduleFreeSGD"),
        [("momentum", 0.0), ("momentum", 1.5), ("r", -1.0), ("weight_lr_power", -1.0)],
    ),
]
