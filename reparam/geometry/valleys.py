"""Modes among the draws: two groups of them with a valley between."""

from collections.abc import Iterator

import numpy as np

from reparam.geometry.findings import Finding, ScoredDraws, spread
from reparam.tables import show

# Two groups are apart if their centers differ by this many times the sum of their spreads.
_APART = 2.2
_LEAST_DEPTH, _LEAST_SHARE, _SUSPECTS = 2.0, 0.05, 3


def _splits(w: np.ndarray, chain: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of groups: two chains, or the two sides of the best cut through an element."""
    chains = [own for own in chain == np.unique(chain)[:, None] if own.sum() >= 8]
    if chains[1:]:
        medians = np.array([np.median(w[own], 0) for own in chains])
        within = np.median([spread(w[own]) for own in chains], 0) + 1e-300
        for i in np.argsort(-np.ptp(medians, axis=0) / within)[:_SUSPECTS]:
            yield chains[medians[:, i].argmin()], chains[medians[:, i].argmax()]
    ordered, count = np.sort((w - w.mean(0)) / (w.std(0) + 1e-300), 0), np.arange(1, len(w))
    explained = np.cumsum(ordered, 0)[:-1] ** 2 / (count * (len(w) - count))[:, None]
    explained[np.minimum(count, len(w) - count) < _LEAST_SHARE * len(w)] = 0
    for i in np.argsort(-explained.max(0))[:_SUSPECTS]:
        below = w[:, i] <= np.sort(w[:, i])[explained[:, i].argmax()]
        if not below.all():
            yield below, ~below


def find_valley(draws: ScoredDraws) -> list[Finding]:
    """A chain that is merely stuck is apart from the others too, but with no valley."""
    columns = draws.columns_of(draws.columns)
    w = draws.scores.w
    for groups in _splits(w[:, columns], draws.chain):
        a, b = (np.median(w[rows], 0) for rows in groups)
        widths = sum(spread(w[rows]) for rows in groups) + 1e-300
        apart = (np.abs(a - b) / widths)[columns]
        if apart.max() < _APART:
            continue
        heights = draws.evaluate(np.linspace(a, b, 17)).log_density_w
        depth = heights[[0, -1]].min() - np.nan_to_num(heights, nan=-np.inf).min()
        if not depth > _LEAST_DEPTH:
            continue
        worst = columns[np.argsort(-apart)[: np.sum(apart >= _APART)]]
        name, index = draws.owner(worst[0])
        values = draws.values[name].reshape(len(w), -1)[:, index]
        low, high = sorted(float(np.median(values[rows])) for rows in groups)
        message = (
            f"The posterior has several modes. The draws of {draws.name(worst[0])} gather near "
            f"{show(low, high - low)} and near {show(high, high - low)}, and between those the log "
            f"density falls by {depth:.2g}. The draws' shares say little about the modes' weights."
        )
        fix = (
            "If the modes are symmetric copies, constrain the model to one, as with an ordered "
            "vector. Otherwise use firmer priors, or a sampler that moves between modes."
        )
        evidence, pair = {"centers": (low, high), "depth": float(depth)}, tuple(worst[:2].tolist())
        return [Finding("modes", draws.sites_of(worst[:50]), message, fix, evidence, pair=pair)]
    return []
