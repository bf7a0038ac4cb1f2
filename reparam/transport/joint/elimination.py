"""The Cholesky factor of a sparse precision matrix, with its gradient.

The first columns are eliminated entry by entry, and LAPACK factors the dense corner that is left.
Some vectors ride along as extra rows, and so come out multiplied by the factor's inverse.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

from reparam.pytree import Array, Record, static
from reparam.transport.joint.substitution import (
    UnitTriangular,
    add_at,
    element,
    gather,
    lowered,
    substitute,
)
from reparam.triangular import log_det_triangular

# In rounding errors. It keeps a nearly singular matrix positive definite.
_RIDGE = 8


@jax.custom_jvp
def _cholesky(lower: Array) -> Array:
    """A matrix that has no factor gets that of its diagonal, so the map stays a bijection."""
    factor = jax.lax.linalg.cholesky(lower, symmetrize_input=False)
    diagonal = jnp.sqrt(jnp.abs(lower)) * jnp.eye(len(lower))
    return jnp.where(jnp.isnan(factor[-1, -1]), diagonal, factor)


@_cholesky.defjvp
def _cholesky_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    factor, (change,) = _cholesky(*primals), tangents
    halved = jnp.tri(len(factor)) - jnp.eye(len(factor)) / 2
    change = solve_triangular(factor, change * halved + (change * halved).T, lower=True)
    change = jax.lax.linalg.triangular_solve(factor, change, lower=True, transpose_a=True)
    return factor, factor @ (change * halved)


class Cholesky(NamedTuple):
    """`L`. Its sparse columns are a unit triangular matrix times `roots`, and `corner` is dense."""

    transposed: UnitTriangular
    entries: Array
    roots: Array
    corner: Array

    @property
    def log_det(self) -> Array:
        """log|det L|."""
        return jnp.log(self.roots).sum() + log_det_triangular(self.corner)

    def solve_transposed(self, y: Array) -> Array:
        """The `x` for which `L.T @ x` is `y`."""
        head, tail = jnp.split(y, [len(self.roots)])
        tail = solve_triangular(self.corner, tail, lower=True, trans=1) if len(tail) else tail
        return self.transposed.solve(self.entries, jnp.concatenate([head / self.roots, tail]))

    def times_transposed(self, x: Array) -> Array:
        """`L.T @ x`."""
        head, tail = jnp.split(self.transposed.times(self.entries, x), [len(self.roots)])
        return jnp.concatenate([head * self.roots, tail @ self.corner])


class Elimination(Record, tag="Elimination"):
    """How to factor one pattern. It works on a vector that holds, in this order: the `sparse`
    pivots, the entries below them, their `extra` rows, and the `dense` corner with its own.

    Any update may be left out. The factor is then that of a nearby matrix.
    """

    sparse: int = static()
    dense: int = static()
    extra: int = static()
    transposed: UnitTriangular
    # The column of each entry below a sparse pivot, those of the extra rows included.
    columns: Array
    # Rows of i, j, k, p for `v[i] -= v[j] * v[k] / v[p]`, and the gradient's own for `substitute`.
    updates: Array
    reversal: Array

    def split(self, vector: Array) -> tuple[Array, Array, Array]:
        """The pivots, all that is below them, and the corner."""
        pivots, below, corner = jnp.split(vector, [self.sparse, self.sparse + len(self.columns)])
        return pivots, below, corner.reshape(self.dense + self.extra, self.dense)

    def join(self, pivots: Array, below: Array, corner: Array, diagonal: float) -> Array:
        """The vector again, with its diagonal times a number."""
        corner = corner * (1 + (diagonal - 1) * jnp.eye(*corner.shape))
        return jnp.concatenate([diagonal * pivots, below, corner.ravel()])

    def factor(self, vector: Array) -> tuple[Cholesky, Array]:
        """`L`, and its inverse times each extra row."""
        vector = self.join(*self.split(vector), 1 + _RIDGE * float(jnp.finfo(vector.dtype).eps))
        pivots, below, corner = _eliminate(self, vector) if self.sparse else self.split(vector)
        entries, rows = jnp.split(below, [len(self.transposed.rows)])
        roots = jnp.sqrt(jnp.abs(pivots))
        corner, ends = jnp.split(corner, [self.dense])
        if self.dense:
            corner = _cholesky(corner)
            ends = solve_triangular(corner, ends.T, lower=True).T
        solved = jnp.hstack([rows.reshape(self.extra, self.sparse) * roots, ends])
        return Cholesky(self.transposed, entries, roots, corner), solved


@sequential_vmap
def _update_all(vector: Array, updates: Array) -> Array:
    def update(v: Array, at: Array) -> tuple[Array, None]:
        return lowered(v, at[0], element(v, at[1]) * element(v, at[2]) / element(v, at[3])), None

    return jax.lax.scan(update, vector, updates)[0]


@jax.custom_vjp
def _eliminate(plan: Elimination, vector: Array) -> tuple[Array, Array, Array]:
    """As `split`, with each sparse column divided by its pivot."""
    vector = _update_all(vector, plan.updates) if len(plan.updates) else vector
    pivots, below, corner = plan.split(vector)
    return pivots, below / gather(pivots, plan.columns), corner


def _eliminate_forward(plan: Elimination, vector: Array) -> tuple[tuple, tuple]:
    parts = _eliminate(plan, vector)
    return parts, (plan, *parts[:2])


def _eliminate_backward(saved: tuple, gradients: tuple) -> tuple:
    """Takahashi's recurrences, which need only the factor. They count the diagonal twice."""
    (plan, pivots, below), (of_pivots, of_below, of_corner) = saved, gradients
    of_below = of_below / gather(pivots, plan.columns)
    of_pivots = add_at(of_pivots, plan.columns, -of_below * below / 2)
    total = substitute(plan.join(of_pivots, of_below, of_corner, 2.0), below, plan.reversal)
    return None, plan.join(*plan.split(total), 0.5)


_eliminate.defvjp(_eliminate_forward, _eliminate_backward)
