"""How a term's quadratic depends on the hyperparameters.

It is measured along each one in turn, with no noise. Most of them scale it: the matrix becomes
`S K S` and the linear part `s S b`, for a diagonal `S` and a number `s`. That holds for a normal
prior's or likelihood's scale, and for a multiplier inside any likelihood. The effect of any other,
such as an autoregression's coefficient, is a sum of fixed quadratics times its features. Where no
few features are exact, the measured quadratics are blended, which keeps them positive definite.
"""

from typing import NamedTuple

import numpy as np

from reparam.indices import spaced
from reparam.transport.joint.features import KNOTS, Features, fit_curves
from reparam.transport.joint.terms import Quadratic, Term, conditional_mode

_GRID = np.linspace(-1, 1, 9)
_MIDDLE = len(_GRID) // 2
# A term that is not quadratic is averaged over as many draws as these many products allow, and
# these many numbers, within limits.
_PRODUCTS, _NUMBERS, _DRAWS = 3000, 2e6, (8, 48)
_LEAST_CHANGE = 1e-3
# A term with more entries is not blended, since each knot would cost as much as all features.
_MOST_BLENDED = 30_000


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
    return np.append(roots[term.rows] * roots[term.columns], height * roots)


def _scaled(term: Term, quadratic: Quadratic, log_scales: np.ndarray) -> Quadratic:
    scales = np.exp(log_scales)
    entries = quadratic.entries * scales[term.rows] * scales[term.columns]
    return Quadratic(entries, quadratic.linear * scales[:-1] * scales[-1])


def _agree(term: Term, a: Quadratic, b: Quadratic, y: np.ndarray, tolerance: float) -> bool:
    """Entries that have underflowed do not count."""
    errors = np.abs(np.concatenate(a) - np.concatenate(b)) / _units(term, b, y)
    return bool((errors[np.isfinite(errors)] <= tolerance).all() and np.isfinite(b.entries).all())


def _log_scales(old: Quadratic, new: Quadratic, tiny: float) -> np.ndarray:
    """Those that give the diagonal of `new`, and its linear part as nearly as can be."""
    before, after = (np.where(x > tiny, x, np.nan) for x in map(_spreads, (old, new)))
    a, b = np.nan_to_num([old.linear / before, new.linear / after], posinf=0, neginf=0)
    a = a * np.isfinite(after)
    return np.log(np.append(after / before, [a @ b / (a @ a) if a.any() else 1.0]))


def _carried(term: Term, y: np.ndarray, log_scales: np.ndarray) -> np.ndarray:
    """The point that gives the same as `y` does once the term is scaled, without the scaling."""
    y = y.copy()
    y[term.elements] *= np.exp(np.clip(np.nan_to_num(log_scales[:-1] - log_scales[-1]), -30, 30))
    return y


def _scaling(term: Term, grid: np.ndarray, typical: Quadratic, y: np.ndarray) -> np.ndarray | None:
    """The log scales at each point of `grid`, if they are its whole effect.

    They are read at zero, where a multiplier leaves the likelihood's own curvature as it is.
    """
    zero, tiny = np.zeros_like(y), term.probe.curvature.tiny**0.4
    first, rows = term.at(grid[_MIDDLE], zero), []
    for h in grid:
        rows.append(_log_scales(first, there := term.at(h, zero), tiny))
        if not _agree(term, _scaled(term, first, rows[-1]), there, zero, _LEAST_CHANGE):
            return None
    near = rows[_MIDDLE - 1]
    there = term.at(grid[_MIDDLE - 1], carried := _carried(term, y, -near))
    holds = _agree(term, _scaled(term, typical, near), there, carried, _LEAST_CHANGE)
    return np.array(rows) if holds and np.isfinite(near).any() else None


def _movers(term: Term, features: Features, y: np.ndarray) -> np.ndarray:
    """The hyperparameters that change the term's derivatives in the block."""
    probe, count = term.probe, len(features.center)
    h = features.center + np.eye(count + 1, count, -1) * features.limits / 2
    vector = probe.steps * np.cos(np.arange(probe.size))
    results = np.stack(probe(term.names, h, y, vector))[..., term.elements]
    return np.flatnonzero((results[:, 1:] != results[:, :1]).any((0, 2)))


def _grid(features: Features, k: int, points: np.ndarray) -> np.ndarray:
    """Values of the hyperparameters in which only one leaves the center."""
    return (
        features.center + np.outer(points, np.arange(len(features.center)) == k) * features.limits
    )


def _modes(terms: list[Term], grid: np.ndarray, middle: np.ndarray) -> list[np.ndarray]:
    """The conditional mode at each point of `grid`, followed outwards from the `middle` one."""
    found = {len(grid) // 2: middle}
    for i in sorted(range(len(grid)), key=lambda i: abs(i - len(grid) // 2))[1:]:
        way = int(np.sign(len(grid) // 2 - i))
        start = 2 * found[i + way] - found.get(i + 2 * way, found[i + way])
        found[i] = conditional_mode(terms, grid[i], start)
    return [found[i] for i in range(len(grid))]


class _Fitter:
    """Fits curves along one hyperparameter at a time, and notes those that are `inexact`."""

    def __init__(self, term: Term, features: Features) -> None:
        self.term, self.features, self.inexact = term, features, list[int]()
        self.at_center = features(features.center)
        self.eps = term.probe.curvature.eps
        self.tolerance = self.eps**0.6

    def curves(self, k: int, grid: np.ndarray, curves: np.ndarray) -> dict[int, np.ndarray]:
        """Each feature's weights, for curves that are zero at the center."""
        own = self.features.of(k)
        design = (self.features(grid) - self.at_center)[:, own]
        used, weights, exact = fit_curves(design, curves, self.tolerance)
        self.inexact += [] if exact else [k]
        return dict(zip(own[used].tolist(), weights))

    def parts(
        self, base: Quadratic, y: np.ndarray, others: dict[int, list]
    ) -> dict[int, Quadratic]:
        """`base` is measured at `y`. `others` has a point for each knot, by hyperparameter."""
        units = np.nan_to_num(_units(self.term, base, y), posinf=0) + 1e-300
        center = np.concatenate(base) / units
        parts = {0: center.copy()}
        for k, points in others.items():
            grid = _grid(self.features, k, KNOTS)
            values = np.array([np.concatenate(self.term.at(*x)) for x in zip(grid, points)]) / units
            values = np.where(np.isfinite(values).all(1, keepdims=True), values, center)
            fitted = self.curves(k, grid[1:-1], values[1:-1] - center)
            if k in self.inexact and len(center) <= _MOST_BLENDED:
                parts |= dict(zip(self.features.knots_of(k).tolist(), values))
                parts[0] -= center
                continue
            for feature, weights in fitted.items():
                reach = np.abs(self.features(grid)[:, feature]).max()
                parts[feature] = weights * (np.abs(weights) * reach > 100 * self.eps)
                parts[0] -= self.at_center[feature] * parts[feature]
        parts[0] *= np.abs(parts[0]) > 100 * self.eps * np.abs(center)
        return {f: Quadratic(*np.split(x * units, [len(base.entries)])) for f, x in parts.items()}


def _averaged(
    term: Term, features: Features, log_scales: np.ndarray, draws: np.ndarray
) -> Quadratic:
    """The mean expansion at some of the probe's `draws`, each carried to the center."""
    probe = term.probe
    count = np.clip(min(_PRODUCTS, _NUMBERS / probe.size) // len(term.pattern.seeds), *_DRAWS)
    points = [
        _carried(term, probe.y[i], features(probe.h[i]) @ log_scales)
        for i in draws[spaced(len(draws), int(count))]
    ]
    mean = Quadratic(*(np.mean(x, 0) for x in zip(*(term.at(features.center, y) for y in points))))
    return term.concave(mean, np.mean(points, 0))


def find_dependence(term: Term, terms: list[Term], features: Features) -> Dependence:
    """That of one of the `terms`, along grids that span the features' limits."""
    probe, center, fitter = term.probe, features.center, _Fitter(term, features)
    y, others = probe.y[-1], {}
    base, log_scales = term.at(center, y), np.zeros((len(fitter.at_center), len(term.elements) + 1))
    for k in _movers(term, features, y).tolist():
        if (curves := _scaling(term, grid := _grid(features, k, _GRID), base, y)) is None:
            others[k] = [y] * len(KNOTS)
            continue
        for feature, weights in fitter.curves(k, grid, curves).items():
            log_scales[feature] = weights
    log_scales[0] = -fitter.at_center @ log_scales
    if not _agree(term, term.at(center, probe.y[0]), base, y, fitter.tolerance):
        # The expansion depends on the point, which must then move with the hyperparameters.
        away = np.abs((probe.h - center) / features.limits).max(1, initial=0)
        if others:
            y = conditional_mode(terms, center, probe.y[away.argmin()])
            base = term.at(center, y)
            others = {k: _modes(terms, _grid(features, k, KNOTS), y) for k in others}
        else:
            base = _averaged(term, features, log_scales, np.flatnonzero(away <= max(away.min(), 1)))
    return Dependence(fitter.parts(base, y, others), log_scales, fitter.inexact)
