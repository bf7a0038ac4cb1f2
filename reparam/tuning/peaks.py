"""Finding the peaks of the density from dispersed starts.

The climbs are in `w`, where a hierarchy's peak is near its mass and not down a funnel's neck.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from reparam.sampler.sampler import Sampler
from reparam.transport.coordinates import Coordinates, Scores
from reparam.transport.fisher import ScoredPoints
from reparam.tuning.climbing import Peaks, climb
from reparam.tuning.state import TuningState

# This many points are tried for each start, and the climbs hold at most this many numbers.
_SCREENED = 2
_MOST_NUMBERS = 400_000
_LEAST_STARTS = 16


class LocalOptima(NamedTuple):
    """Distinct ends of climbs, highest first, with the number of independent starts for each."""

    ends: Scores
    converged: np.ndarray
    hits: np.ndarray
    starts: int
    # The log density of a typical draw.
    level: float
    # The log of how much more volume the starts covered than the chains do.
    log_room: float


def _whitened(coordinates: Coordinates, scores: Scores) -> ScoredPoints:
    """Only by the linear maps, since a flow is wild far from its draws."""
    whitening = coordinates.transform
    return ScoredPoints(scores.w, scores.score_w).through(whitening.diagonal, whitening.linear)


def _to_w(coordinates: Coordinates, x: np.ndarray) -> np.ndarray:
    for layer in (coordinates.transform.linear, coordinates.transform.diagonal):
        x = layer.inverse_and_log_det(x)[0]
    return x


def _dispersed(
    sampler: Sampler, coordinates: Coordinates, rng: np.random.Generator, count: int
) -> np.ndarray:
    """Two thirds from the prior, and the rest from NumPyro's box. Half of each are the best."""
    starts = []
    for size, is_box in ((count - count // 3, False), (count // 3, True)):
        shape = (_SCREENED * size, coordinates.layout.dim)
        points = rng.uniform(-2, 2, shape) if is_box else sampler.starts.from_prior(rng, shape[0])
        scores = sampler.score(coordinates, points, is_box)
        valid = np.flatnonzero(np.isfinite(scores.log_density_w + scores.score_w.sum(1)))
        best = valid[np.argsort(-scores.log_density_w[valid])[: size // 2]]
        rows = list(dict.fromkeys([*best, *valid]))[:size]
        starts.append(_whitened(coordinates, scores.take(np.array(rows, int))).x)
    return np.concatenate(starts)


def _nearby(sampler: Sampler, state: TuningState, rng: np.random.Generator) -> np.ndarray:
    """Where chains are or were, their mirror images, and a halo. A vague prior misses all these."""
    known = np.array([*state.positions, -state.positions[0], *state.abandoned])
    radii = np.geomspace(3, 300, state.settings.search_starts // 8)[:, None]
    halo = radii * rng.normal(size=(len(radii), state.dim))
    at_known = _whitened(state.coordinates, sampler.score(state.coordinates, known)).x
    return np.concatenate([at_known, halo])


def _distinct(peaks: Peaks, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The highest of each group of ends that are alike, and the `counted` ends in each group."""
    order = np.argsort(-peaks.height)
    left, leaders, hits = order[np.isfinite(peaks.height[order])], [], []
    while len(left):
        x, height = peaks.x[left[0]], peaks.height[left[0]]
        near = np.abs(peaks.x[left] - x).max(1) < 1 + 0.1 * np.abs(x).max()
        # A climb that was cut short may be anywhere below its peak.
        alike = near & (~peaks.converged[left] | (peaks.height[left] > height - 0.5))
        alike[0] = True
        leaders.append(left[0])
        hits.append(counted[left[alike]].sum())
        left = left[~alike]
    return np.array(leaders, int), np.array(hits, int)


def find_peaks(sampler: Sampler, state: TuningState, rng: np.random.Generator) -> LocalOptima:
    """Climb from ever more starts, while most find a peak and few find the highest."""
    settings, coordinates, spent = state.settings, state.coordinates, sampler.gradients
    assert state.fit.scores is not None
    level = float(np.median(state.fit.scores.log_density_w))
    eps = float(jnp.finfo(jnp.result_type(float)).eps)

    def evaluate(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = sampler.score(coordinates, _to_w(coordinates, x), True)
        heights, u = scores.log_density_w, coordinates.layout.split(scores.u)
        for block in coordinates.blocks.values():
            heights = np.where(block.follows(u), heights, -np.inf)
        return heights, _whitened(coordinates, scores).score

    room = max(_MOST_NUMBERS // state.dim, _LEAST_STARTS)
    nearby = _nearby(sampler, state, rng)
    x = np.concatenate(
        [nearby, _dispersed(sampler, coordinates, rng, min(settings.search_starts, room))]
    )
    log_room = np.log(np.maximum(np.nan_to_num(np.abs(x)).max(0), 1)).sum()
    peaks = climb(evaluate, x, settings.climbing_steps, level, eps)
    while True:
        leaders, hits = _distinct(peaks, np.arange(len(peaks.x)) >= len(nearby))
        starts = len(peaks.x) - len(nearby)
        if (
            peaks.converged[leaders].sum() < 3
            or peaks.converged.mean() < 0.5
            or hits[peaks.converged[leaders]][0] >= settings.enough_hits
            or not 0 < 2 * starts <= min(settings.most_search_starts, room)
            or 2 * (sampler.gradients - spent) > settings.most_search_gradients
            or not len(
                x := _dispersed(sampler, coordinates, rng, max(starts, settings.search_starts))
            )
        ):
            break
        more = climb(evaluate, x, settings.climbing_steps, level, eps)
        peaks = Peaks(*map(np.concatenate, zip(peaks, more)))
    ends = sampler.score(coordinates, _to_w(coordinates, peaks.x[leaders]), True)
    return LocalOptima(ends, peaks.converged[leaders], hits, len(peaks.x), level, float(log_room))
