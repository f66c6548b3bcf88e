"""maximize, gradient centralization, cautious updates, Lookahead and SWA."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from tests import support
from tests.data import catalogue_peers
from tests.support import assert_close, assert_same, parameter, paths, state_of, values
from tests.table import every_row

EAGER, PRIMITIVE = ("pynative", "fused"), ("graph", "primitive")
ALL_AT_ONCE = {"maximize": True, "cautious": True, "lookahead": 3, "swa_start": 2, "swa_every": 2}


def averaged(optimizer):
    with optimizer.averaged():
        return values(optimizer.parameters)


def without_row_means(array):
    is_matrix = array.ndim > 1 and array[0].size > 1
    return array - array.mean(tuple(range(1, array.ndim)), keepdims=True) if is_matrix else array


@paths(EAGER)
def test_maximize_climbs_but_still_decays(mode, backend):
    import torch

    shared = {"momentum": 0.9, "weight_decay": 0.1, "maximize": True}
    ours = ms_optim.SGD(support.parameters(), 0.05, backend=backend, **shared)
    theirs, _ = support.run_torch(lambda params: torch.optim.SGD(params, 0.05, **shared), 50)
    assert_close(support.run(ours, 50), theirs)


@paths(EAGER, PRIMITIVE)
@pytest.mark.parametrize("name", ["Adam", "AdamWeightDecay"])
def test_centralization_takes_in_coupled_decay_as_the_stock_classes_do(name, mode, backend):
    """The stock op has no CPU kernel, so the stock class gets gradients centralized in NumPy."""
    shapes, decay, is_coupled = ((4, 16), (9,), (4, 3, 2, 2), (6, 1)), 0.3, name == "Adam"
    group = {"params": support.parameters(shapes), "grad_centralization": True}
    ours = getattr(ms_optim, name)([group], 0.01, eps=1e-3, weight_decay=decay, backend=backend)
    actual = support.run(ours, 50)

    ms.set_context(mode=ms.PYNATIVE_MODE)
    stock = getattr(nn, name)(
        support.parameters(shapes), 0.01, eps=1e-3, weight_decay=0.0 if is_coupled else decay
    )
    for number in range(50):
        pairs = zip(support.gradient_arrays(number, shapes), values(stock.parameters))
        stock(
            tuple(support.tensor(without_row_means(g + is_coupled * decay * w)) for g, w in pairs)
        )
    assert_close(actual, values(stock.parameters))


@paths(EAGER, PRIMITIVE)
def test_cautious_adamw_matches_timm(mode, backend):
    settings = catalogue_peers.CASES["adamw-cautious"][1]
    optimizer = ms_optim.AdamW(support.parameters(), backend=backend, **settings)
    assert_close(support.run(optimizer, 50), catalogue_peers.stored("adamw-cautious"))


def test_caution_spares_decoupled_decay_however_the_rule_spells_it():
    def inside(F, p, g, m, lr=0.1, weight_decay=0.5):
        return p - lr * (m + weight_decay * p), g

    def before(F, p, g, m, lr=0.1, weight_decay=0.5):
        return (1 - lr * weight_decay) * p - lr * m, g

    def added(F, p, g, m, lr=0.1, weight_decay=0.5):
        return p + -lr * m + p * weight_decay * -lr, g

    for rule in (inside, before, added):
        weight = parameter([2.0] * 4)
        step = support.stepper(ms_optim.from_rule(rule, ["m"])([weight], cautious=True))
        step([[1.0, 1.0, 1.0, -1.0]])  # No momentum yet, so nothing agrees.
        assert_close(values([weight]), [[1.9] * 4], 1e-6)
        step([[1.0, -1.0, 0.0, -1.0]])  # Half agree, and step twice as far.
        assert_close(values([weight]), [[1.605, 1.805, 1.805, 2.005]], 1e-6)


def test_caution_changes_nothing_where_every_step_descends():
    """Coupled decay is part of the gradient that a step has to agree with."""
    plain, cautious = (
        ms_optim.SGD(support.parameters(), weight_decay=2.0, cautious=flag)
        for flag in (False, True)
    )
    assert_close(support.run(cautious, 10), support.run(plain, 10), 1e-6)


def test_caution_counts_steps_too_small_to_move_a_weight():
    weight = parameter([1e6, 0.0])
    support.stepper(ms_optim.SGD([weight], 1e-3, cautious=True))([[1.0, 1.0]])
    assert_same(values([weight]), [np.float32([1e6, -1e-3])])


@paths(EAGER, PRIMITIVE)
def test_lookahead_matches_pytorch_optimizer(mode, backend):
    optimizer = ms_optim.AdamW(
        support.parameters(),
        0.01,
        weight_decay=0.3,
        lookahead=6,
        lookahead_alpha=0.3,
        backend=backend,
    )
    met = support.run(optimizer, 48)
    assert_close(support.run(optimizer, 2, first=48), catalogue_peers.stored("lookahead"))
    assert_same(averaged(optimizer), met)


def test_lookahead_of_one_is_a_lower_rate():
    optimizer = ms_optim.SGD(support.parameters(), 0.2, lookahead=1, lookahead_alpha=0.25)
    plain = ms_optim.SGD(support.parameters(), 0.05)
    assert_close(support.run(optimizer, 5), support.run(plain, 5), 1e-6)


@paths(EAGER, PRIMITIVE)
def test_swa_matches_torch(mode, backend):
    import torch

    ours = ms_optim.SGD(support.parameters(), 0.1, swa_start=10, swa_every=3, backend=backend)
    assert_same(support.run(ours, 12), averaged(ours))  # Nothing is averaged yet.
    support.run(ours, 38, first=12)

    network = torch.nn.ParameterList(map(torch.tensor, support.random_arrays()))
    theirs, swa = torch.optim.SGD(network, 0.1), torch.optim.swa_utils.AveragedModel(network)
    for number in range(50):
        for weight, gradient in zip(network, support.gradient_arrays(number)):
            weight.grad = torch.tensor(gradient)
        theirs.step()
        if number + 1 in range(13, 51, 3):
            swa.update_parameters(network)
    assert_close(averaged(ours), [weight.detach().numpy() for weight in swa.parameters()])
    assert_close(values(ours.parameters), [weight.detach().numpy() for weight in network])


def test_modifiers_resume_mid_cycle(tmp_path):
    unbroken, resumed = (
        ms_optim.Adam(support.parameters(seed=seed), **ALL_AT_ONCE) for seed in (0, 1)
    )
    support.run(unbroken, 5)
    ms.save_checkpoint(unbroken, str(tmp_path / "run.ckpt"))
    ms.load_param_into_net(resumed, ms.load_checkpoint(str(tmp_path / "run.ckpt")))
    assert_same(support.run(resumed, 6, first=5), support.run(unbroken, 6, first=5))
    assert_same(state_of(resumed), state_of(unbroken))


def test_a_group_switches_modifiers_off():
    first, *rest = support.parameters()
    off = {"maximize": False, "cautious": False, "lookahead": None, "swa_start": None}
    mixed = ms_optim.Adam([{"params": [first]}, {"params": rest, **off}], **ALL_AT_ONCE)
    modified, plain = (ms_optim.Adam(support.parameters(), **each) for each in (ALL_AT_ONCE, {}))
    expected = support.run(modified, 7)[:1] + support.run(plain, 7)[1:]
    assert_same(support.run(mixed, 7), expected)
    assert_same(averaged(mixed), averaged(modified)[:1] + expected[1:])


@pytest.mark.full
@every_row
def test_every_optimizer_takes_every_modifier(row):
    """Climbing the negated gradients is descending, whatever else is switched on."""
    settings = {**ALL_AT_ONCE, "grad_centralization": True}
    climbing = row.build(support.parameters(), **settings)
    descending = row.build(support.parameters(), **{**settings, "maximize": False})
    step = support.stepper(climbing)
    for number in range(7):
        step([-gradient for gradient in support.gradient_arrays(number)])
    weights = support.run(descending, 7)
    assert_close(values(climbing.parameters), weights, 1e-6)
    assert_close(averaged(climbing), averaged(descending), 1e-6)
    assert not np.allclose(weights[0], support.run(row.build(support.parameters()), 7)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lookahead": 0}, "lookahead.* at least 1, got 0"),
        ({"lookahead": True}, "lookahead.* an integer, got True"),
        ({"lookahead": 5, "lookahead_alpha": 0}, "lookahead_alpha.* got 0"),
        ({"lookahead_alpha": 0.8}, "lookahead_alpha=0.8 needs lookahead"),
        ({"swa_start": -1}, "swa_start.* got -1"),
        ({"swa_every": 5}, "swa_every=5 needs swa_start"),
        ({"swa_start": 0, "ema": 0.9}, "either ema=0.9 or swa_start=0"),
        ({"cautious": 1}, "cautious.* True or False, got 1"),
    ],
)
def test_bad_modifiers_are_refused_in_an_optimizer_and_in_a_group(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ms_optim.SGD(support.parameters(), **settings)
    with pytest.raises((TypeError, ValueError), match=message):
        ms_optim.SGD([{"params": support.parameters(), **settings}])


@pytest.mark.parametrize(("agreeing", "factor"), [(50, 200), (1, 1000)])
def test_a_cautious_step_is_scaled_up_at_most_a_thousand_times(agreeing, factor):
    weight = support.parameter(np.zeros(10_000))
    step = support.stepper(ms_optim.Momentum([weight], 1, 0.5, cautious=True))
    step([np.ones(10_000)])
    step([np.where(np.arange(10_000) < agreeing, 0.5, -0.1)])
    np.testing.assert_allclose(weight.asnumpy()[[0, -1]], [-1 - factor, -1], rtol=1e-6)
