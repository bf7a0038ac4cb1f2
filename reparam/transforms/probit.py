"""The probit, exact in the tails."""

import math

import jax.numpy as jnp
from jax.lax import erfc
from jax.scipy.special import ndtri
from numpyro.distributions.constraints import Constraint

from reparam.pytree import Array
from reparam.transforms import roots, supports
from reparam.transforms.base import Transform
from reparam.transforms.scalar import Logit

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def log_normal(y: Array) -> Array:
    """The log density of a standard normal."""
    return -(y**2) / 2 - _LOG_ROOT_TWO_PI


def magnitude(y: Array) -> Array:
    """|y|, with the slope of the left side at zero, to match a choice by `y > 0`."""
    return jnp.where(y > 0, y, -y)


def nearer_tail(y: Array) -> Array:
    """The standard normal mass beyond `y`, on its own side. The larger mass has fewer digits."""
    return erfc(magnitude(y) / math.sqrt(2)) / 2


def score_of(below: Array, above: Array) -> Array:
    """The normal score with these masses on each side, from the smaller."""
    upper = above < below
    return jnp.where(upper, -1, 1) * ndtri(jnp.where(upper, above, below))


def normal_reach(dtype: jnp.dtype) -> float:
    """The largest score whose `nearer_tail` floats can hold."""
    return math.sqrt(-2 * math.log(jnp.finfo(dtype).tiny)) - 0.7


class Probit(Logit, tag="Probit"):
    """y is the normal score of (x - low) / (high - low).

    Args:
        low: The lower bound. By default, the site's.
        high: The upper bound, likewise.
        name: That of the new site.

    Raises:
        ReparamError: If the site lacks two bounds, or reaches past the given ones.

    Example:
        >>> print(f"{reparam.Probit()(0.975):.2f}")
        1.96
    """

    suffix = "probit"

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        low, high = self._ends
        y = score_of((x - low) / (high - low), (high - x) / (high - low))
        return y, -log_normal(y) - jnp.log(high - low)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        low, high = self._ends
        gap = (high - low) * nearer_tail(y)
        x = supports.keep_inside(jnp.where(y > 0, high - gap, low + gap), low, high)
        return x, log_normal(y) + jnp.log(high - low)

    def between_free(self, support: Constraint) -> list[Transform] | None:
        return [_LogitToProbit()] if supports.same(support, self.domain) else None


def _log_tails(y: Array) -> tuple[Array, Array]:
    """The logarithms of the nearer and the farther tail's mass."""
    a, reach = magnitude(y), normal_reach(y.dtype)
    near, far = nearer_tail(y), 1 / jnp.maximum(a, reach)
    # Where the mass underflows, its asymptotic series is exact to working precision.
    series = far * (1 - far**2 * (1 - 3 * far**2 * (1 - 5 * far**2)))
    log_near = jnp.log(jnp.where(a < reach, near, series)) + jnp.where(a < reach, 0, log_normal(a))
    return log_near, jnp.log1p(-near)


class _LogitToProbit(Transform):
    sign = 1

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        y = roots.solve(lambda y: self.inverse_and_log_det(y)[0], x, x / jnp.sqrt(2.5 + abs(x) / 2))
        return y, -self.inverse_and_log_det(y)[1]

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        near, far = _log_tails(y)
        return jnp.where(y > 0, far - near, near - far), log_normal(y) - near - far
