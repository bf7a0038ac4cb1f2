"""Starting a sampler at values given under the model's own names."""

from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import init_to_uniform

from reparam.errors import ReparamError
from reparam.model.internals import Message, step_of
from reparam.pytree import Array, is_traced
from reparam.transforms import supports
from reparam.transforms.base import as_float


def init_to_value(site: Message | None = None, values: dict[str, Array] | None = None) -> Array:
    """An init strategy that starts at `values`, given under original or new site names.

    Other sites start as with `init_to_uniform`.
    """
    values = values or {}
    if site is None:
        return partial(init_to_value, values=values)
    if site["type"] != "sample" or site["is_observed"]:
        return None
    if site["name"] not in values:
        return init_to_uniform(site)
    fn, value = site["fn"], values[site["name"]]
    if fn.support.is_discrete:
        return value
    shape = fn.shape(site["kwargs"]["sample_shape"])
    value = as_float(value)
    if step_of(site) is not None and value.ndim > len(shape):
        return value
    try:
        value = jnp.broadcast_to(value, shape)
    except ValueError:
        raise ReparamError(
            f"Site {site['name']!r}: the initial value has shape {value.shape}. Give it the "
            f"site's shape, {shape}."
        ) from None
    # A bound that depends on a latent moves between attempts, so only fixed ones are checked.
    fixed = not is_traced(value) and supports.is_fixed(fn.support)
    if fixed and not np.all(fn.support(np.asarray(value))):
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


def init_to_prior(site: Message) -> Array:
    """An init strategy that draws each continuous latent from its prior, if that has a sampler."""
    if site["type"] == "sample" and site["value"] is None and not site["fn"].support.is_discrete:
        fn, shape = site["fn"], site["kwargs"]["sample_shape"]
        # Some of NumPyro's samplers need TensorFlow, and users often leave theirs empty.
        with suppress(NotImplementedError, ImportError):
            if (value := fn.sample(site["kwargs"]["rng_key"], shape)) is not None:
                return jnp.broadcast_to(value, fn.shape(shape))
    return init_anywhere(site)
