"""Pairing stated values with variables, and the log-determinant that a pairing needs.

A square Jacobian is permuted to block triangular form (Dulmage and Mendelsohn 1958), so only its
small diagonal blocks are ever factored.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csgraph, csr_array

from reparam.diagnostics.audit.jacobians.slopes import DENSE_LIMIT, Slopes, Variable, owners
from reparam.diagnostics.audit.tracing.statements import Statement
from reparam.pytree import Array, namespace

_LARGEST_ASSIGNMENT = 5000


@dataclass(eq=False)
class Term:
    """The Jacobian term of some statements, which share no block with any other."""

    statements: list[Statement]
    variables: list[Variable]
    # The entries that it reads. `blocks` index them from 1, with one array for each size of block.
    picks: dict[Slopes, np.ndarray]
    blocks: list[np.ndarray]
    weights: np.ndarray

    def matrices(self, entries: Mapping[Slopes, Array]) -> list[Array]:
        """The diagonal blocks. The entries may have leading axes."""
        xp = namespace(list(entries.values()))
        own = xp.concatenate([entries[s][..., pick] for s, pick in self.picks.items()], -1)
        padded = xp.concatenate([xp.zeros_like(own[..., :1]), own], -1)
        return [padded[..., index] for index in self.blocks]

    def log_dets(self, entries: Mapping[Slopes, Array]) -> tuple[Array, Array]:
        """The sign and the log|det| of each block."""
        xp, found = namespace(list(entries.values())), []
        for m in self.matrices(entries):
            single = m[..., 0, 0]
            found.append(
                xp.linalg.slogdet(m) if m.shape[-1] > 1 else (xp.sign(single), xp.log(abs(single)))
            )
        signs, values = (xp.concatenate(own, -1) for own in zip(*found))
        return signs, values


class Jacobian:
    """Every known entry, in one numbering of the rows and one of the columns."""

    def __init__(self, statements: list[Statement], slopes: list[Slopes], near: np.ndarray) -> None:
        self.statements, self.slopes = statements, slopes
        self.variables = [v for own in slopes for v in own.variables]
        self.weights = np.concatenate([np.zeros(0), *(s.weights for s in statements)])
        self.row_owner = owners([len(s.weights) for s in statements])
        self.column_owner = owners([len(v.free) for v in self.variables])
        starts = dict(zip(statements, np.cumsum([0, *(len(s.weights) for s in statements)])))
        fields, offset = [np.zeros((8, 0), int)], 0
        for i, own in enumerate(slopes):
            rows, columns, samples = own.pattern
            close = samples[near[: len(samples)]]
            first = np.array([starts[s] for s in own.statements])[own.row_owner[rows]]
            low, high, size = (
                np.fmin.reduce(samples),
                np.fmax.reduce(samples),
                np.fmax.reduce(abs(samples)),
            )
            table = np.stack([
                first + own.row_index[rows], offset + columns,
                np.full(len(rows), i), np.arange(len(rows)),
                low * high < 0, np.fmin.reduce(close) * np.fmax.reduce(close) < 0,
                high - low > own.accuracy * size, np.fmax.reduce(close) <= 0,
            ])  # fmt: skip
            fields.append(table)
            offset += len(own.colours)
        self.rows, self.columns, self._source, self._position, *flags = np.hstack(fields)
        # Whether an entry changes sign at all, or near the bulk; whether it varies, or is negative.
        self.turns, self.turns_near, self.varies, self.negative = np.array(flags, bool)
        self._of = {
            s: np.flatnonzero(self.row_owner[self.rows] == i) for i, s in enumerate(statements)
        }
        self._terms: dict[Any, Term] = {}

    def entries(self, statement: Statement, variables: Iterable[Variable]) -> np.ndarray:
        """The numbers of a statement's entries in these variables."""
        wanted, own = set(variables), self._of[statement]
        chosen = np.array([v in wanted for v in self.variables], bool)
        return own[chosen[self.column_owner[self.columns[own]]]]

    def count(self, entries: np.ndarray) -> int:
        """How many rows these entries are in."""
        return len(np.unique(self.rows[entries]))

    def changes_sign(self, entries: np.ndarray, *, near: bool) -> bool:
        """Whether these entries differ in sign, or one turns: in the bulk, or else anywhere."""
        turns = (self.turns_near if near else self.turns)[entries]
        return bool(turns.any()) or len(np.unique(self.negative[entries])) > 1

    def variables_of(self, columns: np.ndarray) -> list[Variable]:
        """Whose these columns are."""
        return [self.variables[i] for i in np.unique(self.column_owner[columns])]

    def match(
        self, entries: np.ndarray, prefer: Variable | None = None, sign: int = 1
    ) -> np.ndarray | None:
        """One of `entries` for each of their rows, all in different columns, if that can be.

        Given a choice, it takes variables that few rows share, and then steady slopes of this sign.
        """
        rows, row = np.unique(self.rows[entries], return_inverse=True)
        columns, column = np.unique(self.columns[entries], return_inverse=True)
        if not len(rows) or len(columns) < len(rows):
            return None if len(rows) else entries
        owner = self.column_owner[columns]
        touched = np.unique(owner[column] * len(rows) + row) // len(rows)
        shared = np.bincount(touched, minlength=owner.max() + 1) >= 2 * np.bincount(owner)
        rank = (1 + shared[owner]) * (owner != (self.variables.index(prefer) if prefer else -1))
        unwanted = self.negative[entries] == (sign > 0)
        cost = 8 * rank[column] + 4 * self.turns[entries] + 2 * self.varies[entries] + unwanted
        cost = cost + 2 - (column + 1) / len(columns) / 2
        order = np.lexsort((cost, row))
        cheapest = order[np.unique(row[order], return_index=True)[1]]
        if len(np.unique(column[cheapest])) == len(rows):
            return entries[cheapest]
        matrix = _sparse(cost, row, column, (len(rows), len(columns)))
        chosen = csgraph.maximum_bipartite_matching(matrix, "column")
        if (chosen < 0).any():
            return None
        if len(rows) < len(columns) and len(rows) <= _LARGEST_ASSIGNMENT:
            chosen = csgraph.min_weight_full_bipartite_matching(matrix)[1]
        return entries[column == chosen[row]]

    def terms(self, entries: np.ndarray, matched: np.ndarray) -> list[Term] | None:
        """The terms for these `entries` in the `matched` columns. None if a block is too large."""
        if not (size := len(matched)):
            return []
        matched = matched[np.argsort(self.rows[matched])]
        row, column = np.full(len(self.weights), -1), np.full(len(self.column_owner), -1)
        row[self.rows[matched]] = column[self.columns[matched]] = np.arange(size)
        entries = np.sort(entries[column[self.columns[entries]] >= 0])
        row, column = row[self.rows[entries]], column[self.columns[entries]]
        block = csgraph.connected_components(
            _sparse(1.0, row, column, (size, size)), connection="strong"
        )[1]
        if np.bincount(block).max() > DENSE_LIMIT:
            return None
        inside = block[row] == block[column]
        entries, row, column = entries[inside], row[inside], column[inside]
        owner, count = self.row_owner[self.rows[matched]], len(self.statements)
        links = _sparse(1.0, owner[row], owner[column], (count, count))
        group = csgraph.connected_components(links, directed=False)[1][owner]
        found = []
        for label in np.unique(group):
            own = group[row] == label
            if (key := entries[own].tobytes()) not in self._terms:
                self._terms[key] = self._term(entries[own], row[own], column[own], block)
            found.append(self._terms[key])
        return found

    def _term(
        self, entries: np.ndarray, row: np.ndarray, column: np.ndarray, block: np.ndarray
    ) -> Term:
        sizes, order = np.bincount(block), np.argsort(block, kind="stable")
        place = np.empty_like(block)
        place[order] = np.arange(len(block)) - (np.cumsum(sizes) - sizes)[block[order]]
        blocks, weights = [], []
        for size in np.unique(sizes[block[row]]):
            own = np.flatnonzero(sizes[block[row]] == size)
            labels, number = np.unique(block[row[own]], return_inverse=True)
            blocks.append(np.zeros((len(labels), size, size), int))
            blocks[-1][number, place[row[own]], place[column[own]]] = own + 1
            weights.append(
                np.bincount(number, self.weights[self.rows[entries[own]]]) / np.bincount(number)
            )
        source = self._source[entries]
        return Term(
            [self.statements[i] for i in np.unique(self.row_owner[self.rows[entries]])],
            self.variables_of(self.columns[entries]),
            {self.slopes[i]: self._position[entries[source == i]] for i in np.unique(source)},
            blocks,
            np.concatenate(weights),
        )


def _sparse(
    values: Any, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> csr_array:
    indices = (rows.astype(np.int32), columns.astype(np.int32))
    return csr_array((np.broadcast_to(values, rows.shape), indices), shape)


class Measured(NamedTuple):
    """A term at each probe. It is NaN where the map is singular."""

    value: np.ndarray
    # The same with each density counted once, and with the logarithm forgotten.
    unweighted: np.ndarray
    unlogged: np.ndarray
    # How far the blocks' log-determinants are from those at the centre: in all, and at most.
    movement: np.ndarray
    distance: np.ndarray
    # Whether some block's sign is not that at the centre.
    turned: np.ndarray


def _is_singular(matrices: np.ndarray, accuracy: float) -> bool:
    """Rounding leaves a singular block with a finite determinant, which means nothing."""
    if matrices.shape[-1] == 1:
        return False
    for axis in (-1, -2):
        matrices = matrices / np.abs(matrices).max(axis, keepdims=True)
    return not np.isfinite(matrices).all() or bool(
        (np.linalg.cond(matrices, 1) * accuracy > 100).any()
    )


def measure(terms: Iterable[Term], points: np.ndarray) -> dict[Term, Measured]:
    """Evaluate each term at each point."""
    parts: dict[Term, list] = {term: [] for term in terms}
    centres: dict[Term, tuple[np.ndarray, np.ndarray]] = {}
    for entries in _entries({s for term in parts for s in term.picks}, points):
        for term, own in parts.items():
            signs, values = term.log_dets(entries)
            if term not in centres and (finite := np.isfinite(values).all(1)).any():
                first, accuracy = finite.argmax(), max(s.accuracy for s in term.picks)
                blocks = term.matrices({s: entries[s][first] for s in term.picks})
                singular = any(_is_singular(m, accuracy) for m in blocks)
                centres[term] = signs[first], np.where(singular, np.nan, values[first])
            sign, centre = centres.get(term, (0, np.nan))
            moves = np.abs(values - centre) / np.concatenate(
                [[m.shape[-1]] * len(m) for m in term.blocks]
            )
            values = np.where(np.isfinite(moves), values, np.nan)
            sums = values @ term.weights, values.sum(1), np.exp(values) @ term.weights
            own.append(
                (
                    *sums,
                    np.abs(values - centre) @ term.weights,
                    moves.max(1),
                    (signs != sign).any(1),
                )
            )
    return {term: Measured(*map(np.concatenate, zip(*own))) for term, own in parts.items()}


def _entries(slopes: set[Slopes], points: np.ndarray) -> Iterator[dict[Slopes, np.ndarray]]:
    """All points at once if the samples cover them, and otherwise one at a time."""
    known = min((len(s.pattern.samples) for s in slopes), default=len(points))
    yield {s: s.pattern.samples[:known] for s in slopes}
    for x in points[known:]:
        yield {s: s.entries(x)[None] for s in slopes}
