"""Maps by a matrix, and maps of matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from reparam.devices import full_precision
from reparam.errors import ReparamError
from reparam.pytree import Array, Shape, is_traced
from reparam.transforms.base import Transform, VectorTransform
from reparam.triangular import log_det_triangular, solve_columns


def balanced(matrix: np.ndarray) -> np.ndarray:
    """With rows and columns scaled, so that different units do not pass for a deficient rank."""
    for axis in (-1, -2):
        matrix = matrix / np.maximum(np.abs(matrix).max(axis, keepdims=True), 1e-300)
    return matrix


def _require_invertible(matrix: np.ndarray, eps: float) -> None:
    if not np.isfinite(matrix).all() or np.any(np.linalg.cond(balanced(matrix), 1) * eps > 1):
        raise ReparamError(
            "Linear's matrix is singular or not finite, so the map is not one-to-one. If it "
            "comes from a design matrix, remove the collinear columns."
        )


class Linear(VectorTransform, tag="Linear"):
    """y = matrix @ x. With the R of a design's QR decomposition, it decorrelates coefficients.

    Args:
        matrix: Square and invertible. Leading axes make a batch, and it may depend on latents.
        name: That of the new site.

    Raises:
        ReparamError: If the matrix is not square, is singular, or does not fit the site's last
            axis.

    Example:
        >>> print(reparam.Linear([[1.0, 1.0], [0.0, 2.0]])(jnp.array([3.0, 4.0])))
        [7. 8.]
    """

    matrix: Array
    inverse: Array
    log_det: Array
    suffix = "linear"

    def __init__(self, matrix: Any, *, name: str | None = None) -> None:
        shape = np.shape(matrix)
        if len(shape) < 2 or shape[-1] != shape[-2]:
            raise ReparamError(f"Linear was given the shape {shape}. Pass a square matrix.")
        xp: Any = jnp if is_traced(matrix) else np
        if xp is np:
            eps = np.finfo(np.result_type(np.asarray(matrix), np.float32)).eps
            _require_invertible(matrix := np.asarray(matrix, float), float(eps))
        inverse, log_det = xp.linalg.inv(matrix), xp.linalg.slogdet(matrix)[1]
        self._set(matrix=matrix, inverse=inverse, log_det=log_det, name=name)

    @full_precision()
    def _times(self, matrix: Array, x: Array, log_det: Array) -> tuple[Array, Array]:
        y = jnp.matvec(jnp.asarray(matrix, x.dtype), x)
        return y, jnp.broadcast_to(jnp.asarray(log_det, x.dtype), y.shape[:-1])

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._times(self.matrix, x, self.log_det)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._times(self.inverse, y, -self.log_det)

    def forward_shape(self, shape: Shape) -> Shape:
        own = np.shape(self.matrix)[:-1]
        if shape[-1] != own[-1]:
            raise ReparamError(
                f"Linear's matrix takes vectors of {own[-1]} elements, but the value has shape "
                f"{shape}. Give it one column for each element."
            )
        return np.broadcast_shapes(shape, own)


class PrecisionToCovariance(Transform, tag="PrecisionToCovariance"):
    """The inverse of a positive definite matrix, so it also takes a covariance to a precision.

    Args:
        name: That of the new site.

    Raises:
        ReparamError: If it is applied to a site that is no positive definite matrix.

    Example:
        >>> print(reparam.PrecisionToCovariance()(4 * jnp.eye(2)).diagonal())
        [0.25 0.25]
    """

    suffix = "covariance"
    domain = codomain = constraints.positive_definite

    @full_precision()
    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        size, factor = x.shape[-1], jnp.linalg.cholesky(x)
        root = solve_columns(factor, jnp.eye(size, dtype=x.dtype))
        y = root.mT @ root
        return (y + y.mT) / 2, -2 * (size + 1) * log_det_triangular(factor)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self.forward_and_log_det(y)
