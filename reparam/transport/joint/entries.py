"""A precision matrix as a list of entries, on its way to a `Precision`."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from reparam.transport.joint.dependence import Dependence
from reparam.transport.joint.features import Features
from reparam.transport.joint.precision import Precision
from reparam.transport.joint.terms import Term

# In microseconds with the gradient, for an entry of a whole vector and for a listed one.
_IN_VECTOR, _LISTED = 0.0002, 0.008


class Factors:
    """The distinct factors of a `Precision` met so far. The first is 1."""

    def __init__(self, features: Features) -> None:
        self.features, at_center = features, features(features.center)
        self.multiplied, self.exponents = [0], [np.zeros_like(at_center)]
        self._known = {(0, self.exponents[0].tobytes()): 0}
        grid = features.center + np.outer([-1, -0.5, 0.5, 1], features.limits)
        self._reach = np.abs(features(grid) - at_center).max(0)

    def of(self, feature: int, exponents: np.ndarray) -> np.ndarray:
        """The factor for each column of `exponents`. Those that differ by rounding share one."""
        keys = np.round(1e3 * exponents.T * self._reach) + 0.0
        # Comparing one number is far quicker than comparing rows.
        _, firsts, kinds = np.unique((keys * np.cos(range(len(exponents)))).sum(1), True, True)
        found = []
        for first in firsts:
            found.append(self._known.setdefault((feature, keys[first].tobytes()), len(self._known)))
            if found[-1] == len(self.exponents):
                self.multiplied.append(feature)
                self.exponents.append(exponents[:, first])
        return np.array(found)[kinds]


class Entries(NamedTuple):
    """`values` times the factors `left` and `right`, which belong to the row and to the column.

    Below the matrix's rows comes the linear part, and then the vectors of any low-rank part.
    """

    rows: np.ndarray
    columns: np.ndarray
    left: np.ndarray
    right: np.ndarray
    values: np.ndarray

    @classmethod
    def join(cls, parts: list[Entries]) -> Entries:
        """Those of all `parts` that are finite and not zero."""
        whole = [np.concatenate(x) for x in zip(*(np.broadcast_arrays(*p) for p in parts))]
        return cls(*(x[np.nan_to_num(whole[-1], posinf=0, neginf=0) != 0] for x in whole))

    @classmethod
    def fixed(cls, rows: np.ndarray | int, values: np.ndarray) -> Entries:
        """One in each column, whatever the hyperparameters."""
        return cls(np.asarray(rows), np.arange(len(values)), np.array(0), np.array(0), values)

    @classmethod
    def of(cls, term: Term, dependence: Dependence, factors: Factors, total_row: int) -> Entries:
        """Those of one term. The vector of any total goes in this row."""
        elements, rows, columns = term.elements, term.rows, term.columns
        places = np.where(np.arange(len(rows)) < len(term.pattern.rows), elements[rows], total_row)
        right, found = factors.of(0, dependence.log_scales), []
        for feature, (entries, linear) in dependence.parts.items():
            left = factors.of(feature, dependence.log_scales) if feature else right
            found += [
                cls(places, elements[columns], left[rows], right[columns], entries),
                cls(np.array(term.probe.size), elements, left[-1], right[:-1], linear),
            ]
        return cls.join(found)

    def shifted(self, loc: np.ndarray) -> Entries:
        """For the elements less `loc`, so that a far-off location costs float32 no digits."""
        rows, columns, left, right, values = (x[self.rows < len(loc)] for x in self)
        last = np.array(len(loc))
        lower = Entries(last, rows, right, left, -values * loc[columns])
        upper = Entries(last, columns, left, right, -values * loc[rows] * (rows != columns))
        return Entries.join([self, lower, upper])

    def scaled(self, scale: np.ndarray) -> Entries:
        """For the elements over `scale`."""
        by_row = np.append(scale, [1])[np.minimum(self.rows, len(scale))]
        return self._replace(values=self.values * by_row * scale[self.columns])

    def graph(self, size: int) -> sparse.csr_array:
        """Ones where two elements are linked."""
        links = np.array(self[:2])[:, (self.rows < size) & (self.rows != self.columns)]
        lower = sparse.csr_array((np.ones(links.shape[1]), tuple(links)), (size, size))
        return (lower + lower.T).sign()

    def typical(self, factors: Factors, size: int) -> sparse.csr_array:
        """The matrix at the hyperparameters' center, where every exponential is 1."""
        at_center = factors.features(factors.features.center)[factors.multiplied]
        rows, columns, left, right, values = (x[self.rows < size] for x in self)
        values = values * at_center[left] * at_center[right] / (1 + (rows == columns))
        lower = sparse.csr_array((values, (rows, columns)), (size, size))
        return lower + lower.T

    def precision(
        self, places: np.ndarray, length: int, factors: Factors, limits: np.ndarray
    ) -> tuple[Precision, float]:
        """With each entry at its place in a vector of this `length`, and the cost of a gradient."""
        count, exponents = len(factors.exponents), np.array(factors.exponents)
        # A factor whose entries are all tiny at the center takes their size, lest they underflow.
        shares, on_diagonal = np.zeros(count), self.rows == self.columns
        for side in (self.left, self.right):
            np.maximum.at(shares, side[on_diagonal], np.abs(self.values[on_diagonal]))
        sizes = np.sqrt(np.where((shares > 0) & (shares < 1e-4), shares, 1))
        exponents[:, 0] += np.log(sizes)
        values = self.values / sizes[self.left] / sizes[self.right]
        low, high = np.sort([self.left, self.right], 0)
        pairs, which = np.unique(low * count + high, return_inverse=True)
        table = sparse.csr_array((values, (which, places)), (len(pairs), length))
        shared = _LISTED * np.diff(table.indptr) > _IN_VECTOR * length
        rest, pairs = table[~shared].tocoo(), np.array(np.divmod(pairs, count), np.uint32)
        precision = Precision(
            factors.features.replace(limits=limits),
            np.array(factors.multiplied, np.uint32),
            exponents,
            pairs[:, shared],
            table[shared].toarray(),
            np.vstack([pairs[:, ~shared][:, rest.row], rest.col.astype(np.uint32)]),
            rest.data,
        )
        return precision, _IN_VECTOR * (
            precision.vectors.size + exponents.size
        ) + _LISTED * rest.nnz
