"""A target's derivatives in the elements of a joint block."""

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
from reparam.transport.joint.sparsity import Product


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
        self._rounds = bool(recurrences)
        self.y = self._increments
        if recurrences:
            self.y = splu(sparse.csc_matrix(self.differencing), "NATURAL").solve(self.y.T).T

    def sum_increments(self, terms: list[str], apart: np.ndarray) -> None:
        """Take for `y` the sums of the sites that these terms add up, but for those `apart`."""
        product, eps = self.product(terms), self.curvature.eps
        series = [site for site in self.sites if max(site.shape, default=0) >= LEAST_LENGTH]
        found = [
            find_recurrence(product, s, self.size, eps) for s in series if s.flat[0] not in apart
        ]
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
        if self._rounds:
            products = self.denoised(products, raw[1])
        return gradients, products

    def denoised(self, products: np.ndarray, raw: np.ndarray) -> np.ndarray:
        """Without the rounding errors that are left where parts of the `raw` ones cancel."""
        for site in map(np.ravel, self.sites):
            noise = 32 * self.curvature.eps * np.abs(raw[:, site]).max(1, keepdims=True)
            products[:, site] *= np.abs(products[:, site]) > noise
        return products

    def product(self, terms: list[str]) -> Product:
        """With the terms' precision matrix at a draw, for vectors in units of `steps`."""
        return lambda vectors: self(terms, self.h[-1], self.y[-1], vectors * self.steps)[1]
