"""The toolkits' own optimizers under `install()`: which are replaced, and that nothing changes."""

import contextlib
import copy
import logging
import pickle
import re
import sys
import warnings

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.experimental import optim as experimental

import ms_optim
from ms_optim import devices
from ms_optim.replacing import edits
from ms_optim.replacing.toolkits import REPLACEMENTS
from tests import support

ADAMW, LION, NADAM = (f"mindcv.optim.{n.lower()}.{n}" for n in ("AdamW", "Lion", "NAdam"))
MINT, BF16 = "mindone.trainers.adamw_mint.AdamW", "mindone.trainers.adamw_bf16.BF16AdamW"
TRAINERS = "mindone.transformers.mindspore_adapter.adamw.AdamWeightDecay"
FORMERS = "mindformers.core.optim.adamw.AdamW"
CAME, FORMERS_CAME = "mindone.trainers.came.CAME", "mindformers.core.optim.came.Came"
RATES = [0.05, 0.02, 0.04] * 4
SHAPES = {"fc.weight": (5, 7), "norm.gamma": (9,), "conv.weight": (2, 16, 3, 2)}


def parameters(seed=0, dtype=ms.float32):
    arrays = support.random_arrays(SHAPES.values(), seed)
    return [support.parameter(array, name, dtype) for name, array in zip(SHAPES, arrays)]


def grouped(params, **more):
    first = {"params": params[1:], "weight_decay": 0.3, "grad_centralization": True}
    return [first, {"params": params[:1], **more}, {"order_params": params}]


def with_rates(params):
    return grouped(params, lr=[0.01, 0.03] * 6)


@contextlib.contextmanager
def installed():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ms_optim.install.. came too late")
        ms_optim.install()
    try:
        yield
    finally:
        ms_optim.uninstall()


def replaced(cls, *args, **kwargs):
    with installed():
        built = cls(*args, **kwargs)
    assert isinstance(built, ms_optim.Optimizer) and isinstance(built, cls)
    return built


def lines(caplog):
    return [each.message for each in caplog.records if each.name == "ms_optim"]


DECAY = {"weight_decay": 0.2}
CASES = {
    "adamw": (ADAMW, list, (), {}),
    "adamw_flat": (ADAMW, list, (0.05, 0.8, 0.9, 1e-3, 0.2, 2.0, True), {}),
    "adamw_groups": (ADAMW, with_rates, (RATES,), DECAY),
    "lion": (LION, list, (), {}),
    "lion_flat": (LION, list, (RATES, 0.8, 0.9, 0.2, 2.0), {"clip": True}),
    "lion_groups": (LION, with_rates, (0.01,), DECAY),
    "nadam": (NADAM, list, (), {}),
    "nadam_flat": (NADAM, list, (0.05, 0.8, 0.9, 1e-3, 0.2, 4.0, 0.9), {}),
    "nadam_groups": (NADAM, grouped, (RATES,), {"schedule_decay": 0.9, **DECAY}),
    "trainers": (TRAINERS, list, (), {}),
    "trainers_flat": (TRAINERS, list, (0.02, 0.8, 0.9, 1e-3, 0.2), {}),
    "trainers_groups": (TRAINERS, with_rates, (0.01,), {"enable_fuse": True, **DECAY}),
    "formers": (FORMERS, list, (), {}),
    "formers_flat": (FORMERS, list, (0.05, [0.8, 0.9], 1e-3, 0.2, False), {}),
    "formers_groups": (FORMERS, with_rates, (RATES,), DECAY),
    "came": (CAME, list, (), {}),
    "came_flat": (CAME, list, (0.05, (1e-3, 1e-2), 0.5, (0.8, 0.9, 0.7), 0.9), {}),
    "came_groups": (CAME, with_rates, (0.01,), {"betas": [0.9, 0.99, 0.9], **DECAY}),
    "formers_came": (FORMERS_CAME, list, (0.01,), {}),
    "formers_came_flat": (
        FORMERS_CAME,
        list,
        (0.05, (0.1, 1.0, 0.2), 0.5, 0.6, 0.8, 0.7, 0.2, True),
        {},
    ),
    "formers_came_groups": (FORMERS_CAME, grouped, (RATES,), {"loss_scale": 4, **DECAY}),
}


@pytest.mark.some(7)
@pytest.mark.parametrize("case", CASES)
def test_results_and_checkpoints_are_the_toolkits(case, mode, toolkit_class, tmp_path):
    name, arrange, args, kwargs = CASES[case]
    cls = toolkit_class(name)
    theirs = cls(arrange(parameters()), *args, **kwargs)
    ours = replaced(cls, arrange(parameters()), *args, **kwargs)
    support.assert_close(support.run(ours, 4), support.run(theirs, 4), 2e-5)
    their_file, our_file, our_file_again = (  # A Parameter shares the memory of what it loads.
        support.through_a_file(each, tmp_path) for each in (theirs, ours, ours)
    )
    assert their_file.keys() <= our_file.keys()
    expected = support.run(theirs, 3, first=4)
    theirs = cls(arrange(parameters(1)), *args, **kwargs)
    ours = replaced(cls, arrange(parameters(1)), *args, **kwargs)
    for optimizer, saved in ((theirs, our_file), (ours, their_file), (ours, our_file_again)):
        assert ms.load_param_into_net(optimizer, saved)[0] == []
        support.assert_close(support.run(optimizer, 3, first=4), expected, 2e-5)


def adamw_in_numpy(steps, lr, beta1, beta2, eps, weight_decay, amsgrad, maximize):
    """The formulas of mindone's AdamW, whose op only Ascend has. Gives each state by its key."""
    found = {}
    for index, (name, w) in enumerate(zip(SHAPES, support.random_arrays(SHAPES.values()))):
        w, m, v, top = w.astype(float), 0, 0, 0
        for t in range(1, steps + 1):
            g = support.gradient_arrays(t - 1, SHAPES.values())[index] * (-1 if maximize else 1)
            m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
            top = np.maximum(top, v) if amsgrad else v
            step = m / (1 - beta1**t) / (np.sqrt(top / (1 - beta2**t)) + eps)
            w = w * (1 - lr * weight_decay) - lr * step
        slots = {"": w, "master.": w, "exp_avg.": m, "exp_avg_sq.": v, "max_exp_avg_sq.": top}
        found.update({prefix + name: value for prefix, value in slots.items()})
    return {**found, "global_step": steps, "learning_rate": lr}


@pytest.mark.parametrize("name", [MINT, BF16], ids=["mint", "bf16"])
@pytest.mark.parametrize(
    "given", [(), (0.05, 0.8, 0.5, 1e-3, 0.2, True, True)], ids=["bare", "all"]
)
def test_mindones_adamw_for_ascend_follows_its_formulas(name, given, toolkit_class, tmp_path):
    cls, settings = toolkit_class(name), given or (1e-3, 0.9, 0.999, 1e-6, 0, False, False)
    args, kwargs = given[:-1], {"maximize": True} if given else {}
    ours, theirs = replaced(cls, parameters(), *args, **kwargs), cls(parameters(1), *args, **kwargs)
    support.run(ours, 4)
    assert ms.load_param_into_net(theirs, support.through_a_file(ours, tmp_path))[0] == []
    expected = adamw_in_numpy(4, *settings)
    for each in theirs.get_parameters():
        support.assert_close([each.asnumpy()], [expected[each.name]], 2e-5)
    ours = replaced(cls, parameters(1), *args, **kwargs)
    assert ms.load_param_into_net(ours, support.through_a_file(theirs, tmp_path))[0] == []
    expected = adamw_in_numpy(7, *settings)
    support.assert_close(support.run(ours, 3, first=4), [expected[n] for n in SHAPES], 2e-5)


def test_bfloat16_weights_keep_their_masters_both_ways(toolkit_class, tmp_path):
    cls = toolkit_class(BF16)
    params, theirs = parameters(dtype=ms.bfloat16), cls(parameters(1, ms.bfloat16))
    params[1].requires_grad = False  # Without its master, theirs would undo the loading.
    ours = replaced(cls, params)
    support.run(ours, 3)
    masters = support.values(ours.master_weights)
    assert ms.load_param_into_net(theirs, support.through_a_file(ours, tmp_path))[0] == []
    support.assert_same(support.values(theirs._master_parameters), masters)
    again = replaced(cls, parameters(2, ms.bfloat16))
    assert ms.load_param_into_net(again, support.through_a_file(theirs, tmp_path))[0] == []
    support.assert_same(support.values(again.master_weights), masters)


def test_the_table_has_no_untested_class():
    assert {name for name, *_ in CASES.values()} | {MINT, BF16} == REPLACEMENTS.keys()


def test_mindcvs_get_lr_advances_a_schedule(toolkit_class):
    cls = toolkit_class(ADAMW)
    both = cls(parameters(), RATES), replaced(cls, parameters(), RATES)
    assert [float(each.get_lr()) for each in both] == pytest.approx([RATES[0]] * 2)
    support.assert_close(*(support.run(each, 2) for each in both), 2e-5)


def test_it_takes_our_keywords_and_assignments_and_is_copied(toolkit_class, caplog):
    cls = toolkit_class(ADAMW)
    with caplog.at_level(logging.INFO, "ms_optim"):
        ours = replaced(cls, parameters(), 0.1, clip_value=100.0, backend="fused")
    assert lines(caplog) == [f"ms_optim: replaced {ADAMW}, on the fused backend"]
    theirs = cls(parameters(), 0.1)
    ours.beta1 = theirs.beta1 = ms.Tensor([0.5])
    support.assert_close(support.run(ours, 2), support.run(theirs, 2), 2e-5)
    support.assert_close(support.values(ours.moments1), support.values(theirs.moments1))
    with pytest.raises(AttributeError, match="clip is fixed"):
        ours.clip = True
    with pytest.raises(TypeError, match=r"AdamW: .*'betas'"):
        replaced(cls, parameters(), betas=(0.9, 0.9))
    copies = pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)
    expected = support.run(ours, 1)
    for each in copies:
        support.assert_same(support.run(each, 1), expected)
    assert type(ours)(parameters(), ours.init_learning_rate, **ours.init_args).eps == 1e-8
    with installed():
        assert type(cls.__new__(cls)) is cls  # As a copy of the toolkit's own is made.
    assert type(cls(parameters())) is cls


def test_it_resumes_our_class_and_ours_resumes_it(toolkit_class):
    ours, cls = ms_optim.AdamW(parameters(), 0.1, weight_decay=0), toolkit_class(FORMERS)
    support.run(ours, 2)
    between = replaced(cls, ours.parameters, 0.1)
    between.load_state_dict(ours.state_dict())
    again = ms_optim.AdamW(ours.parameters, 0.1, weight_decay=0)
    again.load_state_dict(between.state_dict())
    support.assert_same(support.state_of(again), support.state_of(ours))


@pytest.mark.parametrize("name", [CAME, FORMERS_CAME])
def test_our_came_takes_the_state_of_a_toolkits(name, toolkit_class, tmp_path):
    cls = toolkit_class(name)
    theirs, between = cls(parameters(), 0.01), replaced(cls, parameters(), 0.01)
    states = []
    for earlier in (theirs, between):
        support.run(earlier, 2)
        ours = ms_optim.CAME(parameters())
        ours.load_state_dict(support.through_a_file(earlier, tmp_path))
        states.append(support.values([*ours.exp_avg, *ours.exp_avg_sq, *ours.exp_avg_sq_row]))
        assert all(each.asnumpy().all() for each in (*ours.exp_avg_res_col, *ours.exp_avg_res_row))
    support.assert_close(*states, 2e-5)
    assert between.state_dict().keys() >= theirs.parameters_dict().keys() - SHAPES.keys()
    support.assert_same(support.run(copy.deepcopy(between), 1), support.run(between, 1))


def test_a_rebound_name_of_mindspores_breaks_nothing(toolkit_class, monkeypatch, tmp_path):
    """A step of mindone's Trainer does that."""
    cls, params, others = toolkit_class(TRAINERS), parameters(), parameters(1)
    monkeypatch.setattr(ms, "Parameter", params[0])
    first, second = (replaced(cls, grouped(each), RATES) for each in (params, others))
    support.run(first, 2)
    ms.load_param_into_net(second, support.through_a_file(first, tmp_path))
    assert first.eps > 0 and first.get_lr_parameter(params[0]).size == len(RATES)
    support.assert_same(support.run(copy.deepcopy(second), 1), support.run(first, 1))


def left(build, caplog):
    """Gives the one line that building an optimizer twice logs."""
    caplog.clear()
    with installed():
        assert not any(isinstance(build(parameters()), ms_optim.Optimizer) for _ in "ab")
    [line] = lines(caplog)
    return line


def swapped(old, new):
    return lambda text: text.replace(old, new)


EDITS = {
    "helper": (ADAMW, "adamw.py", swapped("eps + ops.sqrt(regulate_v)", "ops.sqrt(regulate_v)")),
    "constant": (ADAMW, "adamw.py", swapped("_one = Tensor(1,", "_one = Tensor(2,")),
    "default": (LION, "lion.py", swapped("beta2=0.99,", "beta2=0.98,")),
    "step": (NADAM, "nadam.py", swapped("0.96", "0.95")),
    "import": (FORMERS, "adamw.py", swapped("op_sqrt = P.Sqrt", "op_sqrt = P.Rsqrt")),
    "base": (BF16, "adamw_mint.py", swapped("self.eps = eps", "self.eps = 2 * eps")),
}


@pytest.mark.parametrize("case", EDITS)
def test_an_edited_file_is_left_alone(case, toolkit_class, caplog):
    name, file, edit = EDITS[case]
    line = left(toolkit_class(name, {file: edit}), caplog)
    assert line.startswith(f"ms_optim: left {name} as it is: its code is edited")
    assert line.endswith(f"the nearest class is ms_optim.{name.split('.')[-1].strip('BF16')}")


def test_comments_docstrings_and_line_endings_are_no_edits(toolkit_class):
    def reworded(text):
        text = re.sub(r'""".*?"""', '"""Übersetzt."""', text, flags=re.DOTALL)
        text = text.replace("def scale_grad(", "# A note.\n\n\ndef scale_grad(\n")
        return "\ufeff" + text.replace('"Tensor"', "'Tensor'").replace("\n", "\r\n")

    replaced(toolkit_class(ADAMW, {"adamw.py": reworded}), parameters())


def test_a_digest_is_the_same_on_every_python():
    """3.12 parses f-strings anew, and gives definitions a field that the others lack."""
    source = (
        'class A:\n    def f(self, x=1e-8):\n        return f"{x!r:>{x}} and " "more", b"", None\n'
    )
    assert edits.digest([source]) == "c7fb96b284c09c71"


def mine(*arguments):
    return arguments[-1]


PATCHES = {
    "AdamW.construct": lambda module, patch: patch(module.AdamW, "construct", mine),
    "AdamW.get_lr": lambda module, patch: patch(module.AdamW, "get_lr", nn.Optimizer.get_lr),
    "AdamW.scale_grad": lambda module, patch: patch(module.AdamW, "scale_grad", mine),
    "adamw.scale_grad": lambda module, patch: patch(module, "scale_grad", mine),
    "adamw._adam_opt": lambda module, patch: module._adam_opt.register("Tensor")(mine),
    "Optimizer.decay_weight": lambda module, patch: patch(nn.Optimizer, "decay_weight", mine),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_class_that_is_patched_in_memory_is_left_alone(name, toolkit_class, monkeypatch, caplog):
    cls = toolkit_class(ADAMW)
    PATCHES[name](sys.modules[cls.__module__], monkeypatch.setattr)
    assert f"{name} was changed after its import" in left(cls, caplog)


def test_other_optimizers_are_named_with_our_nearest(toolkit_class, caplog):
    class Halved(toolkit_class(ADAMW)):
        def construct(self, gradients):
            return super().construct(tuple([each / 2 for each in gradients]))

    class Mine(experimental.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

    assert re.search(r"left \S*Halved as it is: .*is ms_optim.AdamW$", left(Halved, caplog))
    assert re.search(r"left \S*Mine as it is: .*from_rule", left(Mine, caplog))
    assert left(toolkit_class("mindcv.optim.adan.Adan"), caplog).endswith("is ms_optim.Adan")
    caplog.clear()
    with (
        installed()
    ):  # Its stock attributes come from stock optimizers, which the script never built.
        optimizer = ms_optim.Adam(parameters())
        assert optimizer.opt and optimizer.hyper_map and ms_optim.LBFGS(parameters())
    assert lines(caplog) == []


def test_it_stays_where_a_stock_class_would(toolkit_class, monkeypatch, caplog):
    cls = toolkit_class(TRAINERS)
    with monkeypatch.context() as patch:
        patch.setattr(ms, "get_auto_parallel_context", {"parallel_mode": "data_parallel"}.get)
        assert "mindone's ZeRO" in left(cls, caplog)
    monkeypatch.setattr(devices, "current", lambda: devices.ASCEND)
    assert "no faster kernel for Ascend" in left(cls, caplog)


def test_a_came_that_would_not_train_stays(toolkit_class, caplog):
    cls = toolkit_class(FORMERS_CAME)
    assert "with beta1=0" in left(lambda params: cls(params, 0.1, beta1=0.0), caplog)
    with installed(), pytest.raises(ValueError, match="only supports compression equals False"):
        cls(parameters(), 0.1, compression=True)
