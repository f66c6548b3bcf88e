"""Checkpoints of mindone's and mindformers' Muon, in ours.

Their steps need bfloat16 products, which the CPU lacks. So their formulas fill their Parameters.
"""

import sys
from unittest import mock

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests import support

SHAPES = ((5, 7), (9,), (6, 4), (1,))  # The third stands for a table, which AdamW trains.
MOMENTUM, BETAS, STEPS = 0.8, (0.9, 0.999), 3


def ours(params, table=ms_optim.AdamW):
    groups = [{"params": [params[2]], "rule": table}, {"params": [*params[:2], params[3]]}]
    return ms_optim.Muon([*groups, {"order_params": params}], 0.05, 0.1, MOMENTUM)


def mindones(toolkit_class, params):
    theirs = toolkit_class("mindone.trainers.muon.Muon")(
        0.05, muon_params=params[:1], adamw_params=params[1:], clip_value=None
    )
    theirs.state_step.set_data(ms.Tensor(STEPS, ms.int32))
    return theirs, theirs.exp_avg, theirs.exp_avg, theirs.exp_avg_sq


def mindformers(toolkit_class, params):
    cls, model = toolkit_class("mindformers.core.optim.muon.Muon"), mock.Mock()
    model.get_muon_filter.return_value = lambda each: each is params[0]
    model.make_model_muon_fns.return_value = model.get_op_groups_info.return_value = None, None
    model.get_gpt_transformer_config().tensor_model_parallel_size = 1
    vars(sys.modules[cls.__module__]).update(get_rank=int, create_group=mock.Mock())
    theirs = cls(params, 0.05, model=model)
    theirs.global_step.set_data(ms.Tensor([STEPS], ms.int32))
    return theirs, theirs.muon_m, theirs.moments1, theirs.moments2


@pytest.fixture(params=[mindones, mindformers])
def saved(request, toolkit_class, tmp_path):
    """Their checkpoint, with the weights of our run."""
    params = support.parameters(SHAPES)
    support.run(ours(params), STEPS)
    theirs, sums, first, second = request.param(toolkit_class, params)
    histories = zip(*(support.gradient_arrays(step, SHAPES) for step in range(STEPS)))
    for index, history in enumerate(histories):

        def summed(beta, power=1, history=history):
            return sum(beta**age * g**power for age, g in enumerate(reversed(history)))

        if index == 0:
            sums[0].set_data(ms.Tensor(summed(MOMENTUM)))
        else:
            first[index].set_data(ms.Tensor((1 - BETAS[0]) * summed(BETAS[0])))
            second[index].set_data(ms.Tensor((1 - BETAS[1]) * summed(BETAS[1], 2)))
    weights = {each.name: ms.Parameter(each.asnumpy(), each.name) for each in params}
    return {**support.through_a_file(theirs, tmp_path), **weights}


@support.loaders()
def test_it_goes_on_as_an_unbroken_run(saved, loader):
    resumed = ours(support.parameters(SHAPES, seed=1))
    assert support.load(loader, resumed, saved)[0] == []
    unbroken = support.run(ours(support.parameters(SHAPES)), STEPS + 2)
    support.assert_close(support.run(resumed, 2, first=STEPS), unbroken, 2e-5)
    np.testing.assert_array_equal(support.numbers(resumed.update_counts), STEPS + 2)


def test_a_tensor_that_had_the_other_rule_is_named(saved):
    params = support.parameters(SHAPES)
    with pytest.raises(ValueError, match=r"cannot take.*layer2\.weight"):
        ms.load_param_into_net(ours(params, table=ms_optim.Muon), saved)
    with pytest.raises(ValueError, match=r"cannot take.*layer0\.weight"):
        ms.load_param_into_net(ms_optim.AdamW(params), saved)
