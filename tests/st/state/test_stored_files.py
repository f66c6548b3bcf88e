"""What each release saved resumes, and each optimizer's results are those that were recorded."""

import shutil

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim import kge
from tests import support
from tests.data import lamb_run, releases, results

DATA = support.ROOT / "tests" / "data"
RUNS = [("format_1", name) for name in releases.OF_FORMAT_1]
RUNS += [("format_2", name) for name in releases.OF_FORMAT_2]
every_format = pytest.mark.parametrize("stored", ["format_1", "format_2"])


def expected(stored, name):
    with np.load(DATA / stored / "expected.npz") as arrays:
        return arrays[name]


@pytest.mark.parametrize(("stored", "name"), RUNS)
def test_a_stored_run_resumes(stored, name):
    run, saved = releases.OF_FORMAT_2[name](1), ms.load_checkpoint(f"{DATA / stored / name}.ckpt")
    if name == "lbfgs":
        assert support.load("strict", run.optimizer, saved) == ([], [])
    else:
        assert ms.load_param_into_net(run.cell, saved) == ([], [])
    # Format 1's int8 had other codes, and its random rounding other numbers.
    is_recoded = stored == "format_1" and name in ("int8", "bfloat16")
    tolerance = 2e-3 if is_recoded else 1e-5
    support.assert_close([releases.after(run)], [expected(stored, name)], tolerance)


@pytest.mark.parametrize(("stored", "name"), RUNS)
def test_a_stored_run_has_all_the_state_and_no_more(stored, name):
    optimizer = releases.OF_FORMAT_2[name](1).optimizer
    assert optimizer.load_state_dict(ms.load_checkpoint(f"{DATA / stored / name}.ckpt")) == ([], [])


@every_format
def test_the_shards_of_two_ranks_resume(stored):
    run = releases.sharded(1)
    assert ms_optim.load_shards(DATA / stored / "shards", run.optimizer) == ([], [])
    support.assert_close([releases.after(run)], [np.load(DATA / stored / "shards.npy")])


@every_format
def test_a_tables_state_resumes(stored):
    table = releases.row_table(1)
    with np.load(DATA / stored / "row_table.npz") as saved:
        table.load_state_dict(dict(saved))
    support.assert_close([releases.update_rows(table, 1)], [expected(stored, "row_table")])


@every_format
def test_saved_embeddings_open(stored):
    folder = DATA / stored / "kge" / "save"
    entities, relations = (
        np.load(folder / f"toy_ComplEx_{kind}.npy").reshape(-1, 2, 2)
        for kind in ("entity", "relation")
    )
    entities, relations = (each[:, 0] + 1j * each[:, 1] for each in (entities, relations))
    names = [line.split()[1] for line in (folder / "toy_entities.tsv").read_text().splitlines()]
    scores = (entities[names.index("e0")] * relations[0] * entities.conj()).sum(1).real
    [best] = kge.load(folder).top_k("e0", "r0", k=1)
    assert (best.tail, best.score) == (names[scores.argmax()], pytest.approx(scores.max(), 1e-5))


def test_a_knowledge_graphs_checkpoint_resumes(tmp_path):
    folder = shutil.copytree(DATA / "format_2" / "kge", tmp_path / "kge")
    run = folder / "ckpts" / "ComplEx_toy_0"
    kge.train(resume=run, data_path=folder, max_step=40)
    tables = [f"toy_ComplEx_{kind}.npy" for kind in ("entity", "relation")]
    support.assert_close(*([np.load(each / n) for n in tables] for each in (run, folder / "save")))


@support.loaders()
@every_format
def test_lamb_resumes_in_mid_window(stored, loader, mode, backend):
    saved = ms.load_checkpoint(str(DATA / stored / "lamb.ckpt"))
    optimizer = lamb_run.build(seed=1, backend=backend)
    assert support.load(loader, optimizer, saved) == ([], [])
    with np.load(DATA / stored / "lamb.npz") as recorded:
        support.assert_close(lamb_run.continued(optimizer), list(recorded.values()))


def test_lambs_shards_resume(mode, backend):
    optimizer = lamb_run.build(seed=1, backend=backend)
    assert ms_optim.load_shards(DATA / "format_1" / "lamb_shards", optimizer) == ([], [])
    with np.load(DATA / "format_1" / "lamb_shards.npz") as recorded:
        resumed = support.run(optimizer, 5, first=lamb_run.SAVED_AFTER)
        support.assert_close(resumed, list(recorded.values()))


def test_format_1_loads_by_a_cells_paths():
    saved = ms.load_checkpoint(str(DATA / "format_1" / "lamb.ckpt"))
    holder = ms.nn.Cell(auto_prefix=False)
    holder.optimizer = lamb_run.build(seed=1)
    holder.load_state_dict({f"optimizer.{key}": value for key, value in saved.items()})
    with np.load(DATA / "format_1" / "lamb.npz") as recorded:
        support.assert_close(lamb_run.continued(holder.optimizer), list(recorded.values()))


@pytest.mark.some(16)
@pytest.mark.parametrize("case", results.CASES)
@pytest.mark.parametrize("row", results.RELEASED, ids=lambda row: row.name)
def test_results_are_the_recorded_ones(row, case):
    with np.load(DATA / "results.npz") as recorded:
        options, backend = case.split("-")
        tolerance = support.with_adams_op(1e-5, backend)
        support.assert_close(
            [results.result(row, options, backend)], [recorded[f"{row.name}-{case}"]], tolerance
        )
