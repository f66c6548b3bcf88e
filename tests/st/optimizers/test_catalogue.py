"""What single optimizers promise, beyond matching their peers."""

import ast
import inspect

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from tests import support
from tests.data import catalogue_peers
from tests.support import assert_close, assert_same, parameter, paths, state_of, values

EAGER = ("pynative", "fused")
DROP_INS = (
    "SGD Momentum ASGD Adam AdamWeightDecay Adagrad ProximalAdagrad FTRL Adadelta AdaMax Rprop"
)


def averaged(optimizer):
    with optimizer.averaged():
        return values(optimizer.parameters)


@paths(EAGER, ("graph", "primitive"))
def test_schedule_free_averaging_survives_a_first_rate_of_zero(mode, backend):
    weight = parameter([1.0])
    optimizer = ms_optim.ScheduleFreeSGD([weight], [0.0, 0.1, 0.1], backend=backend)
    step = support.stepper(optimizer)
    assert_same(averaged(optimizer), [np.float32([1.0])])
    for evaluated, trained in [(1, 1), (0.9, 0.9), (0.85, 0.845)]:
        step([[1.0]])
        assert_close(averaged(optimizer), [evaluated], 1e-6)
        assert_close(values([weight]), [trained], 1e-6)


@pytest.mark.parametrize("case", [case for case in catalogue_peers.CASES if "free" in case])
def test_schedule_free_evaluates_where_its_authors_do(case):
    name, settings, _, _ = catalogue_peers.CASES[case]
    optimizer = getattr(ms_optim, name)(support.parameters(), **settings)
    support.run(optimizer, 50)
    assert_close(averaged(optimizer), catalogue_peers.stored(f"{case} averaged"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("ScheduleFreeAdamW", {}), ("Prodigy", {"d0": 0.01}), ("SGD", {"lookahead": 2})],
)
def test_copies_of_the_weights_follow_weights_loaded_after_construction(name, settings):
    late = getattr(ms_optim, name)(support.parameters(seed=1), **settings)
    for weight, array in zip(late.parameters, support.random_arrays()):
        weight.set_data(support.tensor(array))
    early = getattr(ms_optim, name)(support.parameters(), **settings)
    assert_same(support.run(late, 5), support.run(early, 5))


@paths(EAGER)
def test_prodigy_finds_the_distance_that_its_authors_do(mode, backend):
    optimizer = ms_optim.Prodigy(support.parameters(), d0=1e-4, backend=backend)
    step, estimates = support.stepper(optimizer), []
    for _ in range(50):
        step(catalogue_peers.bowl_gradients(values(optimizer.parameters)))
        estimates.append(float(optimizer.d[0].asnumpy()))
    assert estimates[-1] > 1000 * estimates[0]
    # d compounds the rounding of the first tiny moves: the authors' own float32 and float64 runs
    # differ by 4e-5 in d and by 1.2e-3 in the weights.
    with np.load(catalogue_peers.FIGURES) as figures:
        np.testing.assert_allclose(estimates, figures["prodigy-bowl d"], rtol=1e-4)
    assert_close(values(optimizer.parameters), catalogue_peers.stored("prodigy-bowl"), 1e-3)


def test_prodigy_has_one_estimate_across_groups_gaps_and_added_parameters():
    first, second, third = support.parameters()
    groups = [{"params": [first]}, {"params": [second], "cautious": True}]
    optimizer = ms_optim.Prodigy(groups, d0=1e-3)
    for number in range(12):
        if number == 8:
            optimizer.add_param_group({"params": [third]})
        gradients = catalogue_peers.bowl_gradients(values([first, second, third]))
        gradients[1] = None if number % 2 else gradients[1]
        support.stepper(optimizer)(gradients)
        [estimate] = {float(each) for each in values(optimizer.d)}
    assert estimate > 0.01


@paths(EAGER)
def test_adam_with_torch_conventions(mode, backend):
    import torch

    for decoupled in (False, True):
        shared = {"eps": 1e-2, "weight_decay": 0.3, "decoupled_weight_decay": decoupled}
        ours = ms_optim.Adam(
            support.parameters(), 0.01, eps_after_correction=True, backend=backend, **shared
        )
        theirs, _ = support.run_torch(lambda p, s=shared: torch.optim.Adam(p, 0.01, **s), 50)
        assert_close(support.run(ours, 50), theirs)


@pytest.mark.parametrize(
    ("theirs", "ours", "settings"),
    [
        *((name, name, {}) for name in ("AdamW", "NAdam", "RAdam", "Adadelta")),
        ("Adam", "Adam", {"eps_after_correction": True}),
        ("SGD", "SGD", {"learning_rate": 1e-3}),
        ("ASGD", "ASGD", {"learning_rate": 0.01}),
        (
            "Adagrad",
            "Adagrad",
            {"learning_rate": 0.01, "accum": 0, "eps": 1e-10, "eps_in_root": False},
        ),
        ("Adamax", "AdaMax", {"learning_rate": 2e-3, "eps_in_max": True}),
        (
            "RMSprop",
            "RMSProp",
            {"learning_rate": 0.01, "decay": 0.99, "epsilon": 1e-8, "convention": "torch"},
        ),
        ("Rprop", "Rprop", {"learning_rate": 0.01}),
    ],
)
def test_the_documented_arguments_give_torch_s_defaults(theirs, ours, settings):
    import torch

    actual = support.run(getattr(ms_optim, ours)(support.parameters(), **settings), 50)
    assert_close(actual, support.run_torch(getattr(torch.optim, theirs), 50)[0])


@pytest.mark.skipif(support.DEVICE != "CPU", reason="about the stock CPU kernels")
@pytest.mark.parametrize(
    ("name", "settings", "gradient", "stock", "ours"),
    [
        ("Momentum", {"momentum": 0.5, "use_nesterov": True}, 1, -1, -1.5),
        ("Adagrad", {"accum": 9.0, "update_slots": False}, 4, -4 / 5, -4 / 3),
        ("FTRL", {"initial_accum": 0.0, "l1": 1.0}, -4, 1.25, 0.75),
        ("ProximalAdagrad", {"accum": 0.0}, 0, np.nan, 0),
    ],
)
def test_the_documented_faults_of_stock_kernels_are_not_kept(name, settings, gradient, stock, ours):
    for module, expected in ((nn, stock), (ms_optim, ours)):
        weight = parameter([0.0])
        getattr(module, name)([weight], learning_rate=1.0, **settings)(
            (support.tensor([gradient]),)
        )
        np.testing.assert_allclose(weight.asnumpy(), expected, rtol=1e-6)


def test_adam_has_tensorflow_s_epsilon_by_default():
    optimizer = ms_optim.Adam(support.parameters(), **catalogue_peers.CASES["keras-adam"][1])
    assert_close(support.run(optimizer, 50), catalogue_peers.stored("keras-adam"))


def positional_arguments(optimizer):
    """From the source, since the stock decorators hide the signature."""
    members = ast.parse(inspect.getsource(optimizer)).body[0].body
    [arguments] = [each.args for each in members if getattr(each, "name", "") == "__init__"]
    return [each.arg for each in arguments.args], list(map(ast.literal_eval, arguments.defaults))


@pytest.mark.parametrize("name", DROP_INS.split())
def test_a_drop_in_has_the_stock_arguments_and_state(name):
    classes = getattr(ms_optim, name), getattr(nn, name)
    assert positional_arguments(classes[0]) == positional_arguments(classes[1])
    required = (0.1, 0.9) if name == "Momentum" else ()
    ours, stock = (each(support.parameters(), *required) for each in classes)
    for attribute, state in vars(stock).items():
        if isinstance(state, ms.ParameterTuple) and "param" not in attribute:
            assert [each.name for each in getattr(ours, attribute)] == [each.name for each in state]


@pytest.mark.parametrize("name", ["Adagrad", "FTRL", "AdaMax", "Rprop"])
def test_the_stock_class_resumes_our_checkpoint(name, tmp_path):
    ours, path = getattr(ms_optim, name)(support.parameters()), str(tmp_path / "ours.ckpt")
    support.run(ours, 5)
    ms.save_checkpoint(ours, path)
    stock = getattr(nn, name)(support.parameters(seed=1))
    assert ms.load_param_into_net(stock, ms.load_checkpoint(path))[0] == []
    assert_close(support.run(stock, 5, first=5), support.run(ours, 5, first=5), 1e-6)


@paths(EAGER)
@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("Adagrad", {"accum": 0, "eps": 0}, [1, 0.9]),
        ("ProximalAdagrad", {"accum": 0}, [1, 0.9]),
        ("FTRL", {"initial_accum": 0}, [0, 0.9]),
    ],
)
def test_a_sum_of_zero_gives_no_nan(name, settings, expected, mode, backend):
    weight = parameter([1.0, 1.0])
    optimizer = getattr(ms_optim, name)([weight], learning_rate=0.1, backend=backend, **settings)
    support.stepper(optimizer)([[0.0, 2.0]])
    assert_close(values([weight]), [expected], 1e-6)


@pytest.mark.parametrize("name", ["FTRL", "ProximalAdagrad"])
def test_l1_is_symmetric_and_gives_exact_zeros(name):
    weight = parameter([0.0] * 4)
    optimizer = getattr(ms_optim, name)([weight], 0.0, learning_rate=1.0, l1=1.0)
    support.stepper(optimizer)([[-4.0, -0.5, 0.5, 4.0]])
    assert_same(values([weight]), [np.float32([0.75, 0, 0, -0.75])])


def test_ftrl_rests_while_its_rate_is_zero():
    warmed = ms_optim.FTRL(support.parameters(), learning_rate=[0.0, 0.1])
    assert_same(support.run(warmed, 1), support.random_arrays())
    plain = ms_optim.FTRL(support.parameters(), learning_rate=0.1)
    assert_close(support.run(warmed, 5, first=1), support.run(plain, 5, first=1), 1e-6)


def test_adagrad_keeps_its_sums_without_update_slots():
    weight = parameter([1.0])
    optimizer = ms_optim.Adagrad([weight], 0.25, 0.1, update_slots=False)
    support.stepper(optimizer)([[3.0]])
    assert_close(values([weight, *optimizer.accum]), [0.4, 0.25], 1e-6)


@pytest.mark.parametrize("name", ["Lion", "Rprop", "Adagrad", "ProximalAdagrad", "FTRL"])
def test_a_nan_gradient_shows_in_the_weight(name):
    weight = parameter([1.0, 1.0])
    support.stepper(getattr(ms_optim, name)([weight]))([[np.nan, 1.0]])
    assert np.isnan(values([weight])[0]).tolist() == [True, False]


@pytest.mark.parametrize("name", ["FTRL", "Rprop"])
def test_state_that_rounding_would_break_is_not_compressed(name):
    with pytest.raises(ValueError, match=f"{name} cannot take state_dtype='int8'"):
        getattr(ms_optim, name)(support.parameters(), state_dtype="int8")


@pytest.mark.parametrize(
    ("pair", "message"),
    [({"etas": (1.0, 1.2)}, r"etas\[0\].*1\.0"), ({"etas": [0.5, 0.9]}, r"etas\[1\].*0\.9")],
)
def test_rprop_names_the_bad_half_of_a_pair(pair, message):
    with pytest.raises(ValueError, match=message):
        ms_optim.Rprop(support.parameters(), **pair)


@pytest.mark.parametrize("library", [nn, ms_optim])
@pytest.mark.parametrize(("name", "argument"), [("Rprop", "etas"), ("AdaFactor", "eps")])
@pytest.mark.parametrize(("value", "error"), [(0.5, TypeError), ((0.5, 1.2, 2.0), ValueError)])
def test_what_is_no_pair_raises_the_stock_error(library, name, argument, value, error):
    with pytest.raises(error, match=argument):
        getattr(library, name)(support.parameters(), **{argument: value})


def test_adopt_only_measures_in_its_first_update():
    optimizer = ms_optim.ADOPT(support.parameters(), weight_decay=0.5, decoupled_weight_decay=True)
    assert_same(support.run(optimizer, 1), support.random_arrays())
    squares = support.gradient_arrays(0)[1] ** 2
    np.testing.assert_array_equal(state_of(optimizer)["exp_avg_sq.layer1.weight"], squares)
