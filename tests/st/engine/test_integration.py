"""The ways that MindSpore programs call an optimizer."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from tests import regression, support
from tests.support import assert_close, assert_same, parameter, tensor, values


def fit(optimizer_of, epochs=2, **model_options):
    network = regression.network()
    callbacks = model_options.pop("callbacks", None)
    model = ms.Model(
        network, nn.MSELoss(), optimizer_of(network.trainable_params()), **model_options
    )
    model.train(epochs, regression.batches(), callbacks=callbacks)
    return values(network.trainable_params())


@pytest.mark.parametrize("compiled", [False, True])
def test_value_and_grad_loop(compiled, mode, backend):
    network, loss = regression.network(), nn.MSELoss()
    optimizer = ms_optim.Adam(network.trainable_params(), 0.01, backend=backend)
    differentiate = ms.value_and_grad(nn.WithLossCell(network, loss), None, optimizer.parameters)

    def step(x, y):
        value, gradients = differentiate(x, y)
        optimizer(gradients)
        return value

    step = ms.jit(step) if compiled else step
    for x, y in regression.batches(repeats=2):
        step(x, y)
    assert_close(values(optimizer.parameters), fit(lambda params: nn.Adam(params, 0.01)))


@pytest.mark.parametrize("kind", [ms_optim.AdamW, ms_optim.Muon])
def test_one_process_switches_modes(kind, backend):
    optimizer = kind(support.parameters(), backend=backend)
    for number, mode in enumerate([*support.MODES.values()] * 2):
        ms.set_context(mode=mode)
        support.run(optimizer, 1, first=2 * number)
        optimizer([tensor(array) for array in support.gradient_arrays(2 * number + 1)])
    unswitched = kind(support.parameters(), backend=backend)
    assert_same(values(optimizer.parameters), support.run(unswitched, 8))


class Ordered(nn.Cell):
    """Each step takes 1 from a weight of 10."""

    def __init__(self, backend, program):
        super().__init__(auto_prefix=False)
        self.weight = parameter([10, 10])
        self.optimizer = ms_optim.SGD([self.weight], 1, backend=backend)
        self.program = program

    def construct(self, gradient, count):
        return self.program(self.weight, self.optimizer, (gradient,), count)


def read_around(weight, optimizer, gradients, count):
    before = weight * 1
    optimizer(gradients)
    return before * 100 + weight


def two_steps(weight, optimizer, gradients, count):
    optimizer(gradients)
    between = weight * 100
    optimizer(gradients)
    return between + weight


def gradient_of_the_new_weight(weight, optimizer, gradients, count):
    optimizer(gradients)
    optimizer((weight / 3,))
    return weight * 1


def in_a_branch(weight, optimizer, gradients, count):
    if count > 2:
        optimizer(gradients)
    if count > 5:
        optimizer(gradients)
    return weight * 1


def in_a_loop(weight, optimizer, gradients, count):
    while count > 0:
        optimizer(gradients)
        count = count - 1
    return weight * 1


def after_an_assignment(weight, optimizer, gradients, count):
    ops.assign(weight, weight * 2)
    ops.assign(optimizer.learning_rate, tensor_of_two)
    optimizer(gradients)
    return weight + optimizer.global_step * 100


tensor_of_two = ms.Tensor(2.0, ms.float32)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (read_around, 1009),
        (two_steps, 908),
        (gradient_of_the_new_weight, 6),
        (in_a_branch, 9),
        (in_a_loop, 7),
        (after_an_assignment, 118),
    ],
)
def test_a_step_keeps_its_place_in_a_graph(program, expected, backend):
    ms.set_context(mode=ms.GRAPH_MODE)
    result = Ordered(backend, program)(tensor([1, 1]), ms.Tensor(3, ms.int32))
    assert result.asnumpy().tolist() == [expected] * 2


def test_a_step_waits_for_queued_ops(backend):
    weight = parameter(np.zeros((300, 300)))
    optimizer, ones = ms_optim.SGD([weight], 1, backend=backend), tensor(np.ones((300, 300)))
    reads = []
    for _ in range(5):
        reads.append((ones @ weight).sum())
        optimizer((ones @ ones / 300,))
    assert [float(each) for each in reads] == pytest.approx(
        [-n * 300.0**3 for n in range(5)], rel=1e-3
    )


def test_hooks_and_subclasses_run(mode):
    class Doubling(ms_optim.SGD):
        def construct(self, gradients):
            return super().construct((gradients[0] * 2,))

    optimizer = Doubling([parameter([0])], 1)
    support.stepper(optimizer)([[1]])
    optimizer.register_forward_pre_hook(lambda _, inputs: ((inputs[0][0] * 10,),))
    optimizer((tensor([1]),))
    assert optimizer.parameters[0].asnumpy().tolist() == [-22]


def test_two_optimizers_in_one_cell(mode, backend, tmp_path):
    class Adversaries(nn.Cell):
        def __init__(self):
            super().__init__()
            self.first = ms_optim.Momentum([parameter([0], "a")], 1, 0.5, backend=backend)
            self.second = ms_optim.Momentum([parameter([0], "b")], 10, 0.5, backend=backend)

        def construct(self, gradient):
            self.first((gradient,))
            return self.second((gradient * 2,))

    saved, resumed = Adversaries(), Adversaries()
    saved(tensor([1]))
    ms.save_checkpoint(saved, str(tmp_path / "both.ckpt"))
    assert ms.load_param_into_net(resumed, ms.load_checkpoint(str(tmp_path / "both.ckpt"))) == (
        [],
        [],
    )
    resumed(tensor([1]))
    assert np.ravel(values([*resumed.first.parameters, *resumed.second.parameters])).tolist() == [
        -2.5,
        -50,
    ]


def test_groups_override_any_setting(mode, backend):
    params = support.parameters()
    own = [{"lr": 0.1, "beta1": 0.5}, {"eps": 0.1, "weight_decay": [0.5, 0.1], "amsgrad": True}, {}]
    groups = [{"params": [each], **settings} for each, settings in zip(params, own)]
    grouped = ms_optim.AdamW(
        [*groups[::-1], {"params": []}, {"order_params": params}], backend=backend
    )
    weights = support.run(grouped, 6)
    for index, settings in enumerate(own):
        alone = ms_optim.AdamW([{"params": support.parameters(), **settings}])
        assert_same([weights[index]], [support.run(alone, 6)[index]])
    assert not np.array_equal(weights[0], support.run(ms_optim.AdamW(support.parameters()), 6)[0])


def test_a_flat_list_spares_norm_layers_as_stock_does():
    def decayed(module, wrap):
        params = [parameter([1], name) for name in ("bn.gamma", "bn.beta", "fc.weight")]
        support.stepper(module.SGD(wrap(params), 1.0, weight_decay=0.5))([[0]] * 3)
        return np.ravel(values(params)).tolist()

    assert decayed(ms_optim, list) == decayed(nn, list) == [1, 1, 0.5]
    assert decayed(ms_optim, lambda p: [{"params": p}]) == [0.5] * 3


def test_a_list_of_rates_holds_its_last(mode, backend):
    weight = parameter([0])
    step = support.stepper(ms_optim.SGD([weight], ms.Tensor([4.0, 2.0]), backend=backend))
    for _ in range(4):
        step([[1]])
    assert weight.asnumpy().tolist() == [-10]


def test_stock_schedule_and_stock_callback(mode, backend):
    def halve(rate, _):
        return rate / 2

    for rate, callbacks in (
        (nn.CosineDecayLR(0.001, 0.1, 6), None),
        (0.2, [ms.train.LearningRateScheduler(halve)]),
    ):
        ours = fit(
            lambda p, r=rate: ms_optim.Momentum(p, r, 0.9, backend=backend), callbacks=callbacks
        )
        assert_close(ours, fit(lambda p, r=rate: nn.Momentum(p, r, 0.9), callbacks=callbacks))


@pytest.mark.parametrize(
    "options",
    [
        {"amp_level": "O2"},
        {"amp_level": "O3"},
        {"loss_scale_manager": ms.amp.FixedLossScaleManager(1024, False)},
        {"loss_scale_manager": ms.amp.FixedLossScaleManager(1024, True)},
        {"loss_scale_manager": ms.amp.DynamicLossScaleManager(1024)},
        {"boost_level": "O1"},
    ],
    ids=["O2", "O3", "fixed", "fixed-dropping", "dynamic", "boost"],
)
def test_model_options_work_wherever_stock_does(options, mode):
    manager = options.get("loss_scale_manager")
    scale = 1024.0 if manager and not manager.get_drop_overflow_update() else 1.0

    def run(module):
        return fit(lambda params: module.Momentum(params, 0.05, 0.9, loss_scale=scale), **options)

    drops = options.get("amp_level") == "O2" or (manager and manager.get_drop_overflow_update())
    if drops and support.DEVICE == "CPU":
        pytest.skip("on CPU, Model refuses a loss scale manager that drops updates")
    expected = run(nn)
    assert_close(run(ms_optim), expected, 1e-3 if "amp_level" in options else 1e-5)


def test_train_step_finds_a_loss_scale(mode, backend):
    network = regression.network(ms.float16)
    before = regression.loss_of(network)
    optimizer = ms_optim.Adam(
        network.trainable_params(),
        0.03,
        backend=backend,
        loss_scale=ms_optim.DynamicLossScale(2.0**24),
    )
    step = ms_optim.TrainStep(network, optimizer, nn.MSELoss())
    ms.Model(step).train(1, regression.batches(repeats=12, dtype=np.float16))
    skipped = int(optimizer.skipped_steps)
    assert skipped > 3 and skipped + int(optimizer.global_step.asnumpy()[0]) == 48
    assert float(optimizer.current_loss_scale) == 2.0 ** (24 - skipped)
    after = regression.loss_of(network)
    assert after < 0.3 * before
    data = (tensor(array, ms.float16) for array in (regression.INPUTS, regression.TARGETS))
    assert float(step(*data)) == pytest.approx(after, rel=0.01)


def test_a_step_inside_averaged_is_refused_and_an_error_restores():
    optimizer = ms_optim.ASGD(support.parameters(), t0=1)
    weights = support.run(optimizer, 5)
    with pytest.raises(RuntimeError, match="inside averaged"), optimizer.averaged():
        support.run(optimizer, 1)
    assert_same(values(optimizer.parameters), weights)
    assert_same(
        support.run(optimizer, 1, first=5),
        support.run(ms_optim.ASGD(support.parameters(), t0=1), 6),
    )


def test_a_jit_step_goes_on_training_after_averaged_and_loading(backend):
    optimizer = ms_optim.ASGD(support.parameters(), t0=1, backend=backend)

    @ms.jit
    def step(*gradients):
        return optimizer(gradients)

    for number in range(6):
        step(*map(tensor, support.gradient_arrays(number)))
        with optimizer.averaged():
            optimizer.load_state_dict(optimizer.state_dict())
    unbroken = ms_optim.ASGD(support.parameters(), t0=1)
    assert_same(values(optimizer.parameters), support.run(unbroken, 6))
    assert_same(support.state_of(optimizer), support.state_of(unbroken))
