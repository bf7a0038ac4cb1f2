"""Each family's mass on both sides of a point, and the way back.

A CDF near 1 has lost its digits, so the upper tail has formulas of its own.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.scipy import special

from reparam.pytree import Array
from reparam.transforms.base import as_float
from reparam.transforms.probit import magnitude


class Tails(NamedTuple):
    """Each function takes a distribution of the family first."""

    # From x, the masses below and above it.
    masses: Callable[[Any, Array], tuple[Array, Array]]
    # From the smaller mass, and whether it is above, x. None if it must be solved for.
    value: Callable[[Any, Array, Array], Array] | None = None


def _symmetric(beyond: Callable, distance: Callable | None = None) -> Tails:
    """From the standard law's mass `beyond` a distance from its centre, and the inverse."""

    def masses(d: Any, x: Array) -> tuple[Array, Array]:
        z = (x - d.loc) / d.scale
        near = beyond(d, magnitude(z))
        return jnp.where(z > 0, 1 - near, near), jnp.where(z > 0, near, 1 - near)

    def value(d: Any, mass: Array, upper: Array) -> Array:
        return d.loc + d.scale * jnp.where(upper, 1, -1) * distance(mass)  # type: ignore[misc]

    return Tails(masses, value if distance else None)


def _by_hazard(hazard: Callable, value: Callable, *, mirrored: bool = False) -> Tails:
    """A family whose mass above x, or if `mirrored` below it, is exp(-hazard)."""

    def masses(d: Any, x: Array) -> tuple[Array, Array]:
        pair = -jnp.expm1(-hazard(d, x)), jnp.exp(-hazard(d, x))
        return (pair[1], pair[0]) if mirrored else pair

    def inverse(d: Any, mass: Array, upper: Array) -> Array:
        return value(d, -jnp.where(upper ^ mirrored, jnp.log(mass), jnp.log1p(-mass)))

    return Tails(masses, inverse)


@jax.custom_jvp
def _betainc(a: Array, b: Array, x: Array) -> Array:
    return special.betainc(a, b, x)


def _betainc_slopes(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # JAX has no derivative in the parameters, so those are central differences.
    a, b, x = primals
    step = jnp.finfo(x.dtype).eps ** (1 / 3)
    up, down, across = 1 + step, 1 - step, 2 * step
    slopes = (
        lambda: (_betainc(a * up, b, x) - _betainc(a * down, b, x)) / (across * a),
        lambda: (_betainc(a, b * up, x) - _betainc(a, b * down, x)) / (across * b),
        lambda: jnp.exp((a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) - special.betaln(a, b)),
    )
    terms = (slope() * t for slope, t in zip(slopes, tangents) if not isinstance(t, SymbolicZero))
    return _betainc(a, b, x), sum(terms, jnp.zeros(jnp.broadcast_shapes(*map(jnp.shape, primals))))


_betainc.defjvp(_betainc_slopes, symbolic_zeros=True)


def _beta(d: Any, x: Array) -> tuple[Array, Array]:
    a, b = as_float(d.concentration1), as_float(d.concentration0)
    upper = x > a / (a + b)
    near = _betainc(jnp.where(upper, b, a), jnp.where(upper, a, b), jnp.where(upper, 1 - x, x))
    return jnp.where(upper, 1 - near, near), jnp.where(upper, near, 1 - near)


def _student(d: Any, z: Array) -> Array:
    df = as_float(d.df)
    # The incomplete beta function loses its digits, and its slope, at the centre.
    central = z < jnp.finfo(z.dtype).eps ** (1 / 6)
    peak = jnp.exp(-special.betaln(df / 2, 0.5)) / jnp.sqrt(df)
    series = 0.5 - peak * z * (1 - (df + 1) * z**2 / (6 * df))
    far = _betainc(df / 2, as_float(0.5), df / (df + jnp.where(central, 1.0, z) ** 2)) / 2
    return jnp.where(central, series, far)


def _gamma(a: Array, z: Array) -> tuple[Array, Array]:
    return special.gammainc(as_float(a), z), special.gammaincc(as_float(a), z)


def _half_normal(d: Any, x: Array) -> tuple[Array, Array]:
    z = x / (d.scale * math.sqrt(2))
    return special.erf(z), special.erfc(z)


def _half_normal_value(d: Any, mass: Array, upper: Array) -> Array:
    return d.scale * jnp.where(upper, -special.ndtri(mass / 2), math.sqrt(2) * special.erfinv(mass))


def _half_cauchy_value(d: Any, mass: Array, upper: Array) -> Array:
    ratio = jnp.tan(math.pi / 2 * mass)
    return d.scale * jnp.where(upper, 1 / ratio, ratio)


def _uniform_value(d: Any, mass: Array, upper: Array) -> Array:
    gap = (d.high - d.low) * mass
    return jnp.where(upper, d.high - gap, d.low + gap)


CAUCHY = _symmetric(lambda _, z: jnp.arctan2(1, z) / math.pi, lambda p: 1 / jnp.tan(math.pi * p))
LAPLACE = _symmetric(lambda _, z: jnp.exp(-z) / 2, lambda p: -jnp.log(2 * p))
LOGISTIC = _symmetric(lambda _, z: jax.nn.sigmoid(-z), lambda p: jnp.log((1 - p) / p))
STUDENT = _symmetric(_student)
EXPONENTIAL = _by_hazard(lambda d, x: d.rate * x, lambda d, h: h / d.rate)
GUMBEL = _by_hazard(
    lambda d, x: jnp.exp((d.loc - x) / d.scale),
    lambda d, h: d.loc - d.scale * jnp.log(h),
    mirrored=True,
)
PARETO = _by_hazard(
    lambda d, x: d.alpha * jnp.log(x / d.scale), lambda d, h: d.scale * jnp.exp(h / d.alpha)
)
WEIBULL = _by_hazard(
    lambda d, x: (x / d.scale) ** d.concentration, lambda d, h: d.scale * h ** (1 / d.concentration)
)
BETA = Tails(_beta)
GAMMA = Tails(lambda d, x: _gamma(d.concentration, d.rate * x))
INVERSE_GAMMA = Tails(lambda d, x: _gamma(d.concentration, d.rate / x)[::-1])
HALF_CAUCHY = Tails(
    lambda d, x: (jnp.arctan2(x, d.scale) * 2 / math.pi, jnp.arctan2(d.scale, x) * 2 / math.pi),
    _half_cauchy_value,
)
HALF_NORMAL = Tails(_half_normal, _half_normal_value)
UNIFORM = Tails(
    lambda d, x: ((x - d.low) / (d.high - d.low), (d.high - x) / (d.high - d.low)), _uniform_value
)
