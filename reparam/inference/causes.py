"""Why a run of `nuts` failed, in spite of its tuned coordinates."""

from typing import Any

import numpy as np

from reparam.geometry.examination import (
    LEAST_DRAWS,
    Symptoms,
    chosen_rows,
    faults_of,
    ranked,
    rewrite,
)
from reparam.geometry.findings import Finding, ScoredDraws
from reparam.inference.dimensions import label
from reparam.inference.health import Health
from reparam.sampler.driver import Draws
from reparam.sampler.sampler import Sampler
from reparam.transport.coordinates import Coordinates, Scores


def symptoms_of(health: Health) -> Symptoms:
    """A run that is only short of `min_ess` has none."""
    return Symptoms(bool(set(health.alarms) - {"min_ess"}), "divergences" in health.alarms)


def draws_of(tree: Any, name: str) -> np.ndarray | None:
    """Those of a latent, whether it is the model's own or a registered transform's."""
    groups = (tree[group] for group in ("posterior", "coordinates") if group in tree.children)
    return next((group[label(name)].values for group in groups if label(name) in group), None)


def leading_finding(
    sampler: Sampler, coordinates: Coordinates, draws: Draws, tree: Any, health: Health
) -> Finding | None:
    """The worst cause that the transport has left. Straight ridges are the whitening's job."""
    target, symptoms = sampler.target, symptoms_of(health)
    rows = np.unravel_index(
        chosen_rows(draws.lp, draws.diverging, target.layout.dim), draws.lp.shape
    )

    def evaluate(w: np.ndarray) -> Scores:
        return sampler.score(coordinates, w, True)

    scores = evaluate(coordinates.unwhiten(draws.z[rows])[0])
    values = {name: draws_of(tree, name)[rows] for name in target.names("latent")}  # type: ignore[index]
    moved = frozenset(coordinates.by_site)
    scored = ScoredDraws(target, scores, values, rows[0], draws.diverging[rows], evaluate, moved)
    scored = scored.take(np.isfinite(scores.w + scores.score_w).all(1))
    if len(scored.chain) < LEAST_DRAWS or not scored.columns:
        return None
    # The search for modes knows more of them than these draws do.
    findings = [f for f in faults_of(scored, symptoms) if f.kind == "improper" or not health.modes]
    findings += [] if health.modes else rewrite(scored, {}, linear=False).findings
    return next(iter(ranked(findings, symptoms)), None)
