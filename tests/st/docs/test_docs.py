"""Runs the Python samples of each page, top to bottom, as one script: ours and each release's."""

import re
import subprocess

import pytest

from tests.support import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


RELEASES = ("8eb4a85", "3d2137f")
UPGRADES = {r"sparse\.lazy\(([\w.]+)\)": r"\1"}  # The steps of CHANGELOG.md that a sample needs.


def samples(text):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout


def released_pages():
    """Those with samples. A checkout without its history has none."""
    return git("grep", "-l", "^```python", *RELEASES, "--", "README.md", "docs/*.md").split()


def run(name, source, folder, monkeypatch):
    monkeypatch.chdir(folder)
    script = folder / ("samples_" + re.sub(r"\W", "_", name) + ".py")
    script.write_text(source)
    monkeypatch.syspath_prepend(folder)
    assert "ms_optim" in source
    __import__(script.stem)  # Graph mode finds a function's globals through its module.


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p.read_text())], ids=lambda p: p.name)
def test_samples_run(page, tmp_path, monkeypatch):
    for text, name in re.findall(r"(?ms)^```yaml\n(# (\S+)\n.*?)^```", page.read_text()):
        (tmp_path / name).write_text(text)  # A YAML sample that starts with a file's name.
    run(page.stem, samples(page.read_text()), tmp_path, monkeypatch)


@pytest.mark.some(8)
@pytest.mark.parametrize("page", released_pages())
def test_a_releases_samples_run_after_the_upgrade_steps(page, tmp_path, monkeypatch):
    source = samples(git("show", page))
    for old, new in UPGRADES.items():
        source = re.sub(old, new, source)
    run(page, source, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
