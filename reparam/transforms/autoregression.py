"""The coefficients of a stationary autoregression, and their partial autocorrelations."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
from numpyro.distributions import biject_to, constraints, transforms
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, Shape, static
from reparam.transforms import supports
from reparam.transforms.base import Site, Transform, as_float

# The recursion is unrolled, so compilation grows with the order.
_MOST_LAGS = 400
_MOST_TRIES = 10_000


def _correlations(coefficients: Array) -> Array:
    """The Durbin-Levinson recursion, run backwards."""
    found = []
    for _ in range(coefficients.shape[-1]):
        rest, last = coefficients[..., :-1], coefficients[..., -1:]
        coefficients = (rest + last * rest[..., ::-1]) / ((1 - last) * (1 + last))
        found.append(last)
    return jnp.concatenate(found[::-1], -1)


def _log_det(correlations: Array) -> Array:
    """log|det| of the coefficients by the correlations, as in Jones (1987)."""
    total = jnp.zeros(correlations.shape[:-1], correlations.dtype)
    for lag in range(2, correlations.shape[-1] + 1):
        r = correlations[..., lag - 1]
        total = total + jnp.log(1 - r) if lag % 2 == 0 else total
        total = total + (lag - 1) // 2 * jnp.log((1 - r) * (1 + r)) if lag > 2 else total
    return total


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
        truncate: Says that this is intended, which silences the warning.
        name: That of the new site.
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
        x = y[..., :1]
        for lag in range(1, y.shape[-1]):
            last = y[..., lag : lag + 1]
            x = jnp.concatenate([x - last * x[..., ::-1], last], -1)
        return x, _log_det(y)

    def forward_shape(self, shape: Shape) -> Shape:
        if shape[-1] > _MOST_LAGS:
            raise ReparamError(
                f"PartialAutocorrelation is limited to {_MOST_LAGS} lags, and the last axis has "
                f"{shape[-1]:,}. Put separate series on the axes before it."
            )
        return shape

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
