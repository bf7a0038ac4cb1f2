"""Whether a distribution's parameters meet their constraints.

NumPyro checks them only outside `jit`, and many of its formulas stay finite where they fail.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.util import lazy_property

from reparam.pytree import Array, is_constant, namespace
from reparam.transforms import supports
from reparam.transforms.wrappers import unwrap

# Where NumPyro's distributions, and ours, keep those that they are made of.
_PARTS = (
    "base_dist", "init_dist", "marginal_dist", "mixing_distribution", "component_distribution",
    "component_distributions", "law", "stacked",
)  # fmt: skip
# Probabilities that are computed by subtraction may miss their range by a few rounding errors.
_ROUNDING_ERRORS = 16
_SUM_TOLERANCE = 1e-3


def _meets(constraint: Any, value: Array) -> Array | None:
    """Whether `value` is in the closure of `constraint`, by event. None if it needs no check."""
    xp, base = namespace(value), supports.elementwise(constraint)
    slack = _ROUNDING_ERRORS * jnp.finfo(jnp.result_type(value, float)).eps
    if base is constraints.simplex:
        return (value >= -slack).all(-1) & (abs(value.sum(-1) - 1) < _SUM_TOLERANCE)
    if base is constraints.ordered_vector:
        return (xp.diff(value) >= 0).all(-1)
    low, high = getattr(base, "lower_bound", -math.inf), getattr(base, "upper_bound", math.inf)
    if base is constraints.circular or (low, high) == (-math.inf, math.inf):
        # A matrix that is not positive definite gives NaN by itself, as does a NaN.
        return None
    slack = slack if (low, high) == (0, 1) else 0
    inside = value >= low - slack
    inside = inside if high == math.inf else inside & (value <= high + slack)
    return xp.all(inside, tuple(range(-constraint.event_dim, 0)))


def _own_checks(core: dist.Distribution, constants: bool) -> Iterator[tuple[str, Array]]:
    for name, constraint in core.arg_constraints.items():
        if constraints.is_dependent(constraint) or (
            isinstance(getattr(type(core), name, None), lazy_property) and name not in vars(core)
        ):
            continue
        value = getattr(core, name, None)
        if value is None or (is_constant(value) and not constants):
            continue
        value = namespace(value).asarray(value)
        if (valid := _meets(constraint, value)) is not None:
            yield name, valid
        elif constants:
            yield name, (value == value).all(tuple(range(-constraint.event_dim, 0)))
    low, high = vars(core).get("low"), vars(core).get("high")
    if low is not None and high is not None and (constants or not is_constant((low, high))):
        yield "high", low <= high


def _broadcasts(a: Array, shape: tuple[int, ...]) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(np.shape(a)[::-1], shape[::-1]))


def parameter_checks(fn: dist.Distribution, *, constants: bool = False) -> Iterator[tuple]:
    """Each parameter's name, and where it is valid or masked. `constants` includes those."""
    core, _, mask = unwrap(fn)
    if mask is False or not isinstance(core, dist.Distribution):
        return
    checks = list(_own_checks(core, constants))
    for field in _PARTS:
        parts = getattr(core, field, None)
        for part in parts if isinstance(parts, list | tuple) else [parts]:
            if isinstance(part, dist.Distribution):
                # A mixture's components have one more axis than its mask.
                extra = len(unwrap(part).core.batch_shape) - len(core.batch_shape)
                checks += [
                    (name, namespace(ok).all(ok, tuple(range(-min(extra, np.ndim(ok)), 0))))
                    for name, ok in parameter_checks(part, constants=constants)
                ]
    for name, valid in checks:
        masked = mask is not None and _broadcasts(valid, np.shape(mask))
        yield name, valid | namespace(mask).logical_not(mask) if masked else valid


def log_validity(fn: dist.Distribution) -> Array:
    """0, or -inf if a parameter is outside its constraint. It has no gradient to pay for."""
    checks = [jnp.all(valid) for _, valid in parameter_checks(fn)]
    return jnp.where(jnp.all(jnp.stack(checks)), 0.0, -jnp.inf) if checks else 0.0
