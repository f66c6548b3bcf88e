"""What changes between saving and loading has the meaning that docs/checkpoints.md gives it."""

import copy
import warnings

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from ms_optim import schedules
from tests import support
from tests.support import load, loaders, near, numbers, parameter, stepper, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:loading ")


def ones(optimizer, steps):
    step = stepper(optimizer)
    for _ in range(steps):
        step([np.ones(each.shape) for each in optimizer.parameters])
    return numbers(optimizer.parameters)


def weights(names, value=0):
    return [parameter([value], name) for name in names]


@loaders("lenient")
@pytest.mark.parametrize("name", ["Adam", "ScheduleFreeSGD"])
def test_a_new_layer_starts_as_new(name, loader, mode, backend, tmp_path):
    def build(params):
        return getattr(ms_optim, name)(params, 0.1, backend=backend)

    first = build(weights("a", 1))
    ones(first, 10)
    second = build([*weights("a"), *weights("b", 5)])
    missing, _ = load(loader, second, through_a_file(first, tmp_path))
    assert "ms_optim.updates.b" in missing
    assert ones(second, 1) == near([*ones(first, 1), 4.9])


def test_a_new_layer_shares_what_its_rule_keeps_for_all():
    first = ms_optim.Prodigy(weights("a"), d0=0.01)
    ones(first, 8)
    second = ms_optim.Prodigy(weights("ab"), d0=0.01)
    second.load_state_dict(first.state_dict(), strict=False)
    assert float(second.d[1]) == float(first.d[0]) > 0.01


def test_a_layer_under_another_rule_takes_no_count_without_its_state(tmp_path):
    def build(rule):
        return ms_optim.AdamW(
            [{"params": weights("a")}, {"params": weights("b", 5), "rule": rule}], 0.1
        )

    first, second = build(None), build(ms_optim.ScheduleFreeAdamW)
    ones(first, 3)
    with pytest.raises(ValueError, match=r"cannot take: .*'exp_avg_sq\.b'"):
        ms.load_param_into_net(second, through_a_file(first, tmp_path))
    second.load_state_dict(first.state_dict(), strict=False)
    assert ones(second, 1)[1] == near(4.9)


def test_an_option_that_comes_on_starts_beside_the_saved_state(tmp_path):
    first, second = (
        ms_optim.Adam(weights("a"), 0.1),
        ms_optim.Adam(weights("a"), 0.1, use_amsgrad=True),
    )
    ones(first, 3)
    assert ms.load_param_into_net(second, through_a_file(first, tmp_path)) == (["vhat.a"], [])
    assert ones(second, 1) == near(ones(first, 1))


@loaders()
def test_a_constant_rate_replaces_a_saved_schedule(loader, mode, backend, tmp_path):
    first = ms_optim.SGD(weights("w"), schedules.linear(1, 0, 2), backend=backend)
    before, second = ones(first, 2), ms_optim.SGD(weights("w"), 0.1, backend=backend)
    with pytest.warns(UserWarning, match="constructor's rate replaces the saved schedule"):
        load(loader, second, through_a_file(first, tmp_path))
    assert before - ones(second, 1) == near([0.1])


@loaders()
@pytest.mark.parametrize(
    ("old", "new", "rate"),
    [
        (0.5, [4, 3, 2, 1], 2),
        ([1, 1, 1], 0.25, 0.25),
        ([1, 1, 1], [4, 3, 2], 2),
        ([1, 1, 1], schedules.linear(1, 0, 4), 0.5),
        (0.5, 0.25, 0.5),
    ],
)
def test_schedules_are_the_constructors(old, new, rate, loader, tmp_path):
    first, second = ms_optim.SGD(weights("w"), old), ms_optim.SGD(weights("w"), new)
    before = ones(first, 2)
    load(loader, second, through_a_file(first, tmp_path))
    assert float(second.get_lr()) == rate
    assert before - ones(second, 1) == near([rate])


def grouped(rates, **options):
    groups = [{"params": weights(names), "lr": rate} for names, rate in rates.items()]
    return ms_optim.SGD(groups, **options)


@loaders()
def test_group_rates_follow_their_parameters(loader, mode, backend, tmp_path):
    first = grouped({"a": 0.5, "b": 0.001}, backend=backend)
    ms.ops.assign(first.get_lr_parameter(first.parameters[0]), ms.Tensor(0.1))
    second = grouped({"b": 0.001, "a": 0.5}, backend=backend)
    load(loader, second, through_a_file(first, tmp_path))
    assert ones(second, 1) == near([-0.001, -0.1])


def test_a_stock_files_group_rates_are_recognised_in_another_order(tmp_path):
    def stock(rates):
        return nn.SGD([{"params": weights(name), "lr": rate} for name, rate in rates.items()])

    second = grouped({"b": 0.001, "a": 0.1})
    ms.load_param_into_net(second, through_a_file(stock({"a": 0.1, "b": 0.001}), tmp_path))
    assert ones(second, 1) == near([-0.001, -0.1])
    with pytest.raises(ValueError, match=r"order has changed.*'learning_rate_group_0'"):
        ms.load_param_into_net(
            grouped({"a": 1, "b": 2}), through_a_file(stock({"b": 3, "a": 4}), tmp_path)
        )


def test_groups_can_be_split_but_not_merged_across_rates():
    first = grouped({"ab": 0.1, "c": 0.2})
    split, merged = grouped({"a": 1, "b": 2, "c": 3}), grouped({"a": 1, "bc": 2})
    split.load_state_dict(first.state_dict())
    assert numbers(split.get_lr()) == near([0.1, 0.1, 0.2])
    with pytest.raises(ValueError, match="'learning_rate_group_1' come from groups that differ"):
        merged.load_state_dict(first.state_dict())
    merged.load_state_dict(first.state_dict(), strict=False)
    assert numbers(merged.get_lr()) == near([0.1, 2, 2])


@pytest.mark.parametrize("listed", [[0.7], [0.7, 0.8]])
def test_a_saved_list_gives_nothing_to_a_constant_rate(listed):
    merged = grouped({"ab": 1})
    with pytest.warns(UserWarning, match="another length or kind"):
        merged.load_state_dict(grouped({"a": listed, "b": 0.2}).state_dict())
    assert numbers(merged.get_lr()) == near([0.2, 0.2])


def test_a_saved_rate_scale_holds_for_new_groups_too():
    first = grouped({"a": 0.5}, learning_rate=1.0)
    first.rate_scale = 0.1
    for rate in (1.0, [1.0]):
        second = grouped({"a": 0.5, "b": 0.5}, learning_rate=rate)
        second.load_state_dict(first.state_dict(), strict=False)
        assert numbers(second.get_lr()) == near([0.05, 0.05])


def test_rates_that_were_filtered_out_are_the_constructors(tmp_path):
    first, second = grouped({"a": 0.5}, learning_rate=1.0), grouped({"a": 0.25}, learning_rate=0.1)
    saved = through_a_file(first, tmp_path)
    ms.load_param_into_net(
        second, {k: v for k, v in saved.items() if not k.startswith("learning_rate")}
    )
    assert ones(second, 1) == near([-0.25])


@loaders()
@pytest.mark.parametrize(("length", "calls"), [(2, 1), (6, 3)])
def test_an_open_window_goes_on_to_its_new_length(length, calls, loader, mode, backend, tmp_path):
    first = ms_optim.SGD(weights("w"), 1, accumulate=4, backend=backend)
    ones(first, 3)
    second = ms_optim.SGD(weights("w"), 1, accumulate=length, backend=backend)
    load(loader, second, through_a_file(first, tmp_path))
    assert ones(second, calls) == near([-1])


@loaders()
def test_an_open_window_is_not_lost_in_silence(loader, tmp_path):
    first = ms_optim.SGD(weights("w"), 1, accumulate=4)
    ones(first, 3)
    with pytest.raises(ValueError, match="accumulate"):
        load(loader, ms_optim.SGD(weights("w")), through_a_file(first, tmp_path))


class WithLoss(nn.Cell):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def construct(self, target):
        return ((self.backbone(ms.ops.ones((1, 1))) - target) ** 2).sum()


def wrapped(backend="fused", optimizer_first=True):
    layer = nn.Dense(1, 1, weight_init="ones", has_bias=False)
    network = None if optimizer_first else WithLoss(layer)
    optimizer = ms_optim.Adam(layer.trainable_params(), 0.1, backend=backend)
    return layer, optimizer, ms_optim.TrainStep(network or WithLoss(layer), optimizer)


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_parameters_renamed_by_a_cell_resume(optimizer_first, mode, backend, tmp_path):
    *_, step = wrapped(backend, optimizer_first)
    step(ms.Tensor(0.0))
    saved, (layer, optimizer, step) = through_a_file(step, tmp_path), wrapped(backend)
    ms.load_param_into_net(layer, saved)
    optimizer.load_state_dict(saved)
    step(ms.Tensor(5.0))
    assert numbers([layer.weight]) == near([0.956426])


def test_a_mapping_renames_parameters(tmp_path):
    def build(names):
        return ms_optim.Adam([{"params": weights(name), "lr": 1} for name in names])

    first = build("ab")
    stepper(first)([[1], [-2]])
    ms_optim.save_shards(tmp_path, first)
    second, third = build("ca"), build("ca")
    with pytest.raises(ValueError, match=r"lacks 'moment1\.c'"):
        second.load_state_dict(first.state_dict())
    for rename, message in [({"x": "c"}, "lacks: 'x'"), ({"a": "x"}, "is named 'x'")]:
        with pytest.raises(ValueError, match=message):
            second.load_state_dict(first.state_dict(), rename=rename)
    assert second.load_state_dict(first.state_dict(), rename={"a": "c", "b": "a"}) == ([], [])
    ms_optim.load_shards(tmp_path, third, rename={"a": "c", "b": "a"})
    assert [*numbers(second.moment1), *numbers(third.moment1)] == near([0.1, -0.2] * 2)
    assert numbers(third.parameters) == near([-1, 1])


class Holder(nn.Cell):
    """It puts its paths before the names of all that it holds."""

    def __init__(self, *optimizers):
        super().__init__()
        self.first, self.second = optimizers


def test_optimizers_find_their_own_keys_under_a_cells_paths(tmp_path):
    def build():
        return [ms_optim.Adam(weights(name), rate) for name, rate in (("a", 0.1), ("b", 0.2))]

    old, held, bare, by_path = build(), build(), build(), build()
    for steps, optimizer in enumerate(old, 1):
        ones(optimizer, steps)
    holder = Holder(*old)
    saved = through_a_file(holder, tmp_path)
    assert ms.load_param_into_net(Holder(*held), saved) == ([], [])
    Holder(*by_path).load_state_dict(holder.state_dict())
    for optimizer in bare:
        optimizer.load_state_dict(saved)
    for new in (held, bare, by_path):
        for ours, theirs in zip(new, old):
            support.assert_same(support.state_of(ours), support.state_of(theirs))


def test_no_checkpoint_pairs_the_state_with_averaged_weights(mode, backend, tmp_path):
    layer = nn.Dense(1, 1, weight_init="ones", has_bias=False)
    optimizer = ms_optim.SGD(layer.trainable_params(), 0.1, ema=0.5, backend=backend)
    ones(optimizer, 2)
    state = optimizer.state_dict()
    with optimizer.averaged():
        for refused in (
            lambda: through_a_file(optimizer, tmp_path),
            lambda: through_a_file(ms_optim.TrainStep(layer, optimizer), tmp_path),
            lambda: ms_optim.save_shards(tmp_path, optimizer),
            lambda: ms.load_param_into_net(optimizer, state),
            lambda: copy.deepcopy(optimizer),
        ):
            with pytest.raises(RuntimeError, match="inside averaged"):
                refused()
        assert numbers(through_a_file(layer, tmp_path).values()) == near([0.875])
    assert ones(optimizer, 1) == near([0.7])


@pytest.mark.parametrize("weights_first", [True, False])
def test_a_state_from_inside_averaged_resumes_from_the_training_weights_only(weights_first):
    first, second = (ms_optim.SGD(weights("w", 1), 0.1, ema=0.5) for _ in "ab")
    ones(first, 2)
    with first.averaged():
        state, average = first.state_dict(), support.values(first.parameters)[0]
    actions = [
        lambda: second.parameters[0].set_data(ms.Tensor(average)),
        lambda: second.load_state_dict(state),
    ]
    with pytest.raises(ValueError, match="from inside averaged"):
        for action in [*actions[:: 1 if weights_first else -1], lambda: ones(second, 1)]:
            action()
    second.parameters[0].set_data(ms.Tensor([0.8]))
    second.load_state_dict(state)
    assert ones(second, 1) == near([0.7])


def dense_step(optimizer=ms_optim.Adam, width=2):
    network = nn.SequentialCell(nn.Dense(2, 2), nn.Dense(2, width))
    return nn.TrainOneStepCell(network, optimizer(network.trainable_params()))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: dense_step(width=3), r"must have shape \(2, 2\), got \(3, 2\)"),
        (lambda: dense_step(ms_optim.SGD), "saved by SGD, and this optimizer is Adam"),
        (lambda: dense_step(nn.Adagrad), r"cannot take: 'accum\.0\.weight'"),
    ],
)
def test_mindspores_loader_loads_all_or_nothing(other, message, tmp_path):
    step = dense_step()
    before = support.values(step.get_parameters())
    with pytest.raises(ValueError, match=message):
        ms.load_param_into_net(step, through_a_file(other(), tmp_path))
    support.assert_same(support.values(step.get_parameters()), before)


def test_state_never_fills_a_weight_that_the_file_lacks(tmp_path):
    source, step = dense_step(), dense_step()
    ones_like = [ms.ops.ones_like(each) for each in source.weights]
    source.optimizer(ones_like)
    saved, before = (
        through_a_file(source.optimizer.state_dict(), tmp_path),
        support.values(step.weights),
    )
    with pytest.raises(ValueError, match=r"would fill it with 'moment1\.0\.weight'"):
        ms.load_param_into_net(step, saved)
    ms.load_param_into_net(step.optimizer, saved)
    support.assert_same(support.values(step.weights), before)
    support.assert_same(support.state_of(step.optimizer), support.state_of(source.optimizer))


def test_a_step_with_no_state_beside_it_is_refused(tmp_path):
    stock = nn.Adam(weights("a"))
    stock((ms.Tensor([1.0]),))
    saved = {k: v for k, v in through_a_file(stock, tmp_path).items() if "moment" not in k}
    with pytest.raises(ValueError, match=r"lacks Adam's 'moment1\.a'"):
        ms.load_param_into_net(ms_optim.Adam(weights("a")), saved)


def test_weights_or_single_numbers_alone_leave_the_state(tmp_path):
    optimizer = ms_optim.Adam(weights("a"), 0.1)
    ones(optimizer, 2)
    given = {"global_step": np.array([7], np.int32), "learning_rate": np.float32(0.5)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ms.load_param_into_net(optimizer, {"a": parameter([3], "a")})
        ms.load_param_into_net(
            optimizer, {k: ms.Parameter(ms.Tensor(v), k) for k, v in given.items()}
        )
    assert ones(optimizer, 1) == near([2.5])
    assert optimizer.global_step == 8 and optimizer.update_counts[0] == 3
