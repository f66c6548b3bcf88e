import pytest

from ms_optim.backends.fused import cache


@pytest.fixture(autouse=True)
def no_kernel(monkeypatch):
    """What needs a kernel belongs in `tests/st`."""
    monkeypatch.setenv("MS_OPTIM_BACKEND", "primitive")
    monkeypatch.setattr(cache, "built", lambda *_: pytest.fail("a unit test built a kernel"))
