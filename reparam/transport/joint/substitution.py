"""Sparse unit triangular matrices, as lists of scalar updates.

JAX has no sparse solver that stays inside a compiled program on a CPU. XLA does turn a loop whose
body is this small into native code, at a nanosecond or two per update. A larger or a vectorized
body costs a hundred times as much.
"""

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from reparam.pytree import Array, Record


def element(vector: Array, i: Array) -> Array:
    """`vector[i]`, without the operations that allow for a negative index."""
    return jax.lax.dynamic_index_in_dim(vector, i, keepdims=False, allow_negative_indices=False)


def lowered(vector: Array, i: Array, amount: Array) -> Array:
    """`vector` with `amount` taken from element `i`."""
    new = element(vector, i) - amount
    return jax.lax.dynamic_update_index_in_dim(vector, new, i, 0, allow_negative_indices=False)


def gather(vector: Array, indices: Array) -> Array:
    """`vector[indices]`, for indices that are known to be in range."""
    return jnp.asarray(vector).at[indices].get(mode="clip", wrap_negative_indices=False)


def add_at(vector: Array, indices: Array, values: Array) -> Array:
    """`vector` with `values` added at `indices`, which may repeat."""
    return jnp.asarray(vector).at[indices].add(values, mode="clip", wrap_negative_indices=False)


def substitute(x: Array, weights: Array, indices: Array, *, reverse: bool = False) -> Array:
    """`x[i] -= x[j] * weights[k]` for each i, j and k in turn.

    `indices` is an array with these in its rows, or else three vectors.
    """

    @sequential_vmap
    def loop(x: Array, weights: Array, indices: Array) -> Array:
        def update(x: Array, at: Array) -> tuple[Array, None]:
            return lowered(x, at[0], element(x, at[1]) * element(weights, at[2])), None

        return jax.lax.scan(update, x, indices, reverse=reverse)[0]

    return loop(x, weights, indices) if len(weights) else x


class UnitTriangular(Record, tag="UnitTriangular"):
    """The places of the entries off the diagonal, in the order in which a solve uses them."""

    rows: Array
    columns: Array

    def times(self, entries: Array, x: Array) -> Array:
        """The matrix times `x`."""
        return add_at(x, self.rows, entries * gather(x, self.columns))

    def solve(self, entries: Array, b: Array) -> Array:
        """The inverse of the matrix times `b`."""
        return _solve(self, entries, b)


def _counter(matrix: UnitTriangular) -> Array:
    return jax.lax.iota("uint32", len(matrix.rows))


@jax.custom_vjp
def _solve(matrix: UnitTriangular, entries: Array, b: Array) -> Array:
    return substitute(b, entries, (matrix.rows, matrix.columns, _counter(matrix)))


def _solve_forward(matrix: UnitTriangular, entries: Array, b: Array) -> tuple[Array, tuple]:
    x = _solve(matrix, entries, b)
    return x, (matrix, entries, x)


def _solve_backward(saved: tuple, gradient: Array) -> tuple:
    matrix, entries, x = saved
    of_b = substitute(
        gradient, entries, (matrix.columns, matrix.rows, _counter(matrix)), reverse=True
    )
    return None, -gather(of_b, matrix.rows) * gather(x, matrix.columns), of_b


_solve.defvjp(_solve_forward, _solve_backward)
