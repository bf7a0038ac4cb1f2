"""Checks of users' maps that need no prior. Each failure is a refusal that gives the reason."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.concrete import evaluate
from reparam.errors import ReparamError
from reparam.pytree import Array, Shape
from reparam.transforms import autodiff, charts, supports
from reparam.transforms.base import Transform
from reparam.transforms.bijection import Bijection, limit_at
from reparam.transforms.matrices import balanced
from reparam.transforms.round_trips import (
    MOST_POINTS,
    Pair,
    RoundTrip,
    by_point,
    log_dets,
    round_trip,
    rows_for,
)
from reparam.transforms.unconstrain import free_map

# Half of the points are near the centre of the unconstrained space, where formulas keep their
# digits. The others reach sizes of 1e-10 and 1e10, and test only supports and direction.
_NEAR, _FAR = 2.5, 23.0


@contextmanager
def running(label: str) -> Iterator[None]:
    """Turn whatever a user's function raises into a refusal."""
    try:
        yield
    except ReparamError:
        raise
    except Exception as error:
        raise ReparamError(
            f"{label} raised {type(error).__name__}: {str(error).partition(chr(10))[0]} Write it "
            "with jax.numpy, for values of this site's shape."
        ) from error


def _points(support: Constraint, shape: Shape, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` unconstrained points near the centre, and then as many far from it."""
    free_shape = free_map(support).forward_shape(shape)
    near, far = rng.uniform(-1, 1, (2, count, *free_shape))
    if supports.ends(support) is None:
        # A large matrix with entries of this size would be all but singular.
        return np.concatenate([near, far]) * _NEAR / shape[-1] ** (support.event_dim > 1)
    far = _FAR * far
    if supports.is_real(support):
        far = np.sinh(far)
    return np.concatenate([_NEAR * near, far])


def require_square(label: str, inputs: int, outputs: int) -> None:
    """Refuse a map between spaces of different dimension."""
    if inputs != outputs:
        raise ReparamError(
            f"{label} maps {inputs} dimensions to {outputs}. A map that collapses or adds a "
            "dimension has deficient rank and no density. Return as many free numbers as it "
            "takes, and declare any constraint on them, such as a simplex."
        )


def _membership(values: list[Array], sets: list[Constraint]) -> list[Array]:
    def off_set(x: Array, support: Constraint) -> Array:
        free = free_map(support)
        # The chart reads only the free entries, so the others show in what comes back.
        axes = tuple(range(-supports.elementwise(support).event_dim, 0))
        gap = jnp.abs(free.inv(free(x)) - x).max(axes)
        return ~(gap <= 10 * math.sqrt(jnp.finfo(x.dtype).eps) * jnp.abs(x).max(axes))

    return [off_set(x, support) for x, support in zip(values, sets)]


def require_inside(
    label: str, values: Sequence[Array], sets: Sequence[Constraint], *, overflow: bool = False
) -> None:
    """Refuse values outside their declared supports. With `overflow`, only past an interval."""
    for value, support in zip(map(np.asarray, values), sets):
        if (ends := supports.ends(support)) is not None:
            low, high = (np.asarray(end, float) for end in ends)
            slack = 64 * np.finfo(value.dtype).eps
            outside = (value < low - slack * np.abs(low)) | (value > high + slack * np.abs(high))
            outside |= np.isnan(value) & (not overflow)
        else:
            outside = np.array(False) if overflow else evaluate(_membership, [value], [support])[0]
        if outside.any():
            shown = np.array2string(value[outside][0], precision=4, threshold=9).replace("\n", "")
            raise ReparamError(
                f"{label} gives {shown}, outside the support {supports.describe(support)}. "
                "Declare supports that it maps onto each other (domain= and codomain=, or a "
                "Joint's supports=), or change the map."
            )


def not_undone(pair: Pair, trip: RoundTrip, wrong: np.ndarray) -> ReparamError:
    """The refusal for a trip that is `wrong`, by point and unconstrained coordinate."""
    row = int(np.argmax(wrong.any(1)))
    x, returned = by_point(trip.x)[row], by_point(trip.returned)[row]
    with np.errstate(all="ignore"):
        moved = np.nan_to_num(np.abs(returned - x) / (np.abs(x) + np.abs(returned)), nan=0.0)
    i = int(np.argmax(wrong[row] if len(x) == wrong.shape[1] else moved + np.isnan(returned)))
    return ReparamError(
        f"the round trip through {pair.label} takes {x[i]:.6g} to {returned[i]:.6g}. The map is "
        "not one-to-one on this support, the inverse is wrong, or the declared supports do not "
        "fit. Correct the inverse, or declare supports that it maps onto each other."
    )


def _separate_axes(pair: Pair, x: list[Array]) -> Array:
    return charts.Charted(pair.there, x, pair.sources, pair.targets).separate_axes()


def separate_axes(pair: Pair, trip: RoundTrip, row: int = 0) -> int:
    """How many leading axes list elements that the map treats separately, at one point."""
    if not all(np.ndim(a[row]) for a in (*trip.x, *trip.y)):
        return 0
    return int(evaluate(_separate_axes, pair, [x[row] for x in trip.x]))


def _blocks(pair: Pair, x: list[Array], axes: int) -> Array | None:
    charted = charts.Charted(pair.there, x, pair.sources, pair.targets)
    if not 1 < autodiff.block_size(charted.point, axes) <= autodiff.DENSE_LIMIT:
        return None
    return autodiff.jacobian(charted, charted.point, axes)[1]


def _require_full_rank(pair: Pair, trip: RoundTrip, row: int) -> None:
    axes = separate_axes(pair, trip, row)
    blocks = evaluate(partial(_blocks, axes=axes), pair, [x[row] for x in trip.x])
    if blocks is None:
        return
    eps = np.finfo(blocks.dtype).eps
    blocks = blocks[np.isfinite(blocks).all((-2, -1))].astype(float)[:256]
    singular = np.linalg.svd(balanced(blocks), compute_uv=False)
    if len(blocks) and np.mean(singular[:, -1] <= 4 * eps * singular[:, 0]) > 0.5:
        raise ReparamError(
            f"{pair.label} collapses a dimension: its Jacobian has deficient rank, so it is not "
            "one-to-one and the result has no density. Add an output that keeps what is lost."
        )


def require_undone(pair: Pair, trip: RoundTrip, points: Sequence[np.ndarray]) -> None:
    """Refuse a trip from `points` that rounding does not explain, or that leaves the targets."""
    tolerance = 10 * math.sqrt(np.finfo(trip.x[0].dtype).eps)
    rounding = trip.rounding()
    # A NaN would excuse itself through `rounding`.
    wrong = by_point(trip.error) > tolerance * (1 + np.abs(by_point(points))) + 16 * rounding
    wrong |= np.isnan(by_point(trip.returned)).any(1, keepdims=True)
    wrong &= ~np.isinf(by_point(trip.returned)).any(1, keepdims=True)
    wrong &= ~trip.past_floats().any(1, keepdims=True)
    if wrong.any() and not pair.backwards:
        _require_full_rank(pair, trip, int(np.argmax(wrong.any(1))))
    require_inside(pair.label, trip.y, pair.targets)
    if wrong.any():
        require_inside(pair.reverse.label, trip.returned, pair.sources, overflow=True)
        raise not_undone(pair, trip, wrong)


def check_side(pair: Pair, shapes: Sequence[Shape]) -> RoundTrip | None:
    """Check that a map takes its sources into its targets, and comes back.

    Returns the trip, whose first half is near the centre; or None, if the map closes over traced
    latents. It is then checked when a sampler starts.
    """
    rng, count = np.random.default_rng(0), rows_for(shapes) // 2
    points = [_points(s, shape, count, rng) for s, shape in zip(pair.sources, shapes)]
    if (trip := round_trip(pair, points)) is None:
        return None
    if isinstance(pair.map, Transform) and not pair.backwards and not pair.map.domain.event_dim:
        _require_elementwise(pair, trip)
    near = RoundTrip(*([a[:count] for a in field] for field in trip))
    require_undone(pair, near, [t[:count] for t in points])
    require_inside(pair.label, trip.y, pair.targets, overflow=True)
    return trip


def trial_shape(layer: Transform, shape: Shape) -> Shape:
    """A few elements in place of `shape`, if nothing in an elementwise layer depends on it."""
    small = tuple(min(n, 3) for n in shape)
    if any(map(np.ndim, jax.tree.leaves(layer))):
        return shape
    try:
        # A closure over an array of the site's shape shows here.
        value = jax.ShapeDtypeStruct(small, jnp.result_type(float))
        fits = jax.eval_shape(lambda x: layer.inv(layer(x)), value).shape == small
    except Exception:
        return shape
    return small if fits else shape


def check_layer(layer: Transform, shape: Shape) -> bool:
    """Check one layer between its own domain and codomain. Says if that was possible yet."""
    event_dim = layer.domain.event_dim
    shape = shape[len(shape) - event_dim :] if event_dim else trial_shape(layer, shape)
    pair = Pair(layer, (layer.domain,), (layer.codomain,), layer.label)
    result = layer.forward_shape(shape)
    size = charts.dimension([layer.domain], [shape])
    require_square(layer.label, size, charts.dimension([layer.codomain], [result]))
    if (trip := check_side(pair, [shape])) is None:
        return False
    reverse = check_side(pair.reverse, [result])
    if reverse is not None and not event_dim and np.isnan(reverse.y[0]).any():
        _require_reached(layer, reverse.x[0], np.isnan(reverse.y[0]))
    if not isinstance(layer, Bijection) and (not event_dim or size <= autodiff.DENSE_LIMIT):
        rows = slice(min(len(trip.x[0]) // 2, 6 if event_dim else MOST_POINTS))
        rounding = by_point(trip.map_rounding)[rows]
        require_log_det(layer, trip.x[0][rows], rounding)
    return True


def check_joint(
    pair: Pair, shapes: Sequence[Shape], new_shapes: Sequence[Shape], *, moving: bool
) -> int | None:
    """Check a map of several sites, and count its separate axes. None if that must wait.

    Sources that are `moving` with the values cannot be tested here, but only by `check_point`.
    """
    sizes = charts.dimension(pair.sources, shapes), charts.dimension(pair.targets, new_shapes)
    require_square(pair.label, *sizes)
    if moving:
        unbounded = (constraints.real if supports.ends(s) else s for s in pair.sources)
        pair = pair.replace(sources=tuple(unbounded))
    elif check_side(pair, shapes) is None:
        return None
    trip = check_side(pair.reverse, new_shapes)
    return None if trip is None else separate_axes(pair.reverse, trip)


def check_point(pair: Pair, values: Sequence[Array]) -> None:
    """Check the round trip from one set of values."""
    points = [np.asarray(free_map(s)(x))[None] for s, x in zip(pair.sources, values)]
    with running(pair.label):
        if np.isfinite(by_point(points)).all() and (trip := round_trip(pair, points)):
            require_undone(pair, trip, points)


def _require_reached(layer: Transform, y: np.ndarray, undefined: np.ndarray) -> None:
    """Refuse a codomain that goes on past the image, to where the inverse is `undefined`."""
    with jax.ensure_compile_time_eval():
        ends = [limit_at(layer, end, y.shape[1:]) for end in supports.ends(layer.domain) or ()]
    low, high = np.minimum(*ends), np.maximum(*ends)
    beyond = undefined & ((y < low) | (y > high))
    if beyond.any():
        raise ReparamError(
            f"{layer.label} never reaches {y[beyond][0]:.4g}, so its image is not the declared "
            f"{supports.describe(layer.codomain)}. Declare "
            f"{supports.describe(supports.between(low, high))}, or leave the codomain out."
        )


def _require_elementwise(pair: Pair, trip: RoundTrip) -> None:
    x, y = trip.x[0], trip.y[0]
    if separate_axes(pair, trip) < x.ndim - 1:
        raise ReparamError(
            f"{pair.label} is declared elementwise, but it mixes elements. Give it a vector "
            "domain and codomain, such as constraints.real_vector."
        )
    y = np.take_along_axis(y, x.argsort(0), 0).astype(float)
    with np.errstate(all="ignore"):
        # Far out, a formula may have lost most of its digits.
        rise = np.diff(y, axis=0) / (
            np.abs(y[1:]) + np.abs(y[:-1]) + np.median(np.abs(np.nan_to_num(y)), 0)
        )
    if np.any((rise > 0.01).any(0) & (rise < -0.01).any(0)):
        raise ReparamError(
            f"{pair.label} is not one-to-one on {supports.describe(pair.sources[0])}: it both "
            "rises and falls. For a density, declare its branches with reparam.Branches."
        )


def require_log_det(transform: Transform, x: np.ndarray, slack: np.ndarray) -> None:
    """Refuse log-determinants that differ from autodiff's at these points.

    `slack` is the relative rounding error in each element, which autodiff suffers from too.
    """
    *claims, true = log_dets(transform, x)
    for given in claims:
        if given.shape != true.shape:
            raise ReparamError(
                f"the log-determinant of {transform.label} has shape {given.shape[1:]} and should "
                f"have {true.shape[1:]}. Sum it over the domain's event dimensions, and no others."
            )
        tolerance = 10 * math.sqrt(np.finfo(true.dtype).eps) * (1 + np.abs(true))
        with np.errstate(all="ignore"):
            allowed = tolerance + 16 * slack.reshape(*true.shape, -1).sum(-1)
            wrong = ~(np.abs(given - true) <= allowed) & (allowed < 1) & ~np.isinf(given)
        if wrong.any():
            got, right = given[wrong][0], true[wrong][0]
            fix = "Its sign is wrong: flip it" if np.isclose(got, -right, 0.01) else "Correct it"
            raise ReparamError(
                f"the log-determinant of {transform.label} is {got:.4g} where autodiff gives "
                f"{right:.4g}. {fix}, or use reparam.Bijection, which computes it."
            )
