"""What the manual says of Adam with groups, a window, skipped steps and an average, in NumPy.

It shares no code with the library. A `Run` is all that a checkpoint holds, with the set-up.
"""

import copy
from dataclasses import dataclass, field

import numpy as np

BETA1, BETA2, EPS, EMA = 0.9, 0.999, 1e-8, 0.75


@dataclass
class Layer:
    weight: np.ndarray
    m: np.ndarray | float = 0.0
    v: np.ndarray | float = 0.0
    count: int = 0
    average: np.ndarray | None = None
    window: np.ndarray | None = None  # The sum of its gradients, once it has had one.


@dataclass
class Rate:
    """A number, or a list times the factor that plateaus have left."""

    given: float | list
    factor: float = 1.0

    def at(self, step):
        is_list = isinstance(self.given, list)
        return self.factor * (self.given[min(step, len(self.given) - 1)] if is_list else self.given)

    def is_like(self, other):
        return isinstance(self.given, list) == isinstance(other.given, list)

    def carried_into(self, other):
        """A number replaces the new one. A list is the new one, and keeps the factor."""
        return Rate(other.given if isinstance(other.given, list) else self.given, self.factor)


@dataclass
class Group:
    names: list
    rate: Rate | None  # None follows the optimizer's.


@dataclass
class Run:
    rate: Rate
    groups: list
    accumulate: int
    layers: dict
    step: int = 0
    calls: int = 0
    skipped: int = 0
    scale: float = 1.0  # `rate_scale`.
    frozen: set = field(default_factory=set)

    @property
    def names(self):
        return [name for group in self.groups for name in group.names]

    def rate_of(self, name):
        [group] = [group for group in self.groups if name in group.names]
        return (group.rate or self.rate).at(self.step) * self.scale

    def call(self, gradients):
        for name, gradient in gradients.items():
            if gradient is not None and name not in self.frozen:
                layer = self.layers[name]
                layer.window = gradient + (0 if layer.window is None else layer.window)
        self.calls += 1
        return self.calls >= self.accumulate and self.flush()

    def flush(self):
        if not self.calls:
            return False
        sums = {name: each.window for name, each in self.layers.items() if each.window is not None}
        applies = all(np.isfinite(total).all() for total in sums.values())
        for name, layer in self.layers.items():
            before, layer.window = layer.weight, None
            if applies and name in sums:
                self._update(layer, sums[name] / self.calls, self.rate_of(name))
            if applies:
                old = before if layer.average is None else layer.average
                layer.average = old + (1 - EMA) * (layer.weight - old)
        self.calls, self.step, self.skipped = 0, self.step + applies, self.skipped + (not applies)
        return applies

    @staticmethod
    def _update(layer, gradient, rate):
        layer.count += 1
        layer.m = BETA1 * layer.m + (1 - BETA1) * gradient
        layer.v = BETA2 * layer.v + (1 - BETA2) * gradient**2
        correction = np.sqrt(1 - BETA2**layer.count) / (1 - BETA1**layer.count)
        layer.weight = layer.weight - rate * correction * layer.m / (np.sqrt(layer.v) + EPS)

    def add(self, group, weights):
        self.groups.append(group)
        self.layers.update({name: Layer(weights[name]) for name in group.names})

    def plateau(self, factor, least):
        rates = [group.rate or self.rate for group in self.groups]
        if any(rate.at(self.step) * self.scale > least * 1.000001 for rate in rates):
            for rate in (self.rate, *(group.rate for group in self.groups if group.rate)):
                now = rate.at(self.step) * self.scale
                rate.factor *= min(now, max(now * factor, least)) / now

    def loaded(self, saved, rename):
        """This new run, after it has loaded `saved`. None if that must be refused."""
        run, saved = copy.deepcopy(self), copy.deepcopy(saved)
        layers = {rename.get(name, name): layer for name, layer in saved.layers.items()}
        rates = {
            rename.get(name, name): group.rate for group in saved.groups for name in group.names
        }
        if saved.calls and run.accumulate == 1:
            return None
        run.layers.update({name: layers[name] for name in run.layers.keys() & layers.keys()})
        run.step, run.calls, run.skipped = saved.step, saved.calls, saved.skipped
        if saved.rate.is_like(run.rate):
            run.rate = saved.rate.carried_into(run.rate)
        run.scale = saved.scale
        for group in (group for group in run.groups if group.rate):
            found = [rates[name] for name in group.names if rates.get(name)]
            found = [rate.carried_into(group.rate) for rate in found if rate.is_like(group.rate)]
            if len({np.float32(rate.at(0)) for rate in found}) > 1:
                return None
            group.rate = found[0] if found else group.rate
        return run
