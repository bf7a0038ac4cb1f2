"""The sparse Jacobian of the stated values, from a few directional derivatives.

Columns that share no row share a direction (Curtis, Powell and Reid 1974), so an elementwise map
costs the same at any size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reparam.diagnostics.audit.tracing.graph import Values
from reparam.diagnostics.audit.tracing.statements import Statement
from reparam.diagnostics.audit.tracing.traced import Traced
from reparam.pytree import Array
from reparam.transforms.charts import along, free_entries

DENSE_LIMIT = 2048
_ALWAYS_DENSE = 64
_NEGLIGIBLE = 1e-14
_BANDS, _MOST_POINTS = (1, 7, 61), 24
# Numbers in one call's result, and in all the results that a pattern is read from.
_BATCH, _BUDGET = 2**16, 2**22


def owners(sizes: list[int]) -> np.ndarray:
    """For parts of these sizes laid end to end, the part that each place is in."""
    return np.repeat(np.arange(len(sizes)), np.array(sizes, int))


@dataclass(eq=False)
class Variable:
    """A latent, or an array or number in the data, in which a Jacobian may be taken."""

    name: str
    var: int
    shape: tuple[int, ...]
    latent: bool = False
    thin: Any = None

    @property
    def free(self) -> np.ndarray:
        """Which of its entries can move by themselves."""
        free = (
            np.ones(self.shape, bool) if self.thin is None else free_entries(self.thin, self.shape)
        )
        return free.ravel()


def latent_variables(traced: Traced, names: set[str]) -> list[Variable]:
    """Those of these latents that are continuous, and not empty."""
    own = ((name, traced.latents[name]) for name in traced.thin if traced.size_of({name} & names))
    return [Variable(n, var, traced.graph.shapes[var], True, traced.thin[n]) for n, var in own]


class Pattern(NamedTuple):
    """Where the Jacobian has entries, and what they were at a few points."""

    rows: np.ndarray
    columns: np.ndarray
    samples: np.ndarray


class Slopes:
    """The derivatives of some statements' values in some variables."""

    def __init__(
        self, traced: Traced, statements: list[Statement], variables: list[Variable]
    ) -> None:
        self.traced, self.statements, self.variables = traced, statements, variables
        graph, self.outputs = traced.graph, [s.residual for s in statements]
        # Whose each row and each column is, and a row's place in its statement.
        self.row_owner = owners([len(s.weights) for s in statements])
        self.row_index = np.concatenate([np.arange(len(s.weights)) for s in statements])
        self.column_owner = owners([len(v.free) for v in variables])
        self.active = np.concatenate([s.weights != 0 for s in statements])
        # Box and Cox hold the geometric mean still in this way.
        summaries = filter(traced.is_summary, graph.ancestors(self.outputs))
        self._frozen = [] if variables[0].latent else list(summaries)
        self._batch = int(np.clip(_BATCH // max(len(self.active), len(self.column_owner)), 1, 32))
        self.accuracy = 1e-4 if graph.is_narrow(self.outputs) else 1e-9
        self._program = graph.compile(
            lambda constants, x, tangents: self.products(
                {**constants, **traced.split(x)}, tangents, True
            ),
            self.outputs,
        )
        # Each column's direction, and the statements that depend on too many columns to tell.
        self.colours = np.full(len(self.column_owner), -1)
        self.tangled: set[Statement] = set()
        self.pattern = Pattern(*np.zeros((3, 0), int))

    def products(self, given: Values, tangents: Array, wide: bool) -> Array:
        """The Jacobian times each row of `tangents`."""
        stops = np.cumsum([len(v.free) for v in self.variables])

        def values(shift: Array) -> Array:
            def move(v: Variable, stop: int) -> Callable[[Array], Array]:
                own = shift[stop - len(v.free) : stop].reshape(v.shape)
                return lambda x: (
                    x + (own if v.thin is None else along(v.thin, x, own)).astype(x.dtype)
                )

            edits: dict[int, Callable] = dict.fromkeys(self._frozen, jax.lax.stop_gradient)
            edits |= {v.var: move(v, stop) for v, stop in zip(self.variables, stops)}
            outputs = self.traced.graph.run(self.outputs, given, wide, edits)
            return jnp.concatenate([jnp.ravel(own).astype(shift.dtype) for own in outputs])

        zeros = jnp.zeros(tangents.shape[1:], tangents.dtype)
        return jax.vmap(lambda tangent: jax.jvp(values, (zeros,), (tangent,))[1])(tangents)

    def _times(self, x: np.ndarray, tangents: np.ndarray) -> np.ndarray:
        padded = np.pad(tangents.astype(float), [(0, -len(tangents) % self._batch), (0, 0)])
        parts = [self._program(x, own) for own in padded.reshape(-1, self._batch, padded.shape[1])]
        return np.concatenate(parts)[: len(tangents)]

    def _noise(self, columns: np.ndarray) -> np.ndarray:
        return columns * np.random.default_rng(0).uniform(1, 2, len(columns))

    def affine(self, points: np.ndarray) -> set[Statement]:
        """The statements whose slopes are the same at every point."""
        noise = self._noise(np.concatenate([v.free for v in self.variables]))[None]
        found = np.array([self._times(x, noise)[0] for x in points])
        spread = np.fmax.reduce(found) - np.fmin.reduce(found)
        is_level = spread <= self.accuracy * np.fmax.reduce(np.abs(found))
        varies = ~(is_level & (np.isfinite(found).sum(0) > 2)) & self.active
        return set(self.statements) - {
            self.statements[i] for i in np.unique(self.row_owner[varies])
        }

    def find_pattern(self, points: np.ndarray, optional: set[Statement]) -> None:
        """Find the entries. The rows of `optional` statements are worth no more directions."""
        found = []
        for i, variable in enumerate(self.variables):
            columns = np.flatnonzero(self.column_owner == i)[variable.free]
            for count in self._counts(len(columns)):
                some = points[: np.clip(_BUDGET // (count * len(self.active)), 3, _MOST_POINTS)]
                pairs, unread = self._read(some, columns, count)
                unsolved = {self.statements[j] for j in np.unique(self.row_owner[unread])}
                # A value that sums over most of a variable is many-to-one whatever its entries are.
                wanted = {
                    s
                    for s in unsolved - optional
                    if count < _BANDS[-1] or 2 * s.size > len(columns)
                }
                if not wanted:
                    break
            self.tangled |= unsolved
            if len(pairs):
                self.colours[columns] = self.colours.max() + 1 + np.arange(len(columns)) % count
                found.append(pairs)
        pairs = np.concatenate([np.zeros(0, int), *found])
        rows, columns = pairs // len(self.colours), pairs % len(self.colours)
        keep = ~np.array([s in self.tangled for s in self.statements])[self.row_owner[rows]]
        self.pattern = Pattern(rows[keep], columns[keep], np.zeros(0))
        some = points[: max(3, _BUDGET // max(len(rows), 1))]
        samples = np.array([self.entries(x) for x in some])
        keep = ~self._is_residue(samples, some)
        self.pattern = Pattern(*(field[..., keep] for field in (*self.pattern[:2], samples)))

    def _is_residue(self, samples: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Whether an entry is what rounding left of a zero, as in `(a + b) - a`."""
        rows, columns, _ = self.pattern
        if not self.variables[0].latent:
            return np.zeros(len(rows), bool)
        x = np.hstack([points[:, self.traced.columns[v.name]] for v in self.variables])
        effects = np.abs(samples * x[:, columns])
        largest = np.zeros((len(points), len(self.active)))
        np.fmax.at(largest, (slice(None), rows), effects)
        return ~(effects > _NEGLIGIBLE * largest[:, rows]).any(0)

    def _counts(self, size: int) -> list[int]:
        if size <= _ALWAYS_DENSE and size * len(self.active) <= _BUDGET:
            return [size]
        counts = [*_BANDS, *[size] * (size <= DENSE_LIMIT)]
        return [n for n in counts if n == 1 or (n <= size and n * len(self.active) <= _BUDGET)]

    def _read(
        self, points: np.ndarray, columns: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The entries that `count` directions show, and the rows that they fail to explain."""
        width = len(self.colours)
        seeds, places = np.zeros((count, width)), np.zeros(width)
        places[columns] = 1 + np.arange(len(columns))
        seeds[np.arange(len(columns)) % count, columns] = 1
        noise, pairs, unread = self._noise(places > 0), [], np.zeros(len(self.active), bool)
        for x in points:
            sums = self._times(x, seeds)
            colours, rows = np.nonzero((sums != 0) & np.isfinite(sums) & self.active)
            index = colours
            if count < len(columns):
                # Where a row meets one column of a direction, this ratio is that column's number.
                more = self._times(x, np.vstack([seeds * places, noise]))
                ratio = np.nan_to_num(more[colours, rows] / sums[colours, rows])
                index = np.clip(np.round(ratio) - 1, 0, len(columns) - 1).astype(int)
                unread |= self._misses(rows, sums[colours, rows] * noise[columns[index]], more[-1])
                rows, index = rows[index % count == colours], index[index % count == colours]
            pairs.append(rows * width + columns[index])
            if unread[self.active].mean() > 0.9:
                break
        return np.unique(np.concatenate(pairs)), unread

    def _misses(self, rows: np.ndarray, parts: np.ndarray, total: np.ndarray) -> np.ndarray:
        explained, size = (np.bincount(rows, own, len(total)) for own in (parts, np.abs(parts)))
        return (np.abs(explained - total) > self.accuracy * size) & self.active

    def covered(self) -> list[Statement]:
        """The statements with an entry in every row."""
        counts = np.bincount(
            self.row_owner[np.unique(self.pattern.rows)], None, len(self.statements)
        )
        return [s for s, count in zip(self.statements, counts) if count == s.size]

    def seeds(self) -> np.ndarray:
        """The directions whose derivatives hold every entry."""
        return self.colours == np.arange(self.colours.max() + 1)[:, None]

    def entries(self, x: np.ndarray) -> np.ndarray:
        """The pattern's entries at a point. They are NaN in a row that the pattern does not fit."""
        rows, columns, _ = self.pattern
        noise = self._noise(self.colours >= 0)
        sums = self._times(x, np.vstack([self.seeds(), noise]))
        found = sums[self.colours[columns], rows]
        return np.where(self._misses(rows, found * noise[columns], sums[-1])[rows], np.nan, found)
