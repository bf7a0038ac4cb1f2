"""Checking a map where its site's prior has mass, in the precision in use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from reparam.densities.law import Pushforward
from reparam.densities.mass import SCORES, Mass, locate
from reparam.densities.routes import FreeLaw, family_behind
from reparam.errors import ReparamError
from reparam.flows.distribution import is_trainable
from reparam.pytree import Shape, is_constant
from reparam.transforms import checks, supports
from reparam.transforms.base import Transform
from reparam.transforms.round_trips import (
    Pair,
    RoundTrip,
    by_point,
    needs_log_det_check,
    round_trip,
    rows_for,
)
from reparam.transforms.stack import Stack
from reparam.transforms.unconstrain import Unconstrain, free_map

# A point that moves by this share of the local spread is lost. Smaller moves count by their square.
_LOST_AT = 0.3
_TOLERATED_LOSS = 0.001
_PADDED_SIZES = (2**12, 2**15)


def share_lost(error: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """From 0 for a point that came back, to 1 for one that did not."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.minimum(error / (_LOST_AT * spread), 1) ** 2, nan=1.0)


def remedy() -> str:
    """What to do about a map that floats cannot carry."""
    wider = ", or start with numpyro.enable_x64()" if jnp.result_type(float) == np.float32 else ""
    return f"Use a map that suits this range, such as 'non_centered' or 'unconstrain'{wider}."


class MappedPriors(NamedTuple):
    """A map, with the prior and the shape of each value that it takes."""

    pair: Pair
    priors: list[dist.Distribution]
    shapes: list[Shape]
    # Whether each element is mapped by itself.
    elementwise: bool = False

    @classmethod
    def of(cls, law: Pushforward) -> MappedPriors | None:
        """The part of a pushforward that is not in closed form, if floats could spoil it."""
        start, layers = family_behind(law.start), law.rest.layers
        own = all(isinstance(layer, Unconstrain) for layer in layers)
        if (own and start.event_dim) or law.is_truncated:
            return None
        elementwise = not any(layer.domain.event_dim for layer in layers)
        shape = law.start.shape()
        if elementwise and law.rest.trusted and not any(map(np.ndim, jax.tree.leaves(layers))):
            # The copies that a plate makes need no check of their own.
            shape = start.shape()
        elif elementwise and not start.shape():
            shape = checks.trial_shape(Stack(layers), shape)
        sets = (supports.elementwise(start.support),), (supports.elementwise(law.support),)
        prior = start.core if isinstance(start, FreeLaw) else start
        # A lone layer shares its compiled program with the checks that it has had by itself.
        pair = Pair(layers[0] if len(layers) == 1 else Stack(layers), *sets, law.transform.label)
        return cls(pair, [law.base_dist if law.is_flat else prior], [shape], elementwise)

    @property
    def layers(self) -> list[Transform]:
        """Those of a stack. A `Joint` has none."""
        return list(Stack(self.pair.map).layers) if isinstance(self.pair.map, Transform) else []

    @property
    def trusted(self) -> bool:
        """Whether rounding is all that can go wrong."""
        return getattr(self.pair.map, "trusted", False)

    @property
    def is_fixed(self) -> bool:
        """Whether no latent can move the priors or a built-in layer."""
        built_in = [layer for layer in self.layers if layer.trusted and not is_trainable(layer)]
        return is_constant((self.priors, built_in))


def _indices(mapped: MappedPriors) -> tuple[list[np.ndarray], np.ndarray]:
    """For each site, which quantile each element takes at each point; and how far out that is."""
    count, middle = len(SCORES), len(SCORES) // 2
    rows = rows_for(mapped.shapes)
    shapes = [free_map(s).forward_shape(n) for s, n in zip(mapped.pair.sources, mapped.shapes)]
    if mapped.elementwise:
        index = (np.arange(rows)[:, None] * count // rows + np.arange(math.prod(shapes[0]))) % count
        return [index.reshape(rows, *shapes[0])], SCORES[index]
    # Several elements far out at once would make a matrix singular.
    intervals = all(supports.ends(support) for support in mapped.pair.sources)
    radius = np.linspace(1, 30 if intervals and rows > 15 else 12, rows)
    rng, indices = np.random.default_rng(0), []
    for shape in shapes:
        size = (*shape[::-1], rows)
        shares = rng.uniform(0.4, 1, size) * rng.choice([-1, 1], size)
        indices.append(middle + np.round(shares * radius).astype(int).T)
    return indices, SCORES[middle + radius.astype(int), None]


def _send(mapped: MappedPriors, points: Sequence[np.ndarray]) -> RoundTrip | None:
    """The round trip. Built-in maps of single numbers share a few programs among all shapes."""
    shape, size = points[0].shape, points[0].size
    if not (mapped.elementwise and mapped.trusted) or any(
        map(np.ndim, jax.tree.leaves(mapped.pair))
    ):
        return round_trip(mapped.pair, points)
    padded = next((n for n in _PADDED_SIZES if n >= size), size)
    trip = round_trip(mapped.pair, [np.resize(points[0], padded)])
    return trip and RoundTrip(*([field[0][:size].reshape(shape)] for field in trip))


def _require_no_fault(mapped: MappedPriors, trip: RoundTrip, spread: np.ndarray) -> np.ndarray:
    """Refuse a user's map that is wrong at any point. Returns where rounding is not to blame."""
    pair = mapped.pair
    checks.require_inside(pair.label, trip.y, pair.targets, overflow=True)
    error = by_point(trip.error)
    rounding = trip.rounding()
    held = ~trip.past_floats()
    held = held & (by_point(trip.y) != 0) if mapped.elementwise else held.all(1, keepdims=True)
    unexplained = held & np.isfinite(error) & (error > 16 * rounding)
    if not all(map(supports.is_real, pair.sources)):
        # A vague prior's spread in the logarithm would excuse anything.
        spread = np.minimum(spread, 6)
    if (wrong := unexplained & (error > _LOST_AT * spread)).any():
        raise checks.not_undone(pair, trip, wrong)
    if mapped.layers and needs_log_det_check(pair.map, mapped.shapes[0]):
        checks.require_log_det(pair.map, trip.x[0], np.where(held, error + rounding, np.inf))
    return unexplained


def _describe_loss(
    mapped: MappedPriors, trip: RoundTrip, loss: np.ndarray, spread: np.ndarray
) -> str:
    at = np.unravel_index(np.argmax(loss), loss.shape)
    kind, label = trip.x[0].dtype.name, mapped.pair.label
    own, by_map = (by_point(a)[at] for a in (trip.own_rounding, trip.map_rounding))
    if own >= max(by_map, by_point(trip.error)[at]) / 4:
        return (
            f"{label} works on values near {by_point(trip.x)[at]:.6g}, where {kind} is too "
            f"coarse for this prior. Its unconstrained spread is {spread[at]:.2g}."
        )
    y = by_point(trip.y)[at[0]]
    shown = y[at[1] if mapped.elementwise else np.argmax(np.nan_to_num(np.abs(y), nan=np.inf))]
    return (
        f"where the prior has mass, {label} gives values such as {shown:.8g}, from which {kind} "
        "cannot recover the site's own."
    )


def find_loss(mapped: MappedPriors, *, informed: bool) -> ReparamError | None:
    """The refusal for a map that loses some of the prior's mass to rounding or overflow.

    A map that is plainly wrong raises instead. If data may have `informed` the site, a vague
    prior's mass is excused, and the draws are left to tell.
    """
    masses: list[Mass] = [m for m in map(locate, mapped.priors) if m is not None]
    if len(masses) < len(mapped.priors):
        return None
    indices, scores = _indices(mapped)
    points, spreads = zip(*(mass.at(index) for mass, index in zip(masses, indices)))
    with checks.running(mapped.pair.label):
        if (trip := _send(mapped, points)) is None:
            return None
        spread = by_point(spreads)
        unexplained = False if mapped.trusted else _require_no_fault(mapped, trip, spread)

    excuses = (mass.vague if informed else mass.beyond_floats for mass in masses)
    excused = by_point([np.broadcast_to(e, t[:1].shape) for e, t in zip(excuses, points)])
    counted = excused == 0 if mapped.elementwise else not excused.any()
    error = np.max([by_point(field) for field in trip[3:]], 0)
    lost, weight = share_lost(error, spread), np.exp(-(scores**2) / 2) + np.zeros_like(error)
    loss = lost * weight * counted
    # One bad element of a large site is a small share of its mass.
    if loss.sum() <= _TOLERATED_LOSS * weight.sum() and loss.max() < 0.3:
        return None
    if (faults := loss * unexplained).sum() > loss.sum() / 2:
        return checks.not_undone(mapped.pair, trip, faults == faults.max())
    return ReparamError(f"{_describe_loss(mapped, trip, loss, spread)} {remedy()}")
