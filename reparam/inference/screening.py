"""Finding, among all elements, the few whose rank statistics are worth their cost.

Each element is turned into indicators of its quantiles, which no offset or scale affects. They
are then compared between half chains, as R-hat does, and between batches, as ESS does.
"""

from typing import NamedTuple

import numpy as np

_BATCHES = 8
_NUMBERS_AT_ONCE = 2**21
# This many of the worst by each statistic are kept.
_KEPT = 6
# Draws within this many rounding errors of each other have not resolved their posterior.
_ROUNDING_ERRORS = 8


class Screened(NamedTuple):
    """Elements are given by their site and their flat index."""

    suspects: list[tuple[str, int]]
    unresolved: list[tuple[str, int]]
    # How many elements vary, and a typical one's autocorrelation time in its distance from center.
    varying: int
    autocorrelation: float


def _statistics(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For draws by element, chain and draw: estimates of the autocorrelation time, and whether
    the element's range is within rounding error."""
    count, chains, length = x.shape
    ordered = np.sort(x.reshape(count, -1), 1)
    ranks = (np.array([0.05, 0.25, 0.5, 0.75, 0.95]) * (chains * length - 1)).astype(int)
    low, first, median, third, high = ordered[:, ranks].T[..., None, None]
    size = length // _BATCHES
    times = []
    for indicator in ((x <= first) | (x >= third), x <= median, x <= low, x >= high):
        batches = indicator[..., : size * _BATCHES].reshape(count, -1, size).mean(-1, np.float32)
        halves = batches.reshape(count, 2 * chains, -1).mean(-1)
        variance = batches.mean(1) * (1 - batches.mean(1)) + 1e-12
        times += [size * batches.var(1) / variance, length / 2 * halves.var(1) / variance]
    ends = ordered[:, [0, -1]]
    rounding = _ROUNDING_ERRORS * np.spacing(np.abs(ends).max(1))
    return np.where(np.isfinite(ends).all(1), times, np.inf).T, np.ptp(ends, axis=1) <= rounding


def screen(draws: dict[str, np.ndarray], with_constants: set[str]) -> Screened:
    """Screen each site's draws. Those `with_constants`, like a Cholesky factor, may have some."""
    elements, times, unresolved = [], [], []
    for name, site in draws.items():
        chains, length = site.shape[:2]
        site = site.reshape(chains, length, site[0, 0].size)
        width = max(_NUMBERS_AT_ONCE // (chains * length), 1)
        for start in range(0, site.shape[2], width):
            block = np.ascontiguousarray(np.moveaxis(site[..., start : start + width], -1, 0))
            own, constant = _statistics(block)
            judged = ~constant | (name not in with_constants)
            elements += [(name, start + i) for i in np.flatnonzero(judged).tolist()]
            unresolved += [(name, start + i) for i in np.flatnonzero(judged & constant).tolist()]
            times.append(own[judged])
    if not elements:
        # Not even one element of a simplex or the like has moved.
        first = [(next(name for name, site in draws.items() if site.size), 0)]
        return Screened(first, first, 1, 1.0)
    table = np.concatenate(times)
    worst = np.unique(np.argsort(-table, 0)[:_KEPT])
    typical = float(np.median(table[:, 0]))
    return Screened([elements[i] for i in worst], unresolved, len(elements), typical)
