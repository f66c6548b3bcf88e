"""What the traced step means: its order, its rates, its counts, and what it tells a table."""

import numpy as np
import pytest

import ms_optim
from ms_optim import schedules, sparse
from ms_optim.compiler.counts import UPDATES
from ms_optim.compiler.passes import arrange
from ms_optim.compiler.program import GRADIENT
from ms_optim.compiler.rows import APPLIED, FROZEN, GRADIENT_FACTOR, SQUARES, of_table
from tests.support import near, parameter
from tests.ut.compiler.machine import Machine


def test_gradients_are_unscaled_averaged_and_then_clipped():
    options = {"loss_scale": 4.0, "accumulate": 2, "clip_norm": 2.5, "clip_value": 1.75}
    machine = Machine(ms_optim.SGD, [parameter([0, 0])], learning_rate=1, **options)
    machine.by_definition([[24, 0]])
    assert (machine["applied"], machine["global_step"]) == (0, 0)
    machine.by_definition([[0, 32]])
    assert machine["grad_norm"] == 5 and machine.weights[0] == near([-1.5, -1.75])


def test_an_overflow_changes_only_the_scale_and_the_skips():
    machine = Machine(ms_optim.Adam, [parameter([1])], loss_scale=ms_optim.DynamicLossScale(8))
    before = dict(machine.memory)
    machine.by_definition([[np.inf]])
    changed = {key[1].name for key, old in before.items() if np.any(machine.memory[key] != old)}
    assert changed == {"current_loss_scale", "skipped_steps", "grad_norm", "nonfinite"}
    assert machine["current_loss_scale"] == 4


def test_a_rate_is_its_own_times_its_plateau_factor_times_rate_scale():
    rates = [{}, {"lr": 2.0}, {"lr": schedules.constant(4)}, {"lr": [8.0]}, {"lr_scale": 16}]
    groups = [{"params": [parameter([0], f"w{n}")], **each} for n, each in enumerate(rates)]
    machine = Machine(ms_optim.SGD, groups, learning_rate=1)
    machine["rate_scale"], machine["scheduled_rate_factor_group_2"] = 0.5, 0.25
    machine.by_definition([[-1]] * 5)
    assert np.ravel(machine.weights).tolist() == [0.5, 1, 0.5, 4, 8]


def counts(machine):
    return [machine.memory[index, UPDATES] for index in range(len(machine.weights))]


def test_a_parameter_counts_its_own_updates():
    machine = Machine(ms_optim.Adam, [parameter([0], "a"), parameter([0], "b")])
    machine["global_step"] = 100
    for second in ([1], None, [1]):
        machine.by_definition([[1], second])
    assert counts(machine) == [3, 2] and machine["global_step"] == 103
    assert machine["beta1_power"] == pytest.approx(0.9**3)


@pytest.mark.parametrize(
    ("powers", "count"),
    [
        ({"beta1_power": 1, "beta2_power": 1}, 0),
        ({"beta1_power": 1}, 0),
        ({"beta1_power": 0.9**20, "beta2_power": 0.999**20}, 20),
        ({"beta1_power": 0, "beta2_power": float(np.float32(0.999)) ** 5000}, 5000),
        ({"beta1_power": 0, "beta2_power": 0}, 3),
    ],
)
def test_writing_the_stock_powers_sets_the_count_of_that_rule_only(powers, count):
    groups = [
        {"params": [parameter([0], "a")]},
        {"params": [parameter([0])], "rule": ms_optim.AdamW},
    ]
    machine = Machine(ms_optim.Adam, groups)
    for step in range(5):
        for name, value in powers.items() if step == 3 else ():
            machine[name] = value
        machine.by_definition([[1], [1]])
    assert counts(machine) == [count + 2, 5]


@pytest.mark.parametrize(
    ("squares", "norm", "applied"), [(64, 5, 1), (FROZEN, 3, 0), (np.inf, np.inf, 0)]
)
def test_a_table_joins_the_norm_and_is_told_what_the_step_did(squares, norm, applied):
    inputs = (GRADIENT_FACTOR, APPLIED, "lr", "t")
    params = [sparse.Embedding(2, 2).handle, parameter([0])]
    options = {"loss_scale": 2.0, "clip_norm": 1.0, "skip_nonfinite": True}
    machine = Machine(ms_optim.SGD, params, {0: inputs}, learning_rate=0.25, **options)
    machine[of_table(SQUARES, 0)] = squares
    machine.by_timetable([[6]])
    assert len(machine.program.members) == 1 and machine["grad_norm"] == norm
    assert [machine[of_table(name, 0)] for name in inputs] == near([0.5 / norm, applied, 0.25, 1])


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0}])
def test_statistics_add_no_pass_and_no_load(options):
    def loads(**more):
        [works] = arrange(Machine(ms_optim.AdamW, **options, **more).program).kernels
        return [{each.attr for each in works[t].needed} for t in sorted(works) if works[t].needed]

    assert loads(statistics=True) == loads() and GRADIENT in loads()[0]
