"""Each commit runs part of the system tests, and commits together run them all."""

import itertools
import types
from pathlib import Path

import pytest

from tests import selection


class Case:
    path, originalname = Path("test_it.py"), "test_it"

    def __init__(self, variant, mode, backend, marks):
        self.nodeid, self.get_closest_marker = f"{variant}-{mode}-{backend}", marks.get
        params = {"mode": mode, "backend": backend}
        self.callspec = types.SimpleNamespace(id=self.nodeid, params=params)


@pytest.mark.parametrize("marks", [{}, {"some": pytest.mark.some(2)}, {"full": pytest.mark.full}])
def test_every_case_is_in_some_share_and_no_share_has_all(marks):
    paths = itertools.product(range(6), ("pynative", "graph"), ("fused", "primitive"))
    cases = [Case(*each, marks) for each in paths]
    shares = [selection.default(cases, f"commit {number}") for number in range(200)]
    assert set().union(*shares) == set(cases) and max(map(len, shares)) <= len(cases) / 2
    assert selection.default(cases, "commit 0") == shares[0]
