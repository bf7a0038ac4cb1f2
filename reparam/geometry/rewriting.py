"""Draws and their scores, carried through the layers of a spec as these are chosen."""

import numpy as np

from reparam.geometry.findings import Finding, ScoredDraws
from reparam.geometry.spec import Key, literal, rounded

# A layer is added only if it lets some element move this many times as far.
LEAST_GAIN = 1.3
DRAWS_PER_SLOPE = 4


class Rewriting:
    """`x` and `score` are in the coordinates that the `layers` so far lead to.

    The sites that are `closed` can take no more layers, and drive no others.
    """

    def __init__(self, draws: ScoredDraws, layers: dict[str, list[str]]) -> None:
        self.draws, self.sites = draws, draws.target.sites
        self.x, self.score = draws.scores.w.copy(), draws.scores.score_w.copy()
        self.layers: dict[Key, list[str]] = {name: [*own] for name, own in layers.items()}
        self.findings: list[Finding] = []
        discrete = set(draws.target.names("discrete"))
        self.closed = {
            name for name, site in self.sites.items() if site.loop or site.parents & discrete
        }

    def add(self, name: str, *layers: str) -> None:
        """Append layers that act on a site's latest real coordinate."""
        first = ['"unconstrain"'] * self.sites[name].constrained
        self.layers.setdefault(name, first).extend(layers)

    def literal(self, name: str, x: np.ndarray, *, array: bool = False) -> str:
        """Code for one number for each element of a site."""
        return literal(x.reshape(self.sites[name].free_shape), array=array)

    def standardize(self, name: str, scale: np.ndarray) -> None:
        """Add a layer that takes away a site's median, and divides by about `scale`."""
        columns, common = self.draws.columns[name], np.median(scale)
        scale = np.full_like(scale, common) if scale.max() < 3 * scale.min() else scale
        loc, scale = rounded(np.median(self.x[:, columns], 0), scale), rounded(scale, 0.2 * scale)
        self.x[:, columns] = (self.x[:, columns] - loc) / scale
        self.score[:, columns] *= scale
        self.add(
            name,
            f"reparam.OffsetMultiplier({self.literal(name, loc)}, {self.literal(name, scale)})",
        )


def gain(before: np.ndarray, after: np.ndarray) -> float:
    """How much farther an element can move, given its scores.

    It must hold from one draw to the next too, since any fit suits a few chains that stand still.
    """
    old, new = np.quantile(np.abs(np.diff([before, after])), 0.9, axis=1)
    ratio = np.minimum(np.linalg.norm(before) / np.linalg.norm(after), 1.5 * old / new)
    return float(np.nan_to_num(ratio, nan=1.0, posinf=1e12))


def times(gain: float) -> str:
    """A gain in a sentence."""
    return f"{float(f'{gain:.2g}'):,g} times"


def least_squares(design: np.ndarray, response: np.ndarray) -> np.ndarray:
    """The slopes of a regression with an intercept, at any scale of the columns."""
    design, sizes = design - design.mean(0), design.std(0) + 1e-300
    return (np.linalg.lstsq(design / sizes, response - response.mean(0))[0].T / sizes).T
