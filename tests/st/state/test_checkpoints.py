"""Saved state moves anywhere, and loads whole or not at all."""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests import support
from tests.support import assert_same, state_of, values

OPTIONS = {"accumulate": 2, "ema": 0.9, "loss_scale": ms_optim.DynamicLossScale(4, 2)}


def lamb(params=None, **options):
    params = params or support.parameters(dtype=ms.float16)
    return ms_optim.Lamb(params, [0.1, 0.05, 0.02], **{**OPTIONS, **options})


def test_state_moves_between_backends_and_modes_in_mid_window(mode, backend):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    first = lamb(backend="fused")
    weights = support.run(first, 3)
    snapshot = first.state_dict()
    expected = support.run(first, 5, first=3)
    ms.set_context(mode=support.MODES[mode])
    second = lamb(
        [support.parameter(w, f"layer{i}.weight", ms.float16) for i, w in enumerate(weights)],
        backend=backend,
    )
    assert second.load_state_dict(snapshot) == ([], [])
    support.assert_close(support.run(second, 5, first=3), expected)
    assert float(second.current_loss_scale) == float(first.current_loss_scale) == 16


def test_state_is_matched_by_name(tmp_path):
    first, second = lamb(), lamb(support.parameters(dtype=ms.float16)[::-1])
    support.run(first, 4)
    ms.save_checkpoint(first.state_dict(), str(tmp_path / "state.ckpt"))
    second.load_state_dict(ms.load_checkpoint(str(tmp_path / "state.ckpt")))
    assert_same(values(second.moments1)[::-1], values(first.moments1))
    assert_same(state_of(second), state_of(first))


def without(state, key):
    return {name: value for name, value in state.items() if name != key}


DAMAGE = {
    "lacks 'lamb_v.layer2.weight'": lambda state: without(state, "lamb_v.layer2.weight"),
    "lacks 'master.layer0.weight'": lambda state: without(state, "master.layer0.weight"),
    "lacks 'current_loss_scale'": lambda state: without(state, "current_loss_scale"),
    r"'ema.layer2.weight' must have shape \(5, 7\), got \(7, 5\)": lambda state: {
        **state,
        "ema.layer2.weight": np.ones((7, 5), np.float32),
    },
    "'global_step' must hold int32": lambda state: {**state, "global_step": np.array([1.5])},
    "'global_step' does not fit": lambda state: {**state, "global_step": np.array([2**40])},
    "saved by Adam, and this optimizer is Lamb": lambda _: ms_optim.Adam(
        support.parameters()
    ).state_dict(),
    "format 99": lambda state: {**state, "ms_optim.format": np.array(99)},
    "format 4,": lambda state: {**state, "ms_optim.format": np.array(4)},
    "no place for 'ms_optim.updates.x'": lambda state: {**state, "ms_optim.updates.x": np.array(0)},
    "'global_step' must be finite and 0": lambda state: {**state, "global_step": np.array([-5])},
    "'rate_scale' must be finite": lambda state: {
        **state,
        "rate_scale": np.array(np.nan),
    },
    "'current_loss_scale' must be above 0": lambda state: {
        **state,
        "current_loss_scale": np.array(0.0),
    },
    "'accumulated_calls' must be finite": lambda state: {
        **state,
        "accumulated_calls": np.array(-1),
    },
    "lacks 'lamb_m.layer0.weight'": lambda _: ms.nn.Adam(support.parameters()).parameters_dict(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_loading_is_all_or_nothing(message):
    source, target = lamb(), lamb()
    support.run(source, 5)
    support.run(target, 2)
    before = state_of(target)
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(DAMAGE[message](source.state_dict()))
    assert_same(state_of(target), before)


def test_a_later_format_is_refused_by_mindspores_loader_too():
    later = {"ms_optim.format": ms.Parameter(np.array(99, np.int32))}
    with pytest.raises(ValueError, match="format 99"):
        ms.load_param_into_net(lamb(), later)


def test_lenient_loading_lists_what_differs():
    source, target = lamb(ema=None), lamb(accumulate=1)
    support.run(source, 4)
    missing, unexpected = target.load_state_dict(source.state_dict(), strict=False)
    assert "ema.layer0.weight" in missing and "accumulated.layer0.weight" in unexpected
    assert_same(values(target.moments2), values(source.moments2))
