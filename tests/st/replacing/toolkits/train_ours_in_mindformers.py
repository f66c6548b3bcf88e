"""Trains the classes that NAMES lists under mindformers' step, each named in a config.

The schedule is mindformers'. After a colon, a name may ask for the same rates in another form.
"""

import os
import types

import common
import train_mindformers
from mindformers.core import build_optim

import ms_optim

NEEDS = {
    "AdaFactor": {"relative_step": False},
    "AdamW": {"betas": [0.9, 0.95], "clip_norm": 1.0},
    "Momentum": {"momentum": "0.9"},
}
# What the trainer passes to Muon.
MODEL = types.SimpleNamespace(get_muon_filter=lambda: lambda each: each.ndim == 4)
SCHEDULE = ms_optim.schedules.warmup_cosine(0.05, 2, 2 * common.STEPS)


def train(folder, earlier, case):
    name, _, form = case.partition(":")

    def build(config, given):
        if form == "groups":
            given["params"][-1]["lr"] = SCHEDULE
        elif form:
            listed = [SCHEDULE(step) for step in range(2 * common.STEPS)]
            given["learning_rate"] = listed if form == "list" else SCHEDULE
        if name == "LARS":
            return ms_optim.LARS(build_optim({"type": "SGD"}, given))
        return build_optim(config, {**given, "model": MODEL} if name == "Muon" else given)

    config = {"type": name, **NEEDS.get(name, {})}
    network, optimizer = train_mindformers.train(folder, earlier, build, **config)
    assert isinstance(optimizer, getattr(ms_optim, name.removeprefix("ms_optim.")))
    assert name != "Muon" or [each.ndim for each in optimizer.momentum_buffer] == [4]
    return network, optimizer


if __name__ == "__main__":
    ms_optim.register_with_mindformers()
    cases = {name: {"case": name} for name in os.environ["NAMES"].split()}
    common.main(train, cases, train_mindformers.get_logger())
