"""Faults that are planted in small training runs, and what the report says of them."""

import re
from html.parser import HTMLParser

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim import sparse
from ms_optim.cli.main import main
from ms_optim.report.findings import findings_of
from ms_optim.report.run import read_run
from tests import support


def seeded(network):
    """Matrices get the usual size for their inputs, and other tensors keep their constants."""
    for seed, weight in enumerate(network.trainable_params()):
        if weight.ndim > 1:
            [array] = support.random_arrays([weight.shape], seed)
            weight.set_data(support.tensor(array / array[0].size ** 0.5, weight.dtype))
    return network


class Layers(nn.Cell):
    """A regression with a side branch, whose input the tests spoil."""

    def __init__(self, dtype=ms.float32):
        super().__init__()
        self.first = nn.Dense(8, 16, bias_init="zeros")
        self.middle = nn.Dense(16, 16, has_bias=False, dtype=dtype)
        self.last = nn.Dense(16, 2, has_bias=False)
        self.side = nn.Dense(8, 2, has_bias=False)
        seeded(self)

    def construct(self, x, side, y):
        hidden = ops.tanh(self.first(x)).astype(self.middle.weight.dtype)
        hidden = ops.tanh(self.middle(hidden).float())
        return ((self.last(hidden) + self.branch(side) - y) ** 2).mean()

    def branch(self, side):
        return self.side(side)


def train(folder, network, optimizer, steps, batch):
    ms.set_context(mode=ms.GRAPH_MODE)
    step, random = ms_optim.TrainStep(network, optimizer), np.random.default_rng(0)
    with ms_optim.Monitor(folder, optimizer, tensorboard=False):
        for number in range(1, steps + 1):
            step(*(ms.Tensor(each) for each in batch(number, random)))
    return {each.title: each for each in findings_of(read_run(folder))}


def regress(folder, network=None, steps=30, side=lambda number: 1, groups=None, **options):
    def batch(number, random):
        x, other, noise = random.normal(size=(3, 32, 8)).astype(np.float32)
        return x, other * np.float32(side(number)), np.sin(x[:, :2]) + 0.3 * noise[:, :2]

    network = network or Layers()
    params = ms_optim.group_by_name(network.trainable_params(), groups or {})
    return train(folder, network, ms_optim.Adam(params, 3e-3, **options), steps, batch)


def named(found):
    return {title: each.tensors for title, each in found.items()}


class Cut(Layers):
    def branch(self, side):
        return ops.stop_gradient(self.side(side))


class Rooted(Layers):
    def branch(self, side):
        return 0.1 * ops.sqrt(self.side(side) ** 2)


class Half(Layers):
    """Its side branch computes in float16, on inputs that grow while its output does not."""

    def branch(self, side):
        output = ops.matmul(side.half(), self.side.weight.half().T).float()
        return output - ops.stop_gradient(output)


def test_a_tensor_without_a_gradient_unless_it_is_frozen(tmp_path):
    assert named(regress(tmp_path / "cut", Cut())) == {"No gradient": ["side.weight"]}
    network = Cut()
    optimizer = ms_optim.Adam(network.trainable_params())
    network.side.weight.requires_grad = False
    batch = support.random_arrays([(4, 8), (4, 8), (4, 2)])
    assert train(tmp_path / "frozen", network, optimizer, 12, lambda *_: batch) == {}


def test_a_gradient_that_stops(tmp_path):
    found = regress(tmp_path, side=lambda number: number < 8)
    assert named(found) == {"The gradient has stopped": ["side.weight"]}
    assert "from step 8 on" in found["The gradient has stopped"].text


@pytest.mark.parametrize("has_master", [False, True])
def test_updates_that_are_lost_to_rounding(has_master, tmp_path):
    options = {"groups": {"middle": {"lr": 2e-5}}, "master_weights": has_master}
    wanted = {} if has_master else {"Updates are lost to rounding": ["middle.weight"]}
    assert named(regress(tmp_path, Layers(ms.float16), **options)) == wanted


@pytest.mark.parametrize(("rate", "size"), [(0.5, "large"), (1e-7, "small")])
def test_updates_of_the_wrong_size(rate, size, tmp_path):
    found = regress(tmp_path, groups={"middle": {"lr": rate}})
    assert named(found) == {f"Updates are far too {size}": ["middle.weight"]}


@pytest.mark.parametrize("skips", [False, True])
def test_the_first_nan(skips, tmp_path):
    found = regress(tmp_path, Rooted(), side=lambda number: number != 23, skip_nonfinite=skips)
    assert named(found) == {"The first NaN": ["side.weight"]}
    assert re.match(
        f"At step 23,.* was {'skipped' if skips else 'applied'}", found["The first NaN"].text
    )


def test_a_nan_that_the_rule_makes(tmp_path):
    found = regress(tmp_path, steps=3, side=lambda number: 0, eps=0.0)
    assert named(found) == {"The first NaN": ["side.weight"]}
    assert "At step 1, finite gradients" in found["The first NaN"].text


@pytest.mark.parametrize("is_guarded", [False, True])
def test_spikes(is_guarded, tmp_path):
    options = {"side": lambda number: 8 if number in (70, 103) else 1, "skip_spikes": is_guarded}
    found = regress(tmp_path, steps=105, **options)
    assert named(found) == {"Spikes": ["side.weight"]}
    assert re.search(f"70; 103.* dropped: {2 * is_guarded}", found["Spikes"].text)


def test_a_loss_scale_that_keeps_falling(tmp_path):
    scale = ms_optim.DynamicLossScale(2.0**20)
    found = regress(tmp_path, Half(), 40, lambda number: 1.2**number, loss_scale=scale)
    assert named(found)["The loss scale keeps falling"] == ["side.weight"]
    assert "The first NaN" not in found


def test_a_loss_scale_that_finds_its_level_is_healthy(tmp_path):
    assert regress(tmp_path, Half(), loss_scale=ms_optim.DynamicLossScale(2.0**28)) == {}
    assert not read_run(tmp_path).is_applied[:6].any()


def test_clipping_on_nearly_every_step(tmp_path):
    found = regress(tmp_path, side=lambda number: 5, clip_norm=1.0)
    assert named(found) == {"Nearly every step is clipped": ["side.weight"]}


def healthy_convolutions():
    layers = nn.SequentialCell(
        *(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Flatten(), nn.Dense(144, 2, bias_init="zeros")),
    )

    def batch(number, random):
        images = random.normal(size=(16, 1, 6, 6)).astype(np.float32)
        return images, (images[:, 0, :3].sum((1, 2)) > 0).astype(np.int32)

    network = nn.WithLossCell(seeded(layers), nn.CrossEntropyLoss()).set_train()
    return network, ms_optim.Momentum(layers.trainable_params(), 0.02, 0.9), batch


def healthy_embeddings():
    [table] = support.random_arrays([(200, 8)])
    embedding = sparse.Embedding(200, 8, embedding_table=0.1 * table)
    layers = nn.SequentialCell(embedding, seeded(nn.Dense(8, 1, bias_init="zeros")))

    def batch(number, random):
        ids = random.integers(200, size=32, dtype=np.int32)
        return ids, (np.sin(ids) + random.normal(0, 0.3, 32)).astype(np.float32)[:, None]

    optimizer = ms_optim.Adagrad(layers.trainable_params(), learning_rate=0.1, statistics=True)
    return nn.WithLossCell(layers, nn.MSELoss()), optimizer, batch


@pytest.mark.parametrize("build", [healthy_convolutions, healthy_embeddings])
def test_healthy_runs_give_no_finding(build, tmp_path):
    network, optimizer, batch = build()
    assert train(tmp_path, network, optimizer, 150, batch) == {}


def test_a_healthy_guarded_run_with_a_schedule_gives_no_finding(tmp_path):
    decay = {".": {"lr": ms_optim.schedules.warmup_cosine(1e-2, 10, 150)}}
    assert regress(tmp_path, steps=150, groups=decay, skip_spikes=True, clip_norm=5.0) == {}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_starts_with_findings_and_keeps_names_as_text(tmp_path, capsys):
    network, name = Cut(), '=<script>"$x_1$", 权重</script>'
    network.side.weight.name = name
    regress(tmp_path, network)
    assert main(["report", str(tmp_path)]) == 0 and name in capsys.readouterr().out
    page = Page(tmp_path / "report.html")
    assert page.texts.index("No gradient") < page.texts.index(name) < page.texts.index("Curves")
    assert page.texts.count(name) == 4  # In the finding, the two maps and the table.
    assert "script" not in page.tags and all(each.startswith(("#", "data:")) for each in page.links)
    assert "\n1,\"'=<script>" in (tmp_path / "tensors.csv").read_text(encoding="utf-8")


def test_a_run_of_one_skipped_step_has_a_page(tmp_path):
    regress(tmp_path, steps=1, side=lambda number: np.nan, skip_nonfinite=True)
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "one.html")]) == 0
    assert "The first NaN" in Page(tmp_path / "one.html").texts


def test_bad_logs_are_named(tmp_path, capsys):
    def error(*more):
        assert main(["report", str(tmp_path), *more]) == 1
        return capsys.readouterr().err

    assert "there is no" in error()
    regress(tmp_path, steps=2)
    assert "must end in .html" in error("--output", str(tmp_path / "steps.csv"))
    with (tmp_path / "tensors.csv").open("a") as file:
        file.write("3,side.weight,1,2,3,four,5\n")
    assert "tensors.csv, line 12: could not convert" in error()
