"""Planning an `Elimination`: the order, which fill to keep, and where the dense corner begins."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from reparam.transport.joint.elimination import Elimination
from reparam.transport.joint.substitution import UnitTriangular

# In microseconds, with the gradient: for each update, and for each entry of the factor.
_UPDATE, _ENTRY = 0.0037, 0.015
# A complete factor that costs more than this, and several times as much as one with little fill,
# is cut down to the entries above `_SMALL_FILL`, on the scale of a correlation.
_DEAR, _SAVING, _SMALL_FILL = 200.0, 1.5, 0.02
# The sum of a band's squared widths, beyond which no complete factor is tried.
_MOST_BAND_WORK = 4e9


def _dense_cost(size: np.ndarray) -> np.ndarray:
    return 12.0 * (size > 0) + 0.007 * size**2.0 + 6e-5 * size**3.0


class Plan(NamedTuple):
    """The elements in `order`, the factor's `pattern` below the diagonal in that order, the number
    of columns that are `sparse`, and the cost of a gradient in microseconds."""

    order: np.ndarray
    pattern: sparse.csc_array
    sparse: int
    cost: float
    complete: bool


def _priced(order: np.ndarray, factor: sparse.sparray, extra: int, complete: bool) -> Plan:
    pattern = sparse.csc_array(sparse.tril(factor != 0, -1))
    pattern.sort_indices()
    counts = np.diff(pattern.indptr).astype(float)
    each = _UPDATE * counts * (counts + 1 + 2 * extra) / 2 + _ENTRY * (counts + extra + 1)
    costs = np.cumsum([0, *each]) + _dense_cost(np.arange(len(order), -1, -1))
    return Plan(order, pattern, int(costs.argmin()), float(costs.min()), complete)


def _factor(matrix: sparse.sparray, ordering: str = "NATURAL") -> sparse.linalg.SuperLU:
    options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return splu(sparse.csc_matrix(matrix), ordering, **options)


def _laplacian(graph: sparse.csr_array) -> sparse.csr_array:
    """A matrix with this pattern whose fill neither cancels nor soon underflows."""
    return sparse.diags_array(graph.sum(1) + 1e-3) - graph


def dense_plan(size: int) -> Plan:
    """No column is sparse."""
    nothing = sparse.csc_array((size, size), dtype=bool)
    return Plan(np.arange(size), nothing, 0, float(_dense_cost(np.array(size))), True)


def cheapest_plan(graph: sparse.csr_array, precision: sparse.csr_array, extra: int) -> Plan:
    """For matrices whose pattern is `graph`, of which `precision` is typical. Its diagonal is 1."""
    size = graph.shape[0]
    # What is linked to much of the rest, as an intercept is, would hide the structure.
    hubs = np.diff(graph.indptr) > max(32, 4 * np.sqrt(size))
    rest, last = np.flatnonzero(~hubs), np.flatnonzero(hubs)
    if len(rest) < 2:
        return dense_plan(size)
    inner = graph[rest][:, rest]
    banded = np.append(rest[reverse_cuthill_mckee(sparse.csr_matrix(inner), True)], last)
    ordered = graph[banded][:, banded] + sparse.eye_array(size)
    widths = np.arange(size) - np.minimum.reduceat(ordered.indices, ordered.indptr[:-1])
    if np.sum(widths[: len(rest)] ** 2.0) > _MOST_BAND_WORK:
        return _priced(banded, ordered, extra, False)
    least_degree = np.argsort(_factor(_laplacian(inner), "MMD_AT_PLUS_A").perm_c)
    orders = banded, np.append(rest[least_degree], last)
    best = min(
        (_priced(o, _factor(_laplacian(graph[o][:, o])).L, extra, True) for o in orders),
        key=lambda plan: plan.cost,
    )
    if best.cost < _DEAR:
        return best
    lu = _factor(precision[banded][:, banded] + 1e-9 * sparse.eye_array(size))
    fill = abs(lu.L @ sparse.diags_array(np.sqrt(np.abs(lu.U.diagonal())))) > _SMALL_FILL
    # A hub's row is a sum over many small entries.
    hub_rows = sparse.vstack([sparse.csr_array((len(rest), size)), np.ones((len(last), size))])
    cut = _priced(banded, fill + ordered + hub_rows, extra, False)
    return cut if _SAVING * cut.cost < best.cost else best


class Places:
    """Where each entry of a reordered matrix is in an `Elimination`'s vector."""

    def __init__(self, plan: Plan, extra: int) -> None:
        self.size, self.sparse, self.extra = len(plan.order), plan.sparse, extra
        self.dense = self.size - self.sparse
        # A solve goes from the last column to the first.
        entries = plan.pattern[:, : self.sparse].tocoo()
        self.rows, self.columns = (x[::-1].astype(int) for x in (entries.row, entries.col))
        own = np.arange(self.sparse)
        extras = np.repeat(self.size + np.arange(extra), self.sparse)
        keys = self._key(
            np.concatenate([own, self.rows, extras]),
            np.concatenate([own, self.columns, np.tile(own, extra)]),
        )
        self._by_key = np.argsort(keys)
        self._keys = np.append(keys[self._by_key], [np.iinfo(int).max])
        self.length = len(keys) + self.dense * (self.dense + extra)

    def _key(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return columns * (self.size + self.extra) + rows

    def __call__(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The places of these entries of a symmetric matrix, or -1 for those that are not kept."""
        rows, columns = np.maximum(rows, columns), np.minimum(rows, columns)
        found = np.searchsorted(self._keys, keys := self._key(rows, columns))
        listed = np.where(self._keys[found] == keys, np.append(self._by_key, [-1])[found], -1)
        corner = len(self._by_key) + (rows - self.sparse) * self.dense + columns - self.sparse
        return np.where(columns < self.sparse, listed, np.where(columns < self.size, corner, -1))

    def elimination(self) -> Elimination:
        """Each pair of entries in a sparse column updates the entry where their rows cross."""
        columns, rows = np.divmod(self._keys[:-1], self.size + self.extra)
        below = rows > columns
        columns, rows, places = columns[below], rows[below], self._by_key[below]
        later = np.searchsorted(columns, columns, "right") - np.arange(len(columns))
        first = np.repeat(np.arange(len(columns)), later)
        second = first + np.arange(len(first)) - np.repeat(np.cumsum(later) - later, later)
        kept = (crossings := self(rows[first], rows[second])) >= 0
        i, j, k, p = (x[kept] for x in (crossings, places[first], places[second], columns[first]))
        # Target, source, weight and column. A pivot comes after the entries below it.
        steps: list = [
            (k, i, j, p),
            np.array([j, i, k, p])[:, j != k],
            (columns, places, places, columns),
        ]
        reversal = np.hstack(steps)
        reversal = reversal[:3, np.argsort(-reversal[3], kind="stable")]
        reversal[2] -= self.sparse
        return Elimination(
            self.sparse,
            self.dense,
            self.extra,
            UnitTriangular(self.columns.astype(np.uint32), self.rows.astype(np.uint32)),
            np.append(self.columns, np.tile(np.arange(self.sparse), self.extra)).astype(np.uint32),
            np.column_stack([i, j, k, p]).astype(np.uint32),
            np.ascontiguousarray(reversal.T, np.uint32),
        )
