import pytest

from reparam import audit
from tests.diagnostics.audit.styles import NEEDS, OPEN, SOUND
from tests.helpers import KEY, assert_same_density

# The default run takes every third style.
STYLES = [pytest.param(n, marks=[pytest.mark.slow] * (i % 3 > 0)) for i, n in enumerate(NEEDS)]


@pytest.mark.parametrize("name", STYLES)
def test_a_term_is_needed_and_the_corrected_model_has_it(name):
    model = NEEDS[name]
    right, wrong = (audit(KEY, model, model_args=(k,)) for k in (1, 0))
    assert right.status == "sound", right
    assert right.corrected is model
    assert (wrong.status, len(wrong.findings)) == ("faulty", 1), wrong
    assert "styles.py:" in wrong.findings[0].location
    centre = {"calendar_year": 1990, "tiny_scale": -18}.get(name, 0)
    assert_same_density(lambda: wrong.corrected(0), lambda: model(1), centre=centre)


@pytest.mark.parametrize("name", SOUND)
def test_no_term_is_missing(name):
    report = audit(KEY, SOUND[name])
    assert report.ok, report


@pytest.mark.parametrize("name", OPEN)
def test_an_undecided_report_says_where_and_why(name):
    model, words = OPEN[name]
    report = audit(KEY, model)
    assert (report.status, report.ok, report.findings) == ("undecided", False, [])
    assert words in report.unchecked[0]
    assert "styles.py:" in report.unchecked[0]
