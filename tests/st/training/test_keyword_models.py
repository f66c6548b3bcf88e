"""`TrainStep` with models in Hugging Face's style: keyword inputs, and a named loss."""

import collections
import dataclasses

import mindspore as ms
import pytest
from mindspore import nn

import ms_optim
from tests.support import near, numbers, parameter, tensor

Pair = collections.namedtuple("Pair", "logits loss")


@dataclasses.dataclass
class Fields:
    logits: object
    loss: object


class Model(nn.Cell):
    def __init__(self, form, dtype=ms.float32):
        super().__init__()
        self.form, self.w = form, parameter(1, dtype=dtype)

    def construct(self, x=None, mask=None, labels=None, doubled=False):
        logits = x * self.w * (2 if doubled else 1)
        loss = None if labels is None else ((logits - labels) ** 2).sum()
        if self.form == "dict":
            return {"logits": logits} if loss is None else {"logits": logits, "loss": loss}
        if self.form == "fields":
            return Fields(logits, loss)
        if self.form == "pair":
            return Pair(logits, loss)
        return (logits,) if loss is None else (loss, logits)


def built(form, dtype=ms.float32, loss_scale=8, **options):
    model = Model(form, dtype)
    optimizer = ms_optim.SGD(model.trainable_params(), 0.125, loss_scale=loss_scale)
    return model, ms_optim.TrainStep(model, optimizer, **options)


@pytest.mark.parametrize(("form", "key"), [("dict", "loss"), ("tuple", 0)])
def test_inputs_arrive_by_name_in_any_order(mode, form, key):
    model, step = built(form)
    one, two, three = tensor([[1]]), tensor([[2]]), tensor([[3]])
    assert float(step(x=one, labels=three)[key]) == 4 and numbers([model.w]) == 1.5
    assert float(step(labels=one, x=two)[key]) == 4 and numbers([model.w]) == 0.5
    assert float(step(one, labels=three, doubled=True)[key]) == 4 and numbers([model.w]) == 1.5


@pytest.mark.parametrize("releases", [False, True])
@pytest.mark.parametrize(("form", "kind"), [("fields", Fields), ("pair", Pair)])
def test_a_field_named_loss_is_trained_wherever_it_stands(form, kind, releases):
    model, step = built(form, release_gradients=releases)
    outputs = step(x=tensor([1]), labels=tensor([3]))
    assert isinstance(outputs, kind) and float(outputs.loss) == 4 and numbers([model.w]) == 1.5


@pytest.mark.parametrize("form", ["fields", "pair"])
def test_a_graph_refuses_an_object_that_would_stop_the_gradient(form):
    ms.set_context(mode=ms.GRAPH_MODE)
    with pytest.raises(TypeError, match="return_dict=False"):
        built(form)[1](x=tensor([1]), labels=tensor([3]))


@pytest.mark.parametrize("form", ["dict", "tuple"])
def test_a_missing_loss_is_named(mode, form):
    model, step = built(form)
    with pytest.raises(ValueError, match=r"returned no loss.*labels"):
        step(x=tensor([[1, 2]]))
    assert numbers([model.w]) == 1


def test_a_loss_of_none_is_named():
    with pytest.raises(ValueError, match="returned no loss"):
        built("fields")[1](x=tensor([1]))


def test_a_loss_function_takes_no_keywords():
    with pytest.raises(TypeError, match="by position"):
        built("tuple", loss_fn=nn.MSELoss())[1](x=tensor([1]), labels=tensor([3]))


@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_returned_gradients_are_those_of_the_loss(mode, is_scaled):
    scale = ms_optim.DynamicLossScale(4, growth_interval=1) if is_scaled else 1
    model, step = built("dict", ms.float16, scale, return_grad=True)
    batch = {"x": tensor([1], ms.float16), "labels": tensor([3], ms.float16)}
    for loss, gradient in ((4, -4), (2.25, -3)):
        outputs, gradients = step(**batch)
        assert float(outputs["loss"]) == loss and list(gradients) == ["w"]
        assert numbers(gradients.values()) == near([gradient])
    assert numbers([model.w]) == 1.875


def test_released_gradients_cannot_be_returned():
    with pytest.raises(ValueError, match="return_grad"):
        built("dict", return_grad=True, release_gradients=True)
