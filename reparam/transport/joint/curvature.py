"""Gradients and Hessian-vector products of chosen terms of a log density."""

import jax
import jax.numpy as jnp
import numpy as np

from reparam.devices import Threads
from reparam.programs import Effort, Program, Replay, iterate
from reparam.pytree import Array
from reparam.target import Target

_CALL_NUMBERS, _CALL_ROWS = 20_000, (4, 32)


class Curvature:
    """One program for all of a target's `terms`, which begins to compile at once.

    `products` counts how many it has made.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.terms, self.products = target, list[str](), 0
        limits = jnp.finfo(jnp.result_type(float))
        self.eps, self.tiny = float(limits.eps), float(limits.tiny)
        self._rows = int(np.clip(_CALL_NUMBERS // target.layout.dim, *_CALL_ROWS))

        def total(u: Array, weights: Array) -> Array:
            terms = target.terms(u)
            self.terms = list(terms)
            return jnp.stack(list(terms.values())) @ weights[: len(terms)]

        def both(u: Array, vector: Array, weights: Array) -> Array:
            return jnp.stack(jax.jvp(lambda u: jax.grad(total)(u, weights), (u,), (vector,)))

        def batch(count: Array, points: Array, vectors: Array, weights: Array) -> Array:
            def row(i: Array, _: None) -> tuple[None, Array]:
                return None, one(points[i], vectors[i], weights)

            return iterate(row, None, count, jnp.zeros((self._rows, 2, len(zeros[0]))))[1]

        zeros, weights = np.zeros((self._rows, target.layout.dim)), self._weights([])
        one = Replay(both, zeros[0], zeros[0], weights)
        self._program = Threads(Program(batch, 0, zeros, zeros, weights, effort=Effort.LESS))

    def _weights(self, terms: list[str]) -> np.ndarray:
        weights = np.zeros(len(self.target.sites) + 1)
        weights[[self.terms.index(term) for term in terms]] = 1
        return weights

    def __call__(
        self, terms: list[str], points: np.ndarray, vectors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """In rows: the gradient of the `terms`' sum at the `points`, and minus its Hessian there
        times the `vectors`. The two broadcast."""
        points, vectors = np.broadcast_arrays(*np.atleast_2d(points, vectors))
        self.products += len(points)
        weights, shape = self._weights(terms), (self._rows, points.shape[1])
        parts = np.array_split(np.arange(len(points)), max(-(-len(points) // self._rows), 1))
        calls = [
            (len(rows), np.resize(points[rows], shape), np.resize(vectors[rows], shape), weights)
            for rows in parts
        ]
        results = [result[: len(rows)] for rows, result in zip(parts, self._program(calls))]
        gradients, products = np.concatenate(results, dtype=float).swapaxes(0, 1)
        return gradients, -products
