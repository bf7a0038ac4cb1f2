"""Removing a prior's location and scale."""

import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.families.scales import Scale, pool
from reparam.families.table import location_scale
from reparam.pytree import Array, static
from reparam.transforms import supports
from reparam.transforms.base import Site, Transform
from reparam.transforms.scalar import Log, finite_exp
from reparam.transforms.wrappers import unwrap


class NonCentered(Transform, tag="NonCentered"):
    """y = (x - loc) / scale, with the location and scale of the site's own prior."""

    suffix = "standard"

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        raise ReparamError(
            "NonCentered takes its location and scale from a prior. Use it through "
            "reparam.apply or reparam.pushforward."
        )

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self.forward_and_log_det(y)

    def specialize(self, site: Site) -> Transform:
        core = None if site.distribution is None else unwrap(site.distribution).core
        parts = None if core is None else location_scale(core)
        after_log = parts is not None and parts.log and [*map(type, site.earlier)] == [Log]
        if core is None or (site.earlier and not after_log):
            raise ReparamError(
                "NonCentered needs the prior's location and scale, which earlier layers have "
                "changed. Put it first in the stack."
            )
        if parts is None or parts.standard is None:
            raise ReparamError(
                f"NonCentered needs a location-scale family, but the prior is "
                f"{type(core).__name__}. Use 'unconstrain' or Affine, or let reparam.tune choose."
            )
        # A coordinate cannot depend on a parent that is summed out, so average over its values.
        own = len(site.shape) - site.enumerated
        return Standardize(
            pool(parts.loc, own),
            parts.scale.pooled(own),
            constraints.real if after_log else core.support,
            parts.standard.support,
            None if site.enumerated else parts.standard,
            parts.log and not after_log,
        )


class Standardize(Transform):
    """`NonCentered` for one prior. `standard` is the law of the result, where that is known."""

    loc: Array
    scale: Scale
    source: Constraint
    target: Constraint
    standard: dist.Distribution | None
    log: bool = static()
    suffix = NonCentered.suffix
    label = "NonCentered"
    sign = 1
    takes_site_support = True

    @property
    def domain(self) -> Constraint:
        return self.source

    @property
    def codomain(self) -> Constraint:
        return self.target

    def _log_scale(self, value: Array) -> Array:
        batch = value.shape[: value.ndim - self.scale.event_dim]
        return self.scale.log_det(value.shape) + jnp.zeros(batch, value.dtype)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        x = jnp.log(x) if self.log else x
        y = self.scale.solve(x - self.loc)
        return y, -self._log_scale(y) - (x if self.log else 0.0)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x = self.loc + self.scale.times(y)
        if self.log:
            return finite_exp(x), self._log_scale(x) + x
        if self.source is not constraints.real and (ends := supports.ends(self.source)):
            x = supports.keep_inside(x, *ends)
        return x, self._log_scale(x)
