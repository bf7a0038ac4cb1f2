"""The examples and the docs, each in a new process and an empty folder: `pytest -m manual`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def run(code, folder):
    environment = os.environ | {"MPLBACKEND": "Agg"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.manual
@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_example(script, tmp_path):
    output = run(script.read_text(), tmp_path)
    saved = {path.name for path in tmp_path.glob("*.png")}
    assert saved
    assert saved == set(re.findall(r"\w+\.png", output))
    assert script.name != "quickstart.py" or "with the Jacobian\n0 divergences" in output


@pytest.mark.manual
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_code_in_the_docs(page, tmp_path):
    assert run(code_of(page), tmp_path)


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)


def test_the_reference_names_everything_public():
    import reparam

    text = (ROOT / "docs" / "api.md").read_text()
    for module in (reparam, reparam.flows, reparam.plots):
        assert [name for name in module.__all__ if not re.search(rf"`{name}\b", text)] == []
