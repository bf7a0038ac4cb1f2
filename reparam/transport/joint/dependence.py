"""How a term's quadratic depends on the hyperparameters.

It is measured along each one in turn, with no noise. Most of them scale it: the matrix becomes
`S K S` and the linear part `s S b`, for a diagonal `S` and a number `s`. That holds for a normal
prior's or likelihood's scale, and for a multiplier inside any likelihood. The effect of any other,
such as an autoregression's coefficient, is a sum of fixed quadratics times its features.
"""

from typing import NamedTuple

import numpy as np

from reparam.indices import spaced
from reparam.transport.joint.features import Features, fit_curves
from reparam.transport.joint.probing import Quadratic, Term

_GRID = np.linspace(-1, 1, 9)
_MIDDLE = len(_GRID) // 2
# A term that is not quadratic is averaged over as many draws as these many products allow, and
# these many numbers, within limits.
_PRODUCTS, _NUMBERS, _DRAWS = 3000, 2e6, (8, 48)
_LEAST_CHANGE = 1e-3


class Dependence(NamedTuple):
    """The sum of `parts`, each times the feature that is its key, and then scaled.

    `log_scales` has the features' weights for each element's `log S`, and last for `log s`. The
    hyperparameters that it follows only within their grid are `inexact`.
    """

    parts: dict[int, Quadratic]
    log_scales: np.ndarray
    inexact: list[int]


def _spreads(quadratic: Quadratic) -> np.ndarray:
    return np.sqrt(np.abs(quadratic.entries[: len(quadratic.linear)]))


def _units(term: Term, like: Quadratic, y: np.ndarray) -> np.ndarray:
    """For the entries and then the linear part, the size against which an error counts."""
    roots = _spreads(like)
    height = np.nanmax(np.abs(like.linear) / roots + np.abs(y[term.elements]) * roots, initial=0)
    return np.append(roots[term.pattern.rows] * roots[term.pattern.columns], height * roots)


def _scaled(term: Term, quadratic: Quadratic, log_scales: np.ndarray) -> Quadratic:
    scales = np.exp(log_scales)
    entries = quadratic.entries * scales[term.pattern.rows] * scales[term.pattern.columns]
    return Quadratic(entries, quadratic.linear * scales[:-1] * scales[-1])


def _agree(term: Term, a: Quadratic, b: Quadratic, y: np.ndarray, tolerance: float) -> bool:
    """Entries that have underflowed do not count."""
    errors = np.abs(np.concatenate(a) - np.concatenate(b)) / _units(term, b, y)
    return not (errors[np.isfinite(errors)] > tolerance).any() and np.isfinite(b.entries).all()


def _log_scales(old: Quadratic, new: Quadratic, tiny: float) -> np.ndarray:
    """Those that give the diagonal of `new`, and its linear part as nearly as can be."""
    before, after = (np.where(x > tiny, x, np.nan) for x in map(_spreads, (old, new)))
    a, b = np.nan_to_num([old.linear / before, new.linear / after], posinf=0, neginf=0)
    a = a * np.isfinite(after)
    return np.log(np.append(after / before, a @ b / (a @ a) if a.any() else 1.0))


def _carried(term: Term, y: np.ndarray, log_scales: np.ndarray) -> np.ndarray:
    """The point that gives the same as `y` does once the term is scaled, without the scaling."""
    y = y.copy()
    y[term.elements] *= np.exp(np.clip(np.nan_to_num(log_scales[:-1] - log_scales[-1]), -30, 30))
    return y


def _scaling(term: Term, grid: np.ndarray, typical: Quadratic, y: np.ndarray) -> np.ndarray | None:
    """The log scales at each point of `grid`, if they are its whole effect.

    They are read at zero, where a multiplier leaves the likelihood's own curvature as it is.
    """
    zero, tiny = np.zeros_like(y), term.probe.curvature.tiny ** 0.4
    first, rows = term.at(grid[_MIDDLE], zero), []
    for h in grid:
        rows.append(_log_scales(first, there := term.at(h, zero), tiny))
        if not _agree(term, _scaled(term, first, rows[-1]), there, zero, _LEAST_CHANGE):
            return None
    near = rows[_MIDDLE - 1]
    there = term.at(grid[_MIDDLE - 1], carried := _carried(term, y, -near))
    holds = _agree(term, _scaled(term, typical, near), there, carried, _LEAST_CHANGE)
    return np.array(rows) if holds and np.isfinite(near).any() else None


def _mean(term: Term, h: np.ndarray, points: list[np.ndarray]) -> Quadratic:
    return Quadratic(*(np.mean(x, 0) for x in zip(*(term.at(h, y) for y in points))))


def _movers(term: Term, features: Features, y: np.ndarray) -> np.ndarray:
    """The hyperparameters that change the term's derivatives in the block."""
    probe, count = term.probe, len(features.center)
    h = features.center + np.eye(count + 1, count, -1) * features.limits / 2
    vector = probe.steps * np.cos(np.arange(probe.size))
    results = np.stack(probe(term.names, h, y, vector))[..., term.elements]
    return np.flatnonzero((results[:, 1:] != results[:, :1]).any((0, 2)))


def find_dependence(term: Term, features: Features) -> Dependence:
    """Along a grid that spans the features' limits."""
    probe, center = term.probe, features.center
    y, at_center, tolerance = probe.y[-1], features(center), probe.curvature.eps**0.6
    typical = term.at(center, y)
    log_scales, others, inexact = np.zeros((len(at_center), len(term.elements) + 1)), {}, []

    def fit(k: int, grid: np.ndarray, curves: np.ndarray) -> dict[int, np.ndarray]:
        own = features.of(k)
        used, weights, exact = fit_curves((features(grid) - at_center)[:, own], curves, tolerance)
        inexact.extend([] if exact else [k])
        return dict(zip(own[used].tolist(), weights))

    for k in _movers(term, features, y).tolist():
        grid = center + np.outer(_GRID, np.arange(len(center)) == k) * features.limits
        if (curves := _scaling(term, grid, typical, y)) is None:
            others[k] = grid
            continue
        for feature, weights in fit(k, grid, curves).items():
            log_scales[feature] = weights
    log_scales[0] = -at_center @ log_scales
    points, base = [y], typical
    if not _agree(term, term.at(center, probe.y[0]), typical, y, tolerance):
        each = len(term.pattern.seeds) * (1 + len(_GRID) * len(others))
        count = np.clip(min(_PRODUCTS, _NUMBERS / probe.size) // each, *_DRAWS)
        rows = spaced(len(probe.y), int(count))
        points = [_carried(term, probe.y[i], features(probe.h[i]) @ log_scales) for i in rows]
        base = _mean(term, center, points)
    units = np.nan_to_num(_units(term, base, points[-1]), posinf=0) + 1e-300
    parts = {0: (constant := np.concatenate(base) / units).copy()}
    for k, grid in others.items():
        curves = np.array([np.concatenate(_mean(term, h, points)) / units - constant for h in grid])
        for feature, weights in fit(k, grid, np.nan_to_num(curves)).items():
            reach = np.abs(features(grid)[:, feature]).max()
            parts[feature] = weights * (np.abs(weights) * reach > 100 * probe.curvature.eps)
            parts[0] -= at_center[feature] * parts[feature]
    if others:
        parts[0] *= np.abs(parts[0]) > 100 * probe.curvature.eps * np.abs(constant)
    split = {f: Quadratic(*np.split(x * units, [len(base.entries)])) for f, x in parts.items()}
    return Dependence(split, log_scales, inexact)
