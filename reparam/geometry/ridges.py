"""Straight ridges: between sites, inside one, and along an axis.

If `x = y + b h`, the score of `h` gains `b . score`. So the slopes that free `h` most are those of
a regression of its score on the site's.
"""

import numpy as np

from reparam.geometry.findings import Finding, correlations, listed, spread
from reparam.geometry.regressors import Regressor
from reparam.geometry.rewriting import (
    DRAWS_PER_SLOPE,
    LEAST_GAIN,
    Rewriting,
    gain,
    least_squares,
    times,
)
from reparam.geometry.spec import rounded

# A larger matrix is no longer readable.
_MOST_MIXED = 32
# NumPyro's warm-up adds about the square of this to every variance.
_NARROWEST = 3e-3
_STIFF = 5.0


def _ridge(own: Rewriting, pair: tuple[int, int], severity: float, fix: str) -> Finding:
    draws = own.draws
    r = float(correlations(draws.scores.u[:, pair[:1]], draws.scores.u[:, pair[1]])[0])
    a, b = map(draws.name, pair)
    shown = f" (correlation {r:.{2 + int(-np.log10(1.00001 - abs(r)))}f})" * (abs(r) > 0.7)
    message = (
        f"{a} and {b} lie on a ridge{shown}. The steps of {b} are {times(severity)} too short."
    )
    evidence = {"correlation": r, "curved": False}
    return Finding("ridge", draws.sites_of(pair), message, fix, evidence, severity, pair)


def add_offsets(own: Rewriting, name: str, regressors: list[Regressor]) -> None:
    """Take from a site its linear dependence on some earlier `regressors`."""
    if not regressors:
        return
    columns, terms, used = own.draws.columns[name], [], []
    score, before = own.score[:, columns], own.score[:, [d.column for d in regressors]]
    response = -before / np.transpose([d.slope for d in regressors])
    options = [np.repeat(least_squares(score.sum(1, keepdims=True), response), len(columns), 0)]
    if 1 < len(columns) <= len(score) / DRAWS_PER_SLOPE:
        options.append(least_squares(score, response))
    # A slope for each element fits noise too, and makes the spec longer.
    handicaps = (1.0, 0.8 * (1 - len(columns) / len(score)))
    for j, regressor in enumerate(regressors):
        gains = [
            gain(before[:, j], before[:, j] + regressor.slope * (score @ b[:, j])) for b in options
        ]
        best = int(np.argmax(np.multiply(gains, handicaps[: len(gains)])))
        if gains[best] * handicaps[best] < LEAST_GAIN:
            continue
        steepness = score.std(0) * len(columns) ** 0.5 if best else score.sum(1).std()
        slopes = rounded(options[best][:, j], 0.2 * before[:, j].std() / gains[best] / steepness)
        own.x[:, columns] -= np.outer(regressor.values, slopes)
        own.score[:, regressor.column] += regressor.slope * (score @ slopes)
        terms.append(f"{own.literal(name, slopes, array=True)} * {regressor.code}")
        closest = columns[np.abs(slopes * score.std(0)).argmax()]
        used.append((float(gains[best]), int(closest), regressor.column))
    if used:
        severity, *pair = max(used)
        others = own.draws.sites_of(column for *_, column in sorted(used, reverse=True))
        fix = (
            f"Take from {name} its linear dependence on {listed(others)}, with "
            "reparam.OffsetMultiplier. In a regression, centering the predictors does the same."
        )
        finding = _ridge(own, (pair[0], pair[1]), severity, fix)
        if (
            (last := own.findings[-1:])
            and last[0].sites[0] == name
            and "centered" in last[0].evidence
        ):
            # The location is the other half of a needless non-centering.
            sites = tuple(dict.fromkeys((*last[0].sites, *others)))
            own.findings[-1] = last[0]._replace(
                sites=sites, severity=max(severity, last[0].severity)
            )
        else:
            own.findings.append(finding._replace(sites=(name, *others)))
        offset = " + ".join(terms).replace("+ -", "- ")
        own.add(name, f"reparam.OffsetMultiplier(lambda latents: ({offset}, 1.0))")


def add_linear(own: Rewriting, name: str) -> None:
    """Whiten a short vector by the covariance of its scores, which is its conditional precision."""
    columns = own.draws.columns[name]
    score, sizes = own.score[:, columns], own.score[:, columns].std(0)
    most = min(_MOST_MIXED, len(score) / DRAWS_PER_SLOPE / 2)
    if len(own.sites[name].free_shape) != 1 or not 1 < len(columns) <= most or not sizes.all():
        return
    precision = np.corrcoef(score.T) + 1e-13 * np.eye(len(columns))
    covariance = np.linalg.inv(precision)
    if (severity := float(np.sqrt(covariance.diagonal().max()))) < 1.2 * LEAST_GAIN:
        return
    i = covariance.diagonal().argmax()
    j = np.abs(
        covariance[i] / np.sqrt(covariance.diagonal()) * (np.arange(len(sizes)) != i)
    ).argmax()
    fix = f"Decorrelate {name} with reparam.Linear, or center and orthogonalize its predictors."
    own.findings.append(_ridge(own, (int(columns[j]), int(columns[i])), severity, fix))
    matrix = rounded(np.linalg.cholesky(precision).T * sizes, 0.03 * sizes / severity)
    own.x[:, columns] = own.x[:, columns] @ matrix.T
    own.score[:, columns] = np.linalg.solve(matrix.T, score.T).T
    own.add(name, f"reparam.Linear({matrix.tolist()})")


def add_units(own: Rewriting) -> None:
    """Rescale the sites that are too narrow for NumPyro's mass matrix to follow."""
    scales = 1 / np.maximum(own.score.std(0), 1e-300)
    seen = scales / np.hypot(scales, _NARROWEST)
    for name, columns in own.draws.columns.items():
        worst = int(columns[scales[columns].argmin()])
        if name in own.closed or (severity := float(seen.max() / seen[worst])) < 2 * LEAST_GAIN:
            continue
        message = (
            f"{own.draws.name(worst)} has a spread of only {scales[worst]:.1g}, and NumPyro's "
            f"warm-up takes none to be below about {_NARROWEST:g}. The steps of all shrink to suit."
        )
        fix = f"Change the units of {name}, with reparam.OffsetMultiplier."
        evidence, pair = {"spread": scales[worst], "curved": False}, (worst, int(seen.argmax()))
        own.findings.append(Finding("ridge", (name,), message, fix, evidence, severity, pair))
        own.standardize(
            name, np.minimum(scales[columns], spread(own.x[:, columns]) + scales[worst])
        )


def report_ridge(own: Rewriting) -> None:
    """The worst ridge that is left, as between two large sites or along a bend."""
    columns = own.draws.columns_of(own.draws.columns)
    x, score = own.x[:, columns], own.score[:, columns]
    stiffness = spread(x, 0.05) * spread(score, 0.05)
    if not stiffness.max() > _STIFF:
        return
    i = stiffness.argmax()
    # On a ridge, the other element is stiff too, or the scores of both are large at once.
    straight, any_shape = (
        np.abs(correlations(a, a[:, i])) * (columns != columns[i]) for a in (x, np.abs(score))
    )
    r = np.maximum(straight, any_shape) + (stiffness > stiffness[i] / 2) * (columns != columns[i])
    if r.max() > 0.5:
        pair = (int(columns[r.argmax()]), int(columns[i]))
        first, *second = own.draws.sites_of(sorted(pair))
        fix = (
            "No short spec removes this. Sample what the data measure, constrain what they cannot "
            "tell apart, or use reparam.nuts."
        )
        if second and own.sites[second[0]].size < min(own.sites[first].size, _MOST_MIXED / 2):
            fix = (
                f"If {second[0]} is an intercept, make it the prior mean of {first}. Or sample it "
                f"before {first}, so that a spec can take from {first} its dependence on it."
            )
        finding = _ridge(own, pair, stiffness.item(i), fix)
        finding.evidence["curved"] = bool(straight.max() < 0.5)
        own.findings.append(finding)
