"""Optimizers for MindSpore: each written once, and run as one fused kernel or as primitive ops."""

from ms_optim import arguments, config, language, schedules, sparse, torch_style
from ms_optim.backends.fused.compilers import FusedUnavailableError
from ms_optim.cell.optimizer import Optimizer
from ms_optim.config.footprint import Footprint, estimate
from ms_optim.config.registry import create, names
from ms_optim.engine.history import Attempt, Statistics
from ms_optim.engine.ranks.job import RankError
from ms_optim.language.rule import State
from ms_optim.language.symbols import TraceError
from ms_optim.optimizers.adafactor import AdaFactor
from ms_optim.optimizers.adagrad import FTRL, Adadelta, Adagrad, ProximalAdagrad
from ms_optim.optimizers.adam import Adam, AdamW, AdamWeightDecay, LazyAdam
from ms_optim.optimizers.adam_family import AdaMax, NAdam, RAdam
from ms_optim.optimizers.came import CAME
from ms_optim.optimizers.custom import from_rule
from ms_optim.optimizers.grouping import group_by_depth, group_by_name, group_no_decay
from ms_optim.optimizers.layerwise import LARS, Lamb
from ms_optim.optimizers.lbfgs import LBFGS
from ms_optim.optimizers.modern import ADOPT, AdaBelief, Adan, AdEMAMix
from ms_optim.optimizers.muon import Muon, NorMuon
from ms_optim.optimizers.muon_groups import group_for_muon
from ms_optim.optimizers.prodigy import Prodigy
from ms_optim.optimizers.rmsprop import RMSProp
from ms_optim.optimizers.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from ms_optim.optimizers.sgd import ASGD, SGD, Momentum
from ms_optim.optimizers.shampoo import Shampoo
from ms_optim.optimizers.sign import Lion, Rprop
from ms_optim.optimizers.soap import SOAP
from ms_optim.replacing.names import install, uninstall
from ms_optim.replacing.registering import register_with_mindformers
from ms_optim.settings.loss_scale import DynamicLossScale
from ms_optim.training.batch_norm import update_bn
from ms_optim.training.monitor import Monitor
from ms_optim.training.qk_clip import QKClip
from ms_optim.training.shards import load_shards, save_shards
from ms_optim.training.train_step import TrainStep

__version__ = "0.2.0"

__all__ = [
    "ADOPT",
    "ASGD",
    "CAME",
    "FTRL",
    "LARS",
    "LBFGS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "AdaBelief",
    "AdaFactor",
    "AdaMax",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWeightDecay",
    "Adan",
    "Attempt",
    "DynamicLossScale",
    "Footprint",
    "FusedUnavailableError",
    "Lamb",
    "LazyAdam",
    "Lion",
    "Momentum",
    "Monitor",
    "Muon",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "ProximalAdagrad",
    "QKClip",
    "RAdam",
    "RMSProp",
    "RankError",
    "Rprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "Shampoo",
    "State",
    "Statistics",
    "TraceError",
    "TrainStep",
    "arguments",
    "config",
    "create",
    "estimate",
    "from_rule",
    "group_by_depth",
    "group_by_name",
    "group_for_muon",
    "group_no_decay",
    "install",
    "language",
    "load_shards",
    "names",
    "register_with_mindformers",
    "save_shards",
    "schedules",
    "sparse",
    "torch_style",
    "uninstall",
    "update_bn",
]
