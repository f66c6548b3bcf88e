"""Trains the classes that NAMES lists under mindformers' step, each named in a config."""

import os
import types

import common
import train_mindformers

import ms_optim

NEEDS = {
    "AdaFactor": {"relative_step": False},
    "AdamW": {"betas": [0.9, 0.95], "clip_norm": 1.0},
    "Momentum": {"momentum": "0.9"},
}
# What the trainer passes to Muon.
MODEL = types.SimpleNamespace(get_muon_filter=lambda: lambda each: each.ndim == 4)


def train(folder, earlier, name):
    config = {"type": name, **NEEDS.get(name, {})}
    more = {"model": MODEL} if name == "Muon" else {}
    network, optimizer = train_mindformers.train(folder, earlier, more, **config)
    assert isinstance(optimizer, getattr(ms_optim, name.removeprefix("ms_optim.")))
    assert name != "Muon" or [each.ndim for each in optimizer.momentum_buffer] == [4]
    return network, optimizer


if __name__ == "__main__":
    ms_optim.register_with_mindformers()
    cases = {name: {"name": name} for name in os.environ["NAMES"].split()}
    common.main(train, cases, train_mindformers.get_logger())
