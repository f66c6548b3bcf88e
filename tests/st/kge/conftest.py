import pytest

from ms_optim.kge.training import runs
from tests.kge_support import run_here


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Commands run in an empty folder, with their lone worker in this process."""
    monkeypatch.setattr(runs, "run_jobs", run_here)
    monkeypatch.setenv("MS_OPTIM_KGE_URL", (tmp_path / "no mirror").as_uri())
    monkeypatch.chdir(tmp_path)
