"""Densities and samplers written in a family's unconstrained coordinate.

That coordinate is log(x - low) on a half-line, the logit on an interval, and stick-breaking on a
simplex. No formula here forms x, so none overflows or rounds onto a bound.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import random
from jax.nn import softplus
from jax.scipy.special import betaln, gammaln
from numpyro import distributions as dist
from numpyro.distributions import constraints

from reparam.errors import ReparamError
from reparam.pytree import Array, Shape
from reparam.transforms import supports
from reparam.transforms.scalar import LogSoftplus
from reparam.transforms.unconstrain import free_map, stick_offsets

LogProb = Callable[[Any, Array], Array]
Sampler = Callable[[Any, Array, Shape], Array]


class _Formulas(NamedTuple):
    log_prob: LogProb
    sample: Sampler | None


_FORMULAS: dict[type, _Formulas] = {}
_log_softplus = LogSoftplus()


def register_density(family: type, log_prob: LogProb, sample: Sampler | None = None) -> None:
    """Give `family` a density in its unconstrained coordinate `u`, exact in the tails.

    `log_prob(distribution, u)` is the log density of `u`, with the Jacobian included.
    `sample(distribution, key, shape)` draws `u`; `shape` has the sample and batch axes.
    """
    if not (isinstance(family, type) and issubclass(family, dist.Distribution)):
        raise ReparamError(f"cannot register a density for {family!r}. Pass a Distribution class.")
    _FORMULAS[family] = _Formulas(log_prob, sample)


def has_free_law(core: dist.Distribution) -> bool:
    """Whether the family is covered. A subclass may have changed the density, so it is not."""
    return type(core) in _FORMULAS


class FreeLaw(dist.Distribution):
    """The law of a covered family's unconstrained coordinate."""

    pytree_data_fields = ("core",)

    def __init__(self, core: dist.Distribution) -> None:
        self.core = core
        event_shape = free_map(core.support).forward_shape(core.shape())[len(core.batch_shape) :]
        super().__init__(core.batch_shape, event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return supports.with_event_dim(constraints.real, self.event_dim)

    def log_prob(self, value: Array) -> Array:
        return _FORMULAS[type(self.core)].log_prob(self.core, value)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        if (draw := _FORMULAS[type(self.core)].sample) is None:
            return free_map(self.core.support)(self.core.sample(key, sample_shape))
        return draw(self.core, key, sample_shape + self.batch_shape)


def _shifted(
    families: tuple[type, ...], parts: Callable, log_prob: Callable, sample: Callable
) -> None:
    """Register families in which `slope * (u - shift)` has a standard law."""

    def density(d: Any, u: Array) -> Array:
        shift, slope, *shapes = parts(d)
        return log_prob(slope * (u - shift), *shapes) + jnp.log(jnp.abs(slope))

    def draw(d: Any, key: Array, shape: Shape) -> Array:
        shift, slope, *shapes = parts(d)
        return shift + sample(key, *shapes, shape=shape) / slope

    for family in families:
        register_density(family, density, draw)


def _log_gamma(t: Array, a: Array) -> Array:
    return a * t - jnp.exp(t) - gammaln(a)


def _draw_log_gamma(key: Array, a: Array, shape: Shape) -> Array:
    return random.loggamma(key, jnp.asarray(a, float), shape)


def _logit_beta(t: Array, a: Array, b: Array) -> Array:
    # One transcendental serves both tails: softplus(t) = max(t, 0) + log1p(exp(-|t|)).
    right = t > 0
    shared = jnp.log1p(jnp.exp(jnp.where(right, -t, t)))
    return jnp.where(right, -b * t, a * t) - (a + b) * shared - betaln(a, b)


def _draw_logit_beta(key: Array, a: Array, b: Array, shape: Shape) -> Array:
    first, second = random.split(key)
    return _draw_log_gamma(first, a, shape) - _draw_log_gamma(second, b, shape)


def _log_normal(t: Array) -> Array:
    return -(t**2 + math.log(2 * math.pi)) / 2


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


def _dirichlet(d: Any, u: Array) -> Array:
    a, b, offsets = sticks(d)
    return _logit_beta(u - offsets, a, b).sum(-1)


def _draw_dirichlet(d: Any, key: Array, shape: Shape) -> Array:
    a, b, offsets = sticks(d)
    return _draw_logit_beta(key, a, b, (*shape, len(offsets))) + offsets


def _gompertz(d: Any, u: Array) -> Array:
    t = u + jnp.log(d.rate)
    return jnp.log(d.concentration) + t + jnp.exp(t) - d.concentration * jnp.expm1(jnp.exp(t))


def _log_uniform(d: Any, u: Array) -> Array:
    log_x = jnp.logaddexp(jnp.log(d.low) - softplus(u), jnp.log(d.high) - softplus(-u))
    log_range = jnp.log(jnp.log(d.high) - jnp.log(d.low))
    return jnp.log(d.high - d.low) + _logit_beta(u, 1.0, 1.0) - log_x - log_range


_GAMMAS: dict[tuple[type, ...], Callable] = {
    (dist.Gamma, dist.Chi2): lambda d: (-jnp.log(d.rate), 1.0, d.concentration),
    (dist.Exponential,): lambda d: (-jnp.log(d.rate), 1.0, 1.0),
    (dist.InverseGamma,): lambda d: (jnp.log(d.rate), -1.0, d.concentration),
    (dist.Weibull,): lambda d: (jnp.log(d.scale), d.concentration, 1.0),
    (dist.HalfNormal,): lambda d: (jnp.log(d.scale) + math.log(2) / 2, 2.0, 0.5),
    (dist.Levy,): lambda d: (jnp.log(d.scale / 2), -1.0, 0.5),
}
_BETAS: dict[tuple[type, ...], Callable] = {
    (dist.Beta, dist.BetaProportion): lambda d: (0.0, 1.0, d.concentration1, d.concentration0),
    (dist.Uniform,): lambda d: (0.0, 1.0, 1.0, 1.0),
    (dist.HalfCauchy,): lambda d: (jnp.log(d.scale), 2.0, 0.5, 0.5),
    (dist.Pareto,): lambda d: (jnp.log(d.scale), 1.0, 1.0, d.alpha),
    (dist.Dagum,): lambda d: (jnp.log(d.scale), d.sharpness, d.concentration, 1.0),
}
for _families, _parts in _GAMMAS.items():
    _shifted(_families, _parts, _log_gamma, _draw_log_gamma)
for _families, _parts in _BETAS.items():
    _shifted(_families, _parts, _logit_beta, _draw_logit_beta)
_shifted((dist.LogNormal,), lambda d: (d.loc, 1 / d.scale), _log_normal, random.normal)
register_density(dist.Kumaraswamy, _kumaraswamy, _draw_kumaraswamy)
register_density(dist.Dirichlet, _dirichlet, _draw_dirichlet)
register_density(dist.Gompertz, _gompertz)
register_density(dist.LogUniform, _log_uniform)
register_density(
    dist.RelaxedBernoulliLogits,
    lambda d, u: d.base_dist.log_prob(u),
    lambda d, key, shape: d.base_dist.expand(shape).sample(key),
)
