"""Each public name says what it takes, and an optimizer also its equations and its paper."""

import inspect
import re

import griffe
import pytest

from docs.tools import api, mathml
from docs.tools.signatures import EMPTY, signature_of

# A user builds none of these two, and torch's arguments mean what they do in torch.
UNDESCRIBED = re.compile(r"ms_optim\.(torch_style\.|language\.(Functions|X)$)")


def described_arguments(value):
    sections = griffe.Docstring(value.__doc__).parse("google", warnings=False)
    listed = (each.value for each in sections if each.kind.value == "parameters")
    return {each.name.lstrip("*") for section in listed for each in section if each.description}


@pytest.mark.parametrize("entry", api.ENTRIES, ids=lambda entry: entry.path)
def test_a_public_name_is_documented(entry):
    doc, arguments = inspect.cleandoc(entry.value.__doc__), signature_of(entry.value).parameters
    assert doc.split("\n\n")[0].endswith(".")
    assert "\nExamples:\n" in doc or issubclass(entry.value, Exception)
    assert described_arguments(entry.value) <= arguments.keys()
    is_typed = all(each.annotation is not EMPTY for each in arguments.values())
    assert is_typed or "lr_scheduler" in entry.module
    # A class that inherits its constructor inherits what is said of its arguments.
    owners = (each for each in getattr(entry.value, "__mro__", ()) if "__init__" in vars(each))
    owner = next(owners, entry.value)
    assert (
        not arguments
        or described_arguments(owner) >= arguments.keys()
        or UNDESCRIBED.match(entry.path)
    )
    if entry.is_optimizer:
        assert mathml.equations_in(doc) or "the equations of" in doc
        assert re.search(r"\((19|20)\d\d\)", doc), "no paper"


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
