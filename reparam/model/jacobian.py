"""Adding a Jacobian to a model's log density, or dropping it. No other file does either."""

from typing import NamedTuple

import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist

from reparam.model.internals import Message, OuterHandlers, SuppliedValue
from reparam.pytree import Array
from reparam.transforms.base import sum_last
from reparam.transforms.unconstrain import free_map
from reparam.transforms.wrappers import unwrap


def with_jacobian(
    log_density: Array,
    log_jacobian: Array,
    *,
    keep: bool = True,
    weight: Array | None = None,
    included: bool = False,
) -> Array:
    """A log density with `weight` times `log_jacobian`, or with none of it unless `keep`.

    `included` says that it holds the term once already, as a pushforward's density does.
    """
    if weight is not None:
        return log_density + (keep * weight - included) * log_jacobian
    if keep == included:
        return log_density
    return log_density + log_jacobian if keep else log_density - log_jacobian


class Weights(NamedTuple):
    """How much of each Jacobian keeps a scaled or masked site's posterior that of the plain model.

    Both are relative to the site's `scale`, which NumPyro will multiply everything by. None
    stands for no change.
    """

    # Our term is tempered only as far as the guide's density is.
    jacobian: Array | None = None
    # NumPyro's samplers scale and mask the term of their own default map, so we must too.
    default: Array | None = None

    @classmethod
    def of(cls, outside: OuterHandlers, site: Message, supplied: SuppliedValue | None) -> Weights:
        tempering = site.get("plate_to_scale", {}).get(None)
        if supplied is not None and supplied.guide_trace is not None:
            guide = supplied.guide_trace[supplied.name]
            mask = (
                unwrap(guide["fn"]).mask
                if isinstance(guide["fn"], dist.MaskedDistribution)
                else None
            )
            if guide["scale"] is None and site["scale"] is None and mask is None:
                return cls()
            if mask is not None:
                mask = jnp.all(mask, tuple(range(-unwrap(guide["fn"]).grouped, 0)))
            return cls(_or_one(guide["scale"]) * _or_one(mask) / _or_one(site["scale"]))
        jacobian = None if tempering is None else 1 / tempering
        mask = numpyro.get_mask() if outside.unconstrains() else None
        if not outside.unconstrains() or (mask is None and tempering is None):
            return cls(jacobian)
        return cls(jacobian, 1.0 * _or_one(mask) - _or_one(jacobian))

    def default_term(self, fn: dist.Distribution, x: Array) -> Array:
        """The share of NumPyro's own log-determinant at `x`, in the batch shape of `fn`."""
        free = free_map(fn.support)
        log_det = -free.forward_and_log_det(x)[1]
        return self.default * sum_last(log_det, fn.event_dim - free.domain.event_dim)


def _or_one(value: Array | None) -> Array:
    return 1.0 if value is None else value
