"""The pattern and the entries of a symmetric matrix that is known only by its products.

Groups of columns are multiplied, and those that reach a row are split again and again. Groups that
share no row go into one product, so the count grows with the logarithm of the size.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

# It takes vectors in rows, and returns the matrix times each.
Product = Callable[[np.ndarray], np.ndarray]
_FIRST_GROUPS, _PARTS = 16, 4
# A row with more entries is read whole, as a column.
_FULL_ROW = 40


class TooDenseError(Exception):
    """The matrix has more full rows than can be afforded."""


def _colors(pattern: sparse.sparray) -> np.ndarray:
    """For each column, the first color that no earlier column with a row in common has."""
    pattern = sparse.csc_array(pattern)
    taken, colors = [0] * pattern.shape[0], []
    rows, ends = pattern.indices.tolist(), pattern.indptr.tolist()
    for start, end in pairwise(ends):
        used = 0
        for row in rows[start:end]:
            used |= taken[row]
        free = ~used & (used + 1)
        for row in rows[start:end]:
            taken[row] |= free
        colors.append(free.bit_length() - 1)
    return np.array(colors, int)


class Pattern(NamedTuple):
    """Entries on and below the diagonal, which comes first. Each is read from one of the products
    with `seeds`, at the place `reads` among them all, where the element `seeded` put it."""

    rows: np.ndarray
    columns: np.ndarray
    seeds: np.ndarray
    reads: np.ndarray
    seeded: np.ndarray
    # Which rows are linked to many others.
    full: np.ndarray

    def matrix(self, entries: np.ndarray) -> sparse.csc_array:
        """The symmetric matrix with these `entries`."""
        halved = entries / (1 + (self.rows == self.columns))
        lower = sparse.csc_array((halved, (self.rows, self.columns)))
        return lower + lower.T

    def times(self, entries: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The matrix with these `entries` times `x`."""
        lower = np.bincount(self.rows, entries * x[self.columns])
        upper = np.bincount(self.columns, entries * x[self.rows])
        return lower + upper - entries[: len(x)] * x


def _seeds(colors: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """A vector for each color. A column whose color is negative is in none."""
    return (colors == np.arange(colors.max(initial=-1) + 1)[:, None]) * amounts


def find_pattern(
    product: Product, always: np.ndarray, most_full: int, rng: np.random.Generator
) -> Pattern:
    """For a matrix with at most `most_full` full rows, which get entries where `always` is set."""
    size = len(always)
    # Unequal amounts keep a group's entries from cancelling, and both signs keep sums small.
    amounts = rng.uniform(1, 2, size) * rng.choice([-1, 1], size)
    width, full = 1, np.zeros(size, bool)
    while width * _FIRST_GROUPS < size:
        width *= _PARTS
    groups = np.arange(size) // width
    reach = sparse.coo_array(np.ones((size, groups[-1] + 1), bool))
    while True:
        colors = _colors(reach)
        seeds = _seeds(np.where(full, -1, colors[groups]), amounts)
        reached = np.vstack([product(seeds) != 0, np.zeros((colors.max() + 1 - len(seeds), size))])
        hit = reached[colors[reach.col], reach.row] > 0
        rows, columns = reach.row[hit], reach.col[hit]
        full |= np.bincount(rows, minlength=size) > _FULL_ROW
        if full.sum() > most_full:
            raise TooDenseError
        rows, columns = rows[~full[rows]], columns[~full[rows]]
        if width == 1:
            columns_of_full = product(
                _seeds(np.where(full, np.cumsum(full) - 1, -1), np.ones(size))
            )
            return _readable(rows, columns, full, (columns_of_full != 0) | always)
        width //= _PARTS
        groups = np.arange(size) // width
        rows, columns = rows.repeat(_PARTS), np.add.outer(_PARTS * columns, range(_PARTS)).ravel()
        live = np.isin(columns, groups[~full])
        places = (rows[live], columns[live])
        reach = sparse.coo_array((np.ones(live.sum(), bool), places), (size, groups[-1] + 1))


def _readable(
    rows: np.ndarray, columns: np.ndarray, full: np.ndarray, reach: np.ndarray
) -> Pattern:
    """From the entries of the other rows, and the places that each full column does `reach`."""
    size, own = len(full), np.arange(len(full))
    rows, columns = rows[~full[columns]], columns[~full[columns]]
    places = np.concatenate([rows, columns, own]), np.concatenate([columns, rows, own])
    linked = sparse.csr_array((np.ones(len(places[0])), places), (size, size))
    colors = np.where(full, np.cumsum(full) - 1, full.sum() + _colors(linked))
    seeds = _seeds(colors, np.ones(size))
    which, others = np.nonzero(reach)
    hubs, below = np.flatnonzero(full)[which], sparse.tril(linked, -1)
    once = ~full[others] | (others > hubs)
    rows = np.concatenate([own, below.row, others[once]])
    columns = np.concatenate([own, below.col, hubs[once]])
    reads = colors[columns] * size + rows
    return Pattern(
        np.maximum(rows, columns), np.minimum(rows, columns), seeds, reads, columns, full
    )
