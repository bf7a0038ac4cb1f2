"""The layers that only tuning uses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from reparam.flows.layer import Layer, per_vector
from reparam.pytree import Array
from reparam.transforms.base import Transform


class LowRank(Layer, tag="LowRank"):
    """Stretches along a few orthonormal directions. Unused directions are zero."""

    directions: Array
    log_stretches: Array

    def _stretch(self, x: Array, log_factors: Array) -> tuple[Array, Array]:
        along = (x @ self.directions) * jnp.expm1(log_factors)
        # Written with `.T`, this would copy the matrix at every step of the sampler.
        y = x + jnp.einsum("dr,...r->...d", self.directions, along)
        return y, per_vector(x, log_factors.sum())

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._stretch(x, -self.log_stretches)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._stretch(y, self.log_stretches)


class Switch(Layer):
    """A flow that costs nothing while it is off, so that turning it on needs no new compilation."""

    flow: Transform
    on: Array

    def _run(self, fn: Callable, x: Array) -> tuple[Array, Array]:
        return jax.lax.cond(self.on > 0, fn, lambda x: (x, per_vector(x)), x)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._run(self.flow.forward_and_log_det, x)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._run(self.flow.inverse_and_log_det, y)
