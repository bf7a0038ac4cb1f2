"""Dimensions and Jacobians on constrained sets, taken in the unconstrained coordinates of each.

A simplex of 3 has 2 dimensions, so the Jacobian of a map's entries is singular there. Volumes are
those that NumPyro's densities refer to.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.pytree import Array, Shape
from reparam.transforms import autodiff, supports
from reparam.transforms.base import Transform, sum_last
from reparam.transforms.unconstrain import free_map

Sets = Sequence[Constraint]
_SYMMETRIC = (constraints.positive_definite, constraints.positive_semidefinite)
_CORRELATIONS = (constraints.corr_matrix, constraints.corr_cholesky)
_TRIANGULAR = (
    constraints.lower_cholesky,
    constraints.softplus_lower_cholesky,
    constraints.scaled_unit_lower_cholesky,
)
# A value this many rounding errors past a bound is outside, and not just rounded.
_ROUNDING_ERRORS = 4


def dimension(sets: Sets, shapes: Sequence[Shape]) -> int:
    """How many free numbers there are in values of these shapes."""
    return sum(math.prod(free_map(s).forward_shape(shape)) for s, shape in zip(sets, shapes))


def _is_thin(support: Constraint, shape: Shape) -> bool:
    return dimension([support], [shape]) < math.prod(shape)


def has_fixed_entries(support: Constraint) -> bool:
    """Whether `support` is a thin set that `free_entries` and `along` know."""
    support = supports.elementwise(support)
    kinds = (constraints.simplex, *_CORRELATIONS, *_SYMMETRIC, *_TRIANGULAR)
    return isinstance(support, constraints.zero_sum) or any(support is kind for kind in kinds)


def free_entries(support: Constraint, shape: Shape) -> np.ndarray:
    """The entries of a thin set's value that NumPyro's density is of. They fix the others."""
    if support.event_dim == 2 and not isinstance(support, constraints.zero_sum):
        offset = -any(support is kind for kind in _CORRELATIONS)
        return np.broadcast_to(np.tri(shape[-1], k=offset, dtype=bool), shape)
    index = np.indices(shape, sparse=True)[len(shape) - support.event_dim :]
    return np.broadcast_to(math.prod(own < own.max() for own in index) > 0, shape)


def along(support: Constraint, x: Array, tangent: Array) -> Array:
    """The tangent to a thin set at `x`, from one that moves only the free entries."""
    if support is constraints.simplex or isinstance(support, constraints.zero_sum):
        for axis in range(-support.event_dim, 0):
            last = jnp.arange(x.shape[axis]).reshape(-1, *(1,) * (-1 - axis)) == x.shape[axis] - 1
            tangent = tangent - last * tangent.sum(axis, keepdims=True)
    elif support is constraints.corr_cholesky:
        eye = jnp.eye(x.shape[-1], dtype=x.dtype)
        tangent = tangent - eye * ((x * tangent).sum(-1) / (x * eye).sum(-1))[..., None]
    elif any(support is kind for kind in (constraints.corr_matrix, *_SYMMETRIC)):
        tangent = tangent + jnp.tril(tangent, -1).mT
    return tangent


def chart(support: Constraint, shape: Shape) -> Transform:
    """`free_map` on a set with fewer dimensions than entries, and the identity on any other."""
    return free_map(support if _is_thin(support, shape) else constraints.real)


class Charted:
    """`fn` as a map between the charts of two lists of sets, near `inputs`."""

    def __init__(
        self, fn: autodiff.Map, inputs: Sequence[Array], sources: Sets, targets: Sets
    ) -> None:
        self.fn, self.inputs, self.outputs = fn, inputs, fn(*inputs)
        self.before = [chart(s, jnp.shape(x)) for s, x in zip(sources, inputs)]
        self.after = [chart(s, jnp.shape(y)) for s, y in zip(targets, self.outputs)]
        self.point = [before(x) for before, x in zip(self.before, inputs)]

    def __call__(self, *point: Array) -> list[Array]:
        outputs = self.fn(*(before.inv(u) for before, u in zip(self.before, point)))
        return [after(y) for after, y in zip(self.after, outputs)]

    def separate_axes(self) -> Array:
        """How many leading axes list elements that the map treats separately."""
        sides = zip((*self.before, *self.after), (*self.inputs, *self.outputs))
        most = min(jnp.ndim(value) - own.domain.event_dim for own, value in sides)
        return jnp.minimum(autodiff.separate_axes(self, self.point), most)

    def log_det(self, axes: int) -> Array:
        """log|det| for each element, when the first `axes` axes list separate ones."""

        def volume(charts: list[Transform], values: Sequence[Array]) -> Array:
            terms = (own.forward_and_log_det(value)[1] for own, value in zip(charts, values))
            return sum(sum_last(term, jnp.ndim(term) - axes) for term in terms)

        inner = autodiff.value_and_log_det(self, self.point, axes)[1]
        return inner + volume(self.before, self.inputs) - volume(self.after, self.outputs)


def project(x: Array, support: Constraint) -> Array:
    """`x` with the equalities of `support` restored, which NumPyro tests almost to the digit."""
    support = supports.elementwise(support)
    if support is constraints.simplex:
        return x / x.sum(-1, keepdims=True)
    if support is constraints.corr_matrix:
        return jnp.where(jnp.eye(x.shape[-1], dtype=bool), 1.0, (x + x.mT) / 2)
    if support is constraints.corr_cholesky:
        return jnp.tril(x) / jnp.linalg.norm(jnp.tril(x), axis=-1, keepdims=True)
    if isinstance(support, constraints.zero_sum):
        for axis in range(-support.event_dim, 0):
            x = x - x.mean(axis, keepdims=True)
        return x
    if any(support is kind for kind in _SYMMETRIC):
        return (x + x.mT) / 2
    return jnp.tril(x) if any(support is kind for kind in _TRIANGULAR) else x


def admit(x: Array, support: Constraint) -> tuple[Array, Array]:
    """A user's result with its rounding errors undone, and 0 or -inf for each event of `support`.

    A value that is really outside stays where it is, and has no density.
    """
    if supports.is_real(support):
        return x, jnp.zeros(jnp.shape(x)[: jnp.ndim(x) - support.event_dim], x.dtype)
    if (ends := supports.ends(support)) is None:
        x = project(x, support)
        # Off a thin set, its chart gives NaN by itself.
        thin = _is_thin(support, x.shape)
        inside = jnp.ones(x.shape[: x.ndim - support.event_dim], bool) if thin else support(x)
        return x, jnp.where(inside, 0.0, -jnp.inf)
    slack = _ROUNDING_ERRORS * jnp.finfo(x.dtype).eps * jnp.abs(x)
    beyond = (x + slack < ends[0]) | (x - slack > ends[1])
    x = jnp.where(beyond, x, supports.keep_inside(x, *ends))
    return x, sum_last(jnp.where(beyond, -jnp.inf, 0.0), support.event_dim)
