"""Checkpoints that hold small state as it lies in memory."""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests import support
from tests.support import assert_same, state_of

SHAPES = ((300, 301), (9,), ())
SMALL = {"state_dtype": "int8", "master_bits": 24}
FORMATS = {"small": SMALL, "halves": {"state_dtype": "bfloat16"}, "whole": {}}


def build(seed=0, **options):
    return ms_optim.AdamW(support.parameters(SHAPES, ms.bfloat16, seed), 0.01, **options)


def trained(**options):
    optimizer = build(**options)
    support.run(optimizer, 3)
    return optimizer


def test_a_file_takes_three_bytes_a_parameter(tmp_path):
    path = tmp_path / "state.ckpt"
    ms.save_checkpoint(trained(**SMALL, compact_checkpoints=True).state_dict(), str(path))
    assert path.stat().st_size / (300 * 301) < 3.2


@pytest.mark.parametrize("written", ["small", "halves"])
@pytest.mark.parametrize("read", FORMATS)
@support.loaders()
def test_it_loads_into_any_format_as_a_float32_one_would(written, read, loader, tmp_path):
    states = []
    for is_compact in (True, False):
        saved = trained(**FORMATS[written], compact_checkpoints=is_compact)
        optimizer = build(seed=1, **FORMATS[read])
        assert support.load(loader, optimizer, support.through_a_file(saved, tmp_path)) == ([], [])
        states.append(state_of(optimizer))
    assert_same(*states)


@pytest.mark.parametrize("way", ["state_dict", "shards"])
@pytest.mark.bfloat16
def test_a_run_resumes_exactly_even_if_the_weights_come_last(way, tmp_path, backend):
    first = trained(**SMALL, compact_checkpoints=True, backend=backend)
    second = build(seed=1, **SMALL, compact_checkpoints=True, backend=backend)
    if way == "shards":
        ms_optim.save_shards(tmp_path, first)
        ms_optim.load_shards(tmp_path, second)
    else:
        second.load_state_dict(first.state_dict())
        for new, old in zip(second.parameters, support.values(first.parameters)):
            new.set_data(support.tensor(old, ms.bfloat16))
    assert_same(support.run(second, 2, first=3), support.run(first, 2, first=3))


def test_parameters_can_be_renamed():
    first, weight = trained(**SMALL, compact_checkpoints=True), np.zeros(SHAPES[0])
    second = ms_optim.AdamW([support.parameter(weight, "new", ms.bfloat16)])
    second.load_state_dict(first.state_dict(), strict=False, rename={"layer0.weight": "new"})
    assert_same(support.values(second.exp_avg), support.values(first.exp_avg[:1]))


@pytest.mark.parametrize("scales", [None, np.ones(3, np.float32)])
def test_codes_without_their_scales_load_nothing(scales):
    saved = trained(**SMALL, compact_checkpoints=True).state_dict()
    key, optimizer = "ms_optim.compact.scales.exp_avg_sq.layer0.weight", build(**SMALL)
    del saved[key]
    before = state_of(optimizer)
    with pytest.raises(ValueError, match=key):
        optimizer.load_state_dict(saved if scales is None else {**saved, key: scales})
    assert_same(state_of(optimizer), before)
