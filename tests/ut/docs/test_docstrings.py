"""Each public name says what it takes, and an optimizer also its equations and its paper."""

import re

import pytest

from docs.tools import api, mathml
from docs.tools.docstring import parse
from docs.tools.signatures import arguments_of

# A user builds none of these two, and torch's arguments mean what they do in torch.
UNDESCRIBED = re.compile(r"ms_optim\.(torch_style\.|language\.(Functions|X)$)")


@pytest.mark.parametrize("entry", api.ENTRIES, ids=lambda entry: entry.path)
def test_a_public_name_is_documented(entry):
    doc, arguments = parse(entry.value), arguments_of(entry.value)
    assert doc.summary.endswith(".")
    assert "Example" in doc.sections or issubclass(entry.value, Exception)
    assert doc.items("Args").keys() <= {each.parameter.name for each in arguments}
    assert all(each.kind for each in arguments) or "lr_scheduler" in entry.module
    assert all(each.meaning for each in arguments) or UNDESCRIBED.match(entry.path)
    if entry.is_optimizer:
        assert doc.equations or "the equations of" in doc.text
        assert re.search(r"\((19|20)\d\d\)", doc.text), "no paper"


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("w = a - (b - c)", "w=a-(b-c)"),
        ("w = (a + b) * c / (d + e)", "w=(a+b)*[c|d+e]"),
        ("w = (a * b) ** -t", "w=(a*b)-t"),
        ("w = a if t > 1 else 0", "w={aif&nbsp;t&gt;10otherwise"),
    ],
)
def test_typesetting_keeps_the_grouping(code, shown):
    text = re.sub(r"<mfrac>(.*?</mrow>)(.*)</mfrac>", r"[\1|\2]", mathml.table([(code, "")]))
    plain = re.sub("<.*?>", "", text).replace("\N{MINUS SIGN}", "-")
    assert plain.replace("\N{DOT OPERATOR}", "*") == shown
