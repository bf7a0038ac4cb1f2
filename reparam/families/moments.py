"""A rough location and scale for each element of a family's unconstrained coordinate.

Only the speed of sampling depends on them.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from reparam.families.formulas import sticks
from reparam.families.scales import Diagonal, LocationScale
from reparam.pytree import Array

Moments = tuple[Array, Array]


def rough(loc: Array, scale: Array) -> LocationScale:
    """A location and scale with no standard law."""
    return LocationScale(loc, Diagonal(scale))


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


def gamma(concentration: Array, rate: Array, sign: int = 1) -> LocationScale:
    """The log of a Gamma, or with a `sign` of -1 of its reciprocal."""
    mean, variance = _log_gamma(concentration)
    return rough(sign * (mean - jnp.log(rate)), jnp.sqrt(variance))


def beta(d: Any) -> LocationScale:
    """The logit of a Beta."""
    mean, variance = _logit_beta(d.concentration1, d.concentration0)
    return rough(mean, jnp.sqrt(variance))


def dirichlet(d: Any) -> LocationScale:
    """The logits of a Dirichlet's stick fractions."""
    a, b, offsets = sticks(d)
    mean, variance = _logit_beta(a, b)
    return rough(mean + offsets, jnp.sqrt(variance))


def one_sided(room: Array, d: Any) -> LocationScale:
    """A family that is truncated `room` away from its mode."""
    loc, scale, bounded = d.base_dist.loc, d.base_dist.scale, jnp.isfinite(room)
    mean, sd = _log_gap(jnp.where(bounded, room, 0.0), scale)
    return rough(jnp.where(bounded, mean, loc), jnp.where(bounded, sd, scale))


def two_sided(d: Any) -> LocationScale:
    """A family that is truncated on both sides."""
    loc, scale = d.base_dist.loc, d.base_dist.scale
    # An infinite bound has no gap, and drops out of the coordinate.
    gaps = []
    for bound, sign in ((d.low, 1), (d.high, -1)):
        finite = jnp.isfinite(bound)
        room = sign * (loc - jnp.where(finite, bound, 0.0))
        gaps.append([part * finite for part in _log_gap(room, scale)])
    (below, sd_below), (above, sd_above) = gaps
    sd = sd_below + sd_above
    mean = jnp.where(jnp.isfinite(d.low), below - above, above)
    return rough(jnp.where(sd > 0, mean, loc), jnp.where(sd > 0, sd, scale))


def conditional_autoregression(d: Any) -> LocationScale:
    """Each element given its neighbours."""
    counts = d.adj_matrix @ np.ones(d.event_shape)
    return rough(d.loc, jnp.sqrt(1 / (jnp.expand_dims(d.conditional_precision, -1) * counts)))


def matrix_normal(d: Any) -> LocationScale:
    """Each element's marginal."""
    rows, columns = ((f**2).sum(-1) for f in (d.scale_tril_row, d.scale_tril_column))
    return rough(d.loc, jnp.sqrt(rows[..., :, None] * columns[..., None, :]))
