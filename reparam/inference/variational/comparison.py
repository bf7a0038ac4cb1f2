"""How far a fit's quantiles and correlations are from those of trusted draws."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from reparam.indices import element_name, spaced
from reparam.inference.dimensions import label
from reparam.target.structure import SiteInfo, Structure

# In posterior standard deviations.
TOLERANCE = 0.5
_LEVELS = np.array([0.16, 0.5, 0.84])
# A quantile passes only if it is within the tolerance by this many Monte Carlo errors.
_ERRORS = 3.0
_CORRELATION, _CORRELATED_ELEMENTS = 0.3, 300
_NUMBERS_AT_ONCE, _SHOWN = 2**21, 5


class Gap(NamedTuple):
    """A site's largest error in a quantile: an upper `bound`, the estimate, and where it is."""

    bound: float
    error: float
    element: str
    level: float


class Comparison(NamedTuple):
    """Each site's gap, the largest first, and the words for any correlation that is wrong."""

    gaps: list[Gap]
    correlation: str

    @property
    def ok(self) -> bool:
        """Whether the fit is surely close."""
        return self.gaps[0].bound < TOLERANCE and not self.correlation

    @property
    def is_undecided(self) -> bool:
        """Whether more trusted draws could yet show that it is."""
        return not (
            self.ok or self.correlation or max(g.error for g in self.gaps) > 1.2 * TOLERANCE
        )

    def faults(self, *, doubtful: bool) -> list[str]:
        """What is off, in words. If `doubtful`, also what may be."""
        off = [gap for gap in self.gaps if (gap.bound if doubtful else gap.error) >= TOLERANCE]
        off.sort(key=lambda gap: -gap.error)
        parts = [f"{g.element!r} (its {g.level:.0%} quantile, by {g.error:.2g})" for g in off]
        more = f" and {len(parts) - _SHOWN} more sites" * (len(parts) > _SHOWN)
        how = "are" if off and off[0].error > TOLERANCE else "may be"
        quantiles = (
            f"quantiles {how} off by over {TOLERANCE} posterior standard deviations at "
            f"{', '.join(parts[:_SHOWN])}{more}"
        )
        return [*[quantiles] * bool(off), *filter(None, [self.correlation])]


def _columns(fit: Any, trusted: Any, name: str, site: SiteInfo) -> list[np.ndarray]:
    """Both sets of draws, by element. Angles are turned so that the cut is far from the mass."""
    both = (tree["posterior"][label(name)].values for tree in (fit, trusted))
    columns = [x.reshape(x.shape[0] * x.shape[1], math.prod(site.shape)).T for x in both]
    if not site.circular:
        return columns
    center = np.exp(1j * columns[1]).mean(1, keepdims=True)
    return [np.angle(np.exp(1j * x) / center) for x in columns]


def _quantiles(ordered: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return ordered[:, np.clip(levels * ordered.shape[1], 0, ordered.shape[1] - 1).astype(int)]


def _gaps(
    name: str, shape: tuple, fit: np.ndarray, trusted: np.ndarray, ess: float
) -> Iterator[Gap]:
    width = max(_NUMBERS_AT_ONCE // max(fit.shape[1], trusted.shape[1]), 1)
    slack = _ERRORS * np.sqrt(_LEVELS * (1 - _LEVELS) / ess)
    for start in range(0, len(fit), width):
        own, truth = (
            np.sort(x[start : start + width].astype(float, order="C")) for x in (fit, trusted)
        )
        # Clipping can only lower the spread, and keeps one far draw from excusing an error.
        spread = np.clip(truth, *_quantiles(truth, np.array([0.005, 0.995])).T[..., None]).std(1)
        # A Cholesky factor has constant elements, up to rounding.
        spread = spread + 4 * np.finfo(trusted.dtype).eps * np.abs(truth[:, 0]) + 1e-300
        errors = [
            np.abs(_quantiles(own, _LEVELS) - _quantiles(truth, _LEVELS + shift)) / spread[:, None]
            for shift in (0, -slack, slack)
        ]
        errors = np.nan_to_num(errors, nan=np.inf)
        i, level = np.unravel_index(errors[0].argmax(), errors[0].shape)
        element = element_name(name, shape, start + int(i))
        yield Gap(float(errors.max()), float(errors[0].max()), element, float(_LEVELS[level]))


def _correlation(columns: dict[str, list[np.ndarray]], structure: Structure, ess: float) -> str:
    """By ranks, among up to `_CORRELATED_ELEMENTS`, of which each site gets a fair share."""
    sizes = {name: len(own) for name, (own, _) in columns.items()}
    chosen: list[tuple[str, int]] = []
    for done, name in enumerate(sorted(sizes, key=sizes.__getitem__)):
        share = (_CORRELATED_ELEMENTS - len(chosen)) // (len(sizes) - done)
        chosen += [(name, i) for i in spaced(sizes[name], share).tolist() if share and sizes[name]]
    rows = [np.array([columns[name][side][i] for name, i in chosen]) for side in (0, 1)]
    varies = np.ptp(rows[1], axis=1) > 8 * np.spacing(np.abs(rows[1]).max(1))
    if varies.sum() < 2:
        return ""
    own, truth = (np.corrcoef(x[varies].argsort(1).argsort(1)) for x in rows)
    pair = np.unravel_index(np.abs(own - truth).argmax(), own.shape)
    if abs(own[pair] - truth[pair]) < max(
        _CORRELATION, 6 * np.sqrt(1 / ess + 1 / rows[0].shape[1])
    ):
        return ""
    elements = (chosen[j] for j in np.flatnonzero(varies)[list(pair)])
    first, second = (element_name(name, structure.sites[name].shape, i) for name, i in elements)
    return (
        f"the rank correlation of {first!r} and {second!r} is {own[pair]:+.2f}, and should be "
        f"{truth[pair]:+.2f}"
    )


def compare(fit: Any, trusted: Any, structure: Structure, ess: float) -> Comparison:
    """Two trees' latents. The `trusted` draws have this least `ess`."""
    gaps, sites = [], structure.sites
    columns = {n: _columns(fit, trusted, n, sites[n]) for n in structure.names("latent")}
    for name, (own, truth) in columns.items():
        if parts := list(_gaps(name, sites[name].shape, own, truth, ess)):
            worst = max(parts, key=lambda gap: gap.error)
            gaps.append(worst._replace(bound=max(gap.bound for gap in parts)))
    return Comparison(sorted(gaps, reverse=True), _correlation(columns, structure, ess))
