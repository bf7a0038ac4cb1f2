"""The coefficients of a stationary autoregression, and their partial autocorrelations."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints, transforms
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, static
from reparam.transforms import supports
from reparam.transforms.base import Site, Transform, as_float

_MOST_TRIES = 10_000
# Unrolled any further, XLA recomputes each step for both of its uses, at a cost that doubles.
_UNROLLED = 8


def _shifted(x: Array, by: int) -> Array:
    """Moved one place along the last axis, with a zero in the gap."""
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(by, -by, 0)])


def _coefficients(correlations: Array) -> Array:
    """The Durbin-Levinson recursion."""
    order = correlations.shape[-1]
    if order <= _UNROLLED:
        x = correlations[..., :1]
        for lag in range(1, order):
            last = correlations[..., lag : lag + 1]
            x = jnp.concatenate([x - last * x[..., ::-1], last], -1)
        return x

    # The polynomial 1 - x[0] z - ..., and its mirror image, keep their length in a loop.
    def add_lag(pair: tuple[Array, Array], r: Array) -> tuple[tuple[Array, Array], None]:
        own, mirror = pair[0], _shifted(pair[1], 1)
        return (own - r * mirror, mirror - r * own), None

    one = jnp.zeros((*correlations.shape[:-1], order + 1), correlations.dtype).at[..., 0].set(1)
    (own, _), _ = jax.lax.scan(add_lag, (one, one), jnp.moveaxis(correlations, -1, 0)[..., None])
    return -own[..., 1:]


def _correlations(coefficients: Array) -> Array:
    """The same recursion, run backwards."""
    order = coefficients.shape[-1]
    own = jnp.concatenate([jnp.ones_like(coefficients[..., :1]), -coefficients], -1)

    def drop_lag(pair: tuple[Array, Array], lag: Array) -> tuple[tuple[Array, Array], Array]:
        own, mirror = pair
        r = -mirror[..., :1]
        weight = (jnp.arange(order + 1) < lag) / ((1 - r) * (1 + r))
        return (weight * (own + r * mirror), weight * _shifted(mirror + r * own, -1)), r[..., 0]

    lags = jnp.arange(1, order + 1)
    return jnp.moveaxis(jax.lax.scan(drop_lag, (own, own[..., ::-1]), lags, reverse=True)[1], 0, -1)


def _log_det(correlations: Array) -> Array:
    """log|det| of the coefficients by the correlations, as in Jones (1987)."""
    even, later = correlations[..., 1::2], correlations[..., 2:]
    powers = np.arange(2, correlations.shape[-1]) // 2
    return jnp.log(1 - even).sum(-1) + (powers * jnp.log((1 - later) * (1 + later))).sum(-1)


class Stationary(constraints.ParameterFreeConstraint):
    """Coefficients that put every root of 1 - x[0] z - x[1] z^2 - ... outside the unit circle."""

    event_dim = 1

    def __call__(self, x: Array) -> Array:
        return (jnp.abs(_correlations(as_float(x))) < 1).all(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)


class PartialAutocorrelation(Transform, tag="PartialAutocorrelation"):
    """Autoregressive coefficients, by rising lag, as their partial autocorrelations in (-1, 1).

    Only stationary coefficients have these, so a prior on all real vectors is truncated to them.

    Args:
        name: That of the new site.
        truncate: Says that this is intended, which silences the warning.

    Raises:
        ReparamError: If the site is neither real nor stationary, or this is not first in its stack.

    Example:
        >>> print(reparam.PartialAutocorrelation()(jnp.array([0.25, 0.5])).round(2))
        [0.5 0.5]
    """

    truncate: bool = static(default=False, kw_only=True)
    suffix = "pacf"
    domain = Stationary()
    codomain = constraints.independent(constraints.interval(-1.0, 1.0), 1)
    takes_site_support = True

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        y = _correlations(x)
        return y, -_log_det(y)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return _coefficients(y), _log_det(y)

    def specialize(self, site: Site) -> Transform:
        if supports.same(site.support, self.domain):
            return self
        if site.earlier or not supports.is_real(site.support):
            raise ReparamError(
                "PartialAutocorrelation needs real or stationary coefficients, and comes first "
                f"in a stack, but found {supports.describe(site.support)}. To put a prior on the "
                "correlations, use reparam.pushforward(prior, PartialAutocorrelation().inv)."
            )
        if not self.truncate:
            warnings.warn(
                "PartialAutocorrelation truncates this prior to stationary coefficients, so the "
                "posterior is the plain model's given stationarity. Pass truncate=True if that "
                "is what you mean.",
                stacklevel=2,
            )
        return self


@biject_to.register(Stationary)
def _onto_stationary(_: Constraint) -> transforms.Transform:
    pacf = PartialAutocorrelation()
    return transforms.ComposeTransform([biject_to(pacf.codomain), pacf.inv])


def draw_stationary(draw: Callable[[Array], Array], key: Array) -> Array:
    """`draw`, repeated for each series until it is stationary. NaN where that is too rare."""

    def redraw(state: tuple[int, Array]) -> tuple[int, Array]:
        tries, x = state
        new = draw(jax.random.fold_in(key, tries))
        return tries + 1, jnp.where(jnp.isnan(x) & Stationary()(new)[..., None], new, x)

    like = jax.eval_shape(draw, key)
    nothing = jnp.full(like.shape, jnp.nan, like.dtype)
    return jax.lax.while_loop(
        lambda state: jnp.isnan(state[1]).any() & (state[0] < _MOST_TRIES), redraw, (0, nothing)
    )[1]
