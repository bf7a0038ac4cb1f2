"""The regression of downstream scores on an element, and the search for its form.

If the pseudo-observation is right, the score is `k f (m - u)`. For a given factor `f` and given
bends in `m`, that is linear in the unknowns.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from reparam.indices import spaced
from reparam.transport.observation import FACTORS, PseudoObservations

# The search looks at no more draws and elements than this.
_SEARCH_DRAWS, _SEARCH_ELEMENTS = 300, 32
_MOST_BENDS = 2
# The fields of `PseudoObservations` that the search sets.
SEARCHED = ("rates", "shares", "powers", "bends", "limits")


class Problem(NamedTuple):
    """Centred draws. The axes are draws, groups, and the elements that share a precision matrix."""

    score: np.ndarray
    value: np.ndarray
    neighbours: np.ndarray
    features: np.ndarray


class _Solution(NamedTuple):
    """score / f = shared . (1, features) + own . (the group's values, the element's neighbours)."""

    shared: np.ndarray
    own: np.ndarray
    errors: np.ndarray
    residual: np.ndarray
    weights: np.ndarray


class _Trial(NamedTuple):
    loss: float
    form: PseudoObservations
    residual: np.ndarray


def regress(problem: Problem, form: PseudoObservations) -> _Solution:
    """Weighted least squares for every element, with the products that they share formed once."""
    draws, groups, size = problem.score.shape
    strength = form.strength(problem.features[:, None, None], problem.neighbours)
    weights = np.broadcast_to(strength, problem.score.shape).reshape(draws, -1).T
    score = problem.score.reshape(draws, -1).T
    features, neighbours = form.bent(problem.features, problem.neighbours)
    shared = np.column_stack([np.ones(draws), features])
    count = shared.shape[1]
    group = np.broadcast_to(problem.value[:, :, None, :], (draws, groups, size, size))
    own = np.concatenate([group, neighbours], -1).reshape(draws, groups * size, -1)
    own = np.ascontiguousarray(own.transpose(1, 2, 0))
    weighted = own * weights[:, None]
    corner = (weights @ (shared[:, :, None] * shared[:, None]).reshape(draws, -1)).reshape(
        -1, count, count
    )
    cross = weighted @ shared
    gram = np.block([[corner, cross.mT], [cross, weighted @ own.mT]])
    target = np.concatenate([score @ shared, (own @ score[..., None])[..., 0]], -1)
    norms = np.sqrt(np.diagonal(gram, axis1=-2, axis2=-1)) + 1e-150
    outer = norms[..., None] * norms[..., None, :]
    inverse = np.linalg.inv(gram / outer + 1e-10 * np.eye(norms.shape[-1])) / outer
    slopes = (inverse @ target[..., None])[..., 0]
    residual = score - weights * (
        slopes[:, :count] @ shared.T + (slopes[:, None, count:] @ own)[:, 0]
    )
    variance = (residual**2 / weights).sum(1) / max(draws - slopes.shape[1], 1)
    errors = np.sqrt(np.diagonal(inverse, axis1=-2, axis2=-1) * variance[:, None])
    parts = (slopes[:, :count], slopes[:, count:], errors[:, count:])
    return _Solution._make([*(part.reshape(groups, size, -1) for part in parts), residual, weights])


def _copy(form: PseudoObservations) -> PseudoObservations:
    return form.replace(**{name: getattr(form, name).copy() for name in SEARCHED})


class Search:
    """Chooses the factors of `f` and the bends greedily, each on one global or one neighbour."""

    def __init__(self, problem: Problem, form: PseudoObservations) -> None:
        draws, groups, size = problem.score.shape
        rows, columns = spaced(draws, _SEARCH_DRAWS), spaced(groups, _SEARCH_ELEMENTS // size)
        features = problem.features[rows]
        self.problem = Problem._make([*(a[rows][:, columns] for a in problem[:3]), features])
        self.score = self.problem.score.reshape(len(rows), -1)
        inputs = np.broadcast_to(features[:, None], (*self.score.shape, features.shape[1]))
        if size == 1:
            inputs = np.concatenate([inputs, self.problem.neighbours[:, :, 0]], -1)
        self.spread = inputs.std((0, 1)) + 1e-300
        self.inputs, self.draws = inputs / self.spread, draws
        self.best = self._try(form)

    def _try(self, form: PseudoObservations) -> _Trial:
        solution = regress(self.problem, form)
        residual, weights = solution.residual.T, solution.weights.T
        # A likelihood with variance `f`. Among correlated elements, mostly the residual shows `f`.
        squares = (residual**2 / weights).sum(0) * np.exp(np.log(weights).mean(0))
        unexplained = squares / ((self.score**2).sum(0) + 1e-300)
        loss = float(np.log(unexplained + 1e-10).mean())
        return _Trial(loss if np.isfinite(loss) else np.inf, form, residual)

    def _keep_best(self, trials: list[_Trial]) -> bool:
        """Move to the best of `trials`, if it gains more than chance would."""
        best = min([self.best, *trials], key=lambda trial: trial.loss)
        if gains := best.loss < self.best.loss - 0.02 - 6 / self.draws:
            self.best = best
        return gains

    def _add_factor(self, factor: int) -> bool:
        _, start, residual = self.best
        fitted = self.score - residual
        leftover = residual * fitted / (residual.std(0) * fitted.std(0) + 1e-300)
        leftover += (residual**2 / (residual.var(0) + 1e-300) - 1) / 2
        leaning = np.einsum("ne,nej->j", leftover, self.inputs)

        def trial(j: int, steepness: float, share: float = 1.0, power: float = -1.0) -> _Trial:
            new = _copy(start)
            new.rates[factor, j] = rate = power * np.sign(leaning[j]) * steepness
            new.shares[factor], new.powers[factor] = share, power
            if power > 0:
                # Where two precisions add, the mean moves from one measurement to the other.
                new.bends[j], new.limits[j] = rate, share
            return self._try(new)

        likely = product(np.argsort(-np.abs(leaning))[:3], (1.0, 2.0))
        pure = {(j, rate): trial(j, rate) for j, rate in likely if rate * self.spread[j] <= 8}
        if not pure:
            return False
        j, _ = min(pure, key=lambda key: pure[key].loss)
        sums = product([rate for i, rate in pure if i == j], (0.7, 0.3), (-1.0, 1.0))
        mixed = {shape: trial(j, *shape) for shape in sums}
        rate, share, power = min(mixed, key=lambda key: mixed[key].loss)
        near = [trial(j, rate, share + change, power) for change in (-0.2, 0.2)]
        return self._keep_best([*pure.values(), *mixed.values(), *near])

    def _bend(self) -> bool:
        _, start, residual = self.best
        residual = residual / (residual.std(0) + 1e-300)
        curving = np.abs(np.einsum("ne,nej->ej", residual, self.inputs**2 - 1)).mean(0)
        # An exponential of a widely spread input would rest on a few draws.
        likely = [j for j in np.argsort(-curving) if self.spread[j] < 2][:2]
        trials = []
        for j, rate in product(likely, (-1.0, 0.0, 1.0)):
            if rate != start.bends[j]:
                new = _copy(start)
                new.bends[j], new.limits[j] = rate, 0.0
                trials.append(self._try(new))
        return self._keep_best(trials)

    def run(self) -> PseudoObservations:
        """The pseudo-observations with their factors and bends set."""
        if self.inputs.size and self.draws >= 40:
            # A factor would otherwise be chosen to mimic a missing bend.
            self._bend()
            for factor in range(FACTORS):
                if not self._add_factor(factor):
                    break
            for _ in range(_MOST_BENDS):
                if not self._bend():
                    break
        return self.best.form


def fit_observations(
    old: PseudoObservations,
    value: np.ndarray,
    score: np.ndarray,
    features: np.ndarray,
    beside: list,
) -> PseudoObservations:
    """New pseudo-observations, from draws of a site, its downstream score and its regressors."""
    draws, size = len(score), value.shape[-1] if old.is_full else 1
    value = value.reshape(draws, -1, size)
    neighbours = np.zeros((*value.shape, len(beside)))
    for i, neighbour in enumerate(beside):
        neighbours[..., i] = neighbour.reshape(value.shape)
    middle, center, anchors = value.mean(0), features.mean(0), neighbours.mean(0)
    # With few draws, only the smallest globals get a slope.
    usable = np.arange(len(center)) < draws // 4
    problem = Problem(
        score.reshape(value.shape),
        value - middle,
        neighbours - anchors,
        (features - center) * usable,
    )
    blank = {name: np.zeros_like(getattr(old, name)) for name in SEARCHED}
    fitted = Search(problem, old.replace(**blank)).run()
    solution = regress(problem, fitted)

    precision = -solution.own[..., :size]
    values, vectors = np.linalg.eigh((precision + precision.mT) / 2)
    # A precision that noise could explain would put the pseudo-observation far away.
    noise = (
        vectors.mT**2 @ np.diagonal(solution.errors[..., :size], axis1=-2, axis2=-1)[..., None]
    )[..., 0]
    kept = (
        (values > 2 * noise) & (values > 1e-10 * values.max(-1, keepdims=True)) & (values > 1e-30)
    )
    precision = (vectors * np.where(kept, values, 0.0)[..., None, :]) @ vectors.mT
    covariance = (
        vectors * np.where(kept, 1 / np.where(kept, values, 1.0), 0.0)[..., None, :]
    ) @ vectors.mT
    shared, pulls = (
        covariance @ solution.shared,
        solution.own[..., size:] * np.diagonal(covariance, axis1=-2, axis2=-1)[..., None],
    )
    return fitted.replace(
        precision=precision.reshape(old.precision.shape),
        mean=(middle + shared[..., 0]).reshape(old.mean.shape),
        center=center,
        anchors=anchors.reshape(old.anchors.shape),
        slopes=shared[..., 1:].reshape(old.slopes.shape),
        pulls=pulls.reshape(old.pulls.shape),
    )
