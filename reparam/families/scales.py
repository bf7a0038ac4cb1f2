"""The ways in which a family's scale acts on its standard value."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution

from reparam.devices import full_precision
from reparam.pytree import Array, Record, Shape
from reparam.triangular import log_det_triangular, solve_columns, solve_lower


class Scale(Record, ABC):
    """A linear map of `event_dim` axes, whose parameters have `parameter_dim` axes of their own."""

    event_dim: ClassVar[int]
    parameter_dim: ClassVar[int]

    @abstractmethod
    def times(self, y: Array) -> Array:
        """The map."""

    @abstractmethod
    def solve(self, x: Array) -> Array:
        """Its inverse."""

    @abstractmethod
    def log_det(self, shape: Shape) -> Array:
        """log|det| for each event of a value of this shape."""

    def pooled(self, ndim: int) -> Scale:
        """This scale, averaged over the axes that a value of `ndim` axes does not have."""
        own = ndim - self.event_dim + self.parameter_dim
        return jax.tree.map(lambda parameter: pool(parameter, own), self)


class Diagonal(Scale):
    """One factor for each element."""

    factor: Array
    event_dim, parameter_dim = 0, 0

    def times(self, y: Array) -> Array:
        return self.factor * y

    def solve(self, x: Array) -> Array:
        return x / self.factor

    def log_det(self, shape: Shape) -> Array:
        return jnp.log(jnp.abs(self.factor))


class Triangular(Scale):
    """A Cholesky factor."""

    factor: Array
    event_dim, parameter_dim = 1, 2

    @full_precision()
    def times(self, y: Array) -> Array:
        return jnp.einsum("...ij,...j->...i", self.factor, y)

    def solve(self, x: Array) -> Array:
        return solve_lower(self.factor, x)

    def log_det(self, shape: Shape) -> Array:
        return log_det_triangular(self.factor)


class Increments(Scale):
    """One factor on every step of a random walk."""

    factor: Array
    event_dim, parameter_dim = 1, 0

    def times(self, y: Array) -> Array:
        return jnp.cumsum(y, -1) * jnp.expand_dims(self.factor, -1)

    def solve(self, x: Array) -> Array:
        return jnp.diff(x, prepend=0.0) / jnp.expand_dims(self.factor, -1)

    def log_det(self, shape: Shape) -> Array:
        return jnp.log(self.factor) * shape[-1]


class Kronecker(Scale):
    """Cholesky factors for the rows and for the columns of a matrix."""

    rows: Array
    columns: Array
    event_dim, parameter_dim = 2, 2

    @full_precision()
    def times(self, y: Array) -> Array:
        return self.rows @ y @ self.columns.mT

    def solve(self, x: Array) -> Array:
        return solve_columns(self.columns, solve_columns(self.rows, x).mT).mT

    def log_det(self, shape: Shape) -> Array:
        rows, columns = log_det_triangular(self.rows), log_det_triangular(self.columns)
        return shape[-1] * rows + shape[-2] * columns


class LocationScale(NamedTuple):
    """A value, or its logarithm if `log`, as `loc + scale.times(standard value)`.

    `standard` is that value's law, or None if the location and scale are only approximate.
    """

    loc: Array
    scale: Scale
    standard: Distribution | None = None
    log: bool = False


def pool(parameter: Array, ndim: int) -> Array:
    """`parameter`, averaged over all but its last `ndim` axes."""
    extra = jnp.ndim(parameter) - ndim
    return jnp.mean(parameter, tuple(range(extra))) if extra > 0 else parameter
