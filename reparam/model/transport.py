"""Conditional transport: a hierarchical site, standardized by its prior and a pseudo-observation.

With prior location `mu` and scale `s`, and a Gaussian pseudo-observation of mean `m` and precision
`k` that stands in for everything downstream, the conditional posterior has precision `q / s^2`
with `q = 1 + k s^2`. Non-centering is `k = 0` and centering is the limit of large `k`. Any `m` and
`k` give a bijection, so they affect speed and never the answer.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from reparam.model.priors import Prior
from reparam.pytree import Array, Record, Shape
from reparam.triangular import log_det_triangular, solve_lower

# A multivariate normal of up to this size gets a full pseudo-precision, and a larger a diagonal.
FULL_PRECISION = 8
FACTORS = 2


class Evidence(Record, tag="Evidence"):
    """The pseudo-observations of one site.

    Their inputs are the features (global latents, from `center`) and the neighbours (the same
    element of earlier sites, from `anchors`). Their mean is linear in each input after its bend.
    A bend of 1 or -1 turns the log of a positive latent into that latent or its reciprocal, as a
    product in the likelihood needs. With a limit it levels off, like the weight of one
    measurement among two. Their precision has `FACTORS` factors
    `(1 - share + share * exp(rates . inputs)) ** power`. A power of -1 adds variances, as the
    next level down does, and 1 adds precisions, as a second measurement does.
    """

    precision: Array
    mean: Array
    slopes: Array
    pulls: Array
    center: Array
    anchors: Array
    bends: Array
    limits: Array
    rates: Array
    shares: Array
    powers: Array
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
            np.zeros(features + neighbours),
            np.zeros(features + neighbours),
            np.zeros((FACTORS, features + neighbours)),
            np.zeros(FACTORS),
            -np.ones(FACTORS),
            np.ones(()),
        )

    def strength(self, features: Array, neighbours: Array) -> Array:
        """The factor on each precision, for centred inputs on the last axis. NumPy stays NumPy."""
        xp = np if isinstance(features, np.ndarray) else jnp
        count = features.shape[-1]
        exponent = features @ self.rates[:, :count].T
        if neighbours.shape[-1] and self.precision.ndim == self.mean.ndim:
            exponent = exponent + neighbours @ self.rates[:, count:].T
        sums = 1 - self.shares + self.shares * xp.exp(xp.clip(exponent, -20.0, 20.0))
        factors = xp.where(self.powers > 0, sums, 1 / sums)
        return math.prod(factors[..., i] for i in range(FACTORS))

    def bent(self, features: Array, neighbours: Array) -> tuple[Array, Array]:
        """The regressors of the mean, for inputs as in `strength`."""
        xp = np if isinstance(features, np.ndarray) else jnp

        def bend(x: Array, part: slice) -> Array:
            rate, limit = self.bends[part], self.limits[part]
            growth = xp.expm1(xp.minimum(rate * x, 10.0))
            return xp.where(rate == 0, x, growth / (1 + limit * growth))

        count = features.shape[-1]
        return bend(features, slice(count)), bend(neighbours, slice(count, None))

    def at(self, features: Array, neighbours: list[Array]) -> tuple[Array, Array]:
        """The mean and the precision, given the other latents."""
        features = features - self.center
        beside = jnp.stack(neighbours, -1) - self.anchors if neighbours else self.anchors
        far, near = self.bent(features, beside)
        mean = self.mean + self.slopes @ far + (self.pulls * near).sum(-1)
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
    # The prior's log density in `u`, for a prior with no exact location and scale.
    log_prob: Callable[[Array], Array]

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
        # As a weighted mean, so that a vague prior's far-off location costs no digits.
        u = spread**2 * (loc + precision * scale**2 * self.mean) + scale * spread * w
        log_det = jnp.log(scale * spread).sum()
        if prior.standard is None:
            seen = u + nudge if prior.kind == "learned" else u
            return Moved(u + nudge, self.log_prob(seen).sum() + log_det, log_det)
        # The residual never passes through u, where a tiny scale would round it away.
        on = self.active > 0
        own_scale = jnp.where(on, 1.0, prior.scale)
        residual = jnp.where(on, residual, (u - prior.loc) / own_scale)
        log_density = prior.standard.log_prob(residual) + jnp.log(spread / own_scale)
        return Moved(u + nudge, log_density.sum(), log_det)

    def _move_matrix(self, w: Array, nudge: Array) -> Moved:
        shift, root = self._matrix()
        residual = solve_triangular(root, (shift + w)[..., None], lower=True, trans=1)[..., 0]
        u = self.prior.loc + jnp.einsum("...ij,...j->...i", self.prior.scale, residual)
        narrowing = log_det_triangular(root)
        log_det = log_det_triangular(self.prior.scale) - narrowing
        return Moved(
            u + nudge, (self.prior.standard.log_prob(residual) - narrowing).sum(), log_det.sum()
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
        log_density = self.prior.standard.log_prob(residual).sum() + log_spread.sum()
        return Moved(u, log_density, (log_spread + jnp.log(jnp.expand_dims(scale, -1))).sum())
