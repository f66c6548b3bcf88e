"""What docs/catalogue.md says is what the classes say today."""

import re

import pytest

from docs import catalogue
from tests.table import ROWS

PAGE = catalogue.PAGE.read_text()


@pytest.mark.parametrize("name", re.findall(r"^## (\w+)", PAGE, re.MULTILINE))
def test_a_section_is_current(name):
    [row] = [row for row in ROWS if row.name == name]
    assert catalogue.section(row) in PAGE, "run python -m docs.catalogue"
