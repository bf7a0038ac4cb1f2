"""Ways to make up what a model supplies from the terms that it needs, and what each leaves open."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpyro import distributions as dist
from scipy.special import log_expit

from reparam.diagnostics.audit.alone.group import Group
from reparam.diagnostics.audit.alone.options import Need
from reparam.diagnostics.audit.alone.readings import Reading
from reparam.diagnostics.audit.builder import REFERENCE, RESPONSE, listed, titled, variables_of
from reparam.diagnostics.audit.jacobians.determinants import Term
from reparam.diagnostics.audit.jacobians.multiples import Tolerance
from reparam.diagnostics.audit.tracing.statements import Statement

# The log slopes of exp, sigmoid and softplus.
_SLOPES = {
    "exp": lambda u: u,
    "logistic": lambda u: log_expit(u) + log_expit(-u),
    "logaddexp": log_expit,
}


class Extra(NamedTuple):
    """The term for a map of one latent, after which no density is stated."""

    name: str
    value: np.ndarray
    # It moves a flat prior to another scale. A proper prior has no use for it.
    wanted: bool


class Decomposition(NamedTuple):
    """What the model supplies is these multiples of a reading's varying terms, plus the extras."""

    reading: Reading
    tolerance: Tolerance
    supplied: np.ndarray
    multiples: dict[Term, int]
    extras: list[Extra]

    @property
    def faults(self) -> list[Term]:
        """The terms that are wrong however they were meant."""

        def is_due(term: Term) -> bool:
            return all(self.reading.needs[s] == Need.DUE for s in term.statements)

        return [term for term, m in self.multiples.items() if m != 1 and (m or is_due(term))]

    @property
    def mistakes(self) -> int:
        """How many things are wrong."""
        return len(self.faults) + sum(not extra.wanted for extra in self.extras)

    def term_of(self, s: Statement) -> Term | None:
        """A statement's term, if it varies."""
        return next((term for term in self.multiples if s in term.statements), None)


def _extras(group: Group, terms: list[Term]) -> Iterator[Extra]:
    traced, mapped = group.traced, {v.name for t in terms for v in t.variables if v.latent}
    for name in (n for n in group.names if n in traced.thin and n not in mapped):
        is_flat = not group.reader.priors(name) or traced.target.sites[name].family is dist.Uniform
        yield Extra(name, (-1 if is_flat else 1) * group.log_jacobian(name), is_flat)
        nodes = traced.graph.producers.values()
        for op in sorted(
            {own.op for own in nodes if traced.latents[name] in own.inputs} & set(_SLOPES)
        ):
            yield Extra(name, _SLOPES[op](group.values(name)).sum(1), is_flat)


def _trials(group: Group, terms: list[Term]) -> Iterator[tuple[np.ndarray, list[np.ndarray], bool]]:
    """What is supplied, what is needed, and whether the pair is sure enough to show a fault."""
    supplied, measured = group.parts.sum(1), [group.measured[term] for term in terms]
    needed = [own.value for own in measured]
    yield supplied, needed, True
    if group.chances.any():
        yield group.parts[:, ~group.chances].sum(1), needed, True
    # A tempered prior's term may be tempered too, or left whole.
    if any((term.weights != 1).any() for term in terms):
        pairs = zip(terms, measured)
        yield (
            supplied,
            [m.unweighted if t.variables[0].latent else m.value for t, m in pairs],
            False,
        )
    # A standard normal density of `u` is the very term for a prior on its CDF.
    names = {v.name for term in terms for v in term.variables if v.latent}
    priors = [s for name in names for s in group.reader.priors(name)]
    if priors and all(len(s.log_probs) == 1 and not np.ptp(s.weights) for s in priors):
        yield supplied + sum(s.weights[0] * group.log_probs[s] for s in priors), needed, False


def decompositions(
    group: Group, reading: Reading, tolerance: Tolerance, with_extras: bool
) -> Iterator[Decomposition]:
    """Those under one reading."""
    terms = group.varying(reading, tolerance)
    extras = [
        extra
        for extra in (_extras(group, terms) if with_extras else ())
        if np.isfinite(extra.value[tolerance.good]).all() and not tolerance.is_level(extra.value)
    ]
    for supplied, needed, is_sure in _trials(group, terms):
        usual = [1] * len(terms) + [0] * len(extras)
        found = tolerance.fit(supplied, needed + [extra.value for extra in extras], usual)
        if found is None or not set(found[len(terms) :]) <= {0, 1}:
            continue
        added = [extra for extra, m in zip(extras, found[len(terms) :]) if m]
        decomposition = Decomposition(reading, tolerance, supplied, dict(zip(terms, found)), added)
        met = {s for term, m in decomposition.multiples.items() if m == 1 for s in term.statements}
        is_believed = all(need < Need.POSSIBLE or s in met for s, need in reading.needs.items())
        if is_believed and (not decomposition.mistakes or (is_sure and not reading.secondary)):
            yield decomposition


def _rival(
    group: Group,
    decomposition: Decomposition,
    s: Statement,
    plausible: list[tuple[Reading, Tolerance]],
) -> Term | None:
    """Another reading's term, of which the model may have supplied only a part, or nothing."""
    own, is_subtracted = decomposition.term_of(s), group.reader.expressions[s].is_subtracted
    leads = own is not None and not is_subtracted(own.variables[0])
    for reading, tolerance in (pair for pair in plausible if pair[0] is not decomposition.reading):
        for term in (term for term in reading.terms if s in term.statements):
            # A user who wrote the term for what is left of a minus sign has named the response.
            is_settled = leads and all(map(is_subtracted, term.variables))
            if not is_settled and group.moves(tolerance, term) > group.moves(
                decomposition.tolerance, own
            ):
                return term
    return None


def doubts(
    group: Group, decomposition: Decomposition, plausible: list[tuple[Reading, Tolerance]]
) -> Iterator[str]:
    """A sentence for each statement that a decomposition leaves open."""
    reading, tolerance = decomposition.reading, decomposition.tolerance
    for s in group.statements:
        term, title = decomposition.term_of(s), titled([s])
        multiple = None if term is None else decomposition.multiples[term]
        folds = any(group.folds(tolerance, own) for own in reading.terms if s in own.statements)
        if folds or (s in reading.many_to_one and multiple != 1):
            inputs = listed(n for n in group.names if n in group.traced.latents_of(s.residual))
            yield (
                f"{title} is a many-to-one function of {inputs}, so no Jacobian term exists. That "
                f"is right for a soft constraint, but not for a prior. {REFERENCE}"
            )
        elif term is not None and multiple == 0 and term not in decomposition.faults:
            yield (
                f"{title} has no term. That is right for a measurement or a soft constraint, but "
                f"not for a change of variables from {variables_of(term)}. "
                + (REFERENCE if term.variables[0].latent else RESPONSE)
            )
        elif term is not None and reading.needs[s] == Need.UNLIKELY:
            yield f"{title} has the term for {variables_of(term)} as the response. {RESPONSE}"
        elif multiple in (None, 1) and (rival := _rival(group, decomposition, s, plausible)):
            yield (
                f"{title} lacks a term if it is a change of variables from {variables_of(rival)}, "
                f"and is otherwise right. {RESPONSE}"
            )
        elif term is None and group.reader.expressions[s].has_unknown_arrays:
            yield (
                f"{title} is right unless one of its arrays was computed from another, which "
                "cannot be seen inside a data frame. Pass them to the model as arrays."
            )
