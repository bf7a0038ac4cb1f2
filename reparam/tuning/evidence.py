"""Fitting each hierarchical site's pseudo-observations by regression on warm-up scores.

The score of everything downstream of an element is `k f (m - u)` if the
pseudo-observation is right. For a given `f` that is a linear regression. The score is taken with
later sites' standardized values held still, so repeating the fit passes messages up a hierarchy.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from reparam.model.chart import Chart, Slot
from reparam.model.transport import FACTORS, Evidence
from reparam.tuning.engine import Scores

# The search for `f` looks at no more draws and elements than this.
_SEARCH_DRAWS, _SEARCH_ELEMENTS = 300, 32


class _Problem(NamedTuple):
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


def _regress(problem: _Problem, evidence: Evidence) -> _Solution:
    """Weighted least squares for every element, with the products that they share formed once."""
    draws, groups, size = problem.score.shape
    strength = evidence.strength(problem.features[:, None, None], problem.neighbours)
    weights = np.broadcast_to(strength, problem.score.shape).reshape(draws, -1).T
    score = problem.score.reshape(draws, -1).T
    shared = np.column_stack([np.ones(draws), problem.features])
    count = shared.shape[1]
    group = np.broadcast_to(problem.value[:, :, None, :], (draws, groups, size, size))
    own = np.concatenate([group, problem.neighbours], -1).reshape(draws, groups * size, -1)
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
    return _Solution._make([*(part.reshape(groups, size, -1) for part in parts), residual])


def spaced(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, max(min(most, count), 1)).round().astype(int)


def _search_strength(problem: _Problem, evidence: Evidence) -> Evidence:
    """Choose the factors of `f` greedily, each on one global or one neighbour."""
    draws, groups, size = problem.score.shape
    rows, columns = spaced(draws, _SEARCH_DRAWS), spaced(groups, _SEARCH_ELEMENTS // size)
    problem = _Problem._make([*(a[rows][:, columns] for a in problem[:3]), problem.features[rows]])
    score = problem.score.reshape(len(rows), -1)
    inputs = np.broadcast_to(problem.features[:, None], (*score.shape, problem.features.shape[1]))
    if size == 1:
        inputs = np.concatenate([inputs, problem.neighbours[:, :, 0]], -1)
    spread = inputs.std((0, 1)) + 1e-300

    def misfit(evidence: Evidence) -> tuple[float, np.ndarray]:
        residual = _regress(problem, evidence).residual.T
        return float(
            np.log((residual**2).sum(0) / ((score**2).sum(0) + 1e-300) + 1e-10).mean()
        ), residual

    best, residual = misfit(evidence)
    for factor in range(FACTORS if inputs.size and draws >= 40 else 0):
        fitted = score - residual
        leftover = residual * fitted / (residual.std(0) * fitted.std(0) + 1e-300)
        leaning = np.einsum("ne,nej->j", leftover, inputs) / spread
        start, threshold = evidence, best - 0.02 - 6 / draws
        for j, steepness, share in product(
            np.argsort(-np.abs(leaning))[:3], (1.0, 2.0), (1.0, 0.7, 0.3)
        ):
            if steepness * spread[j] > 8:
                continue
            rates, shares = start.rates.copy(), start.shares.copy()
            rates[factor, j], shares[factor] = -np.sign(leaning[j]) * steepness, share
            trial = start.replace(rates=rates, shares=shares)
            loss, trial_residual = misfit(trial)
            if loss < min(best, threshold):
                evidence, best, residual = trial, loss, trial_residual
        if evidence is start:
            break
    return evidence


def _fit_site(slot: Slot, old: Evidence, u: dict[str, np.ndarray], score: np.ndarray) -> Evidence:
    draws = len(score)
    size = slot.free_shape[-1] if old.precision.ndim > old.mean.ndim else 1
    value = u[slot.name].reshape(draws, -1, size)
    features = np.column_stack(
        [np.zeros((draws, 0)), *(u[n].reshape(draws, -1) for n in slot.features)]
    )
    neighbours = np.zeros((*value.shape, len(slot.neighbours)))
    for i, name in enumerate(slot.neighbours):
        neighbours[..., i] = u[name].reshape(value.shape)
    middle, center, anchors = value.mean(0), features.mean(0), neighbours.mean(0)
    # With few draws, only the smallest globals get a slope.
    usable = np.arange(len(center)) < draws // 4
    problem = _Problem(
        score.reshape(value.shape),
        value - middle,
        neighbours - anchors,
        (features - center) * usable,
    )
    evidence = old.replace(rates=np.zeros_like(old.rates), shares=np.zeros_like(old.shares))
    evidence = _search_strength(problem, evidence)
    solution = _regress(problem, evidence)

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
    return evidence.replace(
        precision=precision.reshape(old.precision.shape),
        mean=(middle + shared[..., 0]).reshape(old.mean.shape),
        center=center,
        anchors=anchors.reshape(old.anchors.shape),
        slopes=shared[..., 1:].reshape(old.slopes.shape),
        pulls=pulls.reshape(old.pulls.shape),
    )


def fit_evidence(chart: Chart, scores: Scores) -> Chart:
    """`chart` with new pseudo-observations. A site whose fit is not finite keeps its old ones."""
    u, downstream = chart.split(scores.u), chart.split(scores.downstream)
    evidence = dict(chart.evidence)
    for slot in chart.slots:
        if slot.kind is None:
            continue
        try:
            fitted = _fit_site(slot, evidence[slot.name], u, downstream[slot.name])
        except np.linalg.LinAlgError:
            continue
        if all(np.isfinite(array).all() for array in vars(fitted).values()):
            evidence[slot.name] = fitted
    return chart.replace(evidence=evidence)
