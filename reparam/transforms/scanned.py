"""Our distributions, after NumPyro's `scan` has stacked them leaf by leaf.

NumPyro expects stacked parameters to broadcast against stacked values. A transform's do not, so we
map over the steps instead.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.constraints import Constraint

from reparam.pytree import Array, Shape


class Scannable(dist.Distribution):
    """A distribution that may be used inside `scan`."""

    # Once stacked, this leaf's shape tells the number of steps.
    pytree_data_fields: tuple[str, ...] = ("steps",)

    def __init__(self, batch_shape: Shape, event_shape: Shape) -> None:
        self.steps: Array = 0.0
        super().__init__(batch_shape, event_shape, validate_args=False)


class Scanned(dist.Distribution):
    """The distributions of one site from every step."""

    pytree_data_fields = ("stacked",)

    def __init__(self, stacked: Scannable) -> None:
        self.stacked = stacked
        super().__init__((len(stacked.steps), *stacked.batch_shape), stacked.event_shape)

    def at_each_step(self, fn: Callable, *values: Array) -> Any:
        """`fn(distribution, *values)` for every step, stacked."""
        # Under a plate, NumPyro puts axes of size 1 after the steps of every leaf.
        extra = tuple(range(1, self.stacked.steps.ndim))
        return jax.vmap(fn)(jax.tree.map(lambda leaf: leaf.squeeze(extra), self.stacked), *values)

    @property
    def support(self) -> Constraint:
        shape = self.stacked.steps.shape[1:] + self.stacked.shape()
        return self.at_each_step(
            lambda fn: jax.tree.map(lambda end: jnp.broadcast_to(end, shape), fn.support)
        )

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        return self.at_each_step(lambda fn, x: fn.log_prob(x), value)

    def log_jacobian(self, value: Array) -> Array:
        """That of each step, for the sites that `reparam` adds."""
        return self.at_each_step(lambda fn, x: fn.log_jacobian(x), value)


@promote_batch_shape.register
def _promote(fn: Scannable) -> dist.Distribution:
    return Scanned(fn) if jnp.ndim(fn.steps) else fn
