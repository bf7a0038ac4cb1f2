"""Densities and samplers written in a family's unconstrained coordinate.

That coordinate is log(x - low) on a half-line, the logit on an interval, and stick-breaking on a
simplex. No formula here forms x, so none overflows or rounds onto a bound.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import jax.scipy.special
import scipy.special
from jax import random
from jax.nn import softplus

from reparam.pytree import Array, Shape, is_constant
from reparam.transforms.probit import log_normal
from reparam.transforms.scalar import LogSoftplus
from reparam.transforms.unconstrain import stick_log_parts, stick_offsets

LogProb = Callable[[Any, Array], Array]
Sampler = Callable[[Any, Array, Shape], Array]


_log_softplus = LogSoftplus()


class FreeFormulas(NamedTuple):
    """The arguments of `register_density`."""

    log_prob: LogProb
    sample: Sampler | None = None


def _shifted(log_prob: Callable, sample: Callable, parts: Callable) -> FreeFormulas:
    """A family in which `slope * (u - shift)` has a standard law."""

    def density(d: Any, u: Array) -> Array:
        shift, slope, *shapes = parts(d)
        return log_prob(slope * (u - shift), *shapes) + jnp.log(jnp.abs(slope))

    def draw(d: Any, key: Array, shape: Shape) -> Array:
        shift, slope, *shapes = parts(d)
        return shift + sample(key, *shapes, shape=shape) / slope

    return FreeFormulas(density, draw)


def _special(*shapes: Array) -> Any:
    """SciPy's functions for constants, since JAX's compile to hundreds of operations each."""
    return scipy.special if is_constant(shapes) else jax.scipy.special


def _log_gamma(t: Array, a: Array) -> Array:
    return a * t - jnp.exp(t) - _special(a).gammaln(a)


def _draw_log_gamma(key: Array, a: Array, shape: Shape) -> Array:
    return random.loggamma(key, jnp.asarray(a, float), shape)


def _logit_beta(t: Array, a: Array, b: Array) -> Array:
    # One transcendental serves both tails: softplus(t) = max(t, 0) + log1p(exp(-|t|)).
    right = t > 0
    shared = jnp.log1p(jnp.exp(jnp.where(right, -t, t)))
    return jnp.where(right, -b * t, a * t) - (a + b) * shared - _special(a, b).betaln(a, b)


def _draw_logit_beta(key: Array, a: Array, b: Array, shape: Shape) -> Array:
    first, second = random.split(key)
    return _draw_log_gamma(first, a, shape) - _draw_log_gamma(second, b, shape)


def _kumaraswamy(d: Any, u: Array) -> Array:
    a, b = d.concentration1, d.concentration0
    # log(1 - x^a) = -softplus(-logit(1 - x^a)), and -log x^a = a softplus(-u).
    log_complement = -softplus(-_log_softplus.inv(jnp.log(a) + _log_softplus(-u)))
    return jnp.log(a * b) - a * softplus(-u) - softplus(u) + (b - 1) * log_complement


def _draw_kumaraswamy(d: Any, key: Array, shape: Shape) -> Array:
    logit_power = _draw_logit_beta(key, 1.0, d.concentration0, shape)
    return -_log_softplus.inv(_log_softplus(-logit_power) - jnp.log(d.concentration1))


def sticks(d: Any) -> tuple[Array, Array, Array]:
    """A Dirichlet's stick fractions are independent Betas."""
    rest = jnp.cumsum(d.concentration[..., :0:-1], -1)[..., ::-1]
    return d.concentration[..., :-1], rest, stick_offsets(rest.shape[-1])


def _draw_dirichlet(d: Any, key: Array, shape: Shape) -> Array:
    a, b, offsets = sticks(d)
    return _draw_logit_beta(key, a, b, (*shape, len(offsets))) + offsets


def _dirichlet_parts(d: Any, log_parts: Array) -> Array:
    a, log_gamma = d.concentration, _special(d.concentration).gammaln
    return (a * log_parts).sum(-1) + (log_gamma(a.sum(-1)) - log_gamma(a).sum(-1))


def _gompertz(d: Any, u: Array) -> Array:
    t = u + jnp.log(d.rate)
    return jnp.log(d.concentration) + t + jnp.exp(t) - d.concentration * jnp.expm1(jnp.exp(t))


def _log_uniform(d: Any, u: Array) -> Array:
    log_x = jnp.logaddexp(jnp.log(d.low) - softplus(u), jnp.log(d.high) - softplus(-u))
    log_range = jnp.log(jnp.log(d.high) - jnp.log(d.low))
    return jnp.log(d.high - d.low) + _logit_beta(u, 1.0, 1.0) - log_x - log_range


# Each takes a function from a distribution to the shift, the slope and the shape parameters.
log_gamma = partial(_shifted, _log_gamma, _draw_log_gamma)
logit_beta = partial(_shifted, _logit_beta, _draw_logit_beta)
normal = partial(_shifted, log_normal, random.normal)

DIRICHLET = FreeFormulas(lambda d, u: _dirichlet_parts(d, stick_log_parts(u)), _draw_dirichlet)
DIRICHLET_PARTS = FreeFormulas(
    _dirichlet_parts,
    lambda d, key, shape: _draw_log_gamma(key, d.concentration, shape + d.event_shape),
)
GOMPERTZ = FreeFormulas(_gompertz)
KUMARASWAMY = FreeFormulas(_kumaraswamy, _draw_kumaraswamy)
LOG_UNIFORM = FreeFormulas(_log_uniform)
RELAXED_BERNOULLI = FreeFormulas(
    lambda d, u: d.base_dist.log_prob(u),
    lambda d, key, shape: d.base_dist.expand(shape).sample(key),
)
