"""The transport of vectors whose prior has a Cholesky factor."""

from typing import Any

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from reparam.families.scales import LocationScale, Triangular
from reparam.pytree import Array
from reparam.target.latents import Moved
from reparam.target.structure import SiteInfo
from reparam.transport.block import Given
from reparam.transport.conditional import Conditional
from reparam.triangular import log_det_triangular, solve_lower

# A vector of up to this size gets a full pseudo-precision, and a longer one a diagonal.
_FULL_PRECISION = 8


class Multivariate(Conditional, tag="Multivariate"):
    """Each vector is standardized by its Gaussian conditional posterior."""

    scale = Triangular

    @classmethod
    def has_full_precision(cls, site: SiteInfo) -> bool:
        return site.free_shape[-1] <= _FULL_PRECISION

    @classmethod
    def suits(cls, site: SiteInfo) -> bool:
        # A large fixed covariance would have to be factored again for every gradient.
        return super().suits(site) and (site.is_hierarchical or cls.has_full_precision(site))

    def _update(self, given: Given, size: int) -> tuple[Any, Array, Array]:
        """The prior; and in its units the posterior's whitened mean and precision's factor."""
        prior = self.prior(given, LocationScale(0.0, Triangular(jnp.eye(size))))
        factor, (mean, precision) = prior.scale.factor, self.observed(given)
        weighted = (
            precision @ factor if self.observations.is_full else precision[..., None] * factor
        )
        root = jnp.linalg.cholesky(jnp.eye(size) + factor.mT @ weighted)
        pull = jnp.einsum("...ij,...i->...j", weighted, mean - prior.loc)
        return prior, solve_lower(root, pull), root

    def standardize(self, u: Array, given: Given) -> Array:
        prior, shift, root = self._update(given, u.shape[-1])
        return jnp.einsum("...ij,...i->...j", root, prior.scale.solve(u - prior.loc)) - shift

    def move(self, w: Array, given: Given) -> Moved:
        prior, shift, root = self._update(given, w.shape[-1])
        residual = solve_triangular(root, (shift + w)[..., None], lower=True, trans=1)[..., 0]
        log_scale = prior.scale.log_det(w.shape) + jnp.zeros(w.shape[:-1])
        return Moved(
            prior.loc + prior.scale.times(residual),
            log_scale - log_det_triangular(root),
            None if prior.standard is None else prior.standard.log_prob(residual) - log_scale,
            (prior.scale.factor**2).sum(-1),
            given.perturbation,
        )
