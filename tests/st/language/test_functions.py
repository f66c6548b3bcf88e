"""Every function and operator of the language, on every renderer, against NumPy."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import ms_optim
from ms_optim import State, sparse
from ms_optim.language import Functions
from ms_optim.schedules import Schedule
from tests import support

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 3.0, 20.0, np.inf, -np.inf, np.nan]
X, Y = np.array(list(itertools.product(SPECIAL, repeat=2)), np.float32).T
UNARY = ("sqrt", "exp", "log", "sin", "cos", "tanh", "floor", "abs", "sign", "isfinite")
# Each is called once with `F`, and once with NumPy in its place.
FORMULAS = {
    **{name: lambda F, x, y, name=name: getattr(F, name)(x) for name in UNARY},
    "maximum": lambda F, x, y: F.maximum(x, y),
    "minimum": lambda F, x, y: F.minimum(x, y),
    "clip": lambda F, x, y: F.clip(x, y, 2),
    "where": lambda F, x, y: F.where(x < y, x, F.pi),
    "add": lambda F, x, y: x + y,
    "subtract": lambda F, x, y: x - y,
    "multiply": lambda F, x, y: x * y,
    "divide": lambda F, x, y: x / y,
    "power": lambda F, x, y: x**y,
    "square": lambda F, x, y: x**2,
    "negative": lambda F, x, y: -abs(x),
    "quotient": lambda F, x, y: F.clip(x, -9, 9) // 2,
    "remainder": lambda F, x, y: x % 2,
    "remainder_of_a_number": lambda F, x, y: 7 % F.clip(x, 2, 9),
    "at_most": lambda F, x, y: x <= y,
    "equal": lambda F, x, y: x == y,
    "unequal": lambda F, x, y: x != y,
    "logic": lambda F, x, y: ((x > 0) & ~(y >= 1)) | (x < -2),
    "one_of_two": lambda F, x, y: True ^ (x > 0) ^ (y > 0),
}
REDUCTIONS = {
    "sum": lambda F, x, y: F.sum(x),
    "mean": lambda F, x, y: F.mean(x),
    "norm": lambda F, x, y: F.norm(x),
    "dot": lambda F, x, y: F.dot(x, y),
    "size": lambda F, x, y: F.size,
}


def recorder(formulas, per="element"):
    """An optimizer that keeps each formula of the weight and the gradient as a state."""

    class Recorder(ms_optim.Optimizer):
        def __init__(self, params, learning_rate: float = 1.0, **options):
            super().configure(locals())

        states = tuple(State(f"of_{name}", per=per) for name in formulas)

        @staticmethod
        def rule(F, p, g, s):
            for name, formula in formulas.items():
                setattr(s, f"of_{name}", formula(F, p, g))
            return p

    return Recorder


def states_of(optimizer):
    return lambda name: support.values(getattr(optimizer, f"of_{name}"))


def assert_as_numpy(results, x=X, y=Y, by_ops=False):
    for name, formula in FORMULAS.items():
        with np.errstate(all="ignore"):
            expected = formula(np, x, y).astype(np.float32)
        actual = np.asarray(results(name)).ravel()
        if name == "divide" and by_ops and support.DEVICE == "CPU":  # As the manual warns.
            expected[y == 0] = np.select([x > 0, x == 0], [np.inf, np.nan], -np.inf)[y == 0]
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-30, err_msg=name)


def test_no_function_is_left_out():
    tested_elsewhere = {"pi", "lookup", "total", "matrix"}
    public = {name for name in dir(Functions) if not name.startswith("_")}
    assert public <= {*FORMULAS, *REDUCTIONS, *tested_elsewhere}


def test_on_elements(mode, backend):
    optimizer = recorder(FORMULAS)([support.parameter(X)], backend=backend)
    support.stepper(optimizer)([Y])
    assert_as_numpy(states_of(optimizer), by_ops=backend == "primitive")


def test_on_numbers_for_each_tensor(backend):
    of_sums = {
        name: lambda F, p, g, formula=formula: formula(F, F.sum(p), F.sum(g))
        for name, formula in FORMULAS.items()
    }
    sums = X + 0, Y + 0  # Without -0, whose sign a sum may drop.
    params = [support.parameter([x], f"w{index}") for index, x in enumerate(sums[0])]
    optimizer = recorder(of_sums, "tensor")(params, backend=backend)
    support.stepper(optimizer)(sums[1][:, None])
    assert_as_numpy(states_of(optimizer), *sums, by_ops=backend == "primitive")


@pytest.mark.parametrize("kind", [sparse.HostTable, sparse.DeviceTable])
@pytest.mark.parametrize("renderer", support.BACKENDS)
def test_on_rows(kind, renderer):
    table = kind(X.reshape(11, 11).copy(), recorder(FORMULAS), backend=renderer)
    table.update(np.arange(11), Y.reshape(11, 11) + 0)
    state = table.state_dict()
    by_ops = (kind, renderer) == (sparse.DeviceTable, "primitive")
    assert_as_numpy(lambda name: state[f"of_{name}"], X, Y + 0, by_ops)


def test_on_the_host():
    def results(name):
        def formula(F, step):
            return FORMULAS[name](F, F.lookup(X, step), F.lookup(Y, step))

        return Schedule(formula)(np.arange(X.size))

    assert_as_numpy(results)


def test_reductions(backend):
    weights = [[0.0, -0.0, 0.0], [3, -4, 0.5], [1, np.inf, 2], [np.inf, -np.inf, 1], [1, 2, np.nan]]
    params = [support.parameter(each, f"w{index}") for index, each in enumerate(weights)]
    optimizer = recorder(REDUCTIONS, "tensor")(params, backend=backend)
    gradient = np.array([2, 0, -1.0])
    support.stepper(optimizer)([gradient] * len(params))
    numpy = SimpleNamespace(sum=np.sum, mean=np.mean, norm=np.linalg.norm, dot=np.dot, size=3)
    for name, formula in REDUCTIONS.items():
        with np.errstate(all="ignore"):
            expected = [formula(numpy, np.array(each), gradient) for each in weights]
        actual = np.ravel(support.values(getattr(optimizer, f"of_{name}")))
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=name)
