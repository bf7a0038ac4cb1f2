import numpy as np
import pytest

from reparam.diagnostics.envelope import ecdf_band


@pytest.mark.parametrize(("count", "alpha"), [(40, 0.1), (300, 0.05), (300, 0.01)])
def test_uniform_draws_leave_the_band_as_often_as_stated(count, alpha):
    at, low, high = ecdf_band(count, alpha)
    rng, trials = np.random.default_rng(0), 40_000
    gaps = rng.multinomial(count, np.diff(at), trials).cumsum(1) / count - at[1:]
    share = ((gaps < low[1:] - 1e-9) | (gaps > high[1:] + 1e-9)).any(1).mean()
    error = 4 * np.sqrt(alpha / trials)
    # Counts are discrete, so the band may be a little too wide.
    assert 0.85 * alpha - error < share < alpha + error


@pytest.mark.parametrize(("count", "alpha"), [(2, 0.01), (3000, 1e-7), (100, 0.9)])
def test_extreme_sizes_and_levels(count, alpha):
    _, low, high = ecdf_band(count, alpha)
    assert low[50] < 0 < high[50]
    np.testing.assert_allclose([low[0], high[0], low[-1], high[-1]], 0)
