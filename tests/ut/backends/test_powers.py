"""Tables of bias corrections."""

import numpy as np
import pytest

from ms_optim.backends.primitive.powers import table_of
from ms_optim.compiler.counts import UPDATES
from ms_optim.compiler.program import setting
from ms_optim.language.functions import F
from ms_optim.language.symbols import Symbol, read

T = read(UPDATES) + 1


def test_a_table_has_the_value_for_every_count():
    table = table_of((F.sqrt(1 - 0.999**T) / (1 - 0.9**T)).node)
    counts = np.array([0, 1, 7, 20_000, 10**9])
    expected = np.sqrt(1 - 0.999 ** (counts + 1.0)) / (1 - 0.9 ** (counts + 1.0))
    assert table.count is read(UPDATES).node
    np.testing.assert_allclose(table.values[counts.clip(0, len(table.values) - 1)], expected, 1e-15)


@pytest.mark.parametrize(
    "value",
    [
        0.9**T,
        F.log(0.9**T),
        1 - T * 0.9**T,
        1 - 0.9 ** (T / 2),
        1 - 0.99999**T,
        1 - 1.1**T,
        1 - 0.9**T * 0.8 ** (T + 1),
        (1 - 0.9**T) * Symbol(setting("lr")),
    ],
)
def test_what_does_not_soon_settle_or_has_other_inputs_has_none(value):
    assert table_of(value.node) is None
