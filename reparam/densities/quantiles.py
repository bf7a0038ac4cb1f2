"""Quantiles of families for which NumPyro has only a CDF."""

import math

import jax
import jax.numpy as jnp
from numpyro import distributions as dist

from reparam.pytree import Array
from reparam.transforms import supports
from reparam.transforms.unconstrain import free_map


def quantile(core: dist.Distribution, q: Array) -> Array:
    """`core.icdf(q)`, or its bisection: NumPyro's Gamma and Beta quantiles need TensorFlow."""
    try:
        return core.icdf(q)
    except (NotImplementedError, ImportError):
        return bisect_cdf(core, q)


def bisect_cdf(core: dist.Distribution, q: Array) -> Array:
    """The point where `core.cdf` reaches `q`, with the gradient that this equation implies."""
    free = free_map(core.support)
    q = q + jnp.zeros(core.batch_shape)
    largest = math.log(jnp.finfo(q.dtype).max) - 1
    real = supports.is_real(core.support)

    def value(t: Array) -> Array:
        return jnp.sinh(t) if real else free.inv(free.sign * t)

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        short = jax.lax.stop_gradient(core.cdf(value(middle))) < q
        return jnp.where(short, middle, bracket[0]), jnp.where(short, bracket[1], middle)

    start = jnp.full_like(q, largest)
    x = jax.lax.stop_gradient(value(jax.lax.fori_loop(0, 70, halve, (-start, start))[1]))
    step = (q - core.cdf(x)) / jax.lax.stop_gradient(jnp.exp(core.log_prob(x)))
    step = jnp.where(jnp.isfinite(step), step, 0.0)
    return x + (step - jax.lax.stop_gradient(step))
