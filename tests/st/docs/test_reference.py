"""The reference's examples print what they show, and its equations give the optimizer's weights."""

import ast
import doctest
import inspect
import re

import numpy as np
import pytest

import ms_optim
from docs.tools import api, catalogue, mathml
from docs.tools.signatures import signature_of
from tests import support

FUNCTIONS = {
    **{name: getattr(np, name) for name in ("sqrt", "abs", "sign", "clip", "sum", "where")},
    "max": np.maximum,
    "min": np.minimum,
    "norm": np.linalg.norm,
    "rms": lambda x: np.sqrt(np.mean(x * x)),
    "row_means": lambda x: x.mean(1, keepdims=True),
    "matrix_power": lambda x, power: (e := np.linalg.eigh(x))[1] * e[0] ** power @ e[1].T,
}
# Away from 0 and from the defaults, so that every term counts.
SETTINGS = {
    "learning_rate": 0.05,
    "weight_decay": 0.2,
    "momentum": 0.7,
    "beta3": 0.9,
    "epsilon": 0.01,
    "l1": 0.1,
    "l2": 0.2,
    "lr_decay": 0.1,
    "lambd": 0.1,
    "t0": 4,
    "r": 0.5,
    "d0": 0.01,
    "precondition_frequency": 1,
    "matrix_eps": 1e-12,
}
# What the prose around the equations defines.
MUONS = {"a": 3.4445, "b": -4.775, "c": 2.0315, "s": 1, "ns_steps": 5}
DEFINED = {"Muon": MUONS, "NorMuon": MUONS}
# SOAP's equations leave out how its bases are found, and LazyAdam's are Adam's.
NAMES = [name for name in ms_optim.names() if name not in ("SOAP", "LazyAdam")]
STEPS = 12
WITH_EXAMPLES = [entry for entry in api.ENTRIES if ">>>" in entry.value.__doc__]


@pytest.mark.parametrize("entry", WITH_EXAMPLES, ids=lambda entry: entry.path)
def test_an_example_prints_what_it_shows(entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, report = {"__name__": "example"}, []
    exec("\n".join(api.IMPORTS.values()), names)
    source = entry.value.__doc__
    example = doctest.DocTestParser().get_doctest(source, names, entry.path, None, None)
    result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert result.attempted and not result.failed, "".join(report)


def test_the_catalogue_lists_the_optimizers_as_they_are():
    assert catalogue.PAGE.read_text() == catalogue.page(), "run: python -m docs.tools.catalogue"


class ElementWise(ast.NodeTransformer):
    def visit_IfExp(self, node):
        parts = (ast.unparse(self.visit(each)) for each in (node.test, node.body, node.orelse))
        return ast.parse(f"where({', '.join(parts)})", mode="eval").body


class StateStartsAtZero(dict):
    def __missing__(self, name):
        return 0.0


def by_the_equations(equations, known, gradients):
    values = StateStartsAtZero({**FUNCTIONS, **known})
    for t, g in enumerate(gradients, 1):
        values.update(t=t, g=g)
        for code, note in equations:
            repeats = re.fullmatch(r"(\w+) times", note)
            for _ in range(values[repeats[1]] if repeats else note != "at the start" or t == 1):
                with np.errstate(invalid="ignore"):  # In a branch that is not chosen.
                    exec(ast.unparse(ElementWise().visit(ast.parse(code))), {}, values)
    return values["w"]


@pytest.mark.parametrize("name", NAMES)
def test_the_equations_give_the_optimizers_weights(name):
    optimizer = getattr(ms_optim, name)
    equations = mathml.equations_in(inspect.getdoc(optimizer))
    defaults = {key: each.default for key, each in signature_of(optimizer).parameters.items()}
    settings = {key: SETTINGS[key] for key in SETTINGS.keys() & defaults.keys()}
    if name == "AdaFactor":
        del settings["learning_rate"]  # It sets its own.
    shape = (3, 3) if "@" in str(equations) else (5,)
    start, *gradients = np.random.default_rng(0).normal(size=(1 + STEPS, *shape))

    weight = support.parameter(start)
    built = optimizer([weight], **settings)
    for gradient in gradients:
        built([support.tensor(gradient)])

    known = {**defaults, **settings, **DEFINED.get(name, {}), "w": start}
    expected = by_the_equations(equations, {**known, "lr": known["learning_rate"]}, gradients)
    assert np.abs(expected - start).max() > 1e-3
    np.testing.assert_allclose(weight.asnumpy(), expected, atol=2e-5)
