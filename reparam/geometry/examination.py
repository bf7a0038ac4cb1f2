"""All the searches for causes, in the order in which they build on each other."""

from typing import NamedTuple

import numpy as np

from reparam.geometry.curves import add_curve
from reparam.geometry.drift import find_drift
from reparam.geometry.findings import Finding, ScoredDraws
from reparam.geometry.multipliers import add_multipliers, report_multiplier
from reparam.geometry.regressors import find_regressors
from reparam.geometry.rewriting import LEAST_GAIN, Rewriting
from reparam.geometry.ridges import add_linear, add_offsets, add_units, report_ridge
from reparam.geometry.tails import add_tails
from reparam.geometry.valleys import find_valley
from reparam.geometry.walls import find_wall
from reparam.indices import spaced

LEAST_DRAWS = 24
_MOST_DRAWS, _FEWEST_KEPT, _MOST_NUMBERS = 440, 200, 2_000_000


class Symptoms(NamedTuple):
    """What a run's own diagnostics say."""

    unhealthy: bool
    diverges: bool

    @property
    def least_severity(self) -> float:
        """What it takes for a finding to be worth a user's time."""
        return LEAST_GAIN if self.unhealthy else 4.0


def chosen_rows(energy: np.ndarray, diverging: np.ndarray, dim: int) -> np.ndarray:
    """Flat indices of some draws that differ from the one before, with a fair share of divergent
    ones. `energy` is any number that tells draws apart, by chain."""
    most = int(np.clip(_MOST_NUMBERS // dim, _FEWEST_KEPT, _MOST_DRAWS))
    moved = np.diff(energy, axis=1, prepend=np.nan) != 0
    kinds = (np.flatnonzero(rows) for rows in (moved, moved & diverging))
    parts = [x[spaced(len(x), count)] for x, count in zip(kinds, (most, most // 8)) if len(x)]
    return np.unique(np.concatenate(parts))


def faults_of(draws: ScoredDraws, symptoms: Symptoms) -> list[Finding]:
    """The causes that no change of coordinates mends."""
    if not symptoms.unhealthy:
        return []
    if drift := find_drift(draws):
        return drift
    walls = find_wall(draws) if symptoms.diverges else []
    # Chains that are stuck against a curved wall have it between them.
    return walls + [f for f in find_valley(draws) if f.evidence["depth"] < np.inf or not walls]


def rewrite(draws: ScoredDraws, layers: dict[str, list[str]], *, linear: bool) -> Rewriting:
    """Add to the `layers` that have led to these draws. Straight ridges count only if `linear`.

    Later sites go first, so that each regressor still has the model's own value when it is used.
    """
    own, regressors = Rewriting(draws, layers), find_regressors(draws)
    add_tails(own)
    add_curve(own, [regressor for regressor in regressors if regressor.site not in own.layers])
    regressors = [regressor for regressor in regressors if regressor.site not in own.closed]
    for name in reversed(draws.columns):
        first = draws.columns[name][0]
        earlier = [regressor for regressor in regressors if regressor.column < first]
        if name in own.closed:
            continue
        add_multipliers(own, name, earlier)
        later = [d for d in regressors if d.column > first and d.site not in (name, *own.layers)]
        report_multiplier(own, name, later)
        if linear:
            add_offsets(own, name, earlier)
            add_linear(own, name)
    if linear:
        add_units(own)
        report_ridge(own)
    return own


def ranked(findings: list[Finding], symptoms: Symptoms) -> list[Finding]:
    """The worst first, or none if even that is mild."""

    def weight(finding: Finding) -> float:
        # A straight ridge makes paths long, and does not make them diverge.
        beside_the_point = symptoms.diverges and finding.evidence.get("curved") is False
        return finding.severity ** (0.5 if beside_the_point else 1)

    if not any(finding.severity >= symptoms.least_severity for finding in findings):
        return []
    return sorted(findings, key=weight, reverse=True)
