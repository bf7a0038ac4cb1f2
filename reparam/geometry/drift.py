"""Improper posteriors: a direction among the flat priors in which the density never falls."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from reparam.geometry.findings import Finding, ScoredDraws, listed
from reparam.indices import spaced

_MOST_ELEMENTS, _AXES, _ORIGINS, _DISTANCES = 200, 8, 3, 10
# A ray is level if it falls by less than this. It must be followed for this many of the draws'
# spreads, or else for this many units, beyond which an exponential may overflow.
_LEVEL, _SPREADS, _UNITS = 2.0, 5.0, 20.0


def _directions(w: np.ndarray, score: np.ndarray) -> Iterator[np.ndarray]:
    """The axes, the direction with the least score, and those that the draws have drifted in."""
    yield from np.eye(min(w.shape[1], _AXES), w.shape[1])
    if 1 < w.shape[1] < len(w):
        sizes = np.sqrt(np.mean(score**2, 0)) + 1e-150
        yield np.linalg.svd(score / sizes, full_matrices=False).Vh[-1] / sizes
        yield np.linalg.svd(w - w.mean(0), full_matrices=False).Vh[0]
        yield w.mean(0)


def find_drift(draws: ScoredDraws) -> list[Finding]:
    """With proper priors on all sites, there is none."""
    w = draws.scores.w
    columns = draws.columns_of(name for name in draws.columns if draws.target.sites[name].flat)
    columns = columns[np.argsort(-w[:, columns].std(0))[:_MOST_ELEMENTS]]
    origins = draws.scores.take(spaced(len(w), _ORIGINS))
    farthest = float(jnp.finfo(jnp.result_type(float)).eps) ** -0.25
    for direction in _directions(w[:, columns], draws.scores.score_w[:, columns]):
        unit = np.zeros(w.shape[1])
        unit[columns] = direction / np.linalg.norm(direction)
        width = max(float((w @ unit).std()), 1e-300)
        distances = np.geomspace(min(width, _UNITS), farthest * width, _DISTANCES)
        points = origins.w[:, None] + np.multiply.outer(np.outer([1, -1], distances), unit)[:, None]
        heights = draws.evaluate(points.reshape(-1, len(unit))).log_density_w
        drops = origins.log_density_w[:, None] - heights.reshape(points.shape[:-1])
        followed = np.logical_and.accumulate(np.isfinite(drops), -1)
        reach = (followed * distances).max(-1)
        level = ~(followed & (drops > _LEVEL)).any(-1) & (reach >= min(_SPREADS * width, _UNITS))
        if level.mean(1).max() > 0.5:
            return [_finding(draws, unit, float(reach[level].min()))]
    return []


def _finding(draws: ScoredDraws, unit: np.ndarray, reach: float) -> Finding:
    columns = np.argsort(-np.abs(unit))[: np.sum(np.abs(unit) > 1e-3)]
    sites, names = draws.sites_of(columns[:_MOST_ELEMENTS]), listed(map(draws.name, columns))
    message = (
        f"The posterior looks improper: as {names} move{' together' if columns[1:].size else 's'}, "
        f"the density does not fall within {reach:.1g} unconstrained units of the draws."
    )
    fix = f"Give {listed(sites)} a proper prior, or remove what the data cannot identify."
    return Finding(
        "improper", sites, message, fix, {"reach": reach}, pair=tuple(columns[:2].tolist())
    )
