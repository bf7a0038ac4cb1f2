"""Functions of one hyperparameter, from which its effect on a precision matrix is made up.

A scale, a variance or a precision on a half line or an interval is a sum of at most three, and so
is its logarithm. So are the polynomials that an autoregression brings.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from reparam.pytree import Array, Record, namespace

# Those of the cubic B-splines that follow these features, in units of a hyperparameter's limit.
KNOTS = np.arange(-9, 10) / 8
_SMOOTH = 9
_MOST_USED = 4
# Beyond this distance from the center, the exponentials stay level.
_REACH = 12.0


class Features(Record, tag="HyperparameterFeatures"):
    """Each unconstrained hyperparameter is held within `limits` of its `center`."""

    center: Array
    limits: Array

    def __call__(self, h: Array) -> Array:
        """A constant 1, then each hyperparameter's first feature, each one's second, and so on."""
        xp = namespace(h, self)
        change = xp.clip(h - self.center, -self.limits, self.limits)
        ratio = xp.exp(xp.clip(change, -_REACH, _REACH))
        softplus = xp.logaddexp(self.center + change, 0)
        share = xp.exp(self.center + change - softplus)
        parts = change, softplus, change**2, ratio**-2, ratio**2, 1 / ratio, ratio, share, share**2
        away = 8 * xp.abs((change / self.limits)[..., None, :] - KNOTS[:, None])
        splines = (xp.maximum(2 - away, 0) ** 3 - 4 * xp.maximum(1 - away, 0) ** 3) / 6
        splines = splines.reshape(*h.shape[:-1], len(KNOTS) * h.shape[-1])
        return xp.concatenate([xp.ones((*h.shape[:-1], 1)), *parts, splines], -1)

    def of(self, hyperparameter: int) -> np.ndarray:
        """The places of this one's features."""
        return 1 + hyperparameter + len(self.center) * np.arange(_SMOOTH)

    def knots_of(self, hyperparameter: int) -> np.ndarray:
        """The places of its B-splines."""
        return 1 + hyperparameter + len(self.center) * (_SMOOTH + np.arange(len(KNOTS)))


class Curves(NamedTuple):
    """The features that are `used`, their `weights` for each curve, and whether they are exact."""

    used: np.ndarray
    weights: np.ndarray
    exact: bool


def fit_curves(features: np.ndarray, curves: np.ndarray, tolerance: float) -> Curves:
    """The fewest columns of `features` that give the columns of `curves`, or else the best few.

    A curve may have NaN where it is not known.
    """
    sizes = np.linalg.norm(features, axis=0) + 1e-300
    features, known = features / sizes, np.isfinite(curves)
    whole = curves[:, known.all(0)]
    summary = np.linalg.qr((whole / np.maximum(np.linalg.norm(whole, axis=0), 1)).T, "r").T
    for count in range(1, _MOST_USED + 1):
        subsets = np.array(list(combinations(range(features.shape[1]), count)))
        spans = np.linalg.svd(features[:, subsets].swapaxes(0, 1), full_matrices=False)
        basis = spans.U * (np.sqrt(tolerance) / 30 < spans.S)[:, None]
        errors = np.linalg.norm(summary - basis @ (basis.mT @ summary), axis=(1, 2))
        errors = np.maximum(errors / np.sqrt(max(whole.shape[1], 1)), tolerance)
        if exact := errors.min() <= tolerance:
            break
    used, weights = subsets[errors.argmin()], np.zeros((count, curves.shape[1]))
    kinds = 2 ** np.arange(len(known)) @ known
    for kind in np.unique(kinds[kinds > 0]):
        rows = known[:, (alike := kinds == kind).argmax()]
        design, values = features[rows][:, used], curves[rows][:, alike]
        weights[:, alike] = np.linalg.lstsq(design, values, np.sqrt(tolerance) / 30)[0]
    return Curves(used, weights / sizes[used, None], exact)
