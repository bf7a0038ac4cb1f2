"""The ways to read several statements together. Each has its own terms."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from reparam.diagnostics.audit.alone.options import Need, Option, Reader
from reparam.diagnostics.audit.jacobians.determinants import Jacobian, Term
from reparam.diagnostics.audit.jacobians.multiples import departures
from reparam.diagnostics.audit.jacobians.slopes import Variable
from reparam.diagnostics.audit.tracing.statements import Statement

_MOST_CHOICES, _MOST_PREFERENCES = 64, 6
Entries = dict[Statement, np.ndarray]


class Reading(NamedTuple):
    """One choice of variables for every statement of a group."""

    terms: list[Term]
    needs: dict[Statement, Need]
    # The statements with fewer values than variables, for which no term exists.
    many_to_one: set[Statement]
    # The latents that have some entry with no stated density.
    uncovered: set[str]
    # Whether its columns are a second choice among those of the same variables.
    secondary: bool


def find_readings(reader: Reader, group: list[Statement]) -> list[Reading]:
    """The readings of statements that share variables, the most usual first."""
    choices = islice(departures([reader.options(s) for s in group]), _MOST_CHOICES)
    return [own for choice in choices for own in _Choice(reader, dict(zip(group, choice))).read()]


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *parts])


def _independent(jacobian: Jacobian, entries: Entries, affine: set[Statement]) -> Entries:
    """As many of these statements as can each have columns of their own."""
    if jacobian.match(_joined(entries.values())) is not None:
        return entries

    def rank(s: Statement) -> tuple[int, float]:
        """A prior on a latent's own entries comes first, and a linear constraint last."""
        per_row = len(entries[s]) / jacobian.count(entries[s])
        return (1 if s not in affine else 0 if per_row == 1 else 2), per_row

    kept: Entries = {}
    for s in sorted(entries, key=rank):
        if jacobian.match(_joined([*kept.values(), entries[s]])) is not None:
            kept[s] = entries[s]
    return kept


class _Choice:
    """One option for each statement. Rows go to the data, to flat latents, or else to any."""

    def __init__(self, reader: Reader, options: dict[Statement, Option]) -> None:
        self.reader, self.options, self.jacobian = reader, options, reader.jacobian
        jacobian, affine = reader.jacobian, reader.affine
        arrays = {v for option in options.values() for v in option.data}
        # Simultaneous equations have entries in each other's responses too.
        self.in_data = _joined(jacobian.entries(s, arrays) for s in options if options[s].data)
        self.in_own = _joined(jacobian.entries(s, option.data) for s, option in options.items())
        taken = np.zeros(len(jacobian.weights), bool)
        taken[jacobian.rows[self.in_own]] = True
        # Rows that no data reach, such as those of imputed values, are priors.
        left = {s: jacobian.entries(s, reader.latents) for s in options}
        left = {s: own for s, e in left.items() if len(own := e[~taken[jacobian.rows[e]]])}
        self.flat = {s: e[reader.flat[jacobian.columns[e]]] for s, e in left.items()}
        whole = {s: e for s, e in self.flat.items() if jacobian.count(e) == jacobian.count(left[s])}
        self.on_flat = _independent(jacobian, whole, affine)
        others = {s: e for s, e in left.items() if s not in self.on_flat and s not in affine}
        self.on_any = _independent(jacobian, others, affine)
        self.unmatched = others.keys() - self.on_any.keys()

    def _preferences(self) -> Iterator[tuple[Variable | None, int]]:
        yield from ((None, 1), (None, -1))
        for entries in (_joined(side.values()) for side in (self.on_flat, self.on_any)):
            columns = np.unique(self.jacobian.columns[entries])
            if len(columns) > self.jacobian.count(entries):
                yield from ((v, 1) for v in self.jacobian.variables_of(columns)[:_MOST_PREFERENCES])

    def read(self) -> Iterator[Reading]:
        """One reading for each set of columns that the rows could take."""
        jacobian, seen = self.jacobian, set[tuple]()
        latent = [_joined(side.values()) for side in (self.on_flat, self.on_any)]
        for prefer, sign in self._preferences():
            tried = [jacobian.match(own, prefer, sign) for own in (self.in_own, *latent)]
            if len(matches := [m for m in tried if m is not None]) < len(tried):
                return
            if (key := tuple(np.sort(jacobian.columns[m]).tobytes() for m in matches)) in seen:
                continue
            found = [jacobian.terms(e, m) for e, m in zip((self.in_data, *latent), matches)]
            if None in found:
                self.reader.tangled.update(self.options)
                return
            terms = [term for own in found for term in own or () if self._counts(term)]
            yield self._reading(terms, *matches[1:], secondary=bool(seen))
            seen.add(key)

    def _counts(self, term: Term) -> bool:
        """Linear functions of latents need no term, and nor do observations that form no cycle."""
        if term.variables[0].latent:
            return not self.reader.affine >= set(term.statements)
        is_observed = not self.reader.traced.latents_of(*(s.value for s in term.statements))
        return not is_observed or any(blocks.shape[-1] > 1 for blocks in term.blocks)

    def _reading(
        self, terms: list[Term], on_flat: np.ndarray, on_any: np.ndarray, *, secondary: bool
    ) -> Reading:
        reader, jacobian, many = self.reader, self.jacobian, set(self.unmatched)
        columns = jacobian.columns
        for side, matched in ((self.on_flat, on_flat), (self.on_any, on_any)):
            for s in side.keys() - reader.affine:
                # A few spare columns, such as a flat mean or a first step, are only parameters.
                if len(np.setdiff1d(columns[side[s]], columns[matched])) >= jacobian.count(side[s]):
                    many.add(s)
        contested = columns[_joined(e for s, e in self.on_any.items() if s not in many)]
        optional = many | {
            s for s, e in self.on_flat.items() if np.isin(columns[e], contested).any()
        }
        optional |= {s for s in self.on_flat if reader.expressions[s].may_be_constraint}
        for s in self.on_any:
            # A density on the real line may be a measurement, with the datum as its location.
            is_measured = s.law.real and not reader.expressions[s].is_noise
            if (
                is_measured
                or reader.expressions[s].may_be_constraint
                or len(self.flat[s])
                or not reader.has_vague_priors(s)
            ):
                optional.add(s)
        needs = {
            s: max(option.need, Need.OPTIONAL) if s in optional else option.need
            for s, option in self.options.items()
        }
        spare = np.setdiff1d(np.flatnonzero(reader.flat), columns[on_flat])
        return Reading(
            terms, needs, many, {v.name for v in jacobian.variables_of(spare)}, secondary
        )
