"""Correcting a guide's draws by Pareto-smoothed importance sampling (arXiv:1507.02646)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from arviz_stats.base import array_stats

# Above this k, the weights are unreliable.
MOST_K = 0.7
# Fewer effective draws than this would add more noise than the correction removes.
_LEAST_EFFECTIVE = 300
_LEAST_PROPOSALS, _MOST_GROWTH, _MOST_NUMBERS = 2000, 4, 2**23
# k ignores the size of the ratios, so without this it would describe an exact fit's rounding.
_JITTER = 0.02


class Proposals(NamedTuple):
    """Rows of `z`, and the log of the posterior's density over the guide's, up to a constant."""

    z: np.ndarray
    log_ratios: np.ndarray


class Corrected(NamedTuple):
    """Draws, and the proposal that each is. Unless they were resampled, `effective` is 0."""

    z: np.ndarray
    rows: np.ndarray
    pareto_k: float
    effective: float


def smoothed(rng: np.random.Generator, log_ratios: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights that sum to 1, and Pareto's k."""
    valid = np.isfinite(log_ratios)
    if valid.sum() < 50:
        return np.full(len(valid), 1 / len(valid)), np.inf
    own = log_ratios[valid] - log_ratios[valid].max() + _JITTER * rng.normal(size=valid.sum())
    # ArviZ takes log likelihoods, whose ratios are their negatives.
    log_weights, k = array_stats.psislw(-np.maximum(own, -500 - rng.uniform(size=len(own))))
    weights = np.zeros(len(valid))
    weights[valid] = np.exp(log_weights - log_weights.max())
    return weights / weights.sum(), float(np.nan_to_num(k, nan=np.inf, posinf=np.inf))


def correct(
    rng: np.random.Generator, propose: Callable[[np.random.Generator, int], Proposals], count: int
) -> Corrected:
    """`count` draws: resampled where the weights allow it, and otherwise the guide's own."""
    pool = propose(rng, count)
    room = _MOST_NUMBERS // pool.z.shape[1]

    def grown(size: int) -> Proposals:
        more = min(size, room) - len(pool.z)
        return Proposals(*map(np.concatenate, zip(pool, propose(rng, more)))) if more > 0 else pool

    pool = grown(_LEAST_PROPOSALS)
    weights, k = smoothed(rng, pool.log_ratios)
    if k < 1 and 1 / (weights @ weights) < count / 4:
        pool = grown(_MOST_GROWTH * len(pool.z))
        weights, k = smoothed(rng, pool.log_ratios)
    effective = 1 / (weights @ weights)
    if k < MOST_K and effective > min(_LEAST_EFFECTIVE, len(weights) / 2):
        # Copies stay side by side, so that an estimate of the ESS sees them.
        rows = np.searchsorted(weights.cumsum()[:-1], (np.arange(count) + rng.uniform()) / count)
        return Corrected(pool.z[rows], rows, k, effective)
    rows = np.flatnonzero(np.isfinite(pool.log_ratios))[:count]
    rows = rows[np.arange(count) * len(rows) // count] if len(rows) else np.arange(count)
    return Corrected(pool.z[rows], rows, k, 0.0)
