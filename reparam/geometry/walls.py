"""Walls: places near the draws where the density ends, though no support says so."""

import numpy as np

from reparam.geometry.findings import Finding, ScoredDraws, listed
from reparam.indices import spaced

_PROBES, _TRACED, _MOST_SITES = 250, 12, 20
_LEAST_SHARE = 0.01
# NUTS calls a rise in energy of this size a divergence.
_CLIFF = 1000.0


def _is_beyond(draws: ScoredDraws, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Whether a step ends with no density, or drops by far more than any slope explains."""
    start, end = draws.scores.take(rows), draws.evaluate(draws.scores.w[rows] + steps)
    drop = start.log_density_w - end.log_density_w
    slopes = sum(np.abs((scores.score_w * steps).sum(1)) for scores in (start, end))
    return ~np.isfinite(drop + slopes) | (drop > np.maximum(_CLIFF, 100 * slopes))


def find_wall(draws: ScoredDraws) -> list[Finding]:
    """Each probe moves a draw by the difference of two others, which has the posterior's shape."""
    w, rng = draws.scores.w, np.random.default_rng(0)
    rows = spaced(len(w), _PROBES)
    steps = np.subtract(*w[rng.integers(len(w), size=(2, len(rows)))])
    beyond = _is_beyond(draws, rows, steps)
    if beyond.sum() < max(_LEAST_SHARE * len(rows), 3):
        return []
    failed = np.flatnonzero(beyond)[:_TRACED]
    groups = np.array_split(list(draws.columns), min(len(draws.columns), _MOST_SITES))
    masks = np.array([np.isin(range(w.shape[1]), draws.columns_of(names)) for names in groups])
    # A site is involved if moving it alone reaches the wall, or if holding it still avoids that.
    trials = np.concatenate([masks, ~masks])[:, None] * steps[failed]
    ends = _is_beyond(draws, np.tile(rows[failed], len(trials)), trials.reshape(-1, w.shape[1]))
    alone, without = ends.reshape(2, len(groups), -1).mean(-1)
    blame = alone + 1 - without
    order = [i for i in np.argsort(-blame) if blame[i] >= blame.max() / 8]
    sites = tuple(str(name) for i in order for name in groups[i])
    columns = draws.columns_of(sites)
    leaning = np.abs((w[rows] + steps)[beyond].mean(0) - w.mean(0)) / (w.std(0) + 1e-300)
    pair = tuple(columns[np.argsort(-leaning[columns])[:2]].tolist())
    message = (
        f"The density ends at a wall in {listed(sites)} that no support declares. "
        f"{beyond.mean():.0%} of steps as long as the posterior is wide cross it, and a path that "
        "does so diverges."
    )
    fix = (
        f"Declare the wall as a bound of {sites[0]}, as with a truncated prior. The bound may "
        "depend on the data and on earlier sites."
    )
    evidence = {"share_beyond": (share := float(beyond.mean()))}
    return [Finding("boundary", sites, message, fix, evidence, 1 + 100 * share, pair)]
