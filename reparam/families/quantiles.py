"""Quantiles of families for which NumPyro has only a CDF."""

from collections.abc import Callable

import jax.numpy as jnp
from numpyro import distributions as dist

from reparam.pytree import Array
from reparam.transforms import roots
from reparam.transforms.unconstrain import free_map


def quantile(core: dist.Distribution, q: Array) -> Array:
    """`core.icdf(q)`, or the root: NumPyro's Gamma and Beta quantiles need TensorFlow."""
    try:
        return core.icdf(q)
    except NotImplementedError, ImportError:
        return invert(core, core.cdf, q)


def invert(
    core: dist.Distribution, fn: Callable, target: Array, start: Array = 0.0, tolerance: float = 0.0
) -> Array:
    """The value of `core` at which the rising `fn` is `target`, from an unconstrained `start`."""
    free = free_map(core.support)
    target = target + jnp.zeros(core.batch_shape)

    def value(t: Array) -> Array:
        return free.inv(free.sign * t)

    return value(
        roots.solve(lambda t: fn(value(t)), target, free.sign * start, tolerance=tolerance)
    )
