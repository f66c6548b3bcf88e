"""`estimate`, against the memory and the files of optimizers that have run."""

import ctypes
import gc

import mindspore as ms
import psutil
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim import sparse, torch_style
from tests import support

FORMATS = {
    "float32": (ms.float32, {}),
    "bfloat16": (ms.float16, {"state_dtype": "bfloat16"}),
    "int8": (ms.float16, {"state_dtype": "int8", "master_bits": 24, "compact_checkpoints": True}),
}
OTHERS = {
    "window": ("AdamW", {"accumulate": 2, "accumulate_dtype": "bfloat16", "statistics": True}),
    "averages": ("NAdam", {"ema": 0.9, "lookahead": 2}),
    "derived": ("SGD", {"momentum": 0.9}),
    "matrices": ("Shampoo", {}),
    "torch": (torch_style.AdamW, {"betas": (0.9, 0.99), "amsgrad": True}),
    "recipe": ("CAME", {"lr": "1e-3", "groups": [{"match": "^0", "rule": "adamw"}]}),
}


def network(dtype=ms.float32, width=128):
    layers = [nn.Dense(a * width, b * width, "ones", dtype=dtype) for a, b in ((1, 4), (4, 1)) * 2]
    return nn.SequentialCell(layers)


def measured(net, optimizer, folder):
    """Return the bytes of what a step leaves: of tensors, of buffers and of a file."""
    gradients = [ops.ones(each.shape, each.dtype) for each in optimizer.parameters]
    optimizer(gradients)
    buffers = [*optimizer._engine.backend.layout.buffers, *optimizer._engine.scalars.values()]
    ms.save_checkpoint(ms_optim.TrainStep(net, optimizer), str(folder / "run.ckpt"))
    sizes = [
        sum(each.nbytes for each in held) for held in (net.get_parameters(), gradients, buffers)
    ]
    return [*sizes, sum(sizes), (folder / "run.ckpt").stat().st_size]


def check(net, name, options, folder):
    needs = ms_optim.estimate(net, name, **options)
    if isinstance(name, str):
        optimizer = ms_optim.create(name, net, **options)
    else:
        optimizer = name(net.trainable_params(), **options)
    assert list(vars(needs).values()) == pytest.approx(measured(net, optimizer, folder), rel=0.02)


@pytest.mark.parametrize("name", ["AdamW", "Lion", "Adagrad", "AdaFactor", "Muon"])
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.some(3)
def test_each_optimizer_in_each_format(name, form, tmp_path):
    dtype, options = FORMATS[form]
    check(network(dtype), name, options, tmp_path)


@pytest.mark.parametrize("case", OTHERS)
@pytest.mark.some(2)
def test_options_and_a_frozen_layer(case, tmp_path):
    net = network()
    net[1].weight.requires_grad = False
    check(net, *OTHERS[case], tmp_path)


def test_frozen_parameters_that_the_optimizer_has(tmp_path):
    net = network()
    net[1].weight.requires_grad = False
    params = list(net.get_parameters())
    needs, built = ms_optim.estimate(params, "Adam"), ms_optim.Adam(params)
    assert list(vars(needs).values()) == pytest.approx(measured(net, built, tmp_path), rel=0.02)
    assert needs.state == pytest.approx(1.5 * needs.weights, rel=0.01)


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


@pytest.mark.skipif(support.DEVICE != "CPU", reason="about the host's memory")
@pytest.mark.parametrize("name", ["AdamW", "Lion", "Adagrad", "Adan", "AdaFactor"])
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.some(2)
def test_the_state_is_what_the_process_grows_by(name, form):
    def stepped(net, gradients):
        optimizer = ms_optim.create(name, net, backend="fused", **options)
        optimizer(gradients)
        return optimizer

    dtype, options = FORMATS[form]
    small, large = (
        (net, [support.tensor(each.asnumpy(), dtype) for each in net.trainable_params()])
        for net in (network(dtype), network(dtype, 1024))
    )
    stepped(*small)  # Loads the kernel.
    before = resident_bytes()
    optimizer = stepped(*large)
    grown = resident_bytes() - before
    assert ms_optim.estimate(large[0], type(optimizer), **options).state == pytest.approx(
        grown, 0.05
    )


def test_nothing_is_allocated():
    with nn.utils.no_init_parameters():
        net = network(ms.bfloat16, 2**16)
    before = resident_bytes()
    needs = ms_optim.estimate(net, "AdamW", shard=True, ranks=64, no_decay=True)
    assert resident_bytes() - before < 2**24 and all(p.has_init for p in net.get_parameters())
    count = sum(each.size for each in net.get_parameters())
    assert (needs.weights, needs.checkpoint) == pytest.approx((2 * count, 16 * count))
    assert needs.state == pytest.approx(12 * count / 64, 1e-3) and "137.4 GB" in str(needs)


def test_ranks_divide_only_sharded_state_and_offloaded_state_is_off_the_device():
    net = network()
    alone = ms_optim.estimate(net, "Adam")
    assert ms_optim.estimate(net, "Adam", ranks=4) == alone
    assert ms_optim.estimate(net, "Adam", offload=True).total == alone.total - alone.state


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adam", {"ranks": 0}, "ranks must be at least 1"),
        ("adam", {"state_dtyp": "int8"}, "did you mean 'state_dtype'"),
        ("adamw", {"amsgrad": True, "state_dtype": "int8"}, "not safe to round"),
        (ms_optim.LBFGS, {}, "that has a rule"),
        (nn.Adam, {}, "a class of ms_optim's"),
    ],
)
def test_what_the_optimizer_would_refuse(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ms_optim.estimate(network(), name, **options)


def test_a_sparse_embedding_is_not_passed_over():
    with pytest.raises(ValueError, match="does not count sparse embeddings"):
        ms_optim.estimate(sparse.Embedding(4, 2), "Adam")
