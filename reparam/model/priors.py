"""A prior's location and scale in its unconstrained coordinate, exactly or roughly."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import transforms

from reparam.densities.free import sticks
from reparam.pytree import Array
from reparam.transforms import supports
from reparam.transforms.non_centered import location_scale
from reparam.transforms.wrappers import unwrap

Moments = tuple[Array, Array]
_TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)


class Prior(NamedTuple):
    """`standard` is the law of the standardized value, if the location and scale are exact."""

    kind: str
    loc: Array
    scale: Array
    standard: Any = None


# Stands in for a prior of unknown form. The pseudo-observation then covers the prior as well.
UNKNOWN = Prior("learned", 0.0, 1e4)


def _log_gamma(a: Array) -> Moments:
    """Digamma and trigamma to a few percent, at a fraction of the cost."""
    return jnp.log(a + 0.5) - 1 / a, 1 / a**2 + 1 / (a + 0.5)


def _logit_beta(a: Array, b: Array) -> Moments:
    (mean_a, variance_a), (mean_b, variance_b) = _log_gamma(a), _log_gamma(b)
    return mean_a - mean_b, variance_a + variance_b


def _log_gap(room: Array, scale: Array) -> tuple[Array, Array]:
    """Mean and sd of the log distance from a bound that is `room` away from the mode."""
    # Far inside, the distance is `room`. Far outside, it is exponential with mean scale^2 / room.
    log_ratio = jnp.arcsinh(room / (1.2 * scale)) + jnp.log(0.6)
    return jnp.log(scale) + log_ratio, jnp.exp(-jnp.logaddexp(0.0, 2 * log_ratio) / 2)


def _truncated(d: Any) -> Moments:
    loc, scale = d.base_dist.loc, d.base_dist.scale
    if type(d) is not dist.TwoSidedTruncatedDistribution:
        left = type(d) is dist.LeftTruncatedDistribution
        mean, sd = _log_gap(loc - d.low if left else d.high - loc, scale)
        return mean, sd**2
    # An infinite bound has no gap, and drops out of the coordinate.
    gaps = []
    for bound, sign in ((d.low, 1), (d.high, -1)):
        finite = jnp.isfinite(bound)
        room = sign * (loc - jnp.where(finite, bound, 0.0))
        gaps.append([part * finite for part in _log_gap(room, scale)])
    (below, sd_below), (above, sd_above) = gaps
    sd = sd_below + sd_above
    mean = jnp.where(jnp.isfinite(d.low), below - above, above)
    return jnp.where(sd > 0, mean, loc), jnp.where(sd > 0, sd, scale) ** 2


def _transformed(d: Any) -> Moments | None:
    """A location-scale family under affine maps, and perhaps then the site's own constraint."""
    base, layers = prior_of(d.base_dist), list(d.transforms)
    if layers and type(layers[-1]) in (transforms.ExpTransform, transforms.SigmoidTransform):
        layers.pop()
    affine = all(type(layer) is transforms.AffineTransform for layer in layers)
    if not (affine and base and base.kind == "scalar" and supports.is_real(d.base_dist.support)):
        return None
    loc, scale = base.loc, base.scale
    for layer in layers:
        loc, scale = layer(loc), layer.scale * scale
    return loc, scale**2


def _moments(d: Any) -> Moments | None:
    """A rough mean and variance for each element. Only the speed depends on them."""
    family = type(d)
    if family in (dist.Gamma, dist.Chi2, dist.InverseGamma, dist.Exponential):
        mean, variance = _log_gamma(getattr(d, "concentration", 1.0))
        return (mean - jnp.log(d.rate)) * (-1 if family is dist.InverseGamma else 1), variance
    if family in (dist.Beta, dist.BetaProportion):
        return _logit_beta(d.concentration1, d.concentration0)
    if family is dist.Dirichlet:
        a, b, offsets = sticks(d)
        mean, variance = _logit_beta(a, b)
        return mean + offsets, variance
    if family in (dist.HalfNormal, dist.HalfCauchy):
        return jnp.log(d.scale), 1.0
    if family is dist.Weibull:
        return jnp.log(d.scale), 1 / d.concentration**2
    if family in _TRUNCATED:
        return _truncated(d)
    if family is dist.TransformedDistribution:
        return _transformed(d)
    if family is dist.CAR:
        counts = d.adj_matrix @ np.ones(d.event_shape)
        return d.loc, 1 / (jnp.expand_dims(d.conditional_precision, -1) * counts)
    if family is dist.MatrixNormal:
        rows, columns = ((f**2).sum(-1) for f in (d.scale_tril_row, d.scale_tril_column))
        return d.loc, rows[..., :, None] * columns[..., None, :]
    return None


def prior_of(fn: dist.Distribution) -> Prior | None:
    """The parts of a site's prior, if it has a location and a scale to remove."""
    core = unwrap(fn).core
    if type(core) is dist.ZeroSumNormal:
        # Its free coordinates are an orthonormal basis of the plane.
        return Prior("scalar", 0.0, core.scale, dist.Normal(validate_args=False))
    if (moments := _moments(core)) is not None:
        return Prior("scalar", moments[0], jnp.sqrt(moments[1]))
    parts = location_scale(core)
    if parts is None or not supports.is_real(parts.standard.support):
        return None
    return Prior("scalar" if parts.kind == "log" else parts.kind, *parts[1:])
