"""What the table of optimizers does not cover of RMSProp."""

import numpy as np
import pytest
import torch
from mindspore import nn

import ms_optim
from tests import support


@pytest.mark.parametrize("centered", [False, True])
def test_its_state_is_the_stock_classs(centered):
    ours, theirs = (
        each(support.parameters(), 0.01, momentum=0.5, centered=centered)
        for each in (ms_optim.RMSProp, nn.RMSProp)
    )
    for optimizer in (ours, theirs):
        support.run(optimizer, 5)
    for name in ("ms", "moment", *["mg"] * centered):
        assert [each.name for each in getattr(ours, name)] == [
            each.name for each in getattr(theirs, name)
        ]
        support.assert_close(*(support.values(getattr(each, name)) for each in (ours, theirs)))


def test_epsilon_is_inside_the_root_for_every_element(backend):
    optimizer = ms_optim.RMSProp([support.parameter(np.zeros(19))], 1, epsilon=3, backend=backend)
    support.stepper(optimizer)([np.ones(19)])
    support.assert_close(support.values(optimizer.parameters), [np.full(19, -0.5)])


def test_torchs_convention_keeps_the_rate_out_of_the_momentum():
    def build(weights):
        theirs = torch.optim.RMSprop(weights, 0.01, alpha=0.9, eps=1e-10, momentum=0.9)
        theirs.register_step_post_hook(lambda *_: theirs.param_groups[0].update(lr=0.001))
        return theirs

    ours = ms_optim.RMSProp(support.parameters(), [0.01, 0.001], momentum=0.9, convention="torch")
    support.assert_close(support.run(ours, 10), support.run_torch(build, 10)[0])


def test_a_steady_gradient_has_no_negative_variance():
    optimizer = ms_optim.RMSProp([support.parameter(np.zeros(500))], decay=0.3, centered=True)
    step, [gradient] = support.stepper(optimizer), support.random_arrays([(500,)])
    for _ in range(40):
        step([gradient])
    assert np.isfinite(optimizer.parameters[0].asnumpy()).all()


def test_the_centered_form_refuses_rounded_state():
    with pytest.raises(ValueError, match="'mean_square' is not safe to round"):
        ms_optim.RMSProp(support.parameters(), centered=True, state_dtype="bfloat16")
