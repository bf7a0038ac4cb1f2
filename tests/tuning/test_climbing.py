import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from reparam.tuning.climbing import climb


@given(st.integers(0, 2**32), st.integers(1, 12), st.floats(-2, 5))
def test_the_peak_of_a_quadratic_from_any_distance(seed, dim, log_distance):
    rng = np.random.default_rng(seed)
    curvature, peak = 10 ** rng.uniform(-1, 1, dim), rng.normal(size=dim)
    starts = peak + 10**log_distance * rng.normal(size=(5, dim))
    with np.errstate(all="ignore"):
        found = climb(
            lambda x: (-((x - peak) ** 2) @ curvature / 2, (peak - x) * curvature),
            starts,
            60,
            -np.inf,
            1e-16,
        )
    assert found.converged.all()
    # A climb ends when it expects to gain under 0.01, and curvatures differ by a factor of 100.
    assert found.height.min() > -1


def test_each_climb_keeps_to_its_basin_and_backs_away_from_nans():
    def evaluate(x):
        return 30 * np.cos(x[:, 0] / 5) + np.log(x[:, 0]), 1 / x - 6 * np.sin(x / 5)

    with np.errstate(all="ignore"):
        found = climb(evaluate, np.array([[9.0], [25.0], [67.0], [-1.0]]), 60, -np.inf, 1e-16)
    peaks = [
        optimize.brentq(lambda x: 1 / x - 6 * np.sin(x / 5), c + 0.01, c + 5)
        for c in np.pi * np.array([0, 10, 20])
    ]
    np.testing.assert_allclose(found.x[:3, 0], peaks, atol=0.15)
    assert found.converged.tolist() == [True, True, True, False]
