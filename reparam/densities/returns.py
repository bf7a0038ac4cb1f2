"""Where a value of a pushforward comes back after a round trip."""

import jax
import jax.numpy as jnp

from reparam.densities.law import Pushforward
from reparam.families.non_centered import Standardize
from reparam.families.normal_score import Score
from reparam.pytree import Array
from reparam.transforms.base import sum_last
from reparam.transforms.circular import Circular
from reparam.transforms.round_trips import autodiff_log_det, needs_log_det_check
from reparam.transforms.stack import Stack

_LOG_DET_TOLERANCE = 0.05


def returned(law: Pushforward, value: Array) -> Array | None:
    """`value` after the map has been undone and redone, or NaN where its Jacobian fails.

    What is known in closed form is left out, since the density does not pass through it. None if
    that is all there is, or if there is no unique value to come back to.
    """
    first, *others = layers = law.transform.layers
    standard = isinstance(first, Standardize) and first.is_standard and not others
    if law.is_free_law or standard or any(isinstance(layer, Circular) for layer in layers):
        return None
    rest = Stack(others if isinstance(first, Score) else law.rest.layers)
    start, log_det = rest.inverse_and_log_det(value)
    valid = jnp.isfinite(log_det)
    if isinstance(first, Score):
        valid &= sum_last(jnp.abs(start) >= first.reach, rest.event_dim) == 0
    if needs_log_det_check(rest, start.shape):
        valid &= ~(jnp.abs(log_det + autodiff_log_det(rest, start)) > _LOG_DET_TOLERANCE)
    valid = valid[(..., *(None,) * rest.codomain.event_dim)]
    return jnp.where(valid, rest(jax.lax.optimization_barrier(start)), jnp.nan)
