"""The fitted pseudo-observations, on scores whose true form is known."""

import numpy as np
import pytest

from reparam.transport.elementwise import Elementwise
from reparam.transport.observation import PseudoObservations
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
    block = Elementwise("x", PseudoObservations.at_zero((6,), 3, 0, 1.0), ("globals",), ())
    u = np.random.default_rng(0).normal(0, 0.4, (300, 9))
    u -= u.mean(0)
    precision, mean = truth(np.exp(u[:, 1:2]))
    draws = {"globals": u[:, :3], "x": u[:, 3:]}
    fitted = block.fit(draws, {"x": precision * (mean - draws["x"])}).observations
    for log_s in (-3.0, 0.0, 3.0):
        found = fitted.at(np.array([1.0, log_s, -1.0]), [])
        for ours, exact in zip(found[::-1], truth(np.exp(log_s))):
            close(ours, exact, 1e-3)
