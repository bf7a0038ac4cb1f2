"""Sending points through a map and back, and measuring what that does to them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from numpyro.distributions.constraints import Constraint

from reparam.concrete import evaluate
from reparam.errors import ReparamError
from reparam.pytree import Array, Record, Shape, static
from reparam.transforms import charts
from reparam.transforms.base import Transform, as_float, sum_last
from reparam.transforms.bijection import Bijection
from reparam.transforms.joint import Joint
from reparam.transforms.stack import Stack
from reparam.transforms.unconstrain import free_map

MOST_POINTS = 64
_MOST_DENSE = 64


class Pair(Record):
    """A map with the sets on each side."""

    map: Any
    sources: tuple[Constraint, ...]
    targets: tuple[Constraint, ...]
    name: str = static()
    backwards: bool = static(default=False)

    @property
    def label(self) -> str:
        """What messages call the direction that is taken first."""
        return f"the inverse of {self.name}" if self.backwards else self.name

    @property
    def reverse(self) -> Pair:
        """The same map, starting from the other side."""
        return Pair(self.map, self.targets, self.sources, self.name, not self.backwards)

    def _run(self, values: Sequence[Array], *, forward: bool) -> list[Array]:
        own = self.map
        if isinstance(own, Joint):
            return own.to_coordinates(*values) if forward else own.to_values(*values)
        if not isinstance(own, Bijection):
            return [own(*values) if forward else own.inv(*values)]
        # The functions themselves, before any rounding is undone.
        fn = own.forward if forward else own.inverse or own.solve
        event_dim = (own.domain if forward else own.codomain).event_dim
        for _ in range(values[0].ndim - event_dim if event_dim else 0):
            fn = jax.vmap(fn)
        return [as_float(fn(*values))]

    def there(self, *values: Array) -> list[Array]:
        """From the sources to the targets."""
        return self._run(values, forward=not self.backwards)

    def back(self, *values: Array) -> list[Array]:
        """From the targets to the sources."""
        return self._run(values, forward=self.backwards)


class RoundTrip(NamedTuple):
    """Each field has one array per site, whose first axis lists the points.

    Distances are in the unconstrained coordinates of the sources.
    """

    x: list[np.ndarray]
    y: list[np.ndarray]
    returned: list[np.ndarray]
    error: list[np.ndarray]
    # How far one rounding error in y, and one in x, moves the point.
    map_rounding: list[np.ndarray]
    own_rounding: list[np.ndarray]
    # How far x is from the point that was asked for.
    misplaced: list[np.ndarray]

    def rounding(self) -> np.ndarray:
        """By point and coordinate, how far rounding on both sides can move the point."""
        return by_point(self.map_rounding) + by_point(self.own_rounding)

    def past_floats(self) -> np.ndarray:
        """By point and element, whether y has overflowed or is held at the least float."""
        size, info = np.abs(by_point(self.y)), np.finfo(self.y[0].dtype)
        return (size > info.max / 4) | ((size > 0) & (size < 4 * info.tiny))


def _rounded(values: Sequence[Array]) -> list[Array]:
    """Each array three times: as it is, and one rounding error to either side."""
    rng = np.random.default_rng(0)
    stacks = []
    for x in values:
        signs = np.multiply.outer([0, 1, -1], rng.choice([-1, 1], x.shape))
        stacks.append(x * (1 + jnp.finfo(x.dtype).eps * signs).astype(x.dtype))
    return stacks


def _measure(pair: Pair, points: list[Array]) -> tuple:
    frees = [free_map(support) for support in pair.sources]
    # Without the barriers XLA would cancel a log against an exp, overflow and all.
    x = optimization_barrier([free.inv(t) for free, t in zip(frees, points)])
    y = optimization_barrier(pair.there(*x))
    returned = optimization_barrier(jax.vmap(pair.back)(*_rounded(y)))
    if [a.shape[1:] for a in returned] != [a.shape for a in x]:
        raise ReparamError(
            f"a round trip turns the shapes {[a.shape for a in x]} into "
            f"{[a.shape[1:] for a in returned]}. Return one array for each site, in its shape."
        )
    both = [jnp.concatenate(parts) for parts in zip(_rounded(x), returned)]
    return x, y, [a[0] for a in returned], [jax.vmap(free)(a) for free, a in zip(frees, both)]


def _measure_all(pair: Pair, points: list[Array]) -> tuple:
    return jax.vmap(partial(_measure, pair))(points)


def round_trip(pair: Pair, points: Sequence[np.ndarray]) -> RoundTrip | None:
    """The trip from these unconstrained points, or None if the map closes over traced latents."""
    dtype = jnp.result_type(float)
    with np.errstate(all="ignore"):
        # A name holds parameters, and would keep sites from sharing one program.
        found = evaluate(_measure_all, pair.replace(name=""), [t.astype(dtype) for t in points])
        if found is None:
            return None
        x, y, returned, free = found

        def distance(origin: int, *others: int) -> list[np.ndarray]:
            gaps = (np.abs(t[:, others].astype(float) - t[:, [origin]]).max(1) for t in free)
            return [np.nan_to_num(gap, nan=np.inf, posinf=np.inf) for gap in gaps]

        misplaced = [np.abs(t[:, 0] - asked) for t, asked in zip(free, points)]
        return RoundTrip(
            x, y, returned, distance(0, 3), distance(3, 4, 5), distance(0, 1, 2), misplaced
        )


def needs_log_det_check(transform: Transform, shape: Shape) -> bool:
    """Whether a user wrote its log-determinant, and autodiff can afford it at many points."""
    layers = Stack(transform).layers
    own = (getattr(layer, "transform", layer) for layer in layers if not layer.trusted)
    event_dim = Stack(layers).event_dim
    small = math.prod(shape[len(shape) - event_dim :]) <= _MOST_DENSE
    return small and not all(isinstance(layer, Bijection) for layer in own)


def autodiff_log_det(transform: Transform, x: Array) -> Array:
    """log|det dy/dx| for each event."""
    event_dim = transform.domain.event_dim
    if any(layer.domain.event_dim for layer in Stack(transform).layers):
        charted = charts.Charted(
            lambda x: [transform(x)], [x], [transform.domain], [transform.codomain]
        )
        return charted.log_det(x.ndim - event_dim)
    return sum_last(jnp.log(jnp.abs(jax.jvp(transform, (x,), (jnp.ones_like(x),))[1])), event_dim)


def _log_dets(transform: Transform, x: Array) -> tuple[Array, Array, Array]:
    def one(x: Array) -> tuple[Array, Array, Array]:
        y, claimed = transform.forward_and_log_det(x)
        return claimed, -transform.inverse_and_log_det(y)[1], autodiff_log_det(transform, x)

    return jax.vmap(one)(x)


def log_dets(transform: Transform, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """log|det dy/dx| at each point, by the forward method, by the inverse one, and by autodiff."""
    return evaluate(_log_dets, transform, x)


def by_point(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """One row for each point, over all sites."""
    return np.concatenate([np.reshape(a, (len(a), -1)) for a in arrays], 1, dtype=float)


def rows_for(shapes: Sequence[Shape]) -> int:
    """How many points to try, so that a large site takes little longer than a small one."""
    return 2 * int(np.clip(2**14 // max(sum(map(math.prod, shapes)), 1), 1, MOST_POINTS // 2))
