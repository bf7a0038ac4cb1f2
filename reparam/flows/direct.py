"""Trainable layers with no conditioner."""

import math

import jax.numpy as jnp

from reparam.flows.layer import Layer, per_vector
from reparam.pytree import Array
from reparam.triangular import solve_lower


class ElementwiseAffine(Layer, tag="ElementwiseAffine"):
    """y = (x - loc) / scale, with a trainable location and scale for each element."""

    loc: Array
    log_scale: Array

    def __init__(self, dim: int) -> None:
        self._start(dim)
        self._set(loc=jnp.zeros(dim), log_scale=jnp.zeros(dim))

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return (x - self.loc) * jnp.exp(-self.log_scale), per_vector(x, -self.log_scale.sum())

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self.loc + y * jnp.exp(self.log_scale), per_vector(y, self.log_scale.sum())


class TriangularLinear(Layer, tag="TriangularLinear"):
    """x = L y, with L lower triangular and positive on its diagonal."""

    log_diagonal: Array
    lower: Array

    def __init__(self, dim: int) -> None:
        self._start(dim)
        self._set(log_diagonal=jnp.zeros(dim), lower=jnp.zeros((dim, dim)))

    def _unit(self) -> Array:
        # The division keeps a step of the same size on every weight from growing with dim.
        return jnp.tril(self.lower, -1) / self.dim**0.5 + jnp.eye(self.dim, dtype=self.lower.dtype)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        y = solve_lower(self._unit(), x * jnp.exp(-self.log_diagonal))
        return y, per_vector(x, -self.log_diagonal.sum())

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x = (y @ self._unit().T) * jnp.exp(self.log_diagonal)
        return x, per_vector(y, self.log_diagonal.sum())


class HeavyTails(Layer, tag="HeavyTails"):
    """x = sinh(weight * asinh(y) + skew). Tails grow as y^weight, so above 1 they are heavier."""

    log_weight: Array
    skew: Array

    def __init__(self, dim: int) -> None:
        self._start(dim)
        self._set(log_weight=jnp.zeros(dim), skew=jnp.zeros(dim))

    @staticmethod
    def _run(x: Array, log_slope: Array, shift: Array) -> tuple[Array, Array]:
        angle = jnp.exp(log_slope) * jnp.arcsinh(x) + shift
        # Far out, the density must come to zero, and not to infinity minus infinity.
        most = math.log(jnp.finfo(angle.dtype).max) - 1
        angle = jnp.clip(angle, -most, most)
        # Two exponentials give both sinh and cosh, in under half the time of those functions.
        up, down = jnp.exp(angle) / 2, jnp.exp(-angle) / 2
        series = angle * (1 + angle**2 / 6 * (1 + angle**2 / 20 * (1 + angle**2 / 42)))
        y = jnp.where(jnp.abs(angle) < 0.04, series, up - down)
        return y, (log_slope + jnp.log((up + down) / jnp.hypot(1.0, x))).sum(-1)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._run(x, -self.log_weight, -self.skew * jnp.exp(-self.log_weight))

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._run(y, self.log_weight, self.skew)
