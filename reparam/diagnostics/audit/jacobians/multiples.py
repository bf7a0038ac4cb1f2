"""Comparing what a model supplies with the terms that it needs, up to a constant."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations, islice, product
from typing import Any

import numpy as np

from reparam.diagnostics.audit.jacobians.determinants import Measured
from reparam.diagnostics.audit.jacobians.probes import Probes

# The multiple of the right term that each kind of fault leaves in a model.
KINDS = {0: "missing", 2: "doubled", -1: "wrong_sign"}
FEWEST_POINTS = 8
# By ring: the error that is allowed in a log density, and how far a slope's logarithm may be from
# that at the centre. Farther out, a user's guard against overflow would look like a fault.
_RINGS = {"near": (1e-3, 15.0), "far": (1e-3, 4.0), "box": (0.05, 25.0)}
# A model's constants were rounded to float32, so its terms are known to a share of their change.
_SHARE = 1e-6
_SLIGHT, _MOST_TRIALS = 0.02, 300


def connected(sets: Iterable[set]) -> list[set]:
    """The unions of the sets that overlap."""
    groups: list[set] = []
    for own in filter(None, sets):
        groups = [g for g in groups if not g & own] + [own.union(*(g for g in groups if g & own))]
    return groups


def departures(options: Sequence[Sequence[Any]]) -> Iterator[list[Any]]:
    """Every choice of one from each list, those with the most first options first."""
    free = [i for i, own in enumerate(options) if len(own) > 1]
    for places in (own for size in range(len(free) + 1) for own in combinations(free, size)):
        for others in product(*(options[i][1:] for i in places)):
            chosen = dict(zip(places, others))
            yield [chosen.get(i, own[0]) for i, own in enumerate(options)]


class Tolerance:
    """The probes that can be trusted for some terms, and the error allowed at each.

    Args:
        probes: All the probes.
        terms: The needed terms.
        parts: What the model supplies, as a column for each summand.
        possible: Where the model has a density.
        narrow: Whether some step was rounded to float32.
    """

    def __init__(
        self,
        probes: Probes,
        terms: list[Measured],
        parts: np.ndarray,
        possible: np.ndarray,
        narrow: bool,
    ) -> None:
        allowed, farthest = np.array([_RINGS[ring] for ring in probes.ring]).T
        every = np.column_stack([parts, *(term.value for term in terms)])
        rounding = 30 * np.finfo(np.float32 if narrow else float).eps * np.abs(every).sum(1)
        # A point at which rounding could hide a fault is no evidence.
        self.good = rounding < _SLIGHT + 1e-3 * sum(term.movement for term in terms)
        self.good[0] |= rounding[0] < 1
        self._distance = np.max([0 * allowed, *(term.distance for term in terms)], 0)
        self.good &= self._distance <= farthest
        if np.count_nonzero(self.good & possible) >= FEWEST_POINTS:
            self.good &= possible
        self.points, self._ring, self._along = probes.scores.x, probes.ring, probes.along
        moved = np.abs(parts - parts[self.good.argmax()]).sum(1) + sum(t.movement for t in terms)
        self._rounding = rounding + 5 * _SHARE
        varying = [term.value for term in terms if self.varies(term)]
        # However little a term varies, the test must be able to miss it.
        allowed = np.minimum(allowed, 0.02 * min(map(self.range, varying), default=np.inf))
        self.tolerance = self._rounding + 10 * _SHARE * moved + allowed
        # A term is not constant just because the probes at which it differs were set aside.
        aside = (
            own.value[np.isfinite(own.value) & (probes.ring != "far")]
            for own in terms
            if not self.varies(own)
        )
        is_hidden = any(map(self.is_level, varying)) or any(
            len(own) and np.ptp(own) > 1 for own in aside
        )
        count = len({point.tobytes() for point in self.points[self.good]})
        self.is_enough = count >= FEWEST_POINTS and not is_hidden

    def range(self, values: np.ndarray) -> float:
        """How much some values vary."""
        return float(np.ptp(values[self.good])) if self.good.any() else 0.0

    def is_level(self, values: np.ndarray, where: np.ndarray | bool = True) -> bool:
        """Whether one constant is within the allowed error of every value."""
        return _is_level(values, self.tolerance, self.good & where)

    def is_within(self, values: np.ndarray, noise: np.ndarray) -> bool:
        """`is_level` in the bulk, with `noise` allowed too."""
        return _is_level(values, self.tolerance + noise, self.good & (self._ring == "near"))

    def telling(self, values: np.ndarray) -> np.ndarray:
        """The near probes, or all the good ones if `values` hardly vary at those."""
        near = self.good & (self._ring == "near")
        return near if near.sum() >= FEWEST_POINTS and np.ptp(values[near]) > 0.1 else self.good

    def is_nearly(self, supplied: np.ndarray, needed: np.ndarray) -> bool:
        """Whether they differ too little to matter where the mass is."""
        rows = self.telling(needed) & (self._ring != "box")
        # The outer points may only have lost their digits.
        inner = rows & (self._distance < _RINGS["far"][1])
        if np.count_nonzero(inner) >= FEWEST_POINTS and np.ptp(needed[inner]) > 0.1:
            rows = inner
        return bool(rows.any() and np.ptp((supplied - needed)[rows]) < _SLIGHT)

    def is_proportional(self, supplied: np.ndarray, needed: np.ndarray) -> bool:
        """Whether `supplied` is some real multiple of `needed`."""
        fit = self._least_squares(supplied, needed[None])
        return fit is not None and self.is_level(supplied - fit[0] * needed)

    def _least_squares(self, supplied: np.ndarray, terms: np.ndarray) -> np.ndarray | None:
        """The best real multiples, unless even they leave too much."""
        scaled = (np.vstack([terms, np.ones(len(supplied)), supplied]) / self.tolerance).T[
            self.good
        ]
        if not np.isfinite(scaled).all():
            return None
        design, target = scaled[:, :-1], scaled[:, -1]
        sizes = np.abs(design).max(0) + 1e-300
        best = np.linalg.lstsq(design / sizes, target)[0] / sizes
        return best[:-1] if np.mean((design @ best - target) ** 2) <= 1 else None

    def varies(self, term: Measured, where: np.ndarray | bool = True) -> bool:
        """Whether a term is more than a constant."""
        return not _is_level(term.value, self._rounding + _SHARE * term.movement, self.good & where)

    def only(self, position: int) -> np.ndarray:
        """The centre, and the probes at which this one latent of the group has moved."""
        return (self._along == position) | (np.arange(len(self._along)) == 0)

    def fit(
        self, supplied: np.ndarray, needed: list[np.ndarray], usual: list[int]
    ) -> np.ndarray | None:
        """Whole multiples of the `needed` terms that make up `supplied`, nearest to the `usual`."""
        terms = np.array(needed).reshape(len(needed), len(supplied))
        if (best := self._least_squares(supplied, terms)) is None:
            return None
        options = [[own, *(m for m in (0, 1, 2, -1) if m != own)] for own in usual]
        # Terms may be collinear, and then the best real multiples need not be near whole ones.
        simplest = islice(departures(options), max(_MOST_TRIALS, 3 * len(usual) + 1))
        alike = ([own * m for own in usual] for m in KINDS)
        for multiples in (np.array(own, int) for own in chain(simplest, [best.round()], alike)):
            if set(multiples) <= {1, *KINDS} and self.is_level(supplied - multiples @ terms):
                return multiples
        return None


def _is_level(values: np.ndarray, tolerance: np.ndarray, where: np.ndarray) -> bool:
    low, high = (values - tolerance)[where], (values + tolerance)[where]
    return bool(low.max(initial=-np.inf) <= high.min(initial=np.inf))
