"""Fitting each transported site's pseudo-observations to warm-up scores.

The score is taken with later sites' standardized values held still, so repeating the fit passes
messages up a hierarchy.
"""

import numpy as np

from reparam.model.chart import Chart, Slot
from reparam.model.transport import Evidence
from reparam.tuning.engine import Scores
from reparam.tuning.regression import SEARCHED, Problem, Search, regress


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
    problem = Problem(
        score.reshape(value.shape),
        value - middle,
        neighbours - anchors,
        (features - center) * usable,
    )
    blank = {name: np.zeros_like(getattr(old, name)) for name in SEARCHED}
    evidence = Search(problem, old.replace(**blank)).run()
    solution = regress(problem, evidence)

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
