"""The private MindSpore names exist in this version, and agree with their public fallbacks."""

import contextlib

import mindspore as ms
import pytest

import ms_optim
from ms_optim import _mindspore
from ms_optim.backends.fused.launcher import launcher
from tests import support


def test_a_missing_name_gives_the_fallback():
    assert _mindspore.private("mindspore", "no.such_name", 7) == 7
    assert _mindspore.private("mindspore.no_such_module", "name", 7) == 7


def test_accessors_agree_with_the_public_ones():
    weight = support.parameter([[1, 2], [3, 4]], dtype=ms.float16)
    assert _mindspore.address_of(weight) == weight.data_ptr()
    assert _mindspore.dtype_of(weight) == ms.float16
    for tensor, expected in ((weight, False), (weight.T, True), (weight[1:], True)):
        assert _mindspore.is_view(tensor) is _mindspore._has_view_layout(tensor) is expected


def test_no_fallback_is_in_use():
    assert _mindspore.wait_for_queued_ops is not ms.runtime.synchronize
    assert _mindspore.is_view is not _mindspore._has_view_layout
    assert _mindspore.without_gradients is not contextlib.nullcontext
    assert _mindspore.is_recording_gradients is not bool


@pytest.mark.skipif(
    _mindspore.tensor_accessors() is None, reason="later versions use the checks in Python"
)
def test_the_checks_in_python_stand_in_for_the_native_ones(monkeypatch):
    native = ms_optim.Adam(support.parameters(), backend="fused")
    expected, gradients = support.run(native, 3), [weight * 2 for weight in native.parameters]
    assert native._engine.backend.only.try_fast_launch(gradients)
    monkeypatch.setattr(launcher(), "reads_tensors", False)
    plain = ms_optim.Adam(support.parameters(), backend="fused")
    support.assert_same(support.run(plain, 3), expected)
    assert not plain._engine.backend.only.try_fast_launch(gradients)


@pytest.mark.skipif(
    _mindspore.tensor_accessors() is None, reason="later versions use the checks in Python"
)
def test_the_native_checks_see_a_fault_in_any_place():
    weights = support.parameters([(2, 3)] * 37)
    inspects = ms_optim.SGD(weights, backend="fused")._engine.backend.only.try_fast_launch
    gradients = [weight * 2 for weight in weights]
    faults = [None, 1.0, gradients[0].T, (gradients[0].T * 1).T, gradients[0].astype(ms.int32)]
    for index, weight in enumerate(weights):
        for fault in faults:
            assert not inspects([*gradients[:index], fault, *gradients[index + 1 :]])
        for trainable in (False, True):
            weight.requires_grad = trainable
            assert inspects(gradients) is trainable
            weight.set_data(weight + 1)
            assert inspects(gradients) is trainable
    assert not inspects(gradients[1:])
