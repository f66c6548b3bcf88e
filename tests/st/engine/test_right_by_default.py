"""Runs that could go wrong in silence give the right value, or an error that names the cause."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim import schedules, sparse
from tests import support
from tests.support import near, numbers, parameter, stepper, tensor


def dense(weight=1.0):
    return nn.Dense(1, 1, tensor([[weight]]), has_bias=False)


def batches(*inputs, target=2.0):
    x = np.array(inputs, np.float32)[..., None]
    return ms.dataset.NumpySlicesDataset((x, np.full_like(x, target)), ["x", "y"], shuffle=False)


class ScalesItsLoss(nn.Cell):
    def __init__(self, network, scale_loss):
        super().__init__(auto_prefix=False)
        self.with_loss, self.scale_loss = nn.WithLossCell(network, nn.MSELoss()), scale_loss

    def construct(self, x, y):
        return self.scale_loss(self.with_loss(x, y))


TRAINERS = {
    "Model": lambda net, opt: ms.Model(net, nn.MSELoss(), opt).train(1, batches([1])),
    "TrainOneStepCell": lambda net, opt: nn.TrainOneStepCell(
        nn.WithLossCell(net, nn.MSELoss()), opt
    )(tensor([[1]]), tensor([[2]])),
    "scale_loss": lambda net, opt: ms.Model(ScalesItsLoss(net, opt.scale_loss), None, opt).train(
        1, batches([1])
    ),
}


@pytest.mark.parametrize("train", TRAINERS.values(), ids=TRAINERS)
def test_the_stock_step_applies_a_dynamic_loss_scale(train, mode, backend):
    network, scale = dense(), ms_optim.DynamicLossScale()
    train(network, ms_optim.SGD(network.trainable_params(), 0.1, loss_scale=scale, backend=backend))
    assert numbers([network.weight]) == near([1.2])


def test_a_fixed_loss_scale_keeps_its_stock_meaning():
    network = dense()
    TRAINERS["Model"](network, ms_optim.SGD(network.trainable_params(), 0.1, loss_scale=4.0))
    assert numbers([network.weight]) == near([1.05])


@pytest.mark.parametrize(
    "options",
    [{"loss_scale_manager": ms.amp.FixedLossScaleManager(8, False)}, {"boost_level": "O1"}],
    ids=["manager", "boost"],
)
def test_a_step_with_a_scale_of_its_own_refuses_a_dynamic_one(options):
    network = dense()
    optimizer = ms_optim.SGD(network.trainable_params(), loss_scale=ms_optim.DynamicLossScale())
    with pytest.raises(ValueError, match=r"use ms_optim\.TrainStep"):
        ms.Model(network, nn.MSELoss(), optimizer, **options)


@pytest.mark.parametrize(
    "options",
    [{"skip_nonfinite": True}, {"clip_norm": 1.0}, {"loss_scale": ms_optim.DynamicLossScale(4)}],
    ids=lambda options: next(iter(options)),
)
def test_under_model_a_skipped_step_spares_batch_norm(options, mode, backend):
    network = nn.BatchNorm1d(1)
    optimizer = ms_optim.SGD(network.trainable_params(), backend=backend, **options)
    ms.Model(network, nn.MSELoss(), optimizer).train(1, batches([1, np.inf], [1, 3]))
    assert optimizer.skipped_steps == 1 and network.moving_mean.asnumpy() == near([0.2])


class FallsBelowZero(nn.learning_rate_schedule.LearningRateSchedule):
    def construct(self, step):
        return 0.1 * (1 - step.astype(ms.float32) / 2)


@pytest.mark.parametrize(
    ("rate", "moved"),
    [
        (lambda: schedules.Schedule(lambda F, step: 0.1 * (1 - step / 2)), 0.15),
        (lambda: schedules.Schedule(lambda F, step: 0.1 * F.sqrt(1 - step)), 0.1),
        (FallsBelowZero, 0.15),
    ],
    ids=["negative", "NaN", "Cell"],
)
def test_a_schedule_stays_within_its_range(rate, moved, mode, backend):
    step = stepper(optimizer := ms_optim.SGD([parameter([0])], rate(), backend=backend))
    for _ in range(8):
        step([[1]])
    assert numbers(optimizer.parameters) == near([-moved]) and optimizer.get_lr() == 0


def test_a_schedule_that_reaches_an_open_bound_is_refused():
    with pytest.raises(ValueError, match=r"beta2 at step 100 must be in \[0, 1\), got 1"):
        ms_optim.Adam([parameter([0])], beta2=schedules.linear(0.9, 1, 100))
    ms_optim.Adam([parameter([0])], ema=schedules.linear(0.9, 1, 100))


@pytest.mark.parametrize("betas", [[0.5, 0.9], [0.9, 0.5], np.array([0.0, 0.9]), [0.9, 0.92, 0.99]])
def test_betas_in_a_list_are_no_schedule(betas):
    with pytest.raises(ValueError, match="for betas, pass beta1 and beta2"):
        ms_optim.AdamW([parameter([0])], 1e-3, betas)


@pytest.mark.parametrize(
    ("given", "kept"), [({"weight_decay": 0.5}, 0.95), ({"weight_decay": 0.0}, 1), ({}, 0.999)]
)
def test_a_group_with_another_rule_takes_the_decay_that_was_given(given, kept, backend):
    groups = [{"params": [parameter(np.ones((2, 2)))]}]
    groups.append({"params": [parameter([1], "b")], "rule": ms_optim.AdamW})
    optimizer = ms_optim.Muon(groups, 0.1, backend=backend, **given)
    optimizer.add_param_group({"params": [parameter([1], "c")], "rule": ms_optim.AdamW})
    stepper(optimizer)([np.zeros((2, 2)), [0], [0]])
    assert numbers(optimizer.parameters[1:]) == near([kept] * 2)


def test_a_decay_of_another_kind_is_not_inherited():
    with pytest.raises(ValueError, match="group 0 needs its own 'weight_decay'"):
        ms_optim.AdamW([{"params": [parameter([1])], "rule": ms_optim.Adagrad}], weight_decay=0.1)


def under_jit(network, optimizer):
    differentiate = ms.grad(network, None, optimizer.parameters)

    @ms.jit
    def step(x):
        return optimizer(differentiate(x))

    return step


STEPS = pytest.mark.parametrize("wrapper", [ms_optim.TrainStep, nn.TrainOneStepCell, under_jit])


@STEPS
def test_a_compiled_step_follows_requires_grad(wrapper, mode, backend):
    network = nn.SequentialCell(dense(), dense())
    optimizer = ms_optim.SGD(network.trainable_params(), 0.1, backend=backend)
    first, second = optimizer.parameters
    first.requires_grad = False
    step = wrapper(network, optimizer)
    step(tensor([[1]]))
    first.requires_grad = True
    step(tensor([[1]]))
    assert numbers([first, second]) == near([0.91, 0.8])
    second.requires_grad = False
    step(tensor([[1]]))
    assert numbers([first, second]) == near([0.83, 0.8])


@STEPS
def test_freezing_and_thawing_between_two_steps_compiles_nothing(wrapper, mode):
    network = dense()
    step = wrapper(network, optimizer := ms_optim.SGD(network.trainable_params(), 0.1))
    step(tensor([[1]]))
    optimizer._engine.__dict__["check_graph"] = lambda _: pytest.fail("it compiled again")
    for trainable in (False, True):
        network.weight.requires_grad = trainable
    step(tensor([[1]]))
    assert numbers([network.weight]) == near([0.8])


LOADS = {
    "load_param_into_net": lambda net: ms.load_param_into_net(
        net, {"weight": parameter([[5]], "weight")}
    ),
    "set_data": lambda net: net.weight.set_data(tensor([[5]])),
}


@STEPS
@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_weights_that_are_loaded_after_a_compiled_step_train(load, wrapper, mode, backend):
    class Square(nn.Cell):
        def __init__(self):
            super().__init__()
            self.weight = parameter([[1]], "weight")

        def construct(self, x):
            return ((self.weight * x) ** 2).sum()

    network = Square()
    optimizer = ms_optim.SGD(network.trainable_params(), 0.1, backend=backend)
    step = wrapper(network, optimizer)
    step(tensor([[1]]))
    load(network)
    step(tensor([[1]]))
    assert numbers([network.weight]) == near([4])
    optimizer.learning_rate.set_data(ms.Tensor(0.25))
    step(tensor([[1]]))
    assert numbers([network.weight]) == near([2])


@pytest.mark.parametrize("by", ["update_bn", "forward"])
def test_averaged_gives_the_statistics_back(by, mode, backend):
    network = nn.SequentialCell(dense(4), norm := nn.BatchNorm1d(1))
    optimizer = ms_optim.SGD([network[0].weight], 1.0, ema=0.5, backend=backend)
    stepper(optimizer)([[[4]]])
    if by == "forward":
        ms_optim.TrainStep(network, optimizer)
    with optimizer.averaged():
        if by == "forward":
            network.set_train()(tensor([[1], [3]]))
        else:
            ms_optim.update_bn(network, [tensor([[1], [3]]), tensor([[2], [6]])])
        inside = numbers([norm.moving_mean, norm.moving_variance])
    assert inside == near([6, 20] if by == "update_bn" else [0.4, 1.7], 1e-3)
    assert network[0].weight.asnumpy() == 0
    assert numbers([norm.moving_mean, norm.moving_variance]).tolist() == [0, 1]


def compressed(state_dtype, backend="auto"):
    weight = parameter(np.zeros(8192))
    optimizer = ms_optim.Momentum([weight], 1.0, 0.9, state_dtype=state_dtype, backend=backend)
    step = stepper(optimizer)
    return optimizer, lambda g=1: step([np.full(8192, g)])


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_an_ops_write_reaches_compressed_state(state_dtype, mode, backend):
    optimizer, step = compressed(state_dtype, backend)
    step()
    ops.assign(optimizer.moments[0], tensor(np.zeros(8192)))
    step(g=0)
    assert numbers(optimizer.parameters) == near(-np.ones(8192))
    ops.assign(optimizer.moments[0], tensor(np.full(8192, 2)))
    assert (support.state_of(optimizer)["moments.w"] == 2).all()


def test_an_ops_write_to_an_old_copy_is_refused(mode):
    optimizer, step = compressed("bfloat16")
    held = optimizer.moments[0]
    step()
    ops.assign_add(held, tensor(np.ones(8192)))
    with pytest.raises(RuntimeError, match=r"old copy of 'moments\.w'.*set_data"):
        step()
    assert optimizer.global_step == 1


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_reading_state_by_index_makes_its_tuple_once(state_dtype):
    optimizer, step = compressed(state_dtype)
    assert optimizer.moments is optimizer.moments
    step()
    assert (optimizer.moments[0] * 1).asnumpy() == near(np.ones(8192))


def test_one_call_adds_several_groups():
    optimizer = ms_optim.SGD([parameter([0])], 1.0)
    optimizer.learning_rate = 2.0
    optimizer.add_param_group(
        *({"params": [parameter([0], f"w{n}")], "lr_scale": n} for n in (2, 3))
    )
    stepper(optimizer)([[-1]] * 3)
    assert numbers(optimizer.parameters).tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    "detached", [ops.stop_gradient, lambda b: ops.stop_gradient(b.T)], ids=["whole", "view"]
)
def test_a_released_gradient_is_computed_from_the_old_weights(detached, backend):
    class Twice(nn.Cell):
        def __init__(self):
            super().__init__()
            self.a, self.b = parameter([[1]], "a"), parameter([[2]], "b")

        def construct(self):
            return (self.a @ detached(self.b) @ self.b).sum()

    network = Twice()
    optimizer = ms_optim.SGD(network.trainable_params(), 0.1, backend=backend)
    ms_optim.TrainStep(network, optimizer, release_gradients=True)()
    assert numbers(optimizer.parameters) == near([0.6, 1.8])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_clip_norm_drops_an_update_that_is_not_finite(bad, mode, backend):
    params = [parameter([0, 0], "a"), parameter([0], "b")]
    optimizer = ms_optim.SGD(params, 1.0, clip_norm=1.0, backend=backend)
    assert not stepper(optimizer)([[3000, 4000], [bad]])
    assert not np.concatenate(support.values(params)).any() and optimizer.skipped_steps == 1


@pytest.mark.parametrize(
    ("options", "fewest"),
    [
        ({"loss_scale": ms_optim.DynamicLossScale()}, 116),
        ({"clip_norm": 1.0, "accumulate": 2}, 200),
    ],
    ids=["dynamic", "windows"],
)
def test_a_dead_run_names_the_gradient(options, fewest, mode, backend):
    params = [parameter([0], "sound"), parameter([0], "broken")]
    step, calls = stepper(ms_optim.AdamW(params, backend=backend, **options)), []
    with pytest.raises(FloatingPointError, match=r"all skipped.* gradient of 'broken';"):
        for _ in range(500):
            calls.append(step([[1], [np.nan]]))
    assert fewest <= len(calls) <= fewest + 50


def test_skips_that_are_not_in_a_row_end_no_run():
    step = stepper(optimizer := ms_optim.SGD([parameter([0])], skip_nonfinite=True))
    for call in range(300):
        step([[np.nan if call % 90 else 1]])
    assert optimizer.global_step == 4


def test_a_dead_run_names_a_table():
    table = sparse.Embedding(2, 1, embedding_table="ones")
    optimizer = ms_optim.SGD([table.handle, parameter([0])], skip_nonfinite=True)
    gradients = ms.grad(lambda: table(ms.Tensor([0])) * np.nan, None, optimizer.parameters)
    with pytest.raises(FloatingPointError, match="gradient of 'handle';"):
        for _ in range(200):
            optimizer(gradients())


@pytest.mark.parametrize(
    ("given", "hint"),
    [({"betas": (0.9, 0.99)}, "pass beta1 and beta2"), ({"fused": True}, "the step is fused")],
)
def test_torchs_keywords_get_a_true_hint(given, hint):
    with pytest.raises(TypeError, match=hint):
        ms_optim.AdamW([parameter([0])], **given)
