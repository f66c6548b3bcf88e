"""Signals, cleaners, full disks and odd gradients harm no more than the call that meets them."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from ms_optim import sparse
from ms_optim.backends import memory, scratch, transfer
from ms_optim.backends.fused.launch import Launch
from tests import support
from tests.support import near, numbers, parameter, stepper, tensor


class Preempted(Exception):
    pass


@pytest.fixture
def signal_after(monkeypatch):
    """`signal_after(owner, name)`: each call of that function is followed by a SIGTERM."""

    def handler(number, frame):
        raise Preempted

    def arm(owner, name):
        inner = getattr(owner, name)

        def then_signal(*args, **kwargs):
            result = inner(*args, **kwargs)
            signal.raise_signal(signal.SIGTERM)
            return result

        monkeypatch.setattr(owner, name, then_signal)

    before = signal.signal(signal.SIGTERM, handler)
    yield arm
    assert signal.signal(signal.SIGTERM, before) is handler


def test_a_signal_leaves_no_half_step(signal_after):
    unbroken, optimizer = (ms_optim.Muon(support.parameters(), backend="fused") for _ in "ab")
    expected = support.run(unbroken, 1)
    signal_after(Launch, "__call__")
    with pytest.raises(Preempted):
        support.run(optimizer, 1)
    support.assert_same(support.values(optimizer.parameters), expected)
    support.assert_same(support.state_of(optimizer), support.state_of(unbroken))


def test_a_signal_does_not_part_a_tables_rows_from_its_count(signal_after):
    embedding = sparse.Embedding(2, 1, embedding_table=0)
    optimizer = ms_optim.LazyAdam(embedding.trainable_params(), 1)
    signal_after(type(optimizer._engine.step.inner), "__call__")
    with pytest.raises(Preempted):
        nn.TrainOneStepCell(embedding, optimizer)(ms.Tensor([1]))
    assert optimizer.global_step == 1 and numbers([embedding.embedding_table]) == near([0, -1])


def test_a_signal_leaves_no_half_load(signal_after):
    source, optimizer = (ms_optim.Adam(support.parameters()) for _ in "ab")
    support.run(source, 2)
    state = source.state_dict()
    signal_after(transfer, "write")
    with pytest.raises(Preempted):
        optimizer.load_state_dict(state)
    support.assert_same(support.values(optimizer.moment2), support.values(source.moment2))
    assert optimizer.global_step == 2


def test_use_locking_lets_one_thread_step_at_a_time():
    optimizer, inside, most = ms_optim.Adam([parameter([0])], use_locking=True), [], []

    def enter(*_):
        inside.append(1)
        threading.Event().wait(0.01)
        most.append(len(inside))
        inside.pop()

    optimizer.register_forward_pre_hook(enter)
    threads = [threading.Thread(target=optimizer, args=([tensor([1])],)) for _ in range(4)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert most == [1] * 4 and optimizer.global_step == 4


def test_a_gradient_that_is_a_weight_is_read_before_the_update(mode, backend):
    a, b = parameter([1], "a"), parameter([2], "b")
    step = stepper(ms_optim.SGD([a, b], 0.5, backend=backend))
    for expected in ([0, 1.5], [-0.75, 1.5]):
        step((b, a))
        assert numbers([a, b]).tolist() == expected


def test_a_gradient_that_is_part_of_a_weight_is_read_before_the_update(backend):
    a, b = parameter([1, 2, 3], "a"), parameter([0, 0], "b")
    optimizer = ms_optim.SGD([a, b], 1, backend=backend)
    optimizer((tensor([0, 0, 0]), tensor([0, 0])))
    optimizer((tensor([1, 1, 1]), a[:2]))
    assert b.asnumpy().tolist() == [-1, -2]


@pytest.mark.parametrize("size", [1e12, 3e38])
@pytest.mark.parametrize("name", ["SOAP", "Shampoo", "Muon", "AdaFactor", "CAME"])
def test_one_large_gradient_leaves_finite_weights(name, size, mode, backend):
    optimizer = getattr(ms_optim, name)(
        [parameter(np.eye(4))], skip_nonfinite=True, backend=backend
    )
    step = stepper(optimizer)
    for number in range(24):
        [gradient] = support.gradient_arrays(number, [(4, 4)])
        gradient[1, 2] = size if number == 1 else gradient[1, 2]
        step([gradient])
    assert np.isfinite(optimizer.parameters[0].asnumpy()).all() and optimizer.skipped_steps == 0


def test_a_cleaned_temporary_folder_harms_nothing(mode, backend):
    earlier = ms_optim.SGD([parameter([0])], 1, backend=backend)
    shutil.rmtree(scratch.folder_of_this_process())
    for optimizer in (earlier, ms_optim.SGD([parameter([0])], 1, backend=backend)):
        stepper(optimizer)([[1]])
        assert numbers(optimizer.parameters) == -1


def test_a_full_disk_harms_only_the_call_that_met_it(monkeypatch):
    def keep_half(descriptor):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        raise OSError(28, "No space left on device")

    shutil.rmtree(scratch.folder_of_this_process())
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", keep_half)
        ms_optim.SGD([parameter([0])], 1, backend="primitive")
    optimizer = ms_optim.SGD([parameter([0])], 1, backend="primitive")
    optimizer([tensor([1])])
    assert numbers(optimizer.parameters) == -1


@pytest.mark.parametrize("name", ["Muon", "AdamW"])
def test_a_dropped_optimizer_frees_its_memory(name, mode, backend, monkeypatch):
    if (mode, backend, name) != ("pynative", "fused", "AdamW"):
        support.skip_before((2, 8), "a Parameter that a graph has used is never freed")
    allocate, arrays = memory.zeros, []

    def noting(*arguments):
        array = allocate(*arguments)
        arrays.append(weakref.ref(array if array.base is None else array.base))
        return array

    monkeypatch.setattr(memory, "zeros", noting)
    optimizer = getattr(ms_optim, name)(support.parameters([(64, 128)] * 2), backend=backend)
    support.run(optimizer, 1)
    assert any(each() is not None for each in arrays) or support.DEVICE != "CPU"
    dropped = weakref.ref(optimizer)
    del optimizer
    monkeypatch.undo()
    gc.collect()
    support.run(ms_optim.SGD([parameter([0])]), 1)  # MindSpore holds on to the last graph's inputs.
    for _ in range(3):  # Freeing a graph frees the Cells that it held.
        gc.collect()
    assert dropped() is None and all(each() is None for each in arrays)


DROPS_ONE = """
import gc, sys, mindspore as ms, ms_optim
ms.set_device(sys.argv[1])
gc.disable()  # So the dropped optimizer lasts until Python's last collection.
for _ in range(2):
    weight = ms.Parameter(ms.ops.ones((8, 8)), "w")
    ms_optim.Muon([weight])([ms.ops.ones((8, 8))])
"""


@pytest.mark.long
def test_a_program_that_dropped_a_matrix_optimizer_ends_well():
    command = [sys.executable, "-c", DROPS_ONE, support.DEVICE]
    done = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
