"""Which data a stated value could be a transform of, read from the way that it is computed."""

import math
from collections import Counter
from numbers import Real
from typing import Any

import numpy as np

from reparam.diagnostics.audit.jacobians.slopes import Variable
from reparam.diagnostics.audit.tracing.statements import Statement
from reparam.diagnostics.audit.tracing.traced import Traced
from reparam.errors import ReparamError, suggest

_SUMS = ("dot_general", "reduce_sum", "conv_general_dilated", "triangular_solve")
# The largest scale that users give to a soft constraint.
_TIGHT = 0.05
# What may stand between a difference and the value, for the value to be a residual.
_AFTER_DIFFERENCE = {
    "sub", "add", "mul", "div", "neg", "reshape", "squeeze", "broadcast_in_dim", "transpose",
    "slice", "gather", "select_n", "dot_general", "triangular_solve",
}  # fmt: skip


def find_responses(traced: Traced, response: Any) -> set[int]:
    """The constants that the user has named as responses."""
    found = set()
    several = isinstance(response, tuple | list) and not all(isinstance(x, Real) for x in response)
    for own in () if response is None else response if several else [response]:
        is_numeric = np.asarray(own).dtype.kind in "biuf"
        arrays = [own] if is_numeric else [x for name, x in traced.arrays if name == own]
        if not arrays:
            raise ReparamError(
                f"response={own!r} names no array that the model takes or uses. Pass the array "
                f"itself, or its name. {suggest(str(own), {name for name, _ in traced.arrays})}"
            )
        matches = {var for var in traced.graph.constants if traced.holds(var, arrays[0])}
        if not matches & traced.graph.ancestors([traced.total]):
            raise ReparamError(
                "the array in response= does not enter the model's density as it is. Pass the "
                "very array that the model transforms."
            )
        found |= matches
    return found


def lost_array(traced: Traced, s: Statement) -> str | None:
    """An array in a value that could not be followed, if it may have entered a second time."""
    graph, behind = traced.graph, traced.arrays_behind(s.value)
    moving = s.loc is not None and traced.latents_of(s.loc)
    arrays = behind | (traced.arrays_behind(s.loc) if s.loc is not None and moving else set())
    alike = (v for v in arrays - set(traced.data) if graph.size(v) == graph.size(s.value))
    names = {v: traced.array_name(v) for v in alike if graph.is_real(v)}
    return next(filter(None, map(names.get, behind)), None) if None in names.values() else None


class Expression:
    """How one statement's value is computed."""

    def __init__(self, traced: Traced, statement: Statement) -> None:
        self.traced, self.statement, graph = traced, statement, traced.graph
        self.behind = graph.ancestors([statement.residual])
        moving = [var for var in self.behind if traced.latents_of(var)]
        # The values that no latent affects, where they first meet one.
        self.fixed = {v for own in moving for v in graph.parents[own] if not traced.latents_of(v)}
        outer, waiting = set[int](), [statement.residual]
        while waiting:
            if (var := waiting.pop()) not in outer and graph.op(var) in _AFTER_DIFFERENCE:
                outer.add(var)
                waiting += graph.parents[var][: 1 if graph.op(var) == "div" else None]
        self.differences, self.quotients, self.products = (
            {var for var in outer if graph.op(var) == op and traced.latents_of(var)}
            for op in ("sub", "div", "mul")
        )

    @property
    def is_noise(self) -> bool:
        """Whether the density could be an error's: on the real line, and not set away from zero."""
        s, graph = self.statement, self.traced.graph
        if s.loc is None or s.residual != s.value or self.traced.latents_of(s.loc):
            return s.law.real
        return not any(np.any(graph.constants.get(var, 0)) for var in graph.ancestors([s.loc]))

    @property
    def has_unknown_arrays(self) -> bool:
        """Whether a residual has several arrays that were made where they could not be followed."""
        traced, value = self.traced, self.statement.value
        arrays = traced.arrays_behind(value) if traced.latents_of(value) else set()
        alike = (v for v in arrays if traced.graph.shapes[v] == traced.graph.shapes[value])
        real = (v for v in alike if traced.graph.is_real(v) and self._is_measured(v))
        return sum(not traced.array_name(v) for v in real) > 1

    @property
    def may_be_constraint(self) -> bool:
        """Whether it ties two things tightly together, or matches a total to a known number."""
        s, graph = self.statement, self.traced.graph
        is_tie = self.is_noise and bool(self.differences) and (s.law.scale or np.inf) <= _TIGHT
        sums = (var for var in self.behind if graph.op(var) == "reduce_sum")
        return is_tie or (s.law.real and s.size == 1 and bool(self.traced.latents_of(*sums)))

    def is_in_difference(self, variable: Variable) -> bool:
        """Whether the value is a residual of this variable, or its negative."""
        return variable.var in self.traced.graph.ancestors(self.differences)

    def sets_its_own_error(self, variable: Variable) -> bool:
        """Whether a residual is weighed by its own data, as in `(y - mean) / sqrt(y)`."""
        graph = self.traced.graph
        weights = [graph.parents[var][1] for var in self.quotients]
        for pair in (graph.parents[var] for var in self.products):
            weights += [a for a, b in (pair, pair[::-1]) if b in self.differences]
        fixed = (var for var in weights if not self.traced.latents_of(var))
        return self.is_noise and variable.var in graph.ancestors(fixed)

    def is_subtracted(self, variable: Variable) -> bool:
        """Whether it is only ever to the right of a minus or a division sign, as a covariate is."""
        graph, found, waiting = self.traced.graph, set(), [self.statement.residual]
        split = self.differences | self.quotients
        while waiting:
            if (var := waiting.pop()) not in found:
                found.add(var)
                waiting += graph.parents[var][: 1 if var in split else None]
        return variable.var not in found

    def _widest(self) -> dict[int, float]:
        """For each variable, how many of its entries can stay apart on the way to the value."""
        graph, widest = self.traced.graph, {self.statement.residual: math.inf}
        for var in sorted(self.behind, reverse=True):
            own = min(widest[var], graph.size(var)) if graph.op(var) in _SUMS else widest[var]
            for parent in graph.parents[var]:
                widest[parent] = max(widest.get(parent, 0), own)
        return widest

    def data(self) -> list[int]:
        """The variables that could be the response."""
        traced, graph, s = self.traced, self.traced.graph, self.statement
        arrays = {var: traced.arrays_behind(var) for var in self.fixed}
        real = {var for var in self.fixed if graph.is_real(var)}
        if len(s.weights) == 1:
            return sorted(
                var for var in real if graph.size(var) == 1 and (arrays[var] or self._is_datum(var))
            )
        arrays = {var: set(filter(self._is_measured, own)) for var, own in arrays.items()}
        # An array that enters in several places moves in all of them at once.
        uses = Counter(array for own in arrays.values() for array in own)
        is_observed = not traced.latents_of(s.value)
        whole = {
            array for array, count in uses.items()
            if count > 1 and graph.is_real(array)
            and (graph.size(array) < 2 * len(s.weights) or is_observed)
        }  # fmt: skip
        if is_observed:
            return sorted(whole & arrays.get(s.value, set())) or [s.value]
        widest, room = self._widest(), traced.size_of(traced.latents_of(s.value))
        found = set(whole)
        for var in (var for var in real if graph.size(var) > 1 and arrays[var]):
            if not arrays[var] & whole or graph.like(var) in map(graph.like, arrays[var] - whole):
                found.add(var)
        return sorted(var for var in found if s.size - room <= graph.size(var) <= widest[var])

    def _is_measured(self, array: int) -> bool:
        values = self.traced.graph.constants[array]
        is_filler = np.all(values == 0) or np.all(values == 1)
        return values.dtype.kind in "iuf" and not is_filler

    def _is_datum(self, var: int) -> bool:
        """Whether a number stands where an observation would. The 1 of `exp(u) - 1` does not."""
        traced, graph = self.traced, self.traced.graph
        number = np.ravel(graph.constants.get(var, np.nan))[0]
        left, right = ([graph.parents[own][i] for own in self.differences] for i in (0, 1))
        above = [graph.parents[own][0] for own in self.quotients]
        if self.is_noise and (var in left or (var in right + above and number != 1)):
            return True
        # As in `y ** power`, and in `rate * y` where the rate has a prior already.
        bases = [graph.parents[own][0] for own in self.behind if graph.op(own) == "pow"]
        proper = {own for name, own in traced.latents.items() if not traced.target.sites[name].flat}
        pairs = (graph.parents[own] for own in self.products)
        scaled = [own for pair in pairs if proper & set(pair) for own in pair]
        is_usual = np.isclose(number, [1, 2, np.e, 10]).any()
        return var in (*bases, *scaled) and not is_usual

    def name(self, var: int) -> str:
        """What the user calls a variable of the data."""
        traced, value = self.traced, self.traced.graph.constants.get(var)
        if value is not None and value.size == 1:
            return f"{value.item():.7g}"
        own = self.statement.law.place.names.get(var) or traced.array_name(var)
        behind = filter(None, map(traced.array_name, sorted(traced.arrays_behind(var))))
        return own or next(behind, f"an array of shape {traced.graph.shapes[var]}")
