"""The parts of a precision matrix that link all of a site's elements through a few sums."""

from itertools import combinations

import numpy as np

from reparam.indices import spaced
from reparam.transport.joint.probing import Probe
from reparam.transport.joint.recurrences import LEAST_LENGTH

_MOST_RANK = 8
# With this many, most are no neighbour of a given row.
_COLUMNS = 7


def low_rank_factor(probe: Probe, terms: list[str], rng: np.random.Generator) -> np.ndarray | None:
    """Rows `U` for which `U.T @ U` is the terms' precision, if a few of them link many elements.

    It must be the same at any draw, as that of a soft constraint on a sum is.
    """
    vectors = rng.normal(size=(_MOST_RANK + 2, probe.size))
    products = probe.product(terms)(vectors) * probe.steps
    if np.count_nonzero(products[0]) < LEAST_LENGTH or not np.isfinite(products).all():
        return None
    other = probe(terms, probe.h[0], probe.y[0], vectors[0] * probe.steps)[1] * probe.steps
    values, directions = np.linalg.eigh(vectors @ products.T)
    noise = 100 * probe.curvature.eps
    kept = np.abs(values) > noise * np.abs(values).max()
    # A spectrum that only decays fast, as a smoother's does, has no gap.
    if (
        kept.sum() > _MOST_RANK
        or values[kept].min() < 1e3 * np.abs(values[~kept]).max()
        or np.abs(other - products[0]).max() > noise * np.abs(other).max()
    ):
        return None
    return (directions[:, kept] / np.sqrt(values[kept])).T @ products / probe.steps


class Total:
    """A matrix's part `ones a' + a ones'`, where `ones` marks the elements of a `site`.

    It is there when a term uses the site's total, as for centering or a zero-sum support.
    """

    def __init__(self, site: np.ndarray, size: int) -> None:
        self.site, self.ones = site, 1.0 * np.isin(np.arange(size), site)
        self._chosen = site[spaced(len(site), _COLUMNS + 2)[1:-1]]
        self.seeds = 1.0 * (self._chosen[:, None] == np.arange(size))

    def vector(self, columns: np.ndarray) -> np.ndarray:
        """`a`, from the products with `seeds`. Medians leave out the matrix's sparse part."""
        corner, own = columns[:, self._chosen], np.zeros(_COLUMNS)
        for i in range(_COLUMNS):
            j, k = np.array([*combinations(np.delete(range(_COLUMNS), i), 2)]).T
            own[i] = np.median(corner[i, j] + corner[i, k] - corner[j, k]) / 2
        return np.median(columns - np.outer(own, self.ones), 0)

    def times(self, a: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """The part times each vector."""
        return (vectors @ a)[..., None] * self.ones + (vectors @ self.ones)[..., None] * a


def find_total(probe: Probe, terms: list[str]) -> Total | None:
    """That of the first large site whose columns are full with it, and sparse without."""
    for site in (site.ravel() for site in probe.sites if site.size >= LEAST_LENGTH):
        total = Total(site, probe.size)
        columns = probe.product(terms)(total.seeds)
        rest = probe.denoised(columns - total.times(total.vector(columns), total.seeds), columns)
        if np.mean(columns[:, site] != 0) > 0.8 and np.mean(rest[:, site] != 0) < 0.25:
            return total
    return None
