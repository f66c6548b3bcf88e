"""Each public class says what it takes, and an optimizer also its equations and its paper."""

import inspect
import re

import mindspore as ms
import pytest

import ms_optim

CLASSES = [
    member
    for module in (ms_optim, ms_optim.schedules, ms_optim.config, ms_optim.sparse)
    for member in map(vars(module).get, module.__all__)
    if inspect.isclass(member) and member is not ms_optim.Optimizer
]


@pytest.mark.parametrize("public", CLASSES, ids=lambda each: each.__name__)
def test_a_public_class_is_documented(public):
    text = inspect.cleandoc(vars(public)["__doc__"])
    listed = re.findall(r"\w+", text.partition("Args:")[2])
    arguments = set(inspect.signature(public.__init__).parameters) - {"self", "args", "kwargs"}
    assert arguments <= set(listed)
    if issubclass(public, ms.nn.Optimizer):
        assert re.search(r"^    \w+ = ", text.partition("Args:")[0], re.MULTILINE), "no equation"
        assert re.search(r"\((19|20)\d\d\)", text), "no paper"
