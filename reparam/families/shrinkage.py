"""Standardizing a site by its prior and by a rough estimate of it."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from reparam.errors import ReparamError
from reparam.families.non_centered import Standardize, require_fits, shifted_law
from reparam.families.scales import Diagonal, pool
from reparam.families.table import free_location_scale
from reparam.pytree import Array, is_traced
from reparam.transforms import supports
from reparam.transforms.base import Site, Template, Transform
from reparam.transforms.scalar import as_parameter


def update(loc: Array, scale: Array, mean: Array, precision: Array) -> tuple[Array, Array]:
    """A normal posterior's mean and standard deviation, in units of the prior's."""
    spread = jax.lax.rsqrt(1 + precision * scale**2)
    return precision * scale * spread**2 * (mean - loc), spread


class Shrinkage(Template, tag="Shrinkage"):
    """y = (x - mean) / sd, for the normal posterior that x's prior and an estimate of x would give.

    So an element is non-centered while its prior is the narrower of the two, and centered while
    the estimate is. Any values give the exact posterior. For a constrained site, put "unconstrain"
    first, and give the estimate in that coordinate.

    Args:
        estimate: What the data alone say of x: one number, or one for each element.
        precision: One over that estimate's variance. With 0 an element is non-centered.
        name: That of the new site.

    Raises:
        ReparamError: If a precision is negative, a value is not finite, or the prior has no
            location and scale for each element.

    Example:
        >>> law = reparam.pushforward(dist.Normal(0, 1), reparam.Shrinkage(estimate=4, precision=3))
        >>> print(f"{law.icdf(0.5):.2f}")  # the prior's median, for a mean of 3 and an sd of 1/2
        -6.00
    """

    estimate: Array = 0.0
    precision: Array = 0.0
    suffix = "standard"

    def __post_init__(self) -> None:
        estimate, precision = as_parameter(self.estimate), as_parameter(self.precision)
        self._set(estimate=estimate, precision=precision)
        if not is_traced((estimate, precision)) and not (
            np.isfinite(estimate).all() and np.all((precision >= 0) & (precision < np.inf))
        ):
            raise ReparamError(
                "Shrinkage needs finite estimates, and finite precisions of 0 or more. Give a "
                "precision of 0 to an element with no estimate."
            )

    def specialize(self, site: Site) -> Transform:
        prior = None if site.distribution is None else free_location_scale(site.distribution)
        if prior is None or not isinstance(prior.scale, Diagonal):
            raise ReparamError(
                "Shrinkage needs a prior in which each element has its own location and scale. "
                "Use 'non_centered' or OffsetMultiplier."
            )
        layers = int(not supports.is_real(site.distribution.support))  # type: ignore[union-attr]
        if not supports.is_real(site.support) or len(site.earlier) > layers:
            raise ReparamError(
                "Shrinkage acts on the prior's unconstrained coordinate. Put it first in the "
                "stack, or right after 'unconstrain' if the site is constrained."
            )
        shape = site.shape[site.enumerated :]
        require_fits("the estimate", self.estimate, shape)
        require_fits("the precision", self.precision, shape)
        # A coordinate cannot depend on a parent that is summed out.
        loc, scale = (pool(x, len(shape)) for x in (prior.loc, prior.scale.factor))
        shift, spread = update(loc, jnp.asarray(scale), self.estimate, self.precision)
        law = None
        if prior.standard is not None and not (site.earlier or site.enumerated):
            law = shifted_law(prior.standard, -shift / spread, 1 / spread)
        # As a weighted mean, so that a vague prior's far-off location costs no digits.
        mean = spread**2 * (loc + self.precision * scale**2 * self.estimate)
        real, sd = constraints.real, Diagonal(scale * spread)
        return Standardize(real, real, mean, sd, law, is_standard=False, maker=self.label)
