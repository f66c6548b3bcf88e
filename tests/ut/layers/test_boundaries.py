"""One module knows what devices differ in, one knows MindSpore's private names, and types bite."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

SOURCE = ROOT / "ms_optim"


def files_with(pattern):
    found = (path for path in SOURCE.rglob("*.py") if re.search(pattern, path.read_text()))
    return {str(path.relative_to(SOURCE)) for path in found}


def test_no_device_is_known_by_its_name():
    names = r"""["'](CPU|GPU|Ascend)["']"""
    assert files_with(rf"(==|!=|\bin) *[(\[{{]?{names}|{names} *(==|!=)") == set()
    assert "devices.py" in files_with(names)


def test_private_names_are_in_one_module():
    assert files_with(r"\b(mindspore|ms)(\.\w+)*(\.| import )_[a-z]") == {"_mindspore.py"}


def test_stack_frames_are_read_in_one_module():
    assert files_with(r"currentframe|_getframe|f_back|inspect\.stack") == {"stock/frames.py"}


def test_no_module_is_too_long_to_have_one_job():
    assert [p.name for p in SOURCE.rglob("*.py") if p.read_text().count("\n") > 500] == []


def test_mypy_catches_a_wrong_call(tmp_path):
    pytest.importorskip("mypy")
    calls = [
        "ms_optim.Adam([], 0.1, beta1=[0.8, 0.9], clip_norm=1.0)",
        "ms_optim.Adam([], beta1='high')",
        "ms_optim.Adam([], accumulate=0.5)",
        "ms_optim.Adam([]).explain() + 1",
    ]
    script = tmp_path / "calls.py"
    script.write_text("\n".join(["import ms_optim", *calls]))
    command = [sys.executable, "-m", "mypy", str(script)]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"calls\.py:(\d): error", report) == ["3", "4", "5"], report
    assert (SOURCE / "py.typed").exists()
