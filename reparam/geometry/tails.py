"""Tails that fall as a power, from which a chain is slow to return."""

import numpy as np

from reparam.geometry.findings import Finding, spread
from reparam.geometry.rewriting import Rewriting

# The 99% quantile's distance from the median, in standard deviations by the quartiles. It is 2.3
# for a normal, 4 for a Laplace or a Student's t with 3 degrees of freedom, and 21 for a Cauchy.
_FAR = 4.5
_MOST_DEGREES = 2.7
_SUSPECTS, _ORIGINS = 4, 5


def _degrees(own: Rewriting, column: int, median: float, distance: float) -> float:
    """Those of a Student's t that falls as fast along this axis, beyond the signed `distance`."""
    w = own.draws.scores.w
    points = np.tile(w[np.argsort(-w[:, column] * np.sign(distance))[:_ORIGINS]], (2, 1))
    points[:, column] = median + distance * np.repeat([2, 8], _ORIGINS)
    near, far = own.draws.evaluate(points).log_density_w.reshape(2, -1)
    return float(np.median(np.nan_to_num(near - far, nan=np.inf)) / np.log(4) - 1)


def add_tails(own: Rewriting) -> None:
    """Draws only suggest such a tail, since a funnel mimics one. The density has to confirm it."""
    w = own.draws.scores.w
    low, median, high = np.quantile(w, [0.01, 0.5, 0.99], 0)
    distance, scale = np.where(high - median > median - low, high, low) - median, spread(w)
    reach = np.nan_to_num(np.abs(distance) / scale, posinf=0)
    suspects = [int(own_[reach[own_].argmax()]) for own_ in own.draws.columns.values()]
    for column in sorted(suspects, key=lambda i: -reach[i])[:_SUSPECTS]:
        if reach[column] < _FAR:
            return
        degrees = _degrees(own, column, median[column], distance[column])
        if not 0 < degrees < _MOST_DEGREES:
            continue
        name, element = own.draws.owner(column)[0], own.draws.name(column)
        message = (
            f"{element} has the tail of a Student's t with {degrees:.2g} degrees of freedom: "
            f"1% of its draws are {reach[column]:.0f} standard deviations out, by the quartiles."
        )
        fix = f"Sample the asinh of {name}, or give it a prior with lighter tails."
        evidence = {"degrees_of_freedom": degrees, "reach": reach[column]}
        severity = max(float(reach[column]) / 2.3, 8 / degrees)
        own.findings.append(
            Finding("heavy_tails", (name,), message, fix, evidence, severity, (column,))
        )
        if name not in own.closed:
            columns = own.draws.columns[name]
            own.standardize(name, np.maximum(scale[columns], 1e-6 * scale[column]))
            x = own.x[:, columns]
            own.score[:, columns] = own.score[:, columns] * np.hypot(1, x) + x / np.hypot(1, x)
            own.x[:, columns] = np.arcsinh(x)
            own.add(name, "reparam.Bijection(jnp.arcsinh, jnp.sinh)")
            own.closed.add(name)
