"""Ordering a program into passes, or rewriting it, changes nothing that it computes."""

import numpy as np
import pytest

import ms_optim
from ms_optim.compiler.passes import Tick, arrange, tick_of
from ms_optim.compiler.program import GRADIENT, setting
from ms_optim.compiler.specialize import specialized, without_update
from ms_optim.compiler.turns import LAST_TURN, in_turns, needs_all_gradients
from ms_optim.language import nodes
from tests import support
from tests.table import ROWS
from tests.ut.compiler.machine import Machine

ON_MATRICES = ("Muon", "NorMuon", "Shampoo", "SOAP")
ELEMENTWISE = [
    r for r in ROWS if r.name in ms_optim.names() and r.name not in ON_MATRICES and not r.make
]
OPTIONS = {
    "plain": {},
    "whole step": {"clip_norm": 1.0, "accumulate": 2, "skip_nonfinite": True, "loss_scale": 2.0},
    "modifiers": {"cautious": True, "ema": 0.5, "maximize": True},
}


def gradients(step):
    """With one missing now and then."""
    return [None if (step + n) % 4 == 1 else g for n, g in enumerate(support.gradient_arrays(step))]


def assert_same_memory(ours, theirs):
    for key, value in theirs.memory.items():
        if key[1] != GRADIENT:
            np.testing.assert_allclose(ours.memory[key], value, 1e-9, err_msg=str(key))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("row", ELEMENTWISE, ids=lambda row: row.name)
def test_the_timetable_computes_what_the_program_says(row, options):
    defined, ordered = (
        Machine(getattr(ms_optim, row.name), **row.settings, **options) for _ in "ab"
    )
    start = defined.weights
    for step in range(4):
        defined.by_definition(gradients(step))
        ordered.by_timetable(gradients(step))
    assert_same_memory(ordered, defined)
    assert not np.array_equal(defined.weights[0], start[0])


@pytest.mark.parametrize(
    ("name", "options", "passes"),
    [
        ("AdamW", {}, 1),
        ("AdamW", {"accumulate": 2, "ema": 0.9, "clip_value": 1.0}, 1),
        ("AdamW", {"clip_norm": 1.0, "skip_nonfinite": True}, 2),
        ("AdamW", {"cautious": True}, 2),
        ("Lamb", {}, 2),
        ("Lamb", {"clip_norm": 1.0}, 3),
    ],
)
def test_only_a_reduction_ends_a_pass(name, options, passes):
    program = Machine(getattr(ms_optim, name), learning_rate=0.1, **options).program
    assert [tick_of(time) for time in arrange(program).times].count(Tick.ELEMENT) == passes


def test_a_matrix_function_runs_between_two_passes():
    program = Machine(ms_optim.Muon, support.parameters([(4, 3)]), learning_rate=0.1).program
    ticks = [tick_of(time) for time in arrange(program).times if tick_of(time) > Tick.TENSOR]
    assert ticks.count(Tick.OPS) == 1 and ticks[-3:] == [Tick.ELEMENT, Tick.OPS, Tick.ELEMENT]


def test_shared_settings_are_put_into_the_program():
    whole, special = (Machine(ms_optim.SGD, momentum=0.9) for _ in "ab")
    special.program = specialized(special.program, all_present=True)
    for step in range(3):
        whole.by_definition(support.gradient_arrays(step))
        special.by_timetable(support.gradient_arrays(step))
    assert_same_memory(special, whole)
    for machine, is_read in ((whole, True), (special, False)):
        values = nodes.walk(each.value for each in machine.program.kernels[0].stores)
        assert (setting("weight_decay") in values) is is_read


def test_a_call_that_only_accumulates_writes_no_weight():
    whole, short = (Machine(ms_optim.Adam, accumulate=3) for _ in "ab")
    short.program = without_update(short.program)
    for step in range(2):
        whole.by_definition(gradients(step))
        short.by_timetable(gradients(step))
    assert_same_memory(short, whole)
    assert {each.slot.name for each in short.program.kernels[0].stores} == {"accumulated", "seen"}


def test_a_step_in_turns_is_the_whole_step():
    whole, parted = (Machine(ms_optim.Adam, ema=0.5) for _ in "ab")
    parted.program = in_turns(parted.program)
    had_turn = parted.program.kernels[0].slots[-1]
    parted.memory.update({(index, had_turn): np.float64(0) for index in range(3)})
    for step in range(3):
        whole.by_definition(given := gradients(step))
        for is_last, taken in enumerate(([given[0], None, None], [None, *given[1:]])):
            parted[LAST_TURN.name] = is_last
            parted.by_timetable(taken)
    assert_same_memory(parted, whole)


def test_a_total_needs_all_gradients():
    programs = (
        Machine(ms_optim.Lamb, learning_rate=0.1, clip_norm=each).program for each in (None, 1)
    )
    assert list(map(needs_all_gradients, programs)) == [False, True]
