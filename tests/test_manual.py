"""The examples and the docs, each in a new process and an empty folder: `pytest -m manual`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import pages

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WRITTEN = [page for page in PAGES if page not in map(pages.page_of, pages.SCRIPTS)]
# What each page says of its figure or its output, in the names that its script ends with.
CLAIMS = {
    "area": ["abs(explorer.patch.determinant - jnp.exp(0.3)) < 1e-4"],
    "bounds": [
        "np.allclose([np.mean(r['top']) for r in runs.values()], [3, 2, 2, 3], atol=0.25)",
        "report.status == 'faulty'",
    ],
    "centering": [
        "results['non-centered'][0] > 5 * results['centered'][0]",
        "results['centered'][-1] > 5 * results['non-centered'][-1]",
        "results['Shrinkage'][2] > 3 * results['centered'][2]",
        "all(2 * c > max(a, b) for a, b, c in zip(*results.values()))",
        "unequal['Shrinkage'] > unequal['centered'] > unequal['non-centered']",
    ],
    "data": ["f'{stats.lognorm.logpdf(y, 1, 0, np.e**2).sum():.3f}' in axes[1].get_title()"],
    "funnel": [
        "runs['centered'].posterior['v'].min() > -7 > runs['tuned'].posterior['v'].min()",
        "abs(wrong.posterior['v'].mean() + 40.5) < 0.3",
    ],
    "guides": [
        "abs(lines['QR'][0]['beta'][:, 1].var() / covariance[1, 1] - 1) < 0.15",
        "funnels['non-centered'][1] > funnels['centered'][1] + 1",
        "not tree.attrs['healthy']",
    ],
    "leapfrog": ["error_before[-1] > 1000", "error_after.max() < 0.1", "after[:, 1].min() < -6"],
    "ledger": ["np.allclose([e.log_det for e in stack.ledger(x)[:2]], [np.log(3), 0], atol=1e-5)"],
    "loo": [
        "gain.sum() > 20",
        "abs(scores['normal for log y'].elpd - np.log(y).sum() - score.elpd) < 1",
    ],
    "mode": ["abs(mode(reparam.Power(-5)) - 4) < 0.01"],
    "porting": ["report.findings[0].kind == 'missing'"],
    "quickstart": ["not runs['NUTS, with the Jacobian'].sample_stats['diverging'].any()"],
    "scales": ["not (report.noticed or calibration.ok)", "prior.improper == ['tau']"],
    "simplex": ["abs(line.log_det - np.log(288)) < 1e-4"],
    "stretch": ["abs(area - np.exp(0.5)) < 1e-3"],
    "triangular": ["not np.triu(jacobian, 1).any()"],
    "tutorial": [
        "{f.kind for f in report.findings[:2]} == {'funnel'}",
        "tree.attrs['healthy'] and robust.attrs['healthy']",
        "ranking.index[0] != 'normal'",
    ],
}  # fmt: skip


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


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
    claims = [f"assert {claim}, {claim!r}" for claim in CLAIMS[script.stem]]
    code = [f"__file__ = {str(script)!r}", script.read_text(), "import numpy as np", *claims]
    run("\n".join(code), tmp_path)
    saved = {path.name for path in tmp_path.glob("*.png")}
    assert saved
    assert saved <= {path.name for path in (ROOT / "docs" / "figures").iterdir()}


@pytest.mark.manual
@pytest.mark.parametrize("page", [page for page in WRITTEN if code_of(page)], ids=lambda p: p.name)
def test_code_in_the_docs(page, tmp_path):
    assert run(code_of(page), tmp_path)


@pytest.mark.parametrize("name", pages.SCRIPTS)
def test_a_page_is_up_to_date(name):
    page = re.sub(r"```text\n.*?```\n+", "", pages.page_of(name).read_text("utf-8"), flags=re.S)
    assert page.strip() == pages.render(name, lambda code: "").strip(), "run docs/pages.py"
    assert name == "tutorial" or re.search("## Exercises.+## Solutions", page, re.S)


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), (page, link)
