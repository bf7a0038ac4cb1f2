"""Undoing the sums in a non-centered series.

A site of increments that the model adds up is linked to itself at every lag. In terms of the sums,
its precision matrix is banded again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from reparam.transport.joint.sparsity import Product

# A shorter series is cheap enough as it is.
LEAST_LENGTH = 48
_MOST_ORDER, _LONGEST_SEASON = 3, 53


class Recurrence(NamedTuple):
    """The increment at a step is the sum of the `coefficients` times the sums that many steps back.

    `elements` has a row for each series of a site.
    """

    elements: np.ndarray
    coefficients: np.ndarray


def _candidates(longest: int) -> Iterator[np.ndarray]:
    """Differences, and then the sums and the differences over a season."""
    for order in range(1, _MOST_ORDER + 1):
        yield np.poly(np.ones(order))
    for season in range(2, min(longest, _LONGEST_SEASON) + 1):
        yield np.ones(season)
        yield np.array([1, *np.zeros(season - 1), -1])


def find_recurrence(product: Product, site: np.ndarray, size: int, eps: float) -> Recurrence | None:
    """The one along the longest axis that cancels the earlier part of a column, if that is full.

    `site` holds its elements' places among `size`.
    """
    elements = np.moveaxis(site, np.argmax(site.shape), -1).reshape(-1, max(site.shape))
    step = 3 * elements.shape[1] // 4
    earlier = product(np.eye(1, size, elements[0, step]))[0, elements[0, :step]]
    noise = 100 * eps * np.abs(earlier).max()

    def left(coefficients: np.ndarray) -> int:
        return int(np.sum(np.abs(np.correlate(earlier, coefficients)) > noise))

    # A centered series reaches only a few steps back. A map's neighbours may be far off, but no
    # recurrence would leave fewer of them.
    most = left(np.ones(1)) / 4 * (np.abs(earlier[: step // 2]) > noise).any()
    found = (c for c in _candidates(step // 3) if most > 0.5 and left(c) < most)
    return next((Recurrence(elements, coefficients) for coefficients in found), None)


def differencing(recurrences: list[Recurrence], size: int) -> sparse.csr_array:
    """The unit lower triangular matrix that takes the sums to the increments."""
    matrix = sparse.eye_array(size, format="csr")
    for elements, coefficients in recurrences:
        for lag in np.flatnonzero(coefficients)[1:]:
            places = elements[:, lag:].ravel(), elements[:, :-lag].ravel()
            entries = np.full(len(places[0]), coefficients[lag])
            matrix += sparse.csr_array((entries, places), (size, size))
    return matrix
