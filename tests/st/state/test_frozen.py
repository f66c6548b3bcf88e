"""Frozen parameters that never trained hold and save no state, and train rightly once thawed."""

import copy

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from tests import support
from tests.support import assert_same, gradient_arrays, state_of, values
from tests.table import ROWS

SHAPES = [(5, 7), (64, 64), (9,)]
FROZEN = "layer1.weight"


def built(name="AdamW", dtype=ms.float32, freezes="before", **options):
    params = support.parameters(SHAPES, dtype)
    params[1].requires_grad = freezes != "before"
    optimizer = (
        name(params, **options) if callable(name) else ms_optim.create(name, params, **options)
    )
    params[1].requires_grad = not freezes
    return optimizer


def steps(step, numbers, skips=False):
    for number in numbers:
        first, second, third = gradient_arrays(number, SHAPES)
        step([first, None if skips else second, third])


def thawed(optimizer, before=2, after=3):
    """Train with the second parameter frozen, or else without its gradient, and then with it."""
    step, weight = support.stepper(optimizer), optimizer.parameters[1]
    steps(step, range(before), skips=weight.requires_grad)
    weight.requires_grad = True
    steps(step, range(before, before + after))
    return everything(optimizer)


def everything(optimizer):
    return {**state_of(optimizer), **dict(enumerate(values(optimizer.parameters)))}


def largest(saved):
    return max(each.size for key, each in saved.items() if key.endswith(f".{FROZEN}"))


def held(optimizer):
    return sum(each.nbytes for each in optimizer._engine.backend.layout.buffers)


@pytest.mark.parametrize("freezes", ["before", "after"])
@pytest.mark.some(2)
def test_they_hold_and_save_nothing(freezes, mode, backend, tmp_path):
    optimizer = built("Adagrad", ms.float16, freezes, accumulate=2, backend=backend)
    steps(support.stepper(optimizer), range(3))
    assert held(optimizer) < 2000
    assert largest(state_of(optimizer)) == largest(support.through_a_file(optimizer, tmp_path)) == 1
    assert np.all(optimizer.accum[1].asnumpy() == np.float32(0.1))
    assert_same(
        values([optimizer.master_weights[1]]), [np.float32(*values(optimizer.parameters[1:2]))]
    )


@pytest.mark.parametrize("row", [row for row in ROWS if not row.make], ids=lambda row: row.name)
@pytest.mark.some(3)
def test_a_thawed_one_trains_as_if_it_had_had_no_gradient(row):
    options = {"clip_norm": 5.0, "statistics": True}
    expected = thawed(built(row.build, freezes=None, **options))
    assert_same(thawed(built(row.build, **options)), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": ms.float16, "ema": 0.5, "lookahead": 2, "accumulate": 2, "skip_spikes": True},
        {"dtype": ms.float16, "master_bits": 24, "state_dtype": "int8", "swa_start": 0},
    ],
    ids=["ema", "small"],
)
@pytest.mark.some(1)
def test_options_go_on_through_a_thaw(options, mode, backend):
    ours, plain = (built(freezes=each, backend=backend, **options) for each in ("after", None))
    for optimizer in (ours, plain):
        steps(support.stepper(optimizer), range(2), skips=True)
    with ours.averaged(), plain.averaged():
        assert_same(values(ours.parameters), values(plain.parameters))
    support.assert_backends_agree(thawed(ours, 3, 5), thawed(plain, 3, 5))


def test_their_weights_are_still_measured(backend):
    optimizer = built("Muon", statistics=True, backend=backend)
    steps(support.stepper(optimizer), range(1))
    frozen = optimizer.statistics()[FROZEN]
    assert frozen.weight_norm == pytest.approx(np.linalg.norm(values(optimizer.parameters)[1]))
    assert frozen.update_norm == 0


def test_all_may_be_frozen(mode, backend):
    weight = support.parameter([1, 2])
    weight.requires_grad = False
    step = support.stepper(ms_optim.SGD([weight], 1, 0.9, clip_norm=5, backend=backend))
    step([[1, 1]])
    weight.requires_grad = True
    step([[1, 1]])
    assert weight.asnumpy().tolist() == [0, 1]


SMALL = {"dtype": ms.float16, "master_bits": 24, "state_dtype": "int8", "compact_checkpoints": True}


@support.loaders()
@pytest.mark.parametrize(
    "options", [{"name": "RMSProp", "dtype": ms.float16}, SMALL], ids=["", "small"]
)
@pytest.mark.parametrize("freezes", ["before", None])
@pytest.mark.parametrize("saved_after", [1, 3])
@pytest.mark.some(6)
def test_a_run_resumes_on_either_side_of_the_thaw(saved_after, freezes, options, loader, tmp_path):
    first, second = built(**options), built(freezes=freezes, **options)
    if not freezes:
        support.run(second, 1)  # State that the file must overwrite.
    before = min(saved_after, 2)
    thawed(first, before, saved_after - before)
    support.load(loader, second, support.through_a_file(first, tmp_path))
    assert second.parameters[1].requires_grad or (largest(state_of(second)) > 1) == (
        saved_after > 2
    )
    for number in range(saved_after, 5):
        second.parameters[1].requires_grad = number >= 2
        steps(support.stepper(second), [number])
    assert_same(everything(second), thawed(built(**options)))


def test_one_that_has_trained_keeps_its_state_while_frozen(tmp_path):
    first, second, third = built(freezes=None), built(), built()
    support.run(first, 2)
    first.parameters[1].requires_grad = False
    ms.load_param_into_net(second, support.through_a_file(first, tmp_path))
    ms.load_param_into_net(third, support.through_a_file(second, tmp_path))  # Before any step.
    expected = thawed(first)
    assert_same(thawed(copy.deepcopy(second)), expected)
    assert_same(thawed(third), expected)


def test_a_file_that_has_their_first_state_gives_them_none():
    optimizer = built("Adagrad")
    optimizer.load_state_dict(built("Adagrad", freezes=None).state_dict())
    support.run(optimizer, 1)
    assert held(optimizer) < 2000


def test_shards_leave_them_out_and_follow_a_new_name(tmp_path):
    first, second = built(), built()
    support.run(first, 2)
    ms_optim.save_shards(tmp_path, first)
    params = support.parameters(SHAPES)
    params[1].name = "renamed"
    renamed = ms_optim.AdamW(params)
    assert ms_optim.load_shards(tmp_path, renamed, rename={FROZEN: "renamed"}) == ([], [])
    assert ms_optim.load_shards(tmp_path, second) == ([], [])
    assert_same(thawed(second), thawed(first))


@pytest.mark.parametrize("by_op", [False, True])
def test_state_that_is_written_by_hand_is_kept(by_op):
    optimizer = built("SGD", learning_rate=1, momentum=0.5)
    ones = ops.ones(SHAPES[1])
    ops.assign(optimizer.accum[1], ones) if by_op else optimizer.accum[1].set_data(ones)
    assert np.all(state_of(optimizer)[f"accum.{FROZEN}"] == 1)
    support.run(optimizer, 1)
    assert np.all(optimizer.accum[1].asnumpy() == 1)


def test_what_a_user_holds_follows_the_thaw(tmp_path):
    optimizer = built("Adam", learning_rate=nn.CosineDecayLR(0.01, 0.1, 10))
    ms.set_context(mode=ms.GRAPH_MODE)
    moments = optimizer.moment1
    state = thawed(optimizer)
    assert_same(values(moments), [state[f"moment1.layer{n}.weight"] for n in range(3)])
    ms.set_context(mode=ms.PYNATIVE_MODE)
    ops.assign(moments[0], ops.zeros(SHAPES[0]))
    assert not state_of(optimizer)["moment1.layer0.weight"].any()


def test_a_cell_that_renames_the_state_resumes_after_a_thaw(tmp_path):
    def holder():
        cell = nn.Cell()
        cell.optimizer = built()
        return cell

    first, second = holder(), holder()
    thawed(first.optimizer)
    ms.load_param_into_net(second, support.through_a_file(first, tmp_path))
    assert_same(thawed(second.optimizer, 0), thawed(first.optimizer, 0))


def test_released_gradients_follow_a_thaw():
    def trained(**options):
        network = nn.SequentialCell([nn.Dense(3, 3, 0.5, 0.1) for _ in range(2)])
        optimizer = ms_optim.AdamW(network.trainable_params(), 0.1)
        step = ms_optim.TrainStep(network, optimizer, nn.MSELoss(), **options)
        for number in range(4):
            network[0].weight.requires_grad = number >= 2
            step(ops.ones((2, 3)), ops.zeros((2, 3)))
        assert [int(each) for each in optimizer.update_counts] == [2, 4, 4, 4]
        return values(optimizer.parameters)

    assert_same(trained(release_gradients=True), trained())


@support.gpu_only
def test_offloaded_state_follows_a_thaw():
    support.assert_backends_agree(thawed(built(offload=True)), thawed(built()))


def test_a_step_that_bypasses_the_thaw_is_refused():
    optimizer = built()
    optimizer.parameters[1].requires_grad = True
    with pytest.raises(RuntimeError, match="has thawed"):
        optimizer.construct([support.tensor(each) for each in gradient_arrays(0, SHAPES)])
