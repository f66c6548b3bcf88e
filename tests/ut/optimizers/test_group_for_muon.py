"""Which of a network's matrices `group_for_muon` leaves to AdamW. No network is run."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim import group_for_muon

TABLE, TIED, OUTPUT = "table", "table, tied to a product", "output layer"


def matrix(*shape):
    return ms.Parameter(np.zeros(shape, np.float32))


def not_muons(network, **overrides):
    """Return the reason for each parameter that is no vector and does not take Muon's step."""
    groups = group_for_muon(network, **overrides)[:-1]
    return {
        each.name: group["name"].removeprefix("AdamW: ")
        for group in groups
        for each in group["params"]
        if not group.get("use_muon", True) and group["name"] != "AdamW: vector"
    }


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.qkv, self.mix, self.up = nn.Dense(16, 48), nn.Dense(16, 16), nn.Dense(16, 64)
        self.down, self.norm = matrix(64, 16), nn.LayerNorm((16,))

    def construct(self, x, cache=None):
        q, k, v = ops.split(self.qkv(self.norm(x)), 16, -1)
        x = x + self.mix(ops.softmax(q @ k.swapaxes(-1, -2)) @ v)
        x += ops.gelu(self.up(x)) @ self.down.astype(x.dtype)
        return x, (k, v)


class GPT2(nn.Cell):
    def __init__(self, has_a_layer):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(50, 16), matrix(32, 16)
        self.h = nn.CellList([Block(), Block()])
        self.last = nn.Dense(16, 50, has_bias=False) if has_a_layer else None
        if has_a_layer:
            self.last.weight = self.wte.embedding_table

    def construct(self, tokens):
        x, caches = self.wte(tokens) + self.wpe[: tokens.shape[1]], []
        for block in self.h:
            x, cache = block(x)
            caches.append(cache)
        if self.last is None:
            return {"logits": ops.matmul(x, self.wte.embedding_table.T), "caches": caches}
        return self.last(x), caches


@pytest.mark.parametrize("has_a_layer", [False, True])
def test_gpt2_with_a_tied_head(has_a_layer):
    network = GPT2(has_a_layer)
    assert not_muons(network) == {network.wte.embedding_table.name: TIED, "wpe": TABLE}


class ViT(nn.Cell):
    def __init__(self):
        super().__init__()
        self.a = nn.Dense(16, 10)
        self.token, self.places = matrix(1, 1, 16), matrix(1, 17, 16)
        self.patches = nn.Conv2d(3, 16, 4, 4)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32), 2)

    def features(self, x):
        x = self.patches(x).flatten(start_dim=2).swapaxes(1, 2)
        x = ops.concat((self.token.tile((x.shape[0], 1, 1)), x), 1) + self.places
        return self.encoder(x)[:, 0]

    def construct(self, x):
        return self.a(self.features(x))


def test_a_vit_whose_head_comes_first_in_its_class():
    assert not_muons(ViT()) == {"a.weight": OUTPUT, "places": TABLE}


class Residual(nn.Cell):
    def __init__(self, groups):
        super().__init__()
        inner = nn.Conv2d(8, 8, 3, group=groups), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1)
        self.body = nn.SequentialCell(*inner)

    def construct(self, x):
        return x + self.body(x)


def convolutional(groups, head):
    return nn.SequentialCell(nn.Conv2d(3, 8, 3), Residual(groups), nn.AdaptiveAvgPool2d(1), *head)


def test_a_resnet_under_its_loss():
    network = convolutional(1, [nn.Flatten(), nn.Dense(8, 10)])
    assert not_muons(nn.WithLossCell(network, nn.CrossEntropyLoss())) == {"4.weight": OUTPUT}


def test_a_mobilenet_whose_head_is_a_convolution():
    network = convolutional(8, [nn.Conv2d(8, 10, 1), nn.Flatten()])
    assert not_muons(network) == {"1.body.0.weight": "depthwise kernel", "3.weight": OUTPUT}


def project(x, weight):
    return ops.einsum("bi,io->bo", x, weight)


class TwoHeads(nn.Cell):
    """The layer that is named `head`, and comes last, is a hidden one."""

    def __init__(self):
        super().__init__()
        self.codes, self.b, self.narrow = matrix(20, 16), matrix(16, 5), nn.Dense(16, 2)
        self.parts = nn.CellDict({"c": nn.Dense(16, 7)})
        self.experts, self.head = matrix(4, 16, 16), nn.Dense(16, 16)

    def construct(self, ids, chosen):
        x = self.head(ops.gather(self.codes, ids, 0))
        x = ms.recompute(self.head, x) * self.narrow(x).sum()
        x = ops.bmm(x[:, None], self.experts[chosen])
        if self.training:
            return [part(x) for part in self.parts.values()], project(x, self.b)
        return project(x, self.b)


class Inherits(TwoHeads):
    def construct(self, *args, **kwargs):
        first, second = super().construct(*args, **kwargs)
        return first[0].sum() + second.sum()


@pytest.mark.parametrize("cls", [TwoHeads, Inherits])
def test_two_heads_whose_names_and_places_tell_nothing(cls):
    network = cls()
    heads = {"b": OUTPUT, network.parts["c"].weight.name: OUTPUT}
    assert not_muons(network) == {"codes": TABLE, "narrow.weight": "thin matrix", **heads}


def test_the_user_can_override_a_choice():
    found = not_muons(ViT(), muon="^a", adamw=["patches"])
    assert found == {"patches.weight": "as asked", "places": TABLE}
    with pytest.raises(ValueError, match=r"both muon and adamw match 'a\.weight'"):
        group_for_muon(ViT(), muon="^a", adamw="^a.w")
    with pytest.raises(ValueError, match="matches no parameter"):
        group_for_muon(ViT(), adamw="lm_head")


def test_source_that_cannot_be_read_is_reported():
    names = {}
    exec("def construct(self, x): return self.b(self.a(x))", names)
    network = type("Typed", (nn.Cell,), {"construct": names["construct"]})()
    network.a, network.b = nn.Dense(8, 8), nn.Dense(8, 8)
    with pytest.warns(UserWarning, match="the source of Typed cannot be read; name it with adamw="):
        assert not_muons(network) == {}


def test_the_optimizer_follows_and_explains_the_choices_and_resumes():
    def build():
        network = nn.SequentialCell(ms_optim.sparse.Embedding(9, 8), nn.Dense(8, 8), nn.Dense(8, 9))
        return ms_optim.Muon(ms_optim.group_no_decay(group_for_muon(network)), backend="primitive")

    optimizer = build()
    assert [each.name for each in optimizer.momentum_buffer] == ["momentum_buffer.1.weight"]
    assert "(AdamW: output layer) has 2.weight." in optimizer.explain()
    assert build().load_state_dict(optimizer.state_dict()) == ([], [])
