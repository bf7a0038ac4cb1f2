"""Conditional transport: a hierarchical site, standardized by its prior and a pseudo-observation.

With prior location `mu` and scale `s`, and a Gaussian pseudo-observation of mean `m` and precision
`k` that stands in for everything downstream, the conditional posterior has precision `q / s^2`
with `q = 1 + k s^2`. Non-centering is `k = 0` and centering is the limit of large `k`. Any `m` and
`k` give a bijection, so they affect speed and never the answer.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from numpyro import distributions as dist

from reparam.densities.free import FreeLaw, sticks
from reparam.pytree import Array, Record, Shape
from reparam.transforms import supports
from reparam.transforms.non_centered import location_scale, log_det_triangular, solve_lower
from reparam.transforms.wrappers import unwrap

# A multivariate normal of up to this size gets a full pseudo-precision, and a larger a diagonal.
FULL_PRECISION = 8
FACTORS = 2


class Prior(NamedTuple):
    """A prior's location and scale in its unconstrained coordinate.

    `law` is that of the standardized value if `exact`, and else of the coordinate itself.
    """

    kind: str
    loc: Array
    scale: Array
    law: dist.Distribution
    exact: bool = True


def _log_gamma_moments(a: Array) -> tuple[Array, Array]:
    """Digamma and trigamma to a few percent, at a fraction of the cost."""
    return jnp.log(a + 0.5) - 1 / a, 1 / a**2 + 1 / (a + 0.5)


def _logit_beta_moments(a: Array, b: Array) -> tuple[Array, Array]:
    (mean_a, variance_a), (mean_b, variance_b) = _log_gamma_moments(a), _log_gamma_moments(b)
    return mean_a - mean_b, variance_a + variance_b


def _moments(d: Any) -> tuple[Array, Array] | None:
    family = type(d)
    if family in (dist.Gamma, dist.Chi2, dist.InverseGamma, dist.Exponential):
        mean, variance = _log_gamma_moments(getattr(d, "concentration", 1.0))
        return (mean - jnp.log(d.rate)) * (-1 if family is dist.InverseGamma else 1), variance
    if family in (dist.Beta, dist.BetaProportion):
        return _logit_beta_moments(d.concentration1, d.concentration0)
    if family is dist.Dirichlet:
        a, b, offsets = sticks(d)
        mean, variance = _logit_beta_moments(a, b)
        return mean + offsets, variance
    if family in (dist.HalfNormal, dist.HalfCauchy):
        return jnp.log(d.scale), 1.0
    if family is dist.Weibull:
        return jnp.log(d.scale), 1 / d.concentration**2
    return None


def prior_of(fn: dist.Distribution) -> Prior | None:
    """The parts of a site's prior, if it has a location and a scale to remove."""
    core = unwrap(fn).core
    if (moments := _moments(core)) is not None:
        return Prior("scalar", moments[0], jnp.sqrt(moments[1]), FreeLaw(core), exact=False)
    parts = location_scale(core)
    if parts is None or parts.kind == "kronecker" or not supports.is_real(parts.standard.support):
        return None
    return Prior("scalar" if parts.kind == "log" else parts.kind, *parts[1:])


class Evidence(Record):
    """The pseudo-observations of one site.

    Their mean is linear in the features (global latents, from `center`) and the neighbours (the
    same element of earlier sites, from `anchors`). Their variance has `FACTORS` factors
    `1 - share + share * exp(rates . those)`, which cover an unknown noise scale and the scale of
    the next level down.
    """

    precision: Array
    mean: Array
    slopes: Array
    pulls: Array
    center: Array
    anchors: Array
    rates: Array
    shares: Array
    # At zero the site is left alone.
    active: Array

    @classmethod
    def uniform(
        cls, kind: str, shape: Shape, features: int, neighbours: int, precision: float
    ) -> "Evidence":
        """The same pseudo-observation at zero for every element."""
        full = kind == "matrix" and shape[-1] <= FULL_PRECISION
        unit = np.eye(shape[-1]) if full else 1.0
        return cls(
            precision * unit * np.ones(shape + shape[-1:] * full),
            np.zeros(shape),
            np.zeros((*shape, features)),
            np.zeros((*shape, neighbours)),
            np.zeros(features),
            np.zeros((*shape, neighbours)),
            np.zeros((FACTORS, features + neighbours)),
            np.zeros(FACTORS),
            np.ones(()),
        )

    def strength(self, features: Array, neighbours: Array) -> Array:
        """The factor on each precision, for centred inputs on the last axis. NumPy stays NumPy."""
        xp = np if isinstance(features, np.ndarray) else jnp
        count = features.shape[-1]
        exponent = features @ self.rates[:, :count].T
        if neighbours.shape[-1] and self.precision.ndim == self.mean.ndim:
            exponent = exponent + neighbours @ self.rates[:, count:].T
        variance = 1 - self.shares + self.shares * xp.exp(xp.clip(exponent, -20.0, 20.0))
        return 1 / math.prod(variance[..., i] for i in range(FACTORS))

    def at(self, features: Array, neighbours: list[Array]) -> tuple[Array, Array]:
        """The mean and the precision, given the other latents."""
        features = features - self.center
        beside = jnp.stack(neighbours, -1) - self.anchors if neighbours else self.anchors
        mean = self.mean + self.slopes @ features + (self.pulls * beside).sum(-1)
        return mean, self.precision * self.strength(features, beside)


class Moved(NamedTuple):
    """A site's unconstrained value, log p(u) + log|du/dw|, and log|du/dw|."""

    value: Array
    log_density: Array
    log_det: Array


class Transport(NamedTuple):
    """The map between a site's standardized value `w` and its unconstrained value `u`."""

    prior: Prior
    mean: Array
    precision: Array
    active: Array

    def _scalar(
        self, loc: Array, scale: Array, mean: Array, precision: Array
    ) -> tuple[Array, Array]:
        """The posterior's mean and standard deviation, in units of the prior's."""
        spread = jax.lax.rsqrt(1 + precision * scale**2)
        return precision * scale * spread**2 * (mean - loc), spread

    def _switched(self) -> tuple[Array, Array, Array]:
        on = self.active > 0
        loc, scale = jnp.where(on, self.prior.loc, 0.0), jnp.where(on, self.prior.scale, 1.0)
        return loc, scale, self.precision * self.active

    def _matrix(self) -> tuple[Array, Array]:
        """As `_scalar`, with the Cholesky factor of the posterior's precision."""
        factor = self.prior.scale
        if self.precision.ndim > self.mean.ndim:
            weighted = self.precision @ factor
        else:
            weighted = self.precision[..., None] * factor
        root = jnp.linalg.cholesky(jnp.eye(factor.shape[-1]) + factor.mT @ weighted)
        pull = jnp.einsum("...ij,...i->...j", weighted, self.mean - self.prior.loc)
        return solve_lower(root, pull), root

    def standardize(self, u: Array) -> Array:
        """From `u` to `w`."""
        loc, scale = self.prior.loc, self.prior.scale
        if self.prior.kind == "matrix":
            shift, root = self._matrix()
            return jnp.einsum("...ij,...i->...j", root, solve_lower(scale, u - loc)) - shift
        if self.prior.kind == "walk":
            loc, scale, precision = (
                u - jnp.diff(u, prepend=0.0),
                jnp.expand_dims(scale, -1),
                self.precision,
            )
        else:
            loc, scale, precision = self._switched()
        shift, spread = self._scalar(loc, scale, self.mean, precision)
        return ((u - loc) / scale - shift) / spread

    def move(self, w: Array, nudge: Array) -> Moved:
        """From `w` to `u`. `nudge` is added to what later terms see, to measure their score."""
        if self.prior.kind == "matrix":
            return self._move_matrix(w, nudge)
        if self.prior.kind == "walk":
            return self._move_walk(w, nudge)
        prior = self.prior
        loc, scale, precision = self._switched()
        shift, spread = self._scalar(loc, scale, self.mean, precision)
        residual = shift + spread * w
        u = loc + scale * residual
        log_det = jnp.log(scale * spread).sum()
        if not prior.exact:
            return Moved(u + nudge, prior.law.log_prob(u).sum() + log_det, log_det)
        # The residual never passes through u, where a tiny scale would round it away.
        on = self.active > 0
        own_scale = jnp.where(on, 1.0, prior.scale)
        residual = jnp.where(on, residual, (u - prior.loc) / own_scale)
        log_density = prior.law.log_prob(residual) + jnp.log(spread / own_scale)
        return Moved(u + nudge, log_density.sum(), log_det)

    def _move_matrix(self, w: Array, nudge: Array) -> Moved:
        shift, root = self._matrix()
        residual = solve_triangular(root, (shift + w)[..., None], lower=True, trans=1)[..., 0]
        u = self.prior.loc + jnp.einsum("...ij,...j->...i", self.prior.scale, residual)
        narrowing = log_det_triangular(root)
        log_det = log_det_triangular(self.prior.scale) - narrowing
        return Moved(
            u + nudge, (self.prior.law.log_prob(residual) - narrowing).sum(), log_det.sum()
        )

    def _move_walk(self, w: Array, nudge: Array) -> Moved:
        scale = self.prior.scale

        def step(previous: Array, inputs: tuple) -> tuple[Array, tuple]:
            w, nudge, mean, precision = inputs
            shift, spread = self._scalar(previous, scale, mean, precision)
            residual = shift + spread * w
            u = previous + scale * residual + nudge
            return u, (u, residual, jnp.log(spread))

        inputs = (w, nudge + jnp.zeros_like(w), self.mean, self.precision)
        _, outputs = jax.lax.scan(
            step, jnp.zeros(w.shape[:-1]), tuple(jnp.moveaxis(a, -1, 0) for a in inputs)
        )
        u, residual, log_spread = (jnp.moveaxis(a, 0, -1) for a in outputs)
        log_density = self.prior.law.log_prob(residual).sum() + log_spread.sum()
        return Moved(u, log_density, (log_spread + jnp.log(jnp.expand_dims(scale, -1))).sum())
