"""Measuring one term of a log density as a quadratic in the block's elements."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from reparam.transport.joint.curvature import Curvature
from reparam.transport.joint.recurrences import (
    LEAST_LENGTH,
    Recurrence,
    differencing,
    find_recurrence,
)
from reparam.transport.joint.roles import Roles
from reparam.transport.joint.sparsity import find_pattern

# A matrix that is dense beyond this size costs milliseconds for each gradient.
MOST_DENSE = 400
_MOST_RANK = 8


class Probe:
    """A target's derivatives in `y`, given the hyperparameters `h`.

    `y` has the block's elements, with the sums in place of any increments. The `draws` of the
    unconstrained latents are kept in both forms, and `center` is the median of `h`.
    """

    def __init__(self, curvature: Curvature, roles: Roles, draws: np.ndarray) -> None:
        layout = curvature.target.layout
        places = layout.split(np.arange(layout.dim))
        self._h, self._x = (
            np.concatenate([*(places[name] for name in names), np.zeros(0, int)], None)
            for names in roles
        )
        self.curvature, self.size, self._draw = curvature, len(self._x), draws[-1]
        self.sites = [np.searchsorted(self._x, places[name]) for name in roles.members]
        self.h, self._increments = draws[:, self._h], draws[:, self._x]
        self.center = np.median(self.h, 0)
        # Steps of this size give responses of like size, so that none hides another.
        self.steps = np.concatenate(
            [np.full(site.size, self._increments[:, site].std(0).mean()) for site in self.sites]
        )
        self._use([])

    def _use(self, recurrences: list[Recurrence]) -> None:
        self.differencing = differencing(recurrences, self.size)
        self.rounds = bool(recurrences)
        self.y = self._increments
        if recurrences:
            self.y = splu(sparse.csc_matrix(self.differencing), "NATURAL").solve(self.y.T).T

    def sum_increments(self, terms: list[str]) -> None:
        """Take for `y` the sums of the sites that these terms add up."""
        product, eps = self.product(terms), self.curvature.eps
        series = [site for site in self.sites if max(site.shape, default=0) >= LEAST_LENGTH]
        found = [find_recurrence(product, site, self.size, eps) for site in series]
        self._use([recurrence for recurrence in found if recurrence is not None])

    def __call__(
        self, terms: list[str], h: np.ndarray, y: np.ndarray, vectors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `Curvature`. All three have a row for each product, or one for all."""
        h, y, vectors = np.atleast_2d(h, y, vectors)
        points = np.tile(self._draw, (max(len(h), len(y)), 1))
        points[:, self._h], points[:, self._x] = h, y @ self.differencing.T
        whole = np.zeros((len(vectors), len(self._draw)))
        whole[:, self._x] = vectors @ self.differencing.T
        raw = [x[:, self._x] for x in self.curvature(terms, points, whole)]
        gradients, products = (x @ self.differencing for x in raw)
        for site in map(np.ravel, self.sites if self.rounds else []):
            # Sums and their differences cancel only to within rounding error.
            noise = 32 * self.curvature.eps * np.abs(raw[1][:, site]).max(1, keepdims=True)
            products[:, site] *= np.abs(products[:, site]) > noise
        return gradients, products

    def product(self, terms: list[str], elements: np.ndarray | None = None) -> Callable:
        """With the terms' precision matrix at a draw, or with its part for some `elements`."""
        among = np.arange(self.size) if elements is None else elements

        def product(vectors: np.ndarray) -> np.ndarray:
            whole = np.zeros((len(vectors), self.size))
            whole[:, among] = vectors * self.steps[among]
            return self(terms, self.h[-1], self.y[-1], whole)[1][:, among]

        return product


def low_rank_factor(probe: Probe, terms: list[str], rng: np.random.Generator) -> np.ndarray | None:
    """Rows `U` for which `U.T @ U` is the terms' precision, if a few of them link many elements.

    A soft constraint on a sum is of this kind.
    """
    vectors = rng.normal(size=(_MOST_RANK + 2, probe.size))
    products = probe.product(terms)(vectors) * probe.steps
    if np.count_nonzero(products[0]) < LEAST_LENGTH or not np.isfinite(products).all():
        return None
    values, directions = np.linalg.eigh(vectors @ products.T)
    kept = np.abs(values) > 1e3 * probe.curvature.eps * np.abs(values).max()
    if kept.sum() > _MOST_RANK or (values[kept] < 0).any():
        return None
    return (directions[:, kept] / np.sqrt(values[kept])).T @ products / probe.steps


class Quadratic(NamedTuple):
    """`linear @ y - y @ K @ y / 2`, where `K` has the `entries` of a `Pattern`."""

    entries: np.ndarray
    linear: np.ndarray


class Term:
    """Some `names` of terms taken as one, with the `elements` that it is curved in."""

    def __init__(self, probe: Probe, names: list[str], rng: np.random.Generator) -> None:
        self.probe, self.names = probe, names
        self.elements = np.flatnonzero(probe.product(names)(rng.uniform(1, 2, (1, probe.size))))
        if size := len(self.elements):
            product = probe.product(names, self.elements)
            self.pattern = find_pattern(product, size, MOST_DENSE, rng)

    def at(self, h: np.ndarray, y: np.ndarray) -> Quadratic:
        """Its expansion to second order around one point."""
        vectors = np.zeros((len(self.pattern.seeds), self.probe.size))
        steps = self.probe.steps[self.elements]
        vectors[:, self.elements] = self.pattern.seeds * steps
        gradients, products = self.probe(self.names, h, y, vectors)
        entries = products[:, self.elements].ravel()[self.pattern.reads] / steps[self.pattern.seeded]
        slope = gradients[0, self.elements]
        return Quadratic(entries, slope + self.pattern.times(entries, y[self.elements]))
