"""Init strategies."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.infer import init_to_uniform

from reparam.densities.law import site_of
from reparam.errors import ReparamError
from reparam.families.scales import Diagonal
from reparam.families.table import free_location_scale
from reparam.model.internals import Message, step_of
from reparam.model.sites import CombinedSite, Coordinate
from reparam.pytree import Array, Shape, is_traced
from reparam.transforms import supports
from reparam.transforms.base import as_float
from reparam.transforms.unconstrain import free_map
from reparam.transforms.wrappers import unwrap

# The spread of a uniform variable's logit, and a spread of a log or logit that says nothing.
_FLAT_SPREAD, _VAGUE = 1.6, 20.0


def init_to_value(site: Message | None = None, values: dict[str, Array] | None = None) -> Array:
    """An init strategy that starts at `values`, given under original or new site names.

    Other sites start as with `init_to_uniform`.

    Args:
        site: NumPyro passes this. Leave it out.
        values: The starting values, by site.

    Returns:
        A strategy for `init_strategy=` or `init_loc_fn=`.

    Raises:
        ReparamError: When the model runs, if a value has the wrong shape or is outside its support.

    Example:
        >>> model = reparam.apply(lambda: numpyro.sample("x", dist.Gamma(3, 2)), {"x": "log"})
        >>> start = reparam.init_to_value(values={"x": 1.0})
        >>> first, *_ = numpyro.infer.util.initialize_model(key, model, init_strategy=start)
        >>> print(first.z["x_log"])
        0.0
    """
    values = values or {}
    if site is None:
        return partial(init_to_value, values=values)
    if site["type"] != "sample" or site["is_observed"]:
        return None
    if site["name"] not in values:
        # A large matrix with the usual radius would be all but singular.
        is_matrix = supports.elementwise(site["fn"].support).event_dim > 1
        return init_to_uniform(site, radius=2 / site["fn"].shape()[-1] if is_matrix else 2)
    fn, value = site["fn"], (given := values[site["name"]])
    if fn.support.is_discrete:
        return value
    shape = fn.shape(site["kwargs"]["sample_shape"])
    value = as_float(value)
    # A joint site's shape is only a guess until the model has run once.
    joint = isinstance(fn, CombinedSite) and value.ndim
    if joint or (step_of(site) is not None and value.ndim > len(shape)):
        return value
    try:
        value = jnp.broadcast_to(value, shape)
    except ValueError:
        raise ReparamError(
            f"Site {site['name']!r}: the initial value has shape {value.shape}. Give it the "
            f"site's shape, {shape}."
        ) from None
    # A bound that depends on a latent moves between attempts, so only fixed ones are checked.
    fixed = not is_traced(given) and supports.is_fixed(fn.support)
    with jax.ensure_compile_time_eval():
        outside = fixed and not np.all(fn.support(np.broadcast_to(given, shape)))
    if outside:
        raise ReparamError(
            f"Site {site['name']!r}: the initial value is outside the support "
            f"{supports.describe(fn.support)}. Choose one inside it."
        )
    return value


def init_anywhere(site: Message) -> Array:
    """`init_to_uniform`, which also gives each value of a discrete latent the same chance."""
    if site["type"] != "sample" or site["value"] is not None:
        return None
    fn, key, shape = site["fn"], site["kwargs"]["rng_key"], site["kwargs"]["sample_shape"]
    if fn.support.is_discrete:
        return jax.random.choice(key, fn.enumerate_support(False).ravel(), fn.shape(shape))
    return init_to_uniform(site)


def _from_noise(fn: Any, noise: Array) -> Array | None:
    """A rough prior draw, for a family whose location and scale are known."""
    core, _, mask = unwrap(fn.law.base_dist if isinstance(fn, Coordinate) else fn)
    free = free_map(site_of(fn)[1].support)
    flat = isinstance(core, dist.ImproperUniform) or mask is False
    if flat or isinstance(unwrap(fn).core, dist.Uniform):
        return free.inv(_FLAT_SPREAD * noise)
    if (prior := free_location_scale(fn)) is None:
        return None
    u = prior.loc + prior.scale.times(noise)
    if isinstance(prior.scale, Diagonal) and not supports.is_real(fn.support):
        # Nearly all of a Gamma(0.001, 0.001) lies where floats have ended.
        u = jnp.where(prior.scale.factor > _VAGUE, _VAGUE / 4 * noise, u)
    return free.inv(u)


def init_at_scores(site: Message, scores: Callable[[Shape], Array]) -> Array:
    """An init strategy that puts each element at about these normal scores of its prior."""
    if site["type"] != "sample" or site["value"] is not None or site["fn"].support.is_discrete:
        return None
    fn = site["fn"]
    prior = fn.law.base_dist if isinstance(fn, Coordinate) else fn
    free = free_map(prior.support)
    noise = jnp.asarray(scores(free.forward_shape(prior.shape(site["kwargs"]["sample_shape"]))))
    x = _from_noise(prior, noise)
    x = free.inv(noise) if x is None else x
    return x if prior is fn else fn.law.transform(x)


def init_to_prior(site: Message, noise: dict[str, Array]) -> Array:
    """An init strategy that draws from the prior, or anywhere if the prior has no sampler.

    Where it can it maps a site's unconstrained `noise`, since samplers take seconds to compile.
    """
    if site["type"] != "sample" or site["value"] is not None or site["fn"].support.is_discrete:
        return init_anywhere(site)
    fn, shape = site["fn"], site["kwargs"]["sample_shape"]
    if site["name"] in noise:
        own = noise[site["name"]] if step_of(site) is None else noise[site["name"]][step_of(site)]
        if (value := _from_noise(fn, own)) is not None:
            return value
    # Some of NumPyro's samplers need TensorFlow, and users often leave theirs empty.
    with suppress(NotImplementedError, ImportError):
        if (value := fn.sample(site["kwargs"]["rng_key"], shape)) is not None:
            return jnp.broadcast_to(value, fn.shape(shape))
    return init_anywhere(site)
