"""Host and device tables: each rule by rows, against its dense form and against torch."""

import copy
import pickle
import threading

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim import sparse
from tests import support
from tests.table import ROWS

KINDS = [
    (kind, backend)
    for kind in (sparse.HostTable, sparse.DeviceTable)
    for backend in support.BACKENDS
]
NOT_BY_ROWS = {"LBFGS", "Muon", "NorMuon", "Prodigy", "SOAP", "Shampoo", "AdaFactor", "CAME"}


@pytest.fixture(params=KINDS, ids=lambda kind: f"{kind[0].__name__}-{kind[1]}")
def make(request):
    kind, backend = request.param

    def build(weights, optimizer, **settings):
        table = kind(np.array(weights, np.float32), optimizer, backend=backend, **settings)
        assert table.backend == backend
        return table

    return build


def batches(steps, rows, width, count):
    generator = np.random.default_rng(3)
    return [
        (generator.integers(rows, size=count), generator.normal(size=(count, width)).astype("f4"))
        for _ in range(steps)
    ]


def weights_of(table):
    return table.state_dict()["weights"]


def test_repeats_are_summed_before_the_rule(make):
    """Case 13 of the known faults."""
    settings = {"learning_rate": 0.1, "accum": 0, "eps": 1e-10, "eps_in_root": False}
    table = make(np.ones((3, 1)), ms_optim.Adagrad, **settings)
    table.update([0, 2, 0], [[1], [2], [3]])
    state = table.state_dict()
    support.assert_close(
        [state["weights"], state["accum"]], [[[0.9], [1], [0.9]], [[16], [0], [4]]], 1e-6
    )


def test_row_adagrad_counts_each_repeat_and_takes_lookups_in_turn(make):
    table = make([[1, 2], [5, 5]], sparse.RowAdagrad, learning_rate=0.1)
    table.update([0, 0], [[3, 4], [1, 0]])
    support.assert_close([weights_of(table)], [[[0.88906, 1.88906], [5, 5]]])
    assert table.state_dict()["accum"].tolist() == [13, 0]
    table.update([0], [[0, 24**0.5]])
    support.assert_close([weights_of(table)[0]], [[0.88906, 1.88906 - 0.1 * 24**0.5 / 5]])


@pytest.mark.parametrize(("rows", "width", "count"), [(7, 1, 30), (50, 37, 40), (3000, 130, 2500)])
def test_row_adagrad_follows_its_plain_formula(make, rows, width, count):
    [expected] = support.random_arrays([(rows, width)])
    table, accum = make(expected, sparse.RowAdagrad, learning_rate=0.1), np.zeros(rows)
    for ids, gradients in batches(3, rows, width, count):
        table.update(ids.astype(np.int32), gradients)
        np.add.at(accum, ids, (gradients**2).mean(1))
        np.add.at(expected, ids, -0.1 * gradients / (np.sqrt(accum[ids, None]) + 1e-10))
    support.assert_close([weights_of(table), table.state_dict()["accum"]], [expected, accum])


def test_lazy_adam_matches_torch_sparse_adam(make):
    import torch

    [start] = support.random_arrays([(40, 19)])
    table = make(start, ms_optim.LazyAdam, learning_rate=0.02, beta2=0.99, eps=1e-3)
    theirs = torch.nn.Parameter(torch.tensor(start))
    optimizer = torch.optim.SparseAdam([theirs], lr=0.02, betas=(0.9, 0.99), eps=1e-3)
    for ids, gradients in batches(50, 40, 19, 12):
        table.update(ids, gradients)
        theirs.grad = torch.sparse_coo_tensor(ids[None], gradients, (40, 19), check_invariants=True)
        optimizer.step()
    state = table.state_dict()
    support.assert_close(
        [state["weights"], state["moment1"], state["moment2"]],
        [theirs.detach(), *(optimizer.state[theirs][key] for key in ("exp_avg", "exp_avg_sq"))],
    )


def rule_cases():
    for row in ROWS:
        if row.name not in {*NOT_BY_ROWS, "LazyAdam"} and row.make is None:
            for kind, backend in KINDS:
                quick = row.name in ("SGD", "FTRL", "NAdam") or (
                    row.name in ("Adagrad", "ASGD", "Lamb") and backend == "fused"
                )
                yield pytest.param(
                    row,
                    kind,
                    backend,
                    id=f"{row.name}-{kind.__name__}-{backend}",
                    marks=() if quick else pytest.mark.full,
                )


def dense_by_rows(optimizer, start, steps):
    """Each row is a parameter of a dense optimizer, with no gradient while it is not looked up."""
    dense = optimizer([support.parameter(each, f"row{i}") for i, each in enumerate(start)])
    for ids, gradients in steps:
        summed = [gradients[ids == i].sum(0) if i in ids else None for i in range(len(start))]
        support.stepper(dense)(summed)
    return support.values(dense.parameters)


@pytest.mark.parametrize(("row", "kind", "backend"), list(rule_cases()))
def test_a_rule_by_rows_is_its_dense_form(row, kind, backend):
    [start], steps = support.random_arrays([(6, 21)]), batches(12, 5, 21, 3)
    table = kind(start.copy(), getattr(ms_optim, row.name), backend=backend, **row.settings)
    for ids, gradients in steps:
        table.update(ids, gradients)
    support.assert_close(weights_of(table), dense_by_rows(row.build, start, steps))
    support.assert_same([weights_of(table)[5]], [start[5]])


def test_a_rule_of_the_users_with_schedules_and_modifiers(make):
    def signum(F, p, g, m, t, lr=0.1, beta=0.5):
        m = beta * m + (1 - beta) * g
        return p - lr * F.sign(m) / F.sqrt(t), m

    own = ms_optim.from_rule(signum, [ms_optim.State("m")])
    settings = {"learning_rate": [0.3, 0.2, 0.1], "beta": [0.1, 0.9], "maximize": True}
    [start], steps = support.random_arrays([(4, 5)]), batches(5, 4, 5, 3)
    table = make(start, own, **settings)
    for ids, gradients in steps:
        table.update(ids, gradients)
    expected = dense_by_rows(lambda params: own(params, **settings), start, steps)
    support.assert_close(weights_of(table), expected)


@pytest.mark.parametrize("optimizer", ["AdaFactor", "Muon", "Prodigy", "Shampoo"])
def test_a_rule_that_spans_rows_is_refused(optimizer):
    settings = {"learning_rate": 0.1, "relative_step": False} if optimizer == "AdaFactor" else {}
    with pytest.raises(ValueError, match=f"{optimizer} cannot update a table row by row"):
        sparse.HostTable(np.ones((4, 4), "f4"), getattr(ms_optim, optimizer), **settings)


@pytest.mark.parametrize(
    ("ids", "gradients", "error", "message"),
    [
        ([0, 3], np.ones((2, 2)), IndexError, "3 rows, got 3"),
        (np.array([1, -1], np.int32), np.ones((2, 2)), IndexError, "got -1"),
        ([0, 2**32], np.ones((2, 2)), IndexError, "got 4294967296"),
        (np.array([2**63], np.uint64), np.ones((1, 2)), IndexError, "got 9223372036854775808"),
        ([0.0], np.ones((1, 2)), TypeError, "integers, got float64"),
        ([True], np.ones((1, 2)), TypeError, "integers, got bool"),
        ([0, 1], np.ones((2, 3)), ValueError, r"\(2, 2\), got \(2, 3\)"),
        ([0], [["a", "b"]], TypeError, "real numbers"),
    ],
)
def test_a_bad_batch_is_an_error_and_writes_nothing(make, ids, gradients, error, message):
    table = make(np.ones((3, 2)), sparse.RowAdagrad)
    before = table.state_dict()
    with pytest.raises(error, match=message):
        table.update(ids, gradients)
    support.assert_same(table.state_dict(), before)
    if error is IndexError:
        with pytest.raises(error, match=message):
            table.gather(ids)


def test_the_kernel_checks_ids_itself():
    table, ones = sparse.HostTable(np.ones((3, 2), "f4"), sparse.RowAdagrad), np.ones((2, 2), "f4")
    with pytest.raises(IndexError, match="got 3"):
        table._apply(np.array([0, 3]), ones)
    assert (table.weights == 1).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": np.ones((2, 2))}, TypeError, "float32 array, got float64"),
        ({"weights": np.ones(2, "f4")}, ValueError, r"got shape \(2,\)"),
        ({"weights": np.ones((2, 3), "f4").T}, ValueError, "C-contiguous"),
        ({"optimizer": ms.nn.Adam}, TypeError, "an optimizer class"),
        ({"optimizer": ms_optim.Momentum}, TypeError, "needs the argument 'learning_rate'"),
        ({"learning_rate": -1}, ValueError, "got -1"),
        ({"epsilon": 1}, TypeError, "unknown argument 'epsilon'"),
        ({"clip_norm": 1}, TypeError, "not the option 'clip_norm'"),
        ({"staleness": -1}, ValueError, "staleness must be at least 0"),
        ({"backend": "fast"}, ValueError, "got 'fast'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        sparse.HostTable(
            **{"weights": np.ones((2, 2), "f4"), "optimizer": sparse.RowAdagrad, **arguments}
        )


def test_takes_any_shape_layout_and_dtype_of_batch(make):
    table = make(np.zeros((4, 2)), ms_optim.SGD, learning_rate=1)
    gradients = np.arange(8.0).reshape(2, 2, 2).T
    table.update(np.array([[0, 2], [1, 3]], np.uint8).T, gradients)
    table.update(ms.Tensor([1], ms.int32), ms.Tensor([[1, 1]], ms.float16))
    table.update(2, [1, 1])
    table.update([], np.zeros((0, 2)))
    expected = -gradients.reshape(4, 2) - [[0], [1], [1], [0]]
    assert (
        support.values([table.gather([[3, 0], [1, 2]])])[0].tolist()
        == expected[[[3, 0], [1, 2]]].tolist()
    )
    assert (table.gather([]).shape, table.gather(1).shape, table.step) == ((0, 2), (2,), 4)


def test_resumes_bit_for_bit_and_loads_all_or_nothing(make):
    [start], steps = support.random_arrays([(9, 4)]), batches(6, 9, 4, 5)
    first, second = (
        make(start, ms_optim.LazyAdam, learning_rate=[0.3, 0.2, 0.1, 0.05]) for _ in "ab"
    )
    for batch in steps[:3]:
        first.update(*batch)
    saved, untouched = first.state_dict(), second.state_dict()
    for broken in ({**saved, "moment2": np.zeros(3)}, {"weights": saved["weights"]}):
        with pytest.raises(ValueError, match="moment2"):
            second.load_state_dict(broken)
        support.assert_same(second.state_dict(), untouched)
    second.load_state_dict(saved)
    for batch in steps[3:]:
        first.update(*batch)
        second.update(*batch)
    support.assert_same(second.state_dict(), first.state_dict())


def test_rows_move_between_tables_with_their_state(make):
    own = make(np.ones((4, 2)), sparse.RowAdagrad, learning_rate=1)
    host = sparse.HostTable(np.zeros((4, 2), "f4"), sparse.RowAdagrad)
    own.update([1, 3], [[2, 2], [3, 3]])
    host.write_rows([0, 1], own.read_rows([2, 3]))
    support.assert_close([host.weights], [[[1, 1], [0, 0], [0, 0], [0, 0]]])
    assert host.state["accum"].tolist() == [0, 9, 0, 0]


def test_a_memory_map_is_updated_in_place(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "w.npy", "w+", np.float32, (3, 2))
    sparse.HostTable(mapped, ms_optim.SGD, learning_rate=1).update([1], [[1, 2]])
    assert np.load(tmp_path / "w.npy").tolist() == [[0, 0], [-1, -2], [0, 0]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_memory_of_its_own(duplicate):
    table = sparse.HostTable(np.zeros((2, 1), "f4"), ms_optim.SGD, learning_rate=1, staleness=1)
    table.update([0], [[1]])
    twin = duplicate(table)
    twin.update([1], [[2]])
    assert (table.weights.tolist(), twin.weights.tolist()) == ([[-1], [0]], [[-1], [-2]])


def test_results_do_not_depend_on_threads_or_the_order_of_ids(monkeypatch):
    [start], [(ids, gradients)] = support.random_arrays([(900, 64)]), batches(1, 900, 64, 4000)
    outcomes = []
    for threads, order in (("1", slice(None)), ("4", slice(None, None, -1))):
        monkeypatch.setenv("MS_OPTIM_NUM_THREADS", threads)
        table = sparse.HostTable(start.copy(), ms_optim.LazyAdam, backend="fused")
        table.update(ids[order], gradients[order])
        outcomes.append(table.state_dict())
    support.assert_same(*outcomes)


def test_falls_back_with_a_warning_unless_fused_was_asked_for(monkeypatch):
    monkeypatch.setenv("CXX", "no-compiler-for-rows")
    monkeypatch.delenv("MS_OPTIM_BACKEND", raising=False)
    with pytest.warns(RuntimeWarning, match="no-compiler-for-rows"):
        assert sparse.HostTable(np.ones((1, 1), "f4"), ms_optim.SGD).backend == "primitive"
    with pytest.raises(ms_optim.FusedUnavailableError):
        sparse.HostTable(np.ones((1, 1), "f4"), ms_optim.SGD, backend="fused")


@pytest.mark.slow
def test_offsets_beyond_32_bits():
    weights = np.zeros((2**25 + 1, 128), np.float32)  # Untouched pages cost nothing.
    sparse.HostTable(weights, sparse.RowAdagrad, learning_rate=1).update([2**25], np.ones((1, 128)))
    assert (weights[-1] == -1).all() and not weights[0].any()


class TestAsynchronousUpdates:
    @pytest.fixture
    def held(self):
        """A table whose thread applies one update each time that the semaphore is released."""
        table = sparse.HostTable(np.zeros((2, 1), "f4"), ms_optim.SGD, learning_rate=1, staleness=2)
        turn, apply = threading.Semaphore(0), table._apply
        table._apply = lambda *batch: (turn.acquire(), apply(*batch))
        yield table, turn
        turn.release(10)

    def test_at_most_staleness_are_pending(self, held):
        table, turn = held
        table.update([0], [[1]])
        table.update([0], [[10]])
        assert table.gather([0]).item() == 0
        seen = []
        third = threading.Thread(
            target=lambda: (table.update([0], [[100]]), seen.append(table.gather([0]).item()))
        )
        third.start()
        third.join(0.2)
        turn.release()
        third.join()
        assert seen == [-1]

    @pytest.mark.parametrize(
        "read",
        [
            lambda table: table.weights,
            lambda table: table.state_dict()["weights"],
            lambda table: table.read_rows([0])["weights"],
            lambda table: (table.flush(), table.gather([0]))[1],
            lambda table: pickle.loads(pickle.dumps(table)).weights,
        ],
    )
    def test_reading_waits_for_them(self, held, read):
        table, turn = held
        table.update([0], [[1]])
        threading.Timer(0.05, turn.release).start()
        assert read(table)[0, 0] == -1

    def test_the_caller_may_reuse_its_arrays(self, held):
        (table, turn), ids, gradients = held, np.array([0]), np.ones((1, 1), "f4")
        table.update(ids, gradients)
        ids[:], gradients[:] = 1, 7
        turn.release()
        assert table.weights.tolist() == [[-1], [0]]

    def test_a_failure_reaches_the_caller(self, held):
        table, _ = held
        with pytest.raises(IndexError):
            table.update([2], [[1]])
        table._apply = lambda *batch: 1 / 0
        table.update([0], [[1]])
        with pytest.raises(ZeroDivisionError):
            table.flush()

    def test_they_end_where_synchronous_ones_do(self):
        [start], outcomes = support.random_arrays([(30, 8)]), []
        for staleness in (0, 3):
            table = sparse.HostTable(start.copy(), ms_optim.LazyAdam, staleness=staleness)
            for batch in batches(40, 30, 8, 20):
                table.update(*batch)
            outcomes.append(table.state_dict())
        support.assert_same(*outcomes)
