"""Each optimizer against implementations that we did not write."""

import functools

import pytest

from tests import support
from tests.table import ROWS

CASES = {
    f"{row.name}-{number}": (row, peer) for row in ROWS for number, peer in enumerate(row.peers)
}


@functools.cache
def expected(case):
    peer = CASES[case][1]
    return peer.weights(peer.steps, peer.shapes)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=pytest.mark.core) if case.endswith("-0") else case for case in CASES],
)
def test_matches_its_peer(case, mode, backend):
    row, peer = CASES[case]
    assert peer.steps >= 50
    assert peer.tolerance <= 1e-5 or peer.reason
    optimizer = row.build_with(support.parameters(peer.shapes), **peer.settings, backend=backend)
    support.assert_close(support.run(optimizer, peer.steps), expected(case), peer.tolerance)
