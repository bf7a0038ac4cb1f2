"""Auditing a model against the natural one: do their log densities differ by the Jacobian?"""

import numpy as np

from reparam.diagnostics.audit.builder import GUARD, UNCLEAR, AuditBuilder, listed, located, titled
from reparam.diagnostics.audit.corrected import needed, without
from reparam.diagnostics.audit.findings import Audit, Finding
from reparam.diagnostics.audit.jacobians.determinants import Jacobian, Measured, Term, measure
from reparam.diagnostics.audit.jacobians.multiples import KINDS, Tolerance
from reparam.diagnostics.audit.jacobians.probes import Probes
from reparam.diagnostics.audit.jacobians.slopes import DENSE_LIMIT, Slopes, latent_variables
from reparam.diagnostics.audit.onto import not_onto
from reparam.diagnostics.audit.pair import Pair
from reparam.diagnostics.audit.tracing.statements import Statement

SAME_DENSITY = "# Give both models the same density here."


class _UndecidedError(Exception):
    """The two densities cannot be compared. Its text says why."""


def audit_against(rng: np.random.Generator, pair: Pair, in_bulk: bool) -> Audit:
    """The log densities must differ by the log-determinant of the map, and a constant."""
    traced, builder = pair.traced, AuditBuilder(pair.traced)
    probes = pair.space.probe(rng, [list(traced.latents)], in_bulk)
    names = {traced.latents[name]: name for name in traced.thin}
    kept = {
        s: names[s.value]
        for s in pair.statements
        if s.value in names and s.law.thin is traced.thin[names[s.value]]
    }
    try:
        terms, spare = _terms(pair, probes, kept)
        if not _leaves_support(builder, pair, probes):
            _judge(builder, pair, probes, measure(terms, probes.scores.x), spare)
    except _UndecidedError as error:
        builder.report.unchecked.append(str(error))
    if builder.report.ok:
        maps = [([s], [name]) for s, name in kept.items()]
        maps += [(term.statements, [v.name for v in term.variables]) for term in terms]
        builder.report.unchecked += not_onto(pair, probes, maps)
    return builder.finish()


def _terms(pair: Pair, probes: Probes, kept: dict[Statement, str]) -> tuple[list[Term], list[str]]:
    """The terms, and the latents that the reference has no dimensions for."""
    derived = [s for s in pair.statements if s not in kept]
    variables = latent_variables(pair.traced, set(pair.traced.thin) - set(kept.values()))
    if not derived:
        return [], [v.name for v in variables]
    free = np.flatnonzero(np.concatenate([[], *(v.free for v in variables)]))
    size, title = sum(s.size for s in derived), titled(derived)
    if len(free) >= size:
        slopes = Slopes(pair.traced, derived, variables)
        slopes.find_pattern(probes.scores.x, set())
        jacobian = Jacobian(derived, [slopes], probes.ring == "near")
        matched = jacobian.match(entries := np.arange(len(jacobian.rows)))
        is_square = jacobian.count(entries) == size == len(np.unique(jacobian.columns))
        if matched is not None and is_square and (terms := jacobian.terms(entries, matched)):
            spare = jacobian.variables_of(np.setdiff1d(free, jacobian.columns))
            return terms, [v.name for v in spare]
        if slopes.tangled or (matched is not None and is_square):
            raise _UndecidedError(
                f"the map to {title} mixes more than {DENSE_LIMIT:,} elements. Audit a smaller "
                "instance of the model."
            )
    raise _UndecidedError(
        f"the map to {title} takes {len(free)} dimensions to {size} and is not one-to-one, so no "
        "term exists. Pass a reference with the model's dimensions, or audit the model by itself."
    )


def _leaves_support(builder: AuditBuilder, pair: Pair, probes: Probes) -> bool:
    rows = np.isfinite(probes.scores.log_density) & (probes.ring == "near")
    for s, inside in zip(pair.statements, pair.reference_values(probes.scores).inside[rows].T):
        # NumPyro tests a thin set's equalities almost to the digit.
        if s.law.thin is None and not inside.all():
            message = f"The model gives {titled([s])} values outside its support in the reference."
            fix = f"# Keep {s.name!r} inside the support that it has in the reference."
            builder.report.findings.append(
                Finding("other", (s.name,), message, fix, str(s.law.place))
            )
    return bool(builder.report.findings)


def _tolerance(
    pair: Pair, probes: Probes, measured: dict[Term, Measured], parts: np.ndarray
) -> Tolerance:
    possible = np.isfinite(probes.scores.log_density)
    tolerance = Tolerance(probes, list(measured.values()), parts, possible, pair.narrow)
    if not tolerance.is_enough:
        raise _UndecidedError(f"the map to {titled(pair.statements)} {UNCLEAR} Check the supports.")
    for term, own in measured.items():
        if own.turned[tolerance.good].any():
            raise _UndecidedError(
                f"the map to {titled(term.statements)} is many-to-one, so no term exists. "
                "Constrain its latents to one branch."
            )
    return tolerance


def _judge(
    builder: AuditBuilder,
    pair: Pair,
    probes: Probes,
    measured: dict[Term, Measured],
    spare: list[str],
) -> None:
    parts = pair.rest.at(probes.scores.x)
    tolerance, report = _tolerance(pair, probes, measured, parts), builder.report
    measured = {term: own for term, own in measured.items() if tolerance.varies(own)}
    supplied, values = (
        parts.sum(1),
        [m.value for m in measured.values()],
    )
    total, title = sum(values, np.zeros(len(supplied))), listed(s.name for s in pair.statements)
    builder.draw(list(measured), tolerance, total, supplied)
    multiples = tolerance.fit(supplied, values, [1] * len(values))
    for term, multiple in zip(measured, () if multiples is None else multiples):
        if multiple != 1:
            builder.fault(KINDS[multiple], term, measured[term], tolerance)
            builder.corrections.append(needed(term, 1 - multiple))
    if spare:
        raise _UndecidedError(
            f"{located(spare, pair.traced.places[spare[0]])} is not in the reference, so the two "
            "densities cannot be compared. Add it there, or audit the model by itself."
        )
    if multiples is None and measured and tolerance.is_nearly(supplied, total):
        raise _UndecidedError(f"the density of {titled(pair.statements)} {GUARD}")
    if multiples is None:
        noise = pair.rest.jittered(tolerance.points) - supplied
        if tolerance.is_within(supplied - total, 4 * np.abs(noise - noise[0])):
            raise _UndecidedError(
                f"the density of {titled(pair.statements)} matches the reference only to within "
                "the rounding of their constants. Centre the data, or use float64."
            )
        _differ(builder, pair, tolerance, measured, supplied - total)
    elif not report.findings:
        report.checked.append(f"the density of {title} matches the reference.")


def _differ(
    builder: AuditBuilder,
    pair: Pair,
    tolerance: Tolerance,
    measured: dict[Term, Measured],
    error: np.ndarray,
) -> None:
    names = list(pair.traced.latents)
    wrong = [
        n for i, n in enumerate(names) if not tolerance.is_level(error, tolerance.only(i))
    ] or names
    blamed = [term for term in measured if any(v.name in wrong for v in term.variables)]
    for term in blamed:
        remark = "Part of the term may be forgotten, or the two models differ."
        builder.fault("other", term, measured[term], tolerance, remark)
    if not blamed:
        place = pair.traced.places[wrong[0]]
        message = f"The two log densities differ in {located(wrong, place)}, where no term is due."
        builder.report.findings.append(
            Finding("other", tuple(wrong), message, SAME_DENSITY, str(place))
        )
    builder.corrections += [
        *map(needed, measured),
        without(pair.rest, np.arange(len(pair.rest.terms))),
    ]
