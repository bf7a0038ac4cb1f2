"""The maps after the transport, fitted to draws and scores by Fisher divergence.

The linear ones follow Seyboldt, Carlson and Carpenter (arXiv:2603.18845): the best metric is the
geometric mean of the draws' covariance and the inverse of the scores' covariance.
"""

from typing import Any, NamedTuple

import numpy as np

from reparam.flows.direct import ElementwiseAffine, HeavyTails, LowRank
from reparam.indices import spaced

# Limits on the draws that span the linear map, and on the elements that get a skew.
_MOST_DRAWS = 256
MOST_MARGINS = 128


class ScoredPoints(NamedTuple):
    """Draws and their scores, in rows."""

    x: np.ndarray
    score: np.ndarray

    def take(self, rows: np.ndarray) -> ScoredPoints:
        """These rows."""
        return ScoredPoints(self.x[rows], self.score[rows])

    def through(self, *layers: Any) -> ScoredPoints:
        """The points after these layers."""
        for layer in layers:
            self = ScoredPoints(*layer.pull_back(*self)[:2])
        return self

    @property
    def misfit(self) -> float:
        """The Fisher divergence from a standard normal, or infinity."""
        value = float(np.mean(np.sum((self.x + self.score) ** 2, -1)))
        return value if np.isfinite(value) else np.inf

    def worst_direction(self) -> tuple[float, np.ndarray]:
        """The largest root mean square of `x + score` along any direction, and that direction.

        Unlike the misfit, it does not grow with the number of elements that are each nearly right.
        """
        errors = self.x + self.score
        if not np.isfinite(errors).all():
            return np.inf, 1.0 * ~np.isfinite(errors).all(0)
        values, vectors = np.linalg.eigh(errors @ errors.T)
        direction = vectors[:, -1] @ errors
        return float(np.sqrt(values[-1] / len(errors))), direction / (
            np.linalg.norm(direction) or 1
        )


def fit_diagonal(points: ScoredPoints) -> tuple[ElementwiseAffine, ScoredPoints]:
    """The best location and scale for each element, and the points after them."""
    spread, steepness = points.x.std(0), points.score.std(0)
    # A chain that has not moved still shows a scale, through the size of its score.
    fallback = 1 / np.clip(np.sqrt(np.mean(points.score**2, 0)), 1, 1e10)
    moved = (spread > 0) & (steepness > 1e-6 * np.abs(points.score).max(0))
    variance = np.where(
        moved, spread / np.where(moved, steepness, 1), np.maximum(fallback, spread) ** 2
    )
    scale = np.clip(np.sqrt(variance), 1e-12, 1e12)
    layer = ElementwiseAffine.of(points.x.mean(0), np.log(scale))
    return layer, points.through(layer)


def _geometric_mean(spread: np.ndarray, steepness: np.ndarray) -> np.ndarray:
    """The positive definite `M` for which `M @ steepness @ M` is `spread`."""
    root = np.linalg.cholesky(steepness)
    values, vectors = np.linalg.eigh(root.T @ spread @ root)
    half = np.linalg.solve(root.T, vectors * np.maximum(values, 1e-14) ** 0.25)
    return half @ half.T


def _spectra(
    points: ScoredPoints, ridges: tuple[float, ...]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each ridge: directions and log stretches, the largest first."""
    x, score, basis = points.x - points.x.mean(0), points.score - points.score.mean(0), None
    if x.shape[1] > min(_MOST_DRAWS, 2 * len(x)):
        # Work in the span of the leading directions, so that no matrix is d by d.
        rows = spaced(len(x), _MOST_DRAWS)
        both = np.concatenate([x[rows], score[rows]])
        values, vectors = np.linalg.eigh(both @ both.T)
        most = _MOST_DRAWS // 2 if x.shape[1] > _MOST_DRAWS else _MOST_DRAWS
        leading = np.flatnonzero(values > 1e-9 * values[-1])[-most:]
        basis = both.T @ (vectors[:, leading] / np.sqrt(values[leading]))
        x, score = x @ basis, score @ basis
    spectra, covariances = [], [a.T @ a / len(a) for a in (x, score)]
    for ridge in ridges:
        # Rounding must not take a covariance below zero.
        padded = (c + np.diag(ridge + 1e-13 * np.diag(c)) for c in covariances)
        values, vectors = np.linalg.eigh(_geometric_mean(*padded))
        log_stretches = np.log(np.maximum(values, 1e-14)) / 2
        order = np.argsort(-np.abs(log_stretches))
        directions = vectors[:, order] if basis is None else basis @ vectors[:, order]
        spectra.append((directions, log_stretches[order]))
    return spectra


def fit_linear(
    points: ScoredPoints, held: np.ndarray, like: LowRank, *, refit: bool = True
) -> tuple[LowRank, ScoredPoints]:
    """The low-rank map, of the rank that does best on the `held` rows, and the points after it."""
    dim, most = like.directions.shape
    ridges = (1e-7, 0.3) if len(points.x) < 6 * dim else (1e-7,)
    test = points.take(held)
    test = ScoredPoints(test.x - points.x.mean(0), test.score - points.score.mean(0))
    best, choice = test.misfit, None
    for ridge, (directions, log_stretches) in zip(ridges, _spectra(points.take(~held), ridges)):
        x, score = test.x @ directions[:, :most], test.score @ directions[:, :most]
        factor = np.exp(log_stretches[:most])
        losses = test.misfit + np.cumsum(
            np.mean((x / factor + score * factor) ** 2 - (x + score) ** 2, 0)
        )
        if np.nanmin(losses, initial=np.inf) < 0.98 * best:
            best, choice = (
                np.nanmin(losses),
                (ridge, int(np.nanargmin(losses)) + 1, (directions, log_stretches)),
            )
    directions, log_stretches = np.zeros((dim, most)), np.zeros(most)
    if choice is not None:
        ((found, stretches),) = _spectra(points, choice[:1]) if refit else [choice[2]]
        rank = min(choice[1], len(stretches))
        directions[:, :rank], log_stretches[:rank] = found[:, :rank], stretches[:rank]
    layer = LowRank(dim, directions, log_stretches)
    return layer, points.through(layer)


def _margins(weights: np.ndarray) -> tuple[ElementwiseAffine, HeavyTails]:
    return ElementwiseAffine.of(*weights[:2]), HeavyTails.of(*weights[2:])


def _gauss_newton(points: ScoredPoints, weights: np.ndarray, steps: int) -> np.ndarray:
    def residual(weights: np.ndarray) -> np.ndarray:
        return np.add(*points.through(*_margins(weights)))

    # Wider limits would trust the fit in tails that no draw has reached.
    low, high = np.array([[-3, -2, -0.4, -1], [3, 2, 0.4, 1]])[..., None]
    now, reach = residual(weights), np.ones(weights.shape[1])
    for _ in range(steps):
        slopes = np.stack(
            [(residual(weights + 1e-4 * e[:, None]) - now).T / 1e-4 for e in np.eye(4)], 1
        )
        gram = np.nan_to_num(slopes @ slopes.mT) + 0.01 * len(now) * np.eye(4)
        step = np.linalg.solve(gram, np.nan_to_num(slopes @ now.T[..., None]))[..., 0].T
        trial = np.clip(weights - reach * step, low, high)
        then = residual(trial)
        better = (then**2).sum(0) < (now**2).sum(0)
        weights, now = np.where(better, trial, weights), np.where(better, then, now)
        reach = np.where(better, 1.0, reach / 3)
    return weights


def fit_margins(
    points: ScoredPoints, held: np.ndarray
) -> tuple[ElementwiseAffine, HeavyTails, ScoredPoints]:
    """Skew and tail weight for the least normal elements, where they help on the `held` rows."""
    # The mean score is a control variate for the centre, now that correlations are gone.
    centre = np.clip((points.x + points.score).mean(0), -1, 1)
    points = ScoredPoints(points.x - centre, points.score)
    errors = (points.x + points.score) ** 2
    columns = np.argsort(-errors.mean(0))[:MOST_MARGINS]
    columns = columns[errors.mean(0)[columns] > 0.02]
    worst = ScoredPoints(points.x[:, columns], points.score[:, columns])
    fitted = _gauss_newton(worst.take(~held), np.zeros((4, len(columns))), 3)
    after = (np.add(*worst.take(held).through(*_margins(fitted))) ** 2).mean(0)
    helps = after < 0.9 * errors[held][:, columns].mean(0)
    weights = np.zeros((4, points.x.shape[1]))
    columns, worst = columns[helps], ScoredPoints(worst.x[:, helps], worst.score[:, helps])
    weights[:, columns] = _gauss_newton(worst, fitted[:, helps], 2)
    x, score = points.x.copy(), points.score.copy()
    x[:, columns], score[:, columns] = worst.through(*_margins(weights[:, columns]))
    weights[0] += centre
    return *_margins(weights), ScoredPoints(x, score)
