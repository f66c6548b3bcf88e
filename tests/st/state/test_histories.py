"""Plays random histories on an optimizer and on the NumPy model of its manual.

MS_OPTIM_TEST_MINUTES makes it go on, with further seeds, for that long.
"""

import collections
import copy
import itertools
import os
import pickle
import random
import time

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim.schedules import ReduceOnPlateau
from tests import support
from tests.st.state.model import EMA, Group, Layer, Rate, Run

pytestmark = pytest.mark.filterwarnings("ignore:loading ")
MINUTES = float(os.environ.get("MS_OPTIM_TEST_MINUTES", 0))
FIRST_SEED = int(os.environ.get("MS_OPTIM_TEST_SEED", 0))
SHAPE = (3,)
# Some end with others, as names do that MindSpore's loader would mix up.
NAMES = ("weight", "fc.weight", "block.fc.weight", "bias", "head.bias", "gamma")


class Linear(ms.nn.Cell):
    """Its input holds the weights' gradients."""

    def __init__(self, weights):
        super().__init__(auto_prefix=False)
        self.weights = weights

    def construct(self, gradients):
        return (ms.ops.stack(self.weights) * gradients).sum()


class History:
    def __init__(self, seed, folder):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.folder, self.saves = folder, []
        self.model = self.set_up(self.random.sample(NAMES, 2))
        self.optimizer = self.built(self.model)
        self.renew_step()

    def weights(self):
        return self.numbers.normal(size=SHAPE).astype(np.float32).astype(np.float64)

    def rate(self):
        listed = [self.random.uniform(0.01, 0.2) for _ in range(self.random.choice([1, 1, 5, 9]))]
        return Rate(listed[0] if len(listed) == 1 else listed)

    def set_up(self, names):
        names, cut = self.random.sample(names, len(names)), self.random.randint(1, len(names))
        parts = filter(None, (names[:cut], names[cut:]))
        groups = [Group(part, self.random.choice([None, self.rate()])) for part in parts]
        layers = {name: Layer(self.weights()) for name in names}
        return Run(self.rate(), groups, self.random.choice([1, 1, 2, 3]), layers)

    def as_given(self, group, layers):
        params = [support.parameter(layers[name].weight, name) for name in group.names]
        return {"params": params, **({"lr": group.rate.given} if group.rate else {})}

    def built(self, model):
        return ms_optim.Adam(
            [self.as_given(group, model.layers) for group in model.groups],
            model.rate.given,
            accumulate=model.accumulate,
            skip_nonfinite=True,
            ema=EMA,
            backend=self.random.choice(["fused", "fused", "fused", "primitive"]),
        )

    def renew_step(self):
        self.step = support.stepper(self.optimizer)

    def parameter(self, name):
        return self.optimizer.parameters[self.model.names.index(name)]

    def call(self, spoiled=False):
        names = self.model.names
        gradients = {name: self.weights() for name in names}
        if ms.get_context("mode") == ms.PYNATIVE_MODE:  # A graph would compile for each pattern.
            gradients.update({name: None for name in names if self.random.random() < 0.2})
        if spoiled:
            gradients[self.random.choice(names)] = np.full(SHAPE, np.inf)
        assert bool(self.step(list(gradients.values()))) == self.model.call(gradients)

    def overflow(self):
        self.call(spoiled=True)

    def flush(self):
        assert bool(self.optimizer.flush()) == self.model.flush()

    def freeze_or_thaw(self):
        name = self.random.choice(self.model.names)
        self.model.frozen ^= {name}
        self.parameter(name).requires_grad = name not in self.model.frozen

    def load_weights(self):
        name = self.random.choice(self.model.names)
        self.model.layers[name].weight = weights = self.weights()
        holder = ms.nn.Cell(auto_prefix=False)
        holder.weight = self.parameter(name)
        ms.load_param_into_net(holder, {name: support.parameter(weights, name)})

    def train_under_model(self):
        names = self.model.names
        batches = [[self.weights() for _ in names] for _ in range(2)]
        data = ms.dataset.NumpySlicesDataset(np.float32(batches), ["x"], shuffle=False)
        ms.Model(Linear(self.optimizer.parameters), optimizer=self.optimizer).train(1, data)
        for gradients in batches:
            self.model.call(dict(zip(names, gradients)))

    def add_a_group(self):
        if unused := [name for name in NAMES if name not in self.model.layers]:
            group = Group([self.random.choice(unused)], self.random.choice([None, self.rate()]))
            self.model.add(group, {group.names[0]: self.weights()})
            self.optimizer.add_param_group(self.as_given(group, self.model.layers))
            self.renew_step()

    def set_the_rate(self):
        factor = self.random.choice([0.5, 0.3, 2.0])
        self.optimizer.rate_scale = float(self.optimizer.rate_scale) * factor
        self.model.scale *= factor

    def meet_a_plateau(self):
        callback = ReduceOnPlateau(factor=0.5, patience=0, min_lr=0.02, optimizer=self.optimizer)
        callback.step(1), callback.step(1)
        self.model.plateau(0.5, 0.02)

    def set_the_step(self):
        self.model.step = self.random.choice([0, 3, 1000])
        number = ms.Tensor([self.model.step], ms.int32)
        if self.random.random() < 0.5:
            ms.ops.assign(self.optimizer.global_step, number)
        else:
            self.optimizer.global_step = number

    def look_at_the_state(self):
        for name, m, count in zip(
            self.model.names, self.optimizer.moment1, self.optimizer.update_counts
        ):
            layer = self.model.layers[name]
            assert m.asnumpy() == support.near(layer.m + np.zeros(SHAPE)) and count == layer.count
        with self.optimizer.averaged():
            for name, layer in self.model.layers.items():
                expected = layer.weight if layer.average is None else layer.average
                assert self.parameter(name).asnumpy() == support.near(expected, 1e-4)

    def copy_it(self):
        copier = self.random.choice(
            [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
        )
        self.optimizer = copier(self.optimizer)
        self.renew_step()

    def switch_the_mode(self):
        ms.set_context(mode=self.random.choice(list(support.MODES.values())))
        self.renew_step()

    def save(self):
        folder = self.folder / f"save{len(list(self.folder.iterdir()))}"
        folder.mkdir()
        ms_optim.save_shards(folder, self.optimizer)
        ms.save_checkpoint(self.optimizer, str(folder / "run.ckpt"))
        self.saves.append((copy.deepcopy(self.model), folder))

    def resume(self):
        if not self.saves or self.random.random() < 0.6:
            self.save()
        old, folder = self.random.choice(self.saves[-2:])
        saved = ms.load_checkpoint(str(folder / "run.ckpt"))
        way, names, rename = self.random.choice(["loader", "dict", "shards"]), list(old.names), {}
        unused = self.random.sample([name for name in NAMES if name not in names] or [None], 1)[0]
        change = self.random.choice(["nothing", "regroup", "add", "remove", "rename"])
        if change == "add" and unused:
            names.append(unused)
        elif change == "remove" and len(names) > 1:
            names.pop()
        elif change == "rename" and unused and way != "loader":
            rename[names.pop()] = unused
            names.append(unused)
        new = self.set_up(names)
        if change == "nothing":
            new.groups = [Group(g.names, g.rate and Rate(g.rate.given)) for g in old.groups]
            new.rate, new.accumulate = Rate(old.rate.given), old.accumulate
        optimizer, expected = self.built(new), new.loaded(old, rename)
        if expected is None:
            before = support.values(optimizer.get_parameters())
            with pytest.raises(ValueError, match=r"accumulate|come from groups that differ"):
                self.load("strict" if rename else "loader", optimizer, saved, folder, rename)
            support.assert_same(support.values(optimizer.get_parameters()), before)
            return
        self.load(way, optimizer, saved, folder, rename)
        self.model, self.optimizer = expected, optimizer
        self.renew_step()

    def load(self, way, optimizer, saved, folder, rename):
        if way == "loader":
            ms.load_param_into_net(optimizer, saved)
        elif way == "shards":
            ms_optim.load_shards(folder, optimizer, strict=False, rename=rename)
        else:
            optimizer.load_state_dict(saved, strict=way == "strict", rename=rename)
            old_names = {new: old for old, new in rename.items()}
            for each in optimizer.parameters:
                if (name := old_names.get(each.name, each.name)) in saved:
                    each.set_data(ms.Tensor(saved[name].asnumpy().copy()))

    def check(self):
        model, optimizer = self.model, self.optimizer
        for name, layer in model.layers.items():
            assert self.parameter(name).asnumpy() == support.near(layer.weight, 1e-4), name
        assert (optimizer.global_step, optimizer.skipped_steps) == (model.step, model.skipped)
        rates = optimizer.get_lr()
        rates = support.numbers(rates if optimizer.is_group_lr else [rates] * len(model.names))
        assert rates == pytest.approx([model.rate_of(name) for name in model.names], rel=1e-5)


ACTIONS = {
    History.call: 16,
    History.resume: 3,
    History.overflow: 1,
    History.flush: 1,
    History.freeze_or_thaw: 2,
    History.load_weights: 1,
    History.train_under_model: 1,
    History.add_a_group: 1,
    History.set_the_rate: 2,
    History.meet_a_plateau: 2,
    History.set_the_step: 1,
    History.look_at_the_state: 2,
    History.copy_it: 0.5,
    History.switch_the_mode: 1,
    History.save: 1,
}


def play(seed, folder, length):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    history, played = History(seed, folder), []
    for action in history.random.choices(list(ACTIONS), list(ACTIONS.values()), k=length):
        played.append(action.__name__)
        try:
            action(history)
            history.check()
        except BaseException:
            print(f"MS_OPTIM_TEST_SEED={seed} fails after", *played)
            raise
    return played


def test_random_histories_follow_the_manual(tmp_path_factory):
    played, end = collections.Counter(), time.monotonic() + 60 * MINUTES
    for count, seed in enumerate(itertools.count(FIRST_SEED), 1):
        played.update(play(seed, tmp_path_factory.mktemp("history"), 50))
        if count >= 4 and time.monotonic() > end:
            break
    print(f"{count} histories:", dict(played))
    assert played.keys() == {action.__name__ for action in ACTIONS}
