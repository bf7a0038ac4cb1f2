"""Terms of a log density, measured as quadratics in the block's elements."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from reparam.transport.joint.low_rank import Total
from reparam.transport.joint.probing import Probe
from reparam.transport.joint.sparsity import find_pattern

# A matrix that is dense beyond this size costs milliseconds for each gradient.
MOST_DENSE = 400
_NEWTON_STEPS = 12


class Quadratic(NamedTuple):
    """`linear @ y - y @ K @ y / 2`, where `K` has the `entries` of a `Term`."""

    entries: np.ndarray
    linear: np.ndarray


class Term:
    """Some `names` of terms taken as one, with the `elements` that it is curved in.

    Its entries are at `rows` and `columns` among those: the `pattern`'s, and then the vector of any
    `total`, whose row is given as that of the site's first element.
    """

    def __init__(
        self, probe: Probe, names: list[str], total: Total | None, rng: np.random.Generator
    ) -> None:
        self.probe, self.names, self.total = probe, names, total
        self.elements = np.flatnonzero(probe.product(names)(rng.uniform(1, 2, (1, probe.size))))
        if not (size := len(self.elements)):
            return
        self._ones = np.zeros(size) if total is None else total.ones[self.elements]
        self.pattern = find_pattern(
            lambda seeds: self._measure(probe.h[-1], probe.y[-1], seeds)[1],
            self._ones > 0,
            MOST_DENSE,
            rng,
        )
        self.rows, self.columns = self.pattern.rows, self.pattern.columns
        if total is not None:
            self.rows = np.append(
                self.rows, np.full(size, self.elements.searchsorted(total.site[0]))
            )
            self.columns = np.append(self.columns, np.arange(size))

    def _measure(self, h: np.ndarray, y: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, ...]:
        """The gradient, the sparse part's products, and the total's vector."""
        vectors = np.zeros((len(seeds), self.probe.size))
        vectors[:, self.elements] = seeds * self.probe.steps[self.elements]
        if (total := self.total) is None:
            gradients, products = self.probe(self.names, h, y, vectors)
            return gradients[:1, self.elements].ravel(), products[:, self.elements], np.zeros(0)
        gradients, products = self.probe(self.names, h, y, np.vstack([vectors, total.seeds]))
        products, a = products[: len(seeds)], total.vector(products[len(seeds) :])
        # An error in `a` counts once for each element of a vector.
        products = self.probe.denoised(products - total.times(a, vectors), 8 * products)
        return gradients[0, self.elements], products[:, self.elements], a

    def _definite(self, entries: np.ndarray, a: np.ndarray) -> np.ndarray:
        """Both together. A constant can pass between a full row and its element of `a`, and the
        one that leaves the largest Schur complement keeps the sparse part positive definite."""
        rows, columns, full, ones = *self.pattern[:2], self.pattern.full, self._ones
        if not (full.any() and np.isfinite(entries).all()):
            return np.append(entries, a)
        matrix = self.pattern.matrix(entries)[~full]
        ridge = self.probe.curvature.eps**0.5 * np.abs(entries[: len(a)][~full]) + 1e-300
        inner = sparse.csc_matrix(matrix[:, ~full] + sparse.diags_array(ridge))
        weights, passed = splu(inner).solve(ones[~full]), np.zeros_like(a)
        passed[full] = weights @ matrix[:, full] / (weights @ ones[~full])
        entries = entries - passed[rows] * ones[columns] - passed[columns] * ones[rows]
        return np.append(entries, a + passed)

    def expand(self, h: np.ndarray, y: np.ndarray) -> tuple[Quadratic, np.ndarray]:
        """Its expansion to second order around one point, and its gradient there."""
        gradient, products, a = self._measure(h, y, self.pattern.seeds)
        steps = self.probe.steps[self.elements[self.pattern.seeded]]
        entries = products.ravel()[self.pattern.reads] / steps
        linear = gradient + self.pattern.times(entries, y[self.elements])
        if self.total is not None:
            linear += self.total.times(a, y)[self.elements]
            entries = self._definite(entries, a[self.elements])
        return Quadratic(entries, linear), gradient

    def concave(self, quadratic: Quadratic, y: np.ndarray) -> Quadratic:
        """A dense one without its negative eigenvalues, and with the same gradient at `y`.

        A multiplier could make those outweigh the prior, as where a noise scale has a model too.
        """
        size, entries = len(self.elements), quadratic.entries
        if self.total or len(entries) < size * (size + 1) / 2 or not np.isfinite(entries).all():
            return quadratic
        roots = np.sqrt(np.abs(entries[:size])) + 1e-150
        units = np.outer(roots, roots)
        values, vectors = np.linalg.eigh(self.pattern.matrix(entries).toarray() / units)
        change = ((vectors * np.maximum(-values, 0)) @ vectors.T * units)[self.rows, self.columns]
        return Quadratic(
            entries + change, quadratic.linear + self.pattern.times(change, y[self.elements])
        )

    def at(self, h: np.ndarray, y: np.ndarray) -> Quadratic:
        """The expansion alone."""
        return self.expand(h, y)[0]


def conditional_mode(terms: list[Term], h: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Newton's method from a nearby `y`, with the sparse part of the terms' curvature."""
    size, length, step, best = len(y), 1.0, np.zeros_like(y), np.inf
    for _ in range(_NEWTON_STEPS):
        gradient, lower = np.zeros(size), sparse.csc_array((size, size))
        for term in terms:
            (entries, _), own = term.expand(h, y + length * step)
            rows, columns = (term.elements[x] for x in term.pattern[:2])
            gradient[term.elements] += own
            lower += sparse.csc_array((entries[: len(rows)], (rows, columns)), (size, size))
        diagonal = np.abs(lower.diagonal()) * (1 + 1e-9) + 1e-9 / terms[0].probe.steps ** 2
        steepness = gradient**2 @ (1 / diagonal)
        if not (steepness < best and np.isfinite(lower.data).all()):
            length /= 3
            continue
        lower = sparse.tril(lower, -1)
        matrix = sparse.csc_matrix(lower + lower.T + sparse.diags_array(diagonal))
        y, length, best = y + length * step, 1.0, steepness
        if gradient @ (step := splu(matrix).solve(gradient)) < 0.01:
            break
    return y
