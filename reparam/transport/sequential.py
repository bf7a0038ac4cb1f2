"""The transport of a random walk, one step at a time."""

from typing import Any

import jax
import jax.numpy as jnp

from reparam.families.scales import Increments, LocationScale
from reparam.families.shrinkage import update
from reparam.pytree import Array
from reparam.target.latents import Moved
from reparam.transport.block import Given
from reparam.transport.conditional import Conditional


class Sequential(Conditional, tag="Sequential"):
    """Each step is standardized given the one before it."""

    scale = Increments

    def _prior(self, given: Given) -> Any:
        return self.prior(given, LocationScale(0.0, Increments(1.0)))

    def standardize(self, u: Array, given: Given) -> Array:
        scale = self._prior(given).scale
        previous = u - jnp.diff(u, prepend=0.0)
        shift, spread = update(previous, jnp.expand_dims(scale.factor, -1), *self.observed(given))
        return (scale.solve(u) - shift) / spread

    def move(self, w: Array, given: Given) -> Moved:
        prior = self._prior(given)
        scale = prior.scale.factor

        def step(previous: Array, inputs: tuple) -> tuple[Array, tuple]:
            w, perturbation, mean, precision = inputs
            shift, spread = update(previous, scale, mean, precision)
            residual = shift + spread * w
            u = previous + scale * residual + perturbation
            return u, (u, residual, jnp.log(spread))

        inputs = (w, given.perturbation + jnp.zeros_like(w), *self.observed(given))
        _, outputs = jax.lax.scan(
            step, jnp.zeros(w.shape[:-1]), tuple(jnp.moveaxis(a, -1, 0) for a in inputs)
        )
        u, residual, log_spread = (jnp.moveaxis(a, 0, -1) for a in outputs)
        log_scale = prior.scale.log_det(w.shape)
        return Moved(
            u,
            log_spread.sum(-1) + log_scale,
            None if prior.standard is None else prior.standard.log_prob(residual) - log_scale,
            jnp.expand_dims(scale, -1) ** 2,
        )
