"""The fitted pseudo-observations, on scores whose true form is known."""

import numpy as np
import pytest

from reparam.model.chart import Chart, Slot
from reparam.model.transport import Evidence
from reparam.tuning.engine import Scores
from reparam.tuning.evidence import fit_evidence
from tests.helpers import close

Y = np.linspace(-2, 3, 6)
# The precision and the mean that the data give `x`, for a positive global `s`.
LIKELIHOODS = {
    "noise scale": lambda s: (4 / s**2, Y),
    "product": lambda s: (4 * s**2, Y / s),
    "level below": lambda s: (1 / (0.3 + 0.7 * s**2), Y),
    "two measurements": lambda s: (3 + 7 / s**2, (3 * Y - 7 * Y / s**2) / (3 + 7 / s**2)),
}


@pytest.mark.parametrize("truth", LIKELIHOODS.values(), ids=LIKELIHOODS)
def test_the_form_is_found_and_holds_beyond_the_draws(truth):
    slots = (
        Slot("globals", (3,), (3,), None, None, (), ()),
        Slot("x", (6,), (6,), None, "scalar", ("globals",), ()),
    )
    chart = Chart(slots, {"x": Evidence.uniform("scalar", (6,), 3, 0, 1.0)}, ())
    u = np.random.default_rng(0).normal(0, 0.4, (300, 9))
    u -= u.mean(0)
    precision, mean = truth(np.exp(u[:, 1:2]))
    downstream = np.column_stack([np.zeros((300, 3)), precision * (mean - u[:, 3:])])
    scores = Scores(*[u] * len(Scores._fields))._replace(downstream=downstream)
    evidence = fit_evidence(chart, scores).evidence["x"]
    for log_s in (-3.0, 0.0, 3.0):
        found = evidence.at(np.array([1.0, log_s, -1.0]), [])
        for ours, exact in zip(found[::-1], truth(np.exp(log_s))):
            close(ours, exact, 1e-3)
