"""Reading, building and describing supports."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints, transforms
from numpyro.distributions.constraints import Constraint

from reparam.pytree import Array, is_constant, is_traced


class Span(constraints.interval):
    """An interval whose ends may be infinite, and may be known only at run time.

    NumPyro recomputes a site's support for each draw only if it is an `interval` or a
    `greater_than`, so this one class also covers the other half-line and event dimensions.
    """

    def __init__(self, lower_bound: Array, upper_bound: Array, event_dim: int = 0) -> None:
        super().__init__(lower_bound, upper_bound)
        self.event_dim = event_dim

    def __call__(self, x: Array) -> Array:
        within = (x >= self.lower_bound) & (x <= self.upper_bound) & jnp.isfinite(x)
        return jnp.all(within, axis=tuple(range(-self.event_dim, 0)))

    def __repr__(self) -> str:
        return f"Span({self.lower_bound}, {self.upper_bound})"

    def feasible_like(self, prototype: Array) -> Array:
        return biject_to(self)(jnp.zeros(jnp.shape(prototype)))

    def tree_flatten(self) -> tuple:
        keys = ("lower_bound", "upper_bound")
        return (self.lower_bound, self.upper_bound), (keys, {"event_dim": self.event_dim})


class _OntoSpan(transforms.Transform):
    """Chooses, element by element, the map that NumPyro uses for that kind of interval."""

    def __init__(self, span: Span) -> None:
        self.span = span

    @property
    def codomain(self) -> Constraint:
        return self.span

    def _ends(self) -> tuple[Array, Array, Array, Array]:
        """Which ends exist, and the ends with finite stand-ins that keep gradients finite."""
        low, high = self.span.lower_bound, self.span.upper_bound
        has_low, has_high = ~jnp.isinf(low), ~jnp.isinf(high)
        low = jnp.where(has_low, low, jnp.where(has_high, high - 1.0, 0.0))
        return has_low, has_high, low, jnp.where(has_high, high, low + 1.0)

    def __call__(self, x: Array) -> Array:
        has_low, has_high, low, high = self._ends()
        gap = jnp.exp(jnp.where(has_low ^ has_high, x, 0.0))
        bounded = low + (high - low) * transforms.SigmoidTransform()(x)
        from_low = jnp.where(has_high, bounded, low + gap)
        return jnp.where(has_low, from_low, jnp.where(has_high, high - gap, x))

    def _inverse(self, y: Array) -> Array:
        has_low, has_high, low, high = self._ends()
        above = jnp.log(jnp.where(has_low, y - low, 1.0))
        below = jnp.log(jnp.where(has_high, high - y, 1.0))
        return jnp.where(has_low, above - below, jnp.where(has_high, below, y))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        has_low, has_high, low, high = self._ends()
        bounded = jnp.log(high - low) - jax.nn.softplus(x) - jax.nn.softplus(-x)
        return jnp.where(has_low & has_high, bounded, jnp.where(has_low | has_high, x, 0.0))

    def tree_flatten(self) -> tuple:
        return (self.span,), (("span",), {})


@biject_to.register(Span)
def _onto_span(span: Span) -> transforms.Transform:
    return transforms.IndependentTransform(_OntoSpan(elementwise(span)), span.event_dim)


def elementwise(support: Constraint) -> Constraint:
    """`support` without the event dimensions that only group its elements."""
    if isinstance(support, Span):
        return Span(support.lower_bound, support.upper_bound)
    return support.base_constraint if isinstance(support, constraints.independent) else support


def with_event_dim(support: Constraint, event_dim: int) -> Constraint:
    """`support`, grouped into events of `event_dim` dimensions."""
    support = elementwise(support)
    if isinstance(support, Span):
        return Span(support.lower_bound, support.upper_bound, event_dim)
    extra = event_dim - support.event_dim
    return constraints.independent(support, extra) if extra > 0 else support


def ends(support: Constraint) -> tuple[Array, Array] | None:
    """The two ends of an interval or of the real line; None for any other support."""
    support = elementwise(support)
    kinds = constraints.greater_than | constraints.less_than | constraints.interval
    if support is constraints.real or isinstance(support, kinds):
        return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)
    return None


def any_infinite(*bounds: Array) -> bool:
    """Whether some element of a bound is known to be infinite."""
    return any(not is_traced(end) and np.any(np.isinf(end)) for end in bounds)


def equals(a: Array, b: Array) -> bool:
    """Whether `a` is known to equal `b` for every element and every value of the latents."""
    return is_constant((a, b)) and bool(np.all(np.equal(a, b)))


def between(low: Array, high: Array) -> Constraint:
    """The plainest constraint with these ends."""
    if not is_constant((low, high)):
        return Span(low, high)
    if equals(high, math.inf):
        if equals(low, -math.inf):
            return constraints.real
        if equals(low, 0):
            return constraints.positive
        if np.all(np.isfinite(low)):
            return constraints.greater_than(low)
    elif np.all(np.isfinite(high)):
        if equals(low, -math.inf):
            return constraints.less_than(high)
        if equals(low, 0) and equals(high, 1):
            return constraints.unit_interval
        if np.all(np.isfinite(low)):
            return constraints.interval(low, high)
    return Span(low, high)


def is_real(support: Constraint) -> bool:
    """Whether `support` is the whole real line, plane or space."""
    return elementwise(support) is constraints.real


def same(a: Constraint, b: Constraint) -> bool:
    """Whether two supports are known to be the same set."""
    ends_a, ends_b = ends(a), ends(b)
    if ends_a is None or ends_b is None:
        return type(elementwise(a)) is type(elementwise(b))
    return all(p is q or equals(p, q) for p, q in zip(ends_a, ends_b))


def keep_inside(x: Array, low: Array, high: Array) -> Array:
    """`x`, moved to the nearest interior float wherever rounding put it on or past an end."""
    dtype = jnp.result_type(x, float)
    info = jnp.finfo(dtype)
    for end, side in ((low, 1), (high, -1)):
        if not equals(end, -side * math.inf):
            size = jnp.where(jnp.isinf(end), 0.0, jnp.abs(jax.lax.stop_gradient(end)))
            edge = (end + side * jnp.maximum(size * info.eps, info.tiny)).astype(dtype)
            x = jnp.where(x < edge if side == 1 else x > edge, edge, x)
    return x


def describe(support: Constraint) -> str:
    """A short name for `support`, such as "(0, inf)" or "simplex"."""

    def number(end: Array) -> str:
        if is_traced(end) or np.unique(end).size > 1:
            return "varies"
        return f"{float(np.ravel(end)[0]) + 0.0:.4g}"

    if is_real(support):
        return "real"
    if (pair := ends(support)) is not None:
        return f"({number(pair[0])}, {number(pair[1])})"
    name = type(elementwise(support)).__name__.lstrip("_")
    return "".join(f" {c.lower()}" if c.isupper() else c for c in name).strip()


def is_fixed(support: Constraint) -> bool:
    """Whether no latent can move `support`."""
    return is_constant(elementwise(support))
