"""State on the host, for weights on a GPU."""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests import support

SHAPES = [(70, 65), (9,), (0,), (), (300, 70)]
CASES = {
    "AdamW": dict(state_dtype="int8", master_bits=24, ema=0.9),
    "NAdam": dict(accumulate=2),
    "SGD": dict(grad_centralization=True),
    "Lamb": dict(clip_norm=1.0, loss_scale=ms_optim.DynamicLossScale(4, growth_interval=2)),
}


def build(name, **options):
    params = support.parameters(SHAPES)
    params[0] = support.parameter(params[0].asnumpy(), "half", ms.float16)
    return ms_optim.create(name, params, learning_rate=[0.1, 0.05, 0.02], **CASES[name], **options)


@support.gpu_only
@pytest.mark.core
@pytest.mark.parametrize("name", CASES)
def test_the_weights_are_the_same(name, mode):
    outcomes = []
    for offload in (True, False):
        optimizer = build(name, offload=offload)
        support.run(optimizer, 3)
        optimizer.parameters[1].set_data(support.tensor(np.ones(9)))
        support.stepper(optimizer)([None, *support.gradient_arrays(3, SHAPES)[1:]])
        optimizer.load_state_dict(optimizer.state_dict())
        weights = support.run(optimizer, 2, first=4)
        outcomes.append({**support.state_of(optimizer), **dict(enumerate(weights))})
    support.assert_backends_agree(*outcomes)


@support.gpu_only
@pytest.mark.core
def test_the_device_holds_no_state(mode, tmp_path):
    def held(offload):
        params = support.parameters([(500, 500)])
        gradients = [support.tensor(np.ones((500, 500)))]
        before = ms.runtime.memory_allocated()
        optimizer = ms_optim.AdamW(params, offload=offload)
        step = support.stepper(optimizer)
        step(gradients)
        support.through_a_file(optimizer, tmp_path)
        assert optimizer.exp_avg[0].asnumpy() == pytest.approx(0.1)
        step(gradients)
        ms.runtime.synchronize()
        return (ms.runtime.memory_allocated() - before) / params[0].nbytes, step

    (offloaded, _), (plain, _) = held(True), held(False)
    assert offloaded < 1.1 and plain > 2.9  # The weights are in both.


@support.gpu_only
def test_gradients_can_be_released_too():
    from tests.st.engine.test_release import train

    support.assert_backends_agree(train("AdamW", True, offload=True), train("AdamW", False))


def test_what_cannot_be_offloaded_is_refused():
    reason = "whole matrices" if support.DEVICE == "GPU" else "lies on the host already"
    with pytest.raises(ValueError, match=reason):
        ms_optim.Muon(support.parameters(), offload=True)
