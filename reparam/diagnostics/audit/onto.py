"""Whether a map reaches all of the reference's support.

If it does, a latent that goes to infinity takes the image to an end of that support. An image that
comes to rest inside it has an edge there, and a part of the posterior is cut off.
"""

from collections.abc import Iterator

import numpy as np

from reparam.diagnostics.audit.builder import titled
from reparam.diagnostics.audit.jacobians.probes import Probes
from reparam.diagnostics.audit.pair import Pair
from reparam.diagnostics.audit.tracing.statements import Statement

_FAR = np.array([1e13, 1e14])
# As shares of the posterior's width.
_AT_REST, _APART, _STEP = 1e-9, 1e-3, 1e-2


def _has_an_edge(
    pair: Pair, probes: Probes, statements: list[Statement], name: str, others: list[str]
) -> bool:
    space, is_near = pair.space, probes.ring == "near"
    columns = [pair.statements.index(s) for s in statements]
    near = pair.reference_values(probes.scores).first[is_near][:, columns]
    width, centre = np.ptp(near, axis=0), probes.scores.u[0]

    def axis(name: str) -> np.ndarray:
        return np.isin(np.arange(space.dim), space.indices[name])

    def limit(start: np.ndarray, sign: int) -> np.ndarray:
        """In widths from the centre. It is NaN unless the image rests inside the support."""
        scores = space.scores(start + np.outer(sign * _FAR, axis(name)))
        _, margin, first = (own[:, columns] for own in pair.reference_values(scores))
        rests = (np.ptp(first, axis=0) < _AT_REST * width) & (margin[0] > _APART * width)
        return (first[0] - near[0]) / np.where(rests.all(), width, np.nan)

    steps = _STEP * np.ptp(probes.scores.u[is_near], axis=0)
    ends = {sign: limit(centre, sign) for sign in (-1, 1)}
    # The two ends of an angle meet, and leave nothing out.
    if np.abs(ends[1] - ends[-1]).max() < _APART:
        return False
    for sign, end in ends.items():
        if not np.abs(end).max() < 2:
            continue
        # Nor does a radius of zero, where the edge has too few dimensions to be one.
        slopes = [(limit(centre + steps * axis(other), sign) - end) / _STEP for other in others]
        if not others or np.linalg.svdvals(np.nan_to_num(slopes)).min() > _APART:
            return True
    return False


def not_onto(
    pair: Pair, probes: Probes, maps: list[tuple[list[Statement], list[str]]]
) -> Iterator[str]:
    """A sentence for each map from some latents to some statements that has such an edge."""
    for statements, names in maps:
        # Only first entries are followed, which say nothing of a map that mixes several arrays.
        if len(statements) + len(names) > 2 and any(s.size > 1 for s in statements):
            continue
        for name in names:
            if _has_an_edge(pair, probes, statements, name, [n for n in names if n != name]):
                yield (
                    f"{titled(statements)} has the right term, but {name} reaches only a part of "
                    "its support in the reference. Truncate the prior there, or widen the map."
                )
