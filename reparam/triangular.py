"""Lower triangular matrices."""

from functools import partial

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from reparam.pytree import Array


def log_det_triangular(factor: Array) -> Array:
    """log|det| of triangular matrices."""
    return jnp.log(jnp.abs(jnp.diagonal(factor, axis1=-2, axis2=-1))).sum(-1)


@partial(jnp.vectorize, signature="(n,n),(n,k)->(n,k)")
def solve_columns(factor: Array, columns: Array) -> Array:
    """`factor` inverse times a matrix, broadcasting both over leading axes."""
    return solve_triangular(factor, columns, lower=True)


def solve_lower(factor: Array, vector: Array) -> Array:
    """`factor` inverse times `vector`, broadcasting both over leading axes."""
    return solve_columns(factor, vector[..., None])[..., 0]
