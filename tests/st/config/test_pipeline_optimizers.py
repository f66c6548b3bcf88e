"""Optimizers from pipeline files, against TensorFlow's numbers and its loops' rules."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from ms_optim.config import optimizer_from_pipeline
from tests import regression, support
from tests.configs import minimal, saved

DROPPING = (
    "manual_step_learning_rate { initial_learning_rate: .1 schedule { step: 2 learning_rate: .01 }}"
)
NO_MOMENTUM = "momentum_optimizer_value: 0"
V2 = "fine_tune_checkpoint_version: V2"

# From TensorFlow 2.15: a weight of 1, after the gradients 0.5, -0.25 and 1.
TENSORFLOW = [
    ("momentum", "", "tf1", [0.95, 0.93, 0.9182]),
    ("momentum", "", "tf2", [0.95, 0.93, 0.902]),
    ("rms_prop", "", "tf1", [0.9639625, 0.9499653, 0.9300253]),
    ("rms_prop", NO_MOMENTUM, "tf1", [0.9639625, 0.9823990, 0.9750565]),
    ("rms_prop", "", "tf2", [0.9506135, 0.9308139, 0.9035698]),
    ("rms_prop", NO_MOMENTUM, "tf2", [0.9568264, 0.9782020, 0.9708207]),
    ("adam", "epsilon: 0.1", "tf1", [0.986347, 0.982348, 0.980598]),
    ("adam", "epsilon: 0.1", "tf2", [0.986347, 0.982348, 0.980598]),
]
NAMES = ("backbone.conv.weight", "backbone.conv.bias", "head.conv.weight")
GRADIENTS = dict(zip(NAMES, ([3, 4], [0.6, 0.8], [0, 12])))


def three_steps(optimizer):
    step, weights = support.stepper(optimizer), []
    for gradient in (0.5, -0.25, 1):
        step([[gradient]])
        weights.append(optimizer.parameters[0].asnumpy().item())
    return weights


def named_parameters():
    return [support.parameter([0, 0], name) for name in NAMES]


def applied_gradients(folder, train, loop, group=lambda weights: weights, **options):
    """What one step at rate 1 takes from each of the named parameters."""
    weights = named_parameters()
    path = saved(folder, minimal(train=train))
    optimizer = optimizer_from_pipeline(path, group(weights), loop, **options)
    support.stepper(optimizer)([GRADIENTS[each.name] for each in optimizer.parameters])
    return [-each for each in support.values(weights)]


@support.paths(("pynative", "fused"), ("graph", "primitive"))
@pytest.mark.parametrize(("kind", "fields", "loop", "expected"), TENSORFLOW)
def test_tensorflows_update(kind, fields, loop, expected, mode, backend, tmp_path):
    path = saved(tmp_path, minimal(kind, fields, DROPPING))
    optimizer = optimizer_from_pipeline(path, [support.parameter([1])], loop, backend=backend)
    public = {"momentum": ms_optim.Momentum, "rms_prop": ms_optim.RMSProp, "adam": ms_optim.Adam}
    assert isinstance(optimizer, public[kind])
    np.testing.assert_allclose(three_steps(optimizer), expected, rtol=0, atol=6e-7)


@pytest.mark.parametrize(
    ("train", "loop", "last"),
    [
        ("", None, 0.9182),
        ("fine_tune_checkpoint_version: V1", None, 0.9182),
        (V2, None, 0.902),
        (V2, "tf1", 0.9182),
        (V2, "legacy", 0.9182),
    ],
)
def test_the_checkpoint_version_chooses_the_default_loop(train, loop, last, tmp_path):
    path = saved(tmp_path, minimal(rate=DROPPING, train=train))
    optimizer = optimizer_from_pipeline(path, [support.parameter([1])], loop)
    assert three_steps(optimizer)[-1] == pytest.approx(last)


def test_decay_is_rho_in_tf2_too(tmp_path):
    path = saved(tmp_path, minimal("rms_prop", "decay: 0.25", train=V2))
    optimizer = optimizer_from_pipeline(path, [support.parameter([0])])
    support.stepper(optimizer)([[2]])
    support.assert_close(support.values(optimizer.parameters), [[-2 / np.sqrt(0.75 * 4 + 1)]])


def test_tf2_momentum_takes_decay_and_nesterov_as_the_other_form_does(tmp_path):
    path = saved(tmp_path, minimal(rate="constant_learning_rate { learning_rate: 0.05 }"))
    options = {"weight_decay": 0.1, "use_nesterov": True}
    ours = optimizer_from_pipeline(path, support.parameters(), "tf2", **options)
    plain = ms_optim.Momentum(support.parameters(), 0.05, 0.9, **options)
    support.assert_close(support.run(ours, 10), support.run(plain, 10))


def test_a_checkpoint_resumes_only_its_own_form_of_momentum(tmp_path):
    path = saved(tmp_path, minimal(rate=DROPPING))
    first, same, other = (
        optimizer_from_pipeline(path, [support.parameter([1])], loop)
        for loop in ("tf2", "tf2", "tf1")
    )
    three_steps(first)
    same.load_state_dict(first.state_dict())
    support.assert_same(support.state_of(same), support.state_of(first))
    with pytest.raises(ValueError, match=r"lacks 'moments\.w'"):
        other.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("block", "loop", "expected"),
    [
        ("", "tf1", 100 - 0.0001 * 50),
        ("moving_average_decay: 0.5", "legacy", 75),
        ("", "tf2", (1 - 2 / 11) * 50),
        ("moving_average_decay: 0.1", "tf2", 45),
    ],
)
def test_the_moving_average(block, loop, expected, tmp_path):
    weight = support.parameter([100])
    optimizer = optimizer_from_pipeline(saved(tmp_path, minimal(optimizer=block)), [weight], loop)
    support.stepper(optimizer)([[50]])
    with optimizer.averaged():
        assert weight.asnumpy().item() == pytest.approx(expected, rel=2e-7)


@pytest.mark.parametrize(("block", "options"), [("use_moving_average: f", {}), ("", {"ema": None})])
def test_no_moving_average(block, options, tmp_path):
    path = saved(tmp_path, minimal(optimizer=block, train=V2))
    optimizer = optimizer_from_pipeline(path, [support.parameter([1])], **options)
    with pytest.raises(ValueError, match="keeps no average"), optimizer.averaged():
        pass


@support.paths(("graph", "fused"), ("pynative", "primitive"))
def test_the_legacy_loop_multiplies_then_clips_each_tensor(mode, backend, tmp_path):
    train = "gradient_clipping_by_norm: 6 bias_grad_multiplier: 10"
    applied = applied_gradients(tmp_path, train, "legacy", backend=backend)
    support.assert_close(applied, [[3, 4], [3.6, 4.8], [0, 6]])


NORM = np.sqrt(25 + 1 + 144)


@pytest.mark.parametrize(
    ("train", "loop", "factors"),
    [
        ("gradient_clipping_by_norm: 2", "tf1", [2 / NORM] * 3),
        ("gradient_clipping_by_norm: 2", "tf2", [2 / NORM] * 3),
        ("gradient_clipping_by_norm: -1", "tf1", [1, 1, 1]),
        ("bias_grad_multiplier: 2", "legacy", [1, 2, 1]),
        ("freeze_variables: 'bias' gradient_clipping_by_norm: 6.5", "tf1", [0.5, 0, 0.5]),
        (r"freeze_variables: ['head\.', 'conv/bias']", "tf1", [1, 0, 0]),
        ("freeze_variables: ['', 'back' 'bone.*weight']", "legacy", [0, 1, 1]),
        ("update_trainable_variables: 'weight'", "tf1", [1, 0, 1]),
        ("update_trainable_variables: 'weight' freeze_variables: 'head'", "tf1", [1, 0, 0]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_fields_of_train_config(train, loop, factors, tmp_path):
    expected = [np.multiply(each, factor) for each, factor in zip(GRADIENTS.values(), factors)]
    support.assert_close(applied_gradients(tmp_path, train, loop), expected)


@pytest.mark.parametrize(
    ("train", "loop", "message"),
    [
        ("freeze_variables: 'head'", "tf2", "line 5: freeze_variables has no effect.*the tf1 loop"),
        ("bias_grad_multiplier: 2", "tf1", "bias_grad_multiplier has no effect.*the legacy loop"),
        ("update_trainable_variables: 'head'", "legacy", "update_trainable_variables has no"),
        ("freeze_variables: 'conv'", "legacy", "line 5: freeze_variables 'conv' matches no param"),
    ],
)
def test_a_field_without_effect_is_reported(train, loop, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        applied = applied_gradients(tmp_path, train, loop)
    support.assert_close(applied, list(GRADIENTS.values()))


def test_rename_translates_for_patterns_and_biases(tmp_path):
    theirs = dict(zip(NAMES, ("Extractor/weights", "Extractor/gamma", "Box/biases")))
    train = "freeze_variables: 'Extractor/w' bias_grad_multiplier: 2"
    applied = applied_gradients(tmp_path, train, "legacy", rename=theirs.get)
    support.assert_close(applied, [[0, 0], [0.6, 0.8], [0, 24]])


def test_groups_are_filtered_and_options_override(tmp_path):
    def group(weights):
        first, second = {"params": iter(weights[1:])}, {"params": weights[:1], "lr": 2}
        return [first, second, {"order_params": weights}]

    applied = applied_gradients(tmp_path, "freeze_variables: 'bias'", None, group, learning_rate=3)
    support.assert_close(applied, [[6, 8], [0, 0], [0, 36]])


@pytest.mark.parametrize(
    ("train", "params", "loop", "error", "message"),
    [
        ("freeze_variables: ''", None, "tf1", ValueError, "line 5: freeze_variables leaves no"),
        ("", None, "tf3", ValueError, "loop must be one of .* got 'tf3'"),
        ("freeze_variables: 'a'", [], "tf1", ValueError, "at least one parameter"),
        ("", [1.0], "tf1", TypeError, "must hold Parameters"),
    ],
)
def test_bad_use(train, params, loop, error, message, tmp_path):
    path = saved(tmp_path, minimal(train=train))
    with pytest.raises(error, match=message):
        optimizer_from_pipeline(path, named_parameters() if params is None else params, loop)


def test_a_model_trains_all_but_the_frozen(mode, tmp_path):
    rate = "cosine_decay_learning_rate { learning_rate_base: .1 total_steps: 60 warmup_steps: 5 }"
    path = saved(tmp_path, minimal(rate=rate, train="freeze_variables: '0.bias'"))
    network = regression.network()
    loss, [bias] = regression.loss_of(network), support.values([network[0].bias])
    optimizer = optimizer_from_pipeline(path, network.trainable_params())
    ms.Model(network, nn.MSELoss(), optimizer).train(1, regression.batches(15))
    assert regression.loss_of(network) < loss / 10
    support.assert_same(support.values([network[0].bias]), [bias])


@pytest.mark.filterwarnings("error::UserWarning")
def test_published_configs_take_a_step(data_folder):
    paths = sorted((data_folder / "od_configs").glob("*.config"))
    assert paths
    for path in paths:
        optimizer = optimizer_from_pipeline(path, [support.parameter([0])])
        step = support.stepper(optimizer)
        for _ in range(2):  # A warm-up may start at 0.
            step([[-1]])
        assert 0 < optimizer.parameters[0].asnumpy().item() < 1, path.name
