"""The transport of a site whose elements each have a location and a scale."""

from dataclasses import field
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from reparam.families.scales import Diagonal, LocationScale
from reparam.families.shrinkage import update
from reparam.families.table import family_of
from reparam.pytree import Array
from reparam.target.latents import Moved
from reparam.target.structure import SiteInfo, Structure
from reparam.transport.block import Given
from reparam.transport.conditional import Conditional


class Elementwise(Conditional, tag="Elementwise"):
    """Each element is standardized by itself. While `active` is 0 the site is left alone."""

    active: Array = field(default_factory=lambda: np.ones(()))
    scale = Diagonal

    def _prior(self, given: Given) -> Any:
        return self.prior(given, LocationScale(0.0, Diagonal(1.0)))

    def _parts(self, given: Given, loc: Array, scale: Array) -> tuple[Array, ...]:
        on, (mean, precision) = self.active > 0, self.observed(given)
        return jnp.where(on, loc, 0.0), jnp.where(on, scale, 1.0), mean, precision * self.active

    def standardize(self, u: Array, given: Given) -> Array:
        prior = self._prior(given)
        loc, scale, mean, precision = self._parts(given, prior.loc, prior.scale.factor)
        shift, spread = update(loc, scale, mean, precision)
        return ((u - loc) / scale - shift) / spread

    def move(self, w: Array, given: Given) -> Moved:
        prior, on = self._prior(given), self.active > 0
        # Each use of a shared location or scale would otherwise add a sum to the gradient.
        own_loc, own_scale = (jnp.broadcast_to(x, w.shape) for x in (prior.loc, prior.scale.factor))
        loc, scale, mean, precision = self._parts(given, own_loc, own_scale)
        shift, spread = update(loc, scale, mean, precision)
        # As a weighted mean, so that a vague prior's far-off location costs no digits.
        u = spread**2 * (loc + precision * scale**2 * mean) + scale * spread * w
        moved = Moved(u, None, None, own_scale**2, given.perturbation)
        if prior.standard is None:
            return moved._replace(log_det=jnp.log(scale * spread))
        # The residual never passes through u, where a tiny scale would round it away.
        alone = (u - own_loc) / jnp.where(on, 1.0, own_scale)
        residual = jnp.where(on, shift + spread * w, alone)
        log_scale = jnp.log(own_scale)
        return moved._replace(
            log_det=jnp.log(spread) + jnp.where(on, log_scale, 0.0),
            log_prior=prior.standard.log_prob(residual) - log_scale,
        )

    def alternative(self, latest: Self, site: SiteInfo) -> tuple[Self, float] | None:
        if site.parents and family_of(site.family).gaussian:
            return None  # Its transport already includes leaving it alone.
        # A site outside any hierarchy has to earn its transport.
        spare = self.active and not site.is_hierarchical
        return latest.replace(active=1 - self.active), 1.02 if spare else 0.9

    def describe(self, structure: Structure, variance: np.ndarray) -> tuple[str, str]:
        if not self.active:
            return "left alone", "a transport did no better, on held-out draws"
        return super().describe(structure, variance)


class PriorFree(Elementwise, tag="PriorFree"):
    """For a prior of unknown form. The pseudo-observations then cover the prior as well."""

    scale = None  # type: ignore[assignment]

    def _prior(self, given: Given) -> Any:
        return LocationScale(0.0, Diagonal(1e4))

    def move(self, w: Array, given: Given) -> Moved:
        moved = super().move(w, given)
        return moved._replace(u=moved.u + given.perturbation, offset=None)
