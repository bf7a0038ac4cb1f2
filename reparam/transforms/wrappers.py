"""Seeing through `expand`, `to_event` and `mask`."""

from typing import NamedTuple

import jax.numpy as jnp
from numpyro import distributions as dist

from reparam.pytree import Array


class Unwrapped(NamedTuple):
    """A distribution's family, how many of its batch axes became events, and its mask."""

    core: dist.Distribution
    grouped: int
    mask: Array | None


def _mask_of(masked: dist.MaskedDistribution) -> Array:
    """The mask, which NumPyro shows only in the pytree: as a leaf, or as its one flag."""
    children, structure = masked.tree_flatten()
    leaves = [x for x in children if x is not None and not isinstance(x, dist.Distribution)]
    return leaves[0] if leaves else next(x for x in structure if isinstance(x, bool))


def unwrap(distribution: dist.Distribution) -> Unwrapped:
    """Take the wrappers off. The mask broadcasts against the core's batch."""
    if isinstance(distribution, dist.ExpandedDistribution):
        return unwrap(distribution.base_dist)
    if isinstance(distribution, dist.Independent):
        core, grouped, mask = unwrap(distribution.base_dist)
        return Unwrapped(core, grouped + distribution.reinterpreted_batch_ndims, mask)
    if isinstance(distribution, dist.MaskedDistribution):
        core, grouped, inner = unwrap(distribution.base_dist)
        mask = _mask_of(distribution)
        if mask is False or inner is False:
            return Unwrapped(core, grouped, False)
        mask = jnp.reshape(mask, jnp.shape(mask) + (1,) * grouped)
        return Unwrapped(core, grouped, mask if inner is None else mask & inner)
    return Unwrapped(distribution, 0, None)
