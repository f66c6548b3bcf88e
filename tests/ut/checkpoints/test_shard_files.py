"""`shard=True`, `save_shards` and `load_shards` in a single process."""

import errno
import json
from pathlib import Path
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from tests import support
from tests.support import assert_same, state_of, values

SHAPES = ((70, 70), (), (0, 3), (9,))


def trained(steps=2, seed=0, name="AdamW", shapes=SHAPES, **options):
    optimizer = getattr(ms_optim, name)(support.parameters(shapes, seed=seed), 0.01, **options)
    support.run(optimizer, steps)
    return optimizer


def everything(optimizer):
    return {**state_of(optimizer), **dict(enumerate(values(optimizer.parameters)))}


def assert_refused(folder, error, pattern, **arguments):
    optimizer = trained(steps=1, seed=3, **arguments)
    before = everything(optimizer)
    with pytest.raises(error, match=pattern):
        ms_optim.load_shards(folder, optimizer)
    assert_same(everything(optimizer), before)


@pytest.fixture
def saved(tmp_path):
    ms_optim.save_shards(tmp_path / "run", trained())
    return tmp_path / "run"


def test_in_a_single_process_shard_changes_nothing():
    sharded, plain = trained(shard=True), trained()
    assert_same(everything(sharded), everything(plain))
    assert_same(values(sharded.exp_avg), values(plain.exp_avg))
    assert sharded.explain() == plain.explain()


def test_ranks_that_have_not_met_are_not_taken_for_a_single_process(monkeypatch):
    monkeypatch.setenv("MS_ROLE", "MS_WORKER")
    monkeypatch.setenv("MS_WORKER_NUM", "2")
    with pytest.raises(RuntimeError, match=r"communication\.init\(\)"):
        ms_optim.AdamW(support.parameters(), shard=True)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_run_resumes_exactly(tmp_path, name):
    options = {"name": name, "ema": 0.9, "accumulate": 2, "skip_nonfinite": True}
    first, second = trained(steps=3, **options), trained(steps=0, seed=1, **options)
    ms_optim.save_shards(tmp_path, first)
    assert ms_optim.load_shards(str(tmp_path), second) == ([], [])
    for optimizer in (first, second):
        support.run(optimizer, 3, first=3)
    assert_same(everything(second), everything(first))


def test_the_rest_of_the_network_is_saved_too(tmp_path):
    def build():
        network = nn.SequentialCell(nn.Dense(3, 2), nn.BatchNorm1d(2))
        network.mask = ms.Parameter(ms.Tensor([False, False]), name="mask", requires_grad=False)
        return ms_optim.AdamW(network.trainable_params()), network

    (optimizer, network), (other, other_network) = build(), build()
    network[1].moving_mean.set_data(support.tensor([4, 5]))
    network.mask.set_data(ms.Tensor([True, False]))
    ms_optim.save_shards(tmp_path, optimizer, ms_optim.TrainStep(network, optimizer, nn.MSELoss()))
    with pytest.raises(ValueError, match=r"without its `network` has no place for .*moving_mean"):
        ms_optim.load_shards(tmp_path, other)
    missing, surplus = ms_optim.load_shards(tmp_path, other, strict=False)
    assert (missing, sorted(surplus)) == ([], ["1.moving_mean", "1.moving_variance", "mask"])
    ms_optim.load_shards(tmp_path, other, other_network)
    assert_same(values(other_network.get_parameters()), values(network.get_parameters()))


def test_a_save_replaces_the_last_and_nothing_else(saved):
    (saved / "notes.txt").write_text("mine")
    (saved / "shards-000001" / "notes.txt").write_text("mine")
    ms_optim.save_shards(saved, trained(steps=3))
    assert sorted(str(path.relative_to(saved)) for path in saved.rglob("*.*")) == [
        "manifest.json",
        "notes.txt",
        "shards-000001/notes.txt",
        "shards-000002/rank-0-of-1.zip",
    ]


@pytest.mark.parametrize("breaks", ["numpy.lib.format.write_array", "pathlib.Path.replace"])
def test_a_save_that_is_cut_off_never_counts(saved, tmp_path, breaks):
    later = trained(steps=4)
    for folder in (saved, saved, tmp_path / "first"):
        failure = OSError(errno.ENOSPC, "No space left on device")
        with mock.patch(breaks, side_effect=failure), pytest.raises(OSError, match="No space"):
            ms_optim.save_shards(folder, later)
    assert len(list(saved.glob("shards-*"))) == 2
    assert_refused(tmp_path / "first", FileNotFoundError, "shards-000001 was cut off")
    with pytest.warns(RuntimeWarning, match="was cut off") as warned:
        ms_optim.load_shards(saved, later)
    assert Path(warned[0].filename) == Path(__file__)
    assert_same(everything(later), everything(trained()))


def test_a_damaged_shard_is_named(saved):
    [path] = saved.glob("*/*.zip")
    content = path.read_bytes()
    for position in np.random.default_rng(0).integers(1000, 19_000, 3):
        path.write_bytes(
            content[:position] + bytes([content[position] ^ 4]) + content[position + 1 :]
        )
        assert_refused(saved, ValueError, r"rank-0-of-1\.zip is damaged")
    for damaged in (content[:-1], bytes(len(content))):
        path.write_bytes(damaged)
        assert_refused(saved, ValueError, r"rank-0-of-1\.zip is damaged")
    path.write_bytes(content[:1000])
    assert_refused(saved, ValueError, f"it has 1000 bytes, not {len(content)}")


def test_a_bad_manifest_is_named(saved):
    path = saved / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 2}))
    assert_refused(saved, ValueError, "format 2.*upgrade")
    path.write_text("{")
    assert_refused(saved, ValueError, r"manifest\.json is damaged")


def test_what_does_not_fit_is_refused(saved, tmp_path):
    assert_refused(tmp_path / "nowhere", FileNotFoundError, "nothing was saved")
    assert_refused(saved, ValueError, "saved by AdamW", name="SGD")
    assert_refused(saved, ValueError, r"shape \(8,\), got \(9,\)", shapes=(*SHAPES[:3], (8,)))
    assert_refused(saved, ValueError, "lacks.*layer4", shapes=(*SHAPES, (2,)))
    assert_refused(saved, ValueError, "no place for.*layer3", shapes=SHAPES[:3])
    with pytest.raises(TypeError, match="one of ms_optim's, got SGD"):
        ms_optim.save_shards(saved, nn.SGD(support.parameters()))


def test_a_dict_of_parameters_saves_compressed_state(tmp_path):
    optimizer = trained(shapes=SHAPES[:1], state_dtype="int8")
    ms.save_checkpoint(optimizer.parameters_dict(), str(tmp_path / "all.ckpt"))
    loaded = ms.load_checkpoint(str(tmp_path / "all.ckpt"))
    [moment] = optimizer.exp_avg
    assert moment.asnumpy().any()
    assert_same(values([loaded[moment.name]]), values([moment]))


def test_any_wrong_byte_is_named_or_does_no_harm(tmp_path):
    source = trained(shapes=[(3,)])
    ms_optim.save_shards(tmp_path, source)
    [path] = tmp_path.glob("*/*.zip")
    whole, target, refused = path.read_bytes(), trained(0, 3, shapes=[(3,)]), 0
    for place in [*range(200), *range(len(whole) - 300, len(whole))]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        try:
            ms_optim.load_shards(tmp_path, target)
        except ValueError as error:
            refused += "is damaged" in str(error)
        else:
            assert_same(everything(target), everything(source))
    assert refused > 200


def test_a_save_spares_files_that_it_did_not_write(saved):
    others = [saved / "shards-000001/rank-notes-of-mine.zip", saved / "shards-000000/manifest.json"]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    ms_optim.save_shards(saved, trained())
    assert [path.read_text() for path in others] == ["mine", "mine"]


@pytest.mark.parametrize("text", ['{"name": "my app"}', '{"format": 1, "files": []}', "[]"])
def test_another_programs_manifest_is_not_replaced(text, tmp_path):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(ValueError, match=r"manifest\.json"):
        ms_optim.save_shards(tmp_path, trained())
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]
