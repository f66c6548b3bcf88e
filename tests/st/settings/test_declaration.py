"""A user's class is declared as ours are, and all else follows from that declaration."""

from typing import Literal

import numpy as np
import pytest

import ms_optim
from ms_optim import sparse
from ms_optim.arguments import Beta, NonNegative, Options, Params, Unpack
from ms_optim.language import Functions, Scope, State, X
from tests import support


class Heavy(ms_optim.Optimizer):
    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 0.1,
        beta: Beta = 0.9,
        remembers: bool = True,
        direction: Literal["plain", "sign"] = "plain",
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = (State("m", when="remembers"),)

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        if s.remembers:
            s.m = g = s.beta * s.m + g
        return p - s.lr * (F.sign(g) if s.direction == "sign" else g)


def test_it_matches_torch(mode, backend):
    import torch

    theirs, _ = support.run_torch(lambda params: torch.optim.SGD(params, 0.1, momentum=0.8), 9)
    ours = Heavy(support.parameters(), beta=0.8, backend=backend)
    support.assert_close(support.run(ours, 9), theirs)


def test_groups_schedules_and_optional_state_follow():
    first, second = support.parameter([0], "first"), support.parameter([0], "second")
    groups = [
        {"params": [first], "beta": [0.0, 0.5]},
        {"params": [second], "remembers": False, "direction": "sign"},
    ]
    optimizer = Heavy(groups, 1)
    for _ in range(2):
        support.stepper(optimizer)([[4], [4]])
    assert np.ravel(support.values([first, second])).tolist() == [-10, -2]
    assert [each.name for each in optimizer.m] == ["m.first"]


def test_it_updates_rows():
    table = sparse.HostTable(np.zeros((2, 1), np.float32), Heavy, learning_rate=1, beta=0.5)
    for _ in range(2):
        table.update([1], np.array([[4.0]]))
    assert table.state_dict()["m"].tolist() == [[0], [6]]


@pytest.mark.parametrize(
    ("name", "value"), [("beta", 1.0), ("remembers", "no"), ("direction", "up"), ("bta", 0.5)]
)
def test_checks_follow_for_keywords_and_groups(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Heavy(support.parameters(), **{name: value})
    with pytest.raises((TypeError, ValueError), match=name):
        Heavy([{"params": support.parameters(), name: value}])


def no_rate(self, params): ...
def unchecked(self, params, learning_rate=1.0, axes: list = ()): ...
def reserved(self, params, learning_rate=1.0, t=1.0): ...
def clashing(self, params, learning_rate=1.0, m=1.0): ...


@pytest.mark.parametrize(
    ("init", "cause"),
    [
        (no_rate, "must take learning_rate"),
        (unchecked, "axes.*says nothing of how to check"),
        (reserved, "takes 't'"),
        (clashing, "a state and a setting named 'm'"),
    ],
)
def test_a_faulty_class_is_refused_where_it_is_defined(init, cause):
    body = {"__init__": init, "states": ("m",), "rule": vars(Heavy)["rule"]}
    with pytest.raises((TypeError, ValueError), match=cause):
        type("Faulty", (ms_optim.Optimizer,), body)
