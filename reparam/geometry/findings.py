"""One cause of poor sampling, and the draws in which causes are sought."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from reparam.indices import element_name
from reparam.target import Target
from reparam.transport.coordinates import Scores


class Finding(NamedTuple):
    """One cause of poor sampling.

    Attributes:
        kind: "funnel", "ridge", "heavy_tails", "boundary", "modes", "improper" or "jacobian".
        sites: The site at fault, and then those that it acts with.
        message: The cause and its evidence, in plain words.
        fix: What to change.
        evidence: The measurements by name.
        severity: Roughly how many times farther a sampler would move if this were mended. It is
            infinite where the draws cannot be trusted at all.
        pair: The places in the unconstrained vector of the one or two elements that show it best.
    """

    kind: str
    sites: tuple[str, ...]
    message: str
    fix: str
    evidence: dict[str, Any]
    severity: float = np.inf
    pair: tuple[int, ...] = ()


@dataclass(frozen=True)
class ScoredDraws:
    """Distinct draws in rows, in some coordinates `w`, and the model's `values` there."""

    target: Target
    scores: Scores
    values: dict[str, np.ndarray]
    chain: np.ndarray
    diverging: np.ndarray
    # The scores at other rows of `w`.
    evaluate: Callable[[np.ndarray], Scores]
    # The sites whose `w` is not their unconstrained value.
    moved: frozenset[str]

    def take(self, rows: np.ndarray) -> ScoredDraws:
        """These rows."""
        values = {name: x[rows] for name, x in self.values.items()}
        parts = self.scores.take(rows), values, self.chain[rows], self.diverging[rows]
        return ScoredDraws(self.target, *parts, self.evaluate, self.moved)

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The places of each site's elements, for all but angles and empty sites."""
        places = self.target.layout.split(np.arange(self.target.layout.dim))
        sites = self.target.sites
        return {n: x.ravel() for n, x in places.items() if x.size and not sites[n].circular}

    def columns_of(self, names: Any) -> np.ndarray:
        """Those of several sites, end to end."""
        return np.concatenate([np.zeros(0, int), *(self.columns[name] for name in names)])

    def owner(self, column: int) -> tuple[str, int]:
        """An element's site, and its flat index there."""
        slots = self.target.layout.slots
        ends = np.cumsum([slot.size for slot in slots])
        i = int(np.searchsorted(ends, column, "right"))
        return slots[i].name, int(column - ends[i] + slots[i].size)

    def sites_of(self, columns: Any) -> tuple[str, ...]:
        """The distinct sites of some elements."""
        return tuple(dict.fromkeys(self.owner(column)[0] for column in columns))

    def name(self, column: int) -> str:
        """A label for an element."""
        site, index = self.owner(column)
        return element_name(site, self.target.sites[site].free_shape, index)


def spread(x: np.ndarray, tail: float = 0.25) -> np.ndarray:
    """Each column's standard deviation by two quantiles, which heavy tails do not inflate."""
    return np.subtract(*np.quantile(x, [tail, 1 - tail], 0)) / (2 * ndtri(tail))


def correlations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of each column of `x` with the vector `y`."""
    return np.nan_to_num((y - y.mean()) @ (x - x.mean(0)) / (len(y) * y.std() * x.std(0)))


def listed(names: Any, most: int = 6) -> str:
    """Names in a sentence."""
    names = list(names)
    names = [*names[:most], f"{len(names) - most:,} more"] if names[most:] else names
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
