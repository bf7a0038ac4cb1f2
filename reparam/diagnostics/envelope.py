"""A simultaneous confidence band for the ECDF of uniform draws (Sailynoja et al. 2022).

ArviZ's own band is gone from its default figure, and is simulated, which cannot reach the small
levels that a correction for many quantities needs.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy import optimize, signal, stats

_STEPS = 100


class Band(NamedTuple):
    """The limits of the ECDF minus the uniform CDF, `at` some points from 0 to 1."""

    at: np.ndarray
    low: np.ndarray
    high: np.ndarray


def _coverage(count: int, low: np.ndarray, high: np.ndarray) -> float:
    """The chance that every count of draws up to a point is within its limits."""
    # Given their total, the points of a Poisson process are uniform draws.
    counts = np.arange(count + 1)
    step, inside = stats.poisson.pmf(counts, count / _STEPS), (counts == 0).astype(float)
    for least, most in zip(low[1:], high[1:]):
        inside = signal.convolve(inside, step)[: count + 1] * ((least <= counts) & (counts <= most))
    return float(inside[count] / stats.poisson.pmf(count, count))


def ecdf_band(count: int, alpha: float) -> Band:
    """The band that the ECDF of `count` uniform draws leaves with a chance of about `alpha`."""
    at = np.linspace(0, 1, _STEPS + 1)

    def limits(log_level: float) -> tuple[np.ndarray, np.ndarray]:
        return stats.binom.interval(1 - np.exp(log_level), count, at)

    # Discrete counts can make even the pointwise band wide enough, so the bracket starts at 1.
    log_level = optimize.bisect(
        lambda x: _coverage(count, *limits(x)) - (1 - alpha), np.log(alpha / _STEPS), 0, xtol=0.02
    )
    low, high = limits(log_level - 0.02)
    return Band(at, low / count - at, high / count - at)
