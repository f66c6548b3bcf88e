"""What a step on ResNet-50's shapes asks of an Ascend card: launches, waits, copies and memory.

    STAND_IN python benchmarks/ascend.py [own] [replaced] [every] [--small] [--only PATTERN]

STAND_IN runs MindSpore's Ascend plugin without a card, and provides the module `ascend_sim`, which
counts its calls. It computes no numbers and takes no times.
"""

import argparse
import gc
import re
from functools import partial

import ascend_sim
import mindspore as ms
from mindspore import mint, nn
from mindspore.experimental import optim as experimental

import ms_optim
from ms_optim import schedules, torch_style
from ms_optim.backends import transfer
from ms_optim.bench import workloads
from ms_optim.bench.contenders import MODES, in_mindspore, parameters_of
from ms_optim.bench.measure import in_mode, start_mindspores_compiler
from ms_optim.replacing.classes import CLASSES, TORCH_STYLE_CLASSES

SMALL = [(70, 65), (9,), (9,), (300, 300)]
RATE = 1e-3
# Ours, and the nearest stock class that has one op for each tensor.
OWN = {
    "AdamW": (ms_optim.AdamW, nn.AdamWeightDecay, {}),
    "AdamWeightDecay": (ms_optim.AdamWeightDecay, nn.AdamWeightDecay, {}),
    "Adam": (ms_optim.Adam, nn.Adam, {}),
    "SGD": (ms_optim.SGD, nn.SGD, {"momentum": 0.9}),
    "Momentum": (ms_optim.Momentum, nn.Momentum, {"momentum": 0.9}),
    "ASGD": (ms_optim.ASGD, nn.SGD, {}),
    "torch_style.AdamW": (torch_style.AdamW, mint.optim.AdamW, {}),
    "torch_style.Adam": (torch_style.Adam, experimental.Adam, {}),
    "torch_style.SGD": (torch_style.SGD, experimental.SGD, {"momentum": 0.9}),
    "torch_style.ASGD": (torch_style.ASGD, experimental.SGD, {}),
}
OPTIONS = {
    "clip_norm": {"clip_norm": 1.0},
    "clip_value": {"clip_value": 1.0},
    "accumulate": {"accumulate": 2},
    "loss_scale": {"loss_scale": 8.0},
    "DynamicLossScale": {"loss_scale": ms_optim.DynamicLossScale()},
    "schedule": {"learning_rate": schedules.warmup_cosine(RATE, 10, 100)},
    "list of rates": {"learning_rate": [RATE, RATE / 2]},
    "statistics": {"statistics": True},
    "skip_spikes": {"skip_spikes": True},
    "maximize": {"maximize": True},
    "grad_centralization": {"grad_centralization": True},
    "cautious": {"cautious": True},
    "cautious and corrected decay": {"cautious_decay": True, "corrected_decay": RATE},
    "lookahead": {"lookahead": 2},
    "swa_start": {"swa_start": 1},
    "ema": {"ema": 0.9, "ema_warmup": True},
    "amsgrad": {"amsgrad": True},
    "bfloat16 state": {"state_dtype": "bfloat16"},
    "int8 state": {"state_dtype": "int8"},
    "float16 weights": {"dtype": "float16"},
    "bfloat16 weights": {"dtype": "bfloat16"},
    "master_bits": {"dtype": "bfloat16", "master_bits": 24},
    "master_weights": {"dtype": "bfloat16", "master_weights": False},
}


def counts(build, shapes, mode, dtype="float32"):
    """Count the calls of a third step. `bytes` is the most that building and stepping added."""
    arrays = workloads.arrays(shapes, 0)
    with in_mode(mode):
        weights, gradients = (parameters_of(arrays, prefix, dtype) for prefix in "wg")
        for each in (*weights, *gradients):
            transfer.to_device(each)
        if mode == "pynative":
            gradients = tuple(each * 1 for each in gradients)
        start_mindspores_compiler(mode)  # MindSpore keeps its last graph until the next compiles.
        gc.collect()
        ms.runtime.synchronize()
        ms.runtime.reset_max_memory_allocated()
        before = ms.runtime.memory_allocated()
        step = in_mindspore(build(list(weights)), gradients, mode).step
        step(), step()
        with ascend_sim.counting() as found:
            step()
    found["bytes"] = ms.runtime.max_memory_allocated() - before
    return found


def described(build, *arguments):
    try:
        found = counts(build, *arguments)
    except (RuntimeError, TypeError, ValueError) as error:
        return "fails: " + next(line for line in str(error).splitlines() if line.strip("- "))[:90]
    copies = found["h2d"] + found["d2h"]
    return f"{found['launches']} / {found['waits']} / {copies} / {found['bytes'] / 1e6:.0f}"


def builder(cls, **settings):
    if cls.__name__ == "LARS":
        inner = ms_optim.Momentum if cls is ms_optim.LARS else nn.Momentum
        return lambda weights: cls(inner(weights, RATE, 0.9))
    required = {"Momentum": {"momentum": 0.9}, "AdaFactor": {"relative_step": False}}
    settings = {**required.get(cls.__name__, {}), **settings}
    if cls.__name__ == "AdaFactor":
        return lambda weights: cls(weights, learning_rate=RATE, **settings)
    return lambda weights: cls(weights, RATE, **settings)


def own(shapes, is_wanted):
    for name in filter(is_wanted, OWN):
        ours, stock, settings = OWN[name]
        for mode in MODES:
            both = (described(builder(each, **settings), shapes, mode) for each in (ours, stock))
            yield name, mode, *both


def replaced(shapes, is_wanted):
    for cls in (each for each in (*CLASSES, *TORCH_STYLE_CLASSES) if is_wanted(each.__qualname__)):
        for mode in MODES:
            for dtype in ("float32", "bfloat16"):
                both = (described(builder(c), shapes, mode, dtype) for c in (cls, cls._replaces))
                yield cls.__qualname__, f"{mode}, {dtype}", *both


def _optimizer(name, shapes):
    fitting = [shape for shape in shapes if len(shape) > 1 or name != "Muon"]
    return builder(getattr(ms_optim, name)), fitting, "float32"


def _option(shapes, dtype="float32", **settings):
    return partial(ms_optim.AdamW, **settings), shapes, dtype


# Given shapes, each returns what builds the optimizer, its shapes and their dtype.
EVERY = {
    **{name: partial(_optimizer, name) for name in (*ms_optim.names(), "LARS")},
    **{f"AdamW, {name}": partial(_option, **settings) for name, settings in OPTIONS.items()},
}
ON_HOST = ("SOAP", "Shampoo")  # Their eigendecompositions.


def every(shapes, is_wanted):
    for name in filter(is_wanted, EVERY):
        build, fitting, dtype = EVERY[name](shapes)
        yield name, dtype, *(described(build, fitting, mode, dtype) for mode in MODES)


TABLES = {
    "own": (own, "Ours | Mode | Ours | The nearest stock class"),
    "replaced": (replaced, "Class | Mode | After install() | Stock"),
    "every": (every, "Optimizer | Weights | PyNative | Graph"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=", ".join(TABLES))
    parser.add_argument("--small", action="store_true", help="four tensors, which compile sooner")
    parser.add_argument("--only", default="", help="a regular expression for the rows' names")
    arguments = parser.parse_args()
    shapes = SMALL if arguments.small else workloads.WORKLOADS["resnet50"]
    ms.set_device("Ascend")
    print("Each entry is launches / waits / copies to and from the host / MB.")
    for name in arguments.tables or ["own"]:
        rows, heading = TABLES[name]
        print(f"\n| {heading} |\n|---|---|---|---|")
        for row in rows(shapes, re.compile(arguments.only).search):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
