import warnings

import pytest

import ms_optim


@pytest.fixture
def installed():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ms_optim.install.. came too late")  # Tests hold classes.
        ms_optim.install()
    yield
    ms_optim.uninstall()
