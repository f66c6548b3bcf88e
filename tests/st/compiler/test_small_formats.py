"""State in one byte, and masters in one more than their weights."""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim.compiler.codecs import SPLITS, Blockwise
from ms_optim.state import entries
from tests import support
from tests.support import parameter, paths, stepper, tensor, values

LOW = pytest.mark.parametrize("dtype", [ms.float16, ms.bfloat16], ids=str)
QUICK = paths(("pynative", "fused"), ("graph", "primitive"))


def moves(gradients, backend):
    """With int8 state, and in a group of the same optimizer that has float32 state."""
    small, exact = (parameter(np.zeros(gradients[0].shape), name) for name in "ab")
    groups = [{"params": [small]}, {"params": [exact], "state_dtype": "float32"}]
    step = stepper(ms_optim.AdamW(groups, 1, weight_decay=0, state_dtype="int8", backend=backend))
    for gradient in gradients:
        step([gradient, gradient])
    return -small.asnumpy(), -exact.asnumpy()


@QUICK
@pytest.mark.parametrize("size", [1e-3, -1e-2])
def test_a_rarely_used_row_moves_as_far_as_in_float32(size, mode, backend):
    gradients = np.zeros((100, 256, 16))
    gradients[:, ::8], gradients[0, 1::8] = 1, size
    small, exact = moves(gradients, backend)
    assert exact[1::8] == pytest.approx(6.005 * np.sign(size), abs=5e-3)
    assert np.all(np.abs(np.log2(small[1::8] / exact[1::8])) < 1)
    assert not small[2::8].any()


@QUICK
@pytest.mark.parametrize("outlier", [1000, -3000, np.inf, np.nan])
def test_an_outlier_does_not_spoil_its_block(outlier, mode, backend):
    gradients = np.full((60, 32, 128), 0.01)
    gradients[10, :, 0] = outlier
    small, exact = moves(gradients, backend)
    assert exact[:, 1:] == pytest.approx(60, rel=1e-4)
    assert np.all(np.abs(np.log2(small[:, 1:] / 60)) < 1)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_rounding_has_no_bias_at_any_size(state_dtype):
    """With no momentum the state is the gradient, so its mean over steps must be that."""
    gradient = np.tile(np.geomspace(1, 1e-6, 128) * (-1) ** np.arange(128), 32).astype(np.float32)
    optimizer = ms_optim.Momentum([parameter(gradient)], 0, 0, state_dtype=state_dtype)
    errors = []
    for _ in range(500):
        optimizer([tensor(gradient)])
        errors.append(values(optimizer.moments)[0].astype(float) - gradient)
    errors = np.reshape(errors, (-1, 128))
    assert np.all(np.abs(errors.mean(0)) <= 5 * errors.std(0) / len(errors) ** 0.5)
    assert np.count_nonzero(errors.std(0)) > 120


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_decoding_and_encoding_again_gives_the_same_codes(dtype):
    random, codec = np.random.default_rng(0), Blockwise("", dtype)
    sizes = 10 ** (random.uniform(-25, 25, (600, 1)) + random.uniform(-12, 0, (600, 128)))
    signs = random.choice([-1, 0, 1] if dtype == "int8" else [0, 1], sizes.shape)
    first = entries.encoded(codec, (sizes * signs).astype(np.float32).ravel()[:-5])
    decoded = entries.decoded(codec, first, None)
    support.assert_same([entries.decoded(codec, entries.encoded(codec, decoded), None)], [decoded])
    assert len(np.unique(first[0])) == 256


@LOW
def test_a_split_master_always_rounds_to_its_weight(dtype):
    name = str(dtype).lower()
    near = np.linspace(0.98, 1.02, 40001) * np.array([[1], [-4], [2.0**-14], [1e-6]])
    near, codec = near.astype(np.float32).ravel(), SPLITS[name]
    weights, codes = values([tensor(near, dtype)])[0], entries.encoded(codec, near)
    masters = entries.decoded(codec, codes, weights)
    support.assert_same(values([tensor(masters, dtype)]), [weights])
    support.assert_same(entries.encoded(codec, masters), codes)
    half_step, errors = np.abs(weights - near).max() / 240, np.abs(masters - near)
    # The last byte before a tie also stands for the values up to the tie.
    assert (errors < np.where(codes[0] == 127, 2, 1) * half_step).all()


@pytest.mark.bfloat16
def test_every_third_byte_is_kept_on_both_sides_of_a_power_of_two(backend):
    bits = np.arange(0x3F7E0000, 0x3F820000, 0x100, dtype=np.uint32)
    masters = np.concatenate([bits, bits | 0x80000000]).view(np.float32)
    weight = parameter(np.zeros(masters.size), dtype=ms.bfloat16)
    optimizer = ms_optim.SGD([weight], 1.0, master_bits=24, backend=backend)
    optimizer([tensor(-masters)])
    kept = optimizer.master_weights[0].asnumpy()
    assert np.abs(kept.view(np.int32) - masters.view(np.int32)).max() == 1  # At the ties.
    support.assert_same(values([tensor(kept, ms.bfloat16)]), values([weight]))
    optimizer([tensor(kept)])  # The kernel reads what the host does.
    assert not optimizer.master_weights[0].asnumpy().any()


@LOW
def test_a_split_master_keeps_nan_and_inf(dtype, backend):
    widest_nan = np.array([0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    weight = parameter(np.ones(3), dtype=dtype)
    ms_optim.SGD([weight], 1.0, master_bits=24, backend=backend)([tensor([*widest_nan, np.inf])])
    assert not np.isfinite(values([weight])[0]).any()


@LOW
def test_updates_below_the_last_bit_of_a_split_master_add_up(dtype, mode, backend):
    """From above 1 to below it, where the spacing changes."""
    spacing = 2.0**-7 if dtype == ms.bfloat16 else 2.0**-10
    weight = parameter(np.ones(3000), dtype=dtype)
    optimizer = ms_optim.SGD([weight], spacing, master_bits=24, backend=backend)
    step = stepper(optimizer)
    gradients = [-(2.0**-6)] * 5 + [2.0**-10] * 200 + [2.0**-7] * 36  # Exact in float32.
    for gradient in gradients:
        step([tensor(np.full(3000, gradient))])
    moved = (1 - optimizer.master_weights[0].asnumpy().astype(float)) / spacing
    assert moved.mean() == pytest.approx(sum(gradients), abs=3e-3) and moved.std() < 0.04
    assert set(values([weight])[0].tolist()) == {1 - spacing / 2}


@LOW
def test_backends_round_a_split_master_alike_and_it_resumes(dtype):
    if (support.DEVICE, dtype) == ("GPU", ms.bfloat16):
        pytest.skip("MindSpore has no bfloat16 kernels on GPU")

    def build(backend, start):
        params = [parameter(each, f"w{i}", dtype) for i, each in enumerate(start)]
        options = dict(master_bits=24, state_dtype="int8", ema=0.5, backend=backend)
        return ms_optim.Lamb(params, 0.01, **options)

    start = [*support.random_arrays([(70, 65), (5,)]), np.zeros(3)]
    fused, primitive = (build(backend, start) for backend in support.BACKENDS)
    middle = support.run(fused, 4)
    support.assert_same(support.run(primitive, 4), middle)
    resumed = build("fused", middle)
    resumed.load_state_dict(fused.state_dict())
    support.assert_same(support.run(resumed, 3, first=4), support.run(fused, 3, first=4))
    with fused.averaged():
        support.assert_close(values(fused.parameters), values(fused.ema_weights), 0.01)


def test_a_weight_that_is_set_to_zero_stays_near_it():
    weight = parameter(support.random_arrays([(64,)])[0], dtype=ms.bfloat16)
    optimizer = ms_optim.SGD([weight], 1e-3, master_bits=24)
    support.run(optimizer, 2)
    weight.set_data(tensor(np.zeros(64), ms.bfloat16))
    optimizer([tensor(np.zeros(64))])
    assert np.abs(values([weight])[0]).max() < 1e-30


def test_seven_bytes_a_parameter_with_its_gradient():
    params = support.parameters([(1000, 300)], ms.bfloat16)
    optimizer = ms_optim.AdamW(params, state_dtype="int8", master_bits=24)
    held = sum(each.nbytes for each in optimizer._engine.backend.layout.buffers)
    assert held / 300_000 + 2 + 2 <= 7.1


def test_muons_momentum_is_compressed(backend):
    exact, small = (
        ms_optim.Muon(support.parameters([(70, 65)] * 2), state_dtype=each, backend=backend)
        for each in ("float32", "int8")
    )
    start = np.array(values(exact.parameters))
    wanted, got = (support.run(each, 5) - start for each in (exact, small))
    assert 0 < np.linalg.norm(got - wanted) < 0.1 * np.linalg.norm(wanted)
    assert sum(each.bytes for each in small._engine.entries) < 1.1 * start.size


def test_options_that_contradict_each_other_are_refused():
    with pytest.raises(ValueError, match="needs master_weights=True"):
        ms_optim.SGD(support.parameters(), master_bits=24, master_weights=False)
    with pytest.raises(TypeError, match="state_dtype"):
        ms_optim.sparse.HostTable(np.ones((2, 2), np.float32), ms_optim.Adam, state_dtype="int8")
