"""The classes that torch and `torch_style` share, with settings that use all of their state."""

SETTINGS = {
    "SGD": {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1},
    "Adam": {"betas": (0.8, 0.9), "weight_decay": 0.1, "amsgrad": True},
    "AdamW": {"betas": (0.8, 0.95), "weight_decay": 0.1},
    "Adamax": {"weight_decay": 0.1},
    "NAdam": {"weight_decay": 0.1},
    "RAdam": {"betas": (0.9, 0.9)},
    "ASGD": {"lambd": 0.1, "t0": 3.0},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.2},
    "Adadelta": {"rho": 0.8, "maximize": True},
    "RMSprop": {"alpha": 0.9, "momentum": 0.5, "centered": True},
    "Rprop": {"etas": (0.4, 1.3)},
}
