"""Auditing a model by itself: is the rest of its log density the sum of the terms that it needs?"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from reparam.diagnostics.audit.alone.decompositions import (
    Decomposition,
    Extra,
    decompositions,
    doubts,
)
from reparam.diagnostics.audit.alone.expressions import find_responses, lost_array
from reparam.diagnostics.audit.alone.feedback import subtract_locations, watch_parameters
from reparam.diagnostics.audit.alone.group import Group
from reparam.diagnostics.audit.alone.mismatch import Mismatch
from reparam.diagnostics.audit.alone.options import Need, Reader
from reparam.diagnostics.audit.alone.readings import Reading, find_readings
from reparam.diagnostics.audit.builder import (
    REFERENCE,
    UNCLEAR,
    AuditBuilder,
    listed,
    titled,
    variables_of,
)
from reparam.diagnostics.audit.corrected import needed, without
from reparam.diagnostics.audit.findings import MEANINGS, Audit, Finding
from reparam.diagnostics.audit.jacobians.determinants import measure
from reparam.diagnostics.audit.jacobians.multiples import KINDS, connected
from reparam.diagnostics.audit.jacobians.probes import Space
from reparam.diagnostics.audit.jacobians.slopes import DENSE_LIMIT
from reparam.diagnostics.audit.tracing.remainder import Remainder
from reparam.diagnostics.audit.tracing.statements import Statement, find_statements
from reparam.diagnostics.audit.tracing.traced import Traced
from reparam.target import Target


def audit_alone(rng: np.random.Generator, target: Target, response: Any, in_bulk: bool) -> Audit:
    """Find each prior on a function of latents, and each transform of data by a latent."""
    traced = Traced.with_data(target)
    responses, statements = find_responses(traced, response), find_statements(traced)
    rest, latents = Remainder(traced, statements, traced.total), set(traced.latents.values())
    continuous, builder = [s for s in statements if not s.law.discrete], AuditBuilder(traced)
    subtract_locations(traced, continuous)
    watch_parameters(traced, continuous)
    builder.report.unchecked += _lost_arrays(traced, continuous)
    derived = [s for s in continuous if s.residual not in latents and traced.latents_of(s.residual)]
    if not derived and not rest.terms:
        return builder.finish()

    # Sharing data joins statements as sharing a latent does.
    links = [traced.latents_of(s.residual) | traced.arrays_behind(s.residual) for s in derived]
    joined = connected([*links, *rest.latents])
    groups = [[name for name in traced.latents if name in own] for own in joined]
    probes = Space(traced, statements).probe(rng, groups, in_bulk)
    rest.weigh(probes.scores.x[probes.ring == "near"][:3])
    derived = [s for s in derived if s.size]
    reader = Reader(traced, statements, derived, probes, responses)
    members = [[s for s in derived if traced.latents_of(s.residual) <= set(own)] for own in groups]
    readings = [find_readings(reader, own) for own in members]
    terms = [term for own in readings for reading in own for term in reading.terms]
    measured, parts = measure(terms, probes.scores.x), rest.at(probes.scores.x)
    for names, own, found in zip(groups, members, readings):
        _judge(builder, Group(reader, rest, names, own, parts, measured), found)
    return builder.finish()


def _lost_arrays(traced: Traced, statements: list[Statement]) -> Iterator[str]:
    for s in statements:
        if name := lost_array(traced, s):
            yield (
                f"{titled([s])} uses {name}, and an array that may have been computed from it "
                f"unseen. Keep {name} out of Python's conditions and of libraries other than "
                "NumPy and JAX, or pass the other array to the model as an argument."
            )


def _obstacles(group: Group, readings: list[Reading]) -> Iterator[str]:
    with_terms = {s for own in readings for term in own.terms for s in term.statements}
    for s in group.statements:
        if s.mixed:
            why = "is one component of a mixture, with a value of its own"
        elif (s.weights < 0).any():
            why = "subtracts a density, as a copula does"
        elif s in group.reader.tangled:
            why = f"mixes more than {DENSE_LIMIT:,} elements, or sums over many"
        elif s in with_terms and s.residual in s.log_probs:
            why = "has parameters that depend on its own data in a cycle, as a spatial lag does"
        elif s in group.reader.opaque:
            why = "has no derivative that JAX can take"
        else:
            continue
        yield f"{titled([s])} {why}. {REFERENCE}"


def _judge(builder: AuditBuilder, group: Group, readings: list[Reading]) -> None:
    """A model is faulty only if no plausible reading makes it right."""
    unchecked = builder.report.unchecked
    if obstacles := list(_obstacles(group, readings)):
        return unchecked.extend(obstacles)
    usable = [(own, tolerance) for own in readings if (tolerance := group.tolerance(own)).is_enough]
    plausible = [
        (own, tolerance)
        for own, tolerance in usable
        if not own.secondary and all(need < Need.POSSIBLE for need in own.needs.values())
    ]
    if not plausible:
        every = np.ones(len(group.index), bool)
        title = titled(group.statements) if group.statements else group.held_by(every)
        return unchecked.append(f"{title} {UNCLEAR} {REFERENCE}")
    for with_extras in (False, True):
        if found := [own for pair in usable for own in decompositions(group, *pair, with_extras)]:
            pairs = [
                (decomposition, list(doubts(group, decomposition, plausible)))
                for decomposition in found
            ]
            best, left = min(pairs, key=lambda pair: (pair[0].mistakes, len(pair[1])))
            unchecked += left
            return _conclude(builder, group, best, is_sure=not left)
    return Mismatch(group, plausible).judge(builder)


def _conclude(
    builder: AuditBuilder, group: Group, decomposition: Decomposition, *, is_sure: bool
) -> None:
    tolerance, checked = decomposition.tolerance, builder.report.checked
    for term in decomposition.reading.terms:
        if term in decomposition.faults and not group.folds(tolerance, term):
            builder.fault(
                KINDS[decomposition.multiples[term]], term, group.measured[term], tolerance
            )
            builder.corrections.append(needed(term, 1 - decomposition.multiples[term]))
        elif is_sure:
            sites = listed(s.name for s in term.statements)
            state = "its term" if term in decomposition.multiples else "a constant Jacobian"
            checked.append(f"{sites}, as a function of {variables_of(term)}, has {state}.")
    with_terms = {s for term in decomposition.reading.terms for s in term.statements}
    others = (s for s in group.statements if s not in with_terms and is_sure)
    checked += [f"{s.name} needs no term." for s in others]
    for extra in decomposition.extras:
        if extra.wanted:
            checked.append(f"the term in {extra.name} moves its flat prior to another scale.")
        else:
            _needless(builder, group, decomposition, extra)
    if not all(extra.wanted for extra in decomposition.extras):
        # The rest goes, and the terms that it held come back.
        builder.corrections.append(without(group.rest, group.index))
        builder.corrections += [needed(term, m) for term, m in decomposition.multiples.items()]
    terms = list(decomposition.multiples)
    builder.draw(terms, tolerance, group.total(terms), decomposition.supplied)


def _needless(
    builder: AuditBuilder, group: Group, decomposition: Decomposition, extra: Extra
) -> None:
    name = extra.name
    chosen = np.array([name in group.rest.latents[i] for i in group.index])
    message = (
        f"{MEANINGS['doubled']} for {name}. Its prior is stated of {name} itself, and NumPyro adds "
        f"the term for any constraint, so the one in {group.held_by(chosen)} is one too many."
    )
    holders = group.holders(chosen)
    fix, place = f"# Delete the Jacobian term for {name!r}.", group.traced.places[holders[0]]
    builder.report.findings.append(Finding("doubled", (name, *holders), message, fix, str(place)))
    rows = decomposition.tolerance.telling(extra.value)
    builder.report.terms[name] = (np.zeros(rows.sum()), extra.value[rows])
