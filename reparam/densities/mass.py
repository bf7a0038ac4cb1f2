"""Where a prior's mass is, in its unconstrained coordinates."""

import math
from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from scipy.special import expit, ndtr

from reparam.concrete import evaluate
from reparam.densities.law import Pushforward
from reparam.densities.routes import has_a_tail
from reparam.families.scales import Diagonal
from reparam.families.table import family_of, free_location_scale, location_scale
from reparam.pytree import Array, is_traced
from reparam.transforms import supports
from reparam.transforms.round_trips import MOST_POINTS
from reparam.transforms.stack import Stack
from reparam.transforms.unconstrain import free_map
from reparam.transforms.wrappers import unwrap

# Quantiles are taken at these normal scores, which reach tails of 1e-9.
SCORES = np.linspace(-6, 6, MOST_POINTS)
_EDGES = np.sinh(np.linspace(-21, 21, 514))
_MOST_ZOOMS, _MOST_INTEGRATED, _DRAWS = 16, 64, 16
# A range wider than this says little about a parameter of ordinary size.
_WIDE = 20


class Mass(NamedTuple):
    """A prior's quantiles are `loc + scale * table[i]`, at `SCORES[i]`, element by element."""

    loc: np.ndarray
    scale: np.ndarray
    table: np.ndarray
    support: dist.constraints.Constraint

    def at(self, index: Array) -> tuple[np.ndarray, np.ndarray]:
        """The quantiles at these indices, whose first axis lists points, and the local spread."""
        missing = (1,) * (index.ndim - self.table.ndim)
        table = self.table.reshape(len(SCORES), *missing, *self.table.shape[1:])
        own, slope = (
            np.take_along_axis(a, index, 0) for a in (table, np.gradient(table, SCORES, axis=0))
        )
        return self.loc + self.scale * own, self.scale * slope

    def _between(self, score: float) -> list[np.ndarray]:
        rows = (np.abs(SCORES - side * score).argmin() for side in (-1, 1))
        return [self.loc + self.scale * self.table[row] for row in rows]

    @property
    def beyond_floats(self) -> np.ndarray:
        """Whether it covers so many orders of magnitude that floats cannot hold its own values."""
        low, high = self._between(1.6)
        return (high - low > _WIDE) & (not supports.is_real(self.support))

    @property
    def vague(self) -> np.ndarray:
        """Whether it is wide and reaches zero or its bound, or has very heavy tails."""

        def value(t: np.ndarray) -> np.ndarray:
            if supports.is_real(self.support) or not (ends := supports.ends(self.support)):
                return t
            width = np.asarray(ends[1] - ends[0])
            return np.where(np.isinf(width), np.exp(t), width * expit(t))

        with np.errstate(all="ignore"):
            (low, high), (least, most) = (map(value, self._between(z)) for z in (1.6, 3.2))
            reaches_zero = np.abs(low + high) <= 1.2 * (high - low)
            heavy = most - least > _WIDE * (high - low)
            return self.beyond_floats | ((most - least > _WIDE) & (reaches_zero | heavy))


def _log_density(core: dist.Distribution, t: Array) -> Array:
    free = free_map(core.support)
    log_density = Pushforward(core, Stack(free)).log_prob(t)
    if family_of(type(core)).formulas or supports.is_real(core.support):
        return log_density
    # Any other family is scored at the nearest float, which says nothing far beyond it.
    return jnp.where(
        jnp.abs(free(jax.lax.optimization_barrier(free.inv(t))) - t) < 1, log_density, -jnp.inf
    )


def _quantiles(cumulative: np.ndarray, scores: Array) -> np.ndarray:
    columns = cumulative.reshape(len(_EDGES), -1).T
    table = np.stack([np.interp(ndtr(scores), column, _EDGES) for column in columns], 1)
    return table.reshape(len(scores), *cumulative.shape[1:])


def _integrated(core: dist.Distribution) -> Mass | None:
    """By quadrature, on a grid that zooms in on the mass. It needs only the density."""
    loc, scale = np.zeros(core.shape()), np.ones(core.shape())
    edges = _EDGES.reshape(-1, *(1,) * loc.ndim)
    for _ in range(_MOST_ZOOMS):
        grid = loc + scale * (edges[1:] + edges[:-1]) / 2
        log_density = evaluate(_log_density, core, grid.astype(jnp.result_type(float)))
        if log_density is None or not np.isfinite(log_density).any(0).all():
            return None
        log_density = np.where(np.isfinite(log_density), log_density, -np.inf)
        mass = np.exp(log_density - log_density.max(0)) * np.diff(edges, axis=0)
        cumulative = np.cumsum(np.concatenate([0 * mass[:1], mass / mass.sum(0)]), 0)
        low, middle, high = _quantiles(cumulative, [-1.0, 0.0, 1.0])
        width = (high - low) / 2
        if np.all((np.abs(middle) < 2) & (width > 0.3) & (width < 30)):
            return Mass(loc, scale, _quantiles(cumulative, SCORES), core.support)
        loc, scale = loc + scale * middle, scale * width
    return None


def _from_standard(core: dist.Distribution) -> Mass | None:
    """From the family's standard member, whose program serves parameters of every shape."""
    with jax.core.eval_context():
        parts = location_scale(core)
    if not parts or not isinstance(parts.scale, Diagonal):
        return None
    standard, scale = parts.standard, np.asarray(parts.scale.factor)
    if (
        standard is None
        or math.prod(standard.shape()) > 1
        or (own := _integrated(standard)) is None
    ):
        return None
    zeros, table = np.zeros(core.shape()), own.loc + own.scale * own.table
    if supports.is_real(standard.support):
        return Mass(zeros + np.asarray(parts.loc), zeros + scale, table, core.support)
    # A scale shifts the log of the distance from a bound, and leaves a logit as it is.
    shift = np.log(scale) if has_a_tail(standard.support) else 0.0
    return Mass(zeros + shift, zeros + 1, table, core.support)


def _moments(core: dist.Distribution) -> tuple[Array, Array] | None:
    free = free_map(core.support)
    shape = free.forward_shape(core.shape())
    if (parts := free_location_scale(core)) is not None:
        if not parts.scale.event_dim:
            return parts.loc + jnp.zeros(shape), parts.scale.times(jnp.ones(shape))
        noise = np.random.default_rng(0).choice([-1.0, 1.0], (_DRAWS, *shape))
        return parts.loc + jnp.zeros(shape), jnp.sqrt(jnp.mean(parts.scale.times(noise) ** 2, 0))
    # Some of NumPyro's samplers need TensorFlow, and users often leave theirs empty.
    with suppress(NotImplementedError, ImportError):
        if (draws := core.sample(jax.random.key(0), (_DRAWS,))) is not None:
            return free(draws).mean(0), free(draws).std(0)
    return None


def locate(prior: dist.Distribution) -> Mass | None:
    """None if the prior is flat or cannot be located, or depends on a value that is traced."""
    core, _, mask = unwrap(prior)
    if mask is False or isinstance(core, dist.ImproperUniform):
        return None
    with np.errstate(all="ignore"):
        if core.batch_shape and not is_traced(core) and (mass := _from_standard(core)):
            return mass
        if not core.event_dim and math.prod(core.shape()) <= _MOST_INTEGRATED:
            return _integrated(core)
    moments = evaluate(_moments, core)
    if moments is None or not np.isfinite(moments).all():
        return None
    loc, scale = np.asarray(moments, float)
    # These describe the bulk alone, so go less far out.
    return Mass(loc, scale, 3.5 * np.tanh(SCORES / 3.5), core.support)
