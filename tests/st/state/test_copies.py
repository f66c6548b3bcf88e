"""`copy.deepcopy` and `pickle` give an optimizer of its own, that goes on alike."""

import copy
import pickle

import mindspore as ms
import pytest
from mindspore import nn

import ms_optim
from ms_optim import schedules, sparse, torch_style
from tests import regression, support

COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
copies = pytest.mark.parametrize("copier", COPIES.values(), ids=COPIES)


class Tagged(ms_optim.Adam):
    def __init__(self, params, tag):
        super().__init__(params, [0.1, 0.2, 0.3])
        self.tag, self.extra = tag, support.parameter([7], "extra")


def mixed(params):
    groups = [
        {"params": params[:1], "lr": schedules.linear(1, 0, 9)},
        {"params": params[1:2], "rule": ms_optim.SGD},
    ]
    optimizer = ms_optim.Adam(groups, accumulate=2, ema=0.9)
    optimizer.add_param_group({"params": params[2:], "lr_scale": 0.5})
    optimizer.rate_scale = 10
    return optimizer


def changed(params):
    optimizer = torch_style.AdamW(params)
    optimizer.param_groups[0].update(betas=(0.5, 0.6), lr=0.1, note="mine")
    return optimizer


BUILDS = {
    "mixed": mixed,
    "subclass": lambda params: Tagged(params, "a"),
    "LARS": lambda params: ms_optim.LARS(ms_optim.SGD(params)),
    "torch_style": changed,
}


@copies
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_a_copy_goes_on_alike_and_alone(build, copier):
    optimizer = build(support.parameters())
    before = support.run(optimizer, 3)
    optimizer.parameters[0].name = "renamed.beta"
    twin = copier(optimizer)
    assert type(twin) is type(optimizer)
    after = support.run(twin, 3, first=3)
    support.assert_same(support.values(optimizer.parameters), before)
    support.assert_same(support.run(optimizer, 3, first=3), after)
    support.assert_same(support.state_of(twin), support.state_of(optimizer))


@copies
def test_what_was_added_to_it_is_copied(copier):
    twin = copier(Tagged(support.parameters(), "a"))
    assert twin.tag == "a" and twin.parameters_dict()["extra"].asnumpy() == 7
    [group] = (twin := copier(changed(support.parameters()))).param_groups
    assert (group["note"], group["betas"]) == ("mine", (0.5, 0.6))
    assert group["params"][0] is twin.parameters[0] and group["lr"] is twin.learning_rate


def test_a_copy_trains_the_network_that_was_copied_with_it(mode):
    network = regression.network()
    pair, results = (ms_optim.Adam(network.trainable_params()), network), []
    for optimizer, layers in (copy.deepcopy(pair), pair):
        step = ms_optim.TrainStep(layers, optimizer, nn.MSELoss())
        step(ms.Tensor(regression.INPUTS), ms.Tensor(regression.TARGETS))
        results.append(support.values(layers.trainable_params()))
    support.assert_same(*results)


@copies
def test_lbfgs_is_copied_and_follows_its_parameters_names(copier):
    def stepped(optimizer):
        def closure():
            weights = support.values(optimizer.parameters)
            return sum((each**4).sum() for each in weights), [4 * each**3 for each in weights]

        optimizer.step(closure)
        return {each.name: each.asnumpy().copy() for each in optimizer.parameters}

    optimizer = ms_optim.LBFGS(support.parameters(), 0.1, max_iter=3)
    stepped(optimizer)
    twin = copier(optimizer)
    reordered = ms_optim.LBFGS(copier(list(optimizer.parameters))[::-1], max_iter=3)
    reordered.load_state_dict(optimizer.state_dict())
    expected = stepped(optimizer)
    support.assert_same(stepped(twin), expected)
    support.assert_backends_agree(stepped(reordered), expected)


@copies
def test_a_sparse_table_is_copied_with_its_optimizer(copier):
    embedding = sparse.Embedding(3, 2)
    pair = ms_optim.Adagrad(embedding.trainable_params(), learning_rate=0.5), embedding
    nn.TrainOneStepCell(*pair[::-1])(ms.Tensor([1]))
    tables = []
    for optimizer, layer in (copier(pair), pair):
        nn.TrainOneStepCell(layer, optimizer)(ms.Tensor([1, 2]))
        tables.append(support.values([layer.embedding_table]))
    support.assert_same(*tables)
