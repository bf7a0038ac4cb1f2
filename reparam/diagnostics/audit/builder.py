"""Collecting an audit's conclusions, and wording them."""

from collections.abc import Iterable

import numpy as np

from reparam.diagnostics.audit.corrected import Corrected, Correction
from reparam.diagnostics.audit.findings import MEANINGS, Audit, Finding
from reparam.diagnostics.audit.fixes.writer import Writer
from reparam.diagnostics.audit.jacobians.determinants import Measured, Term
from reparam.diagnostics.audit.jacobians.multiples import Tolerance
from reparam.diagnostics.audit.tracing.recording import SourceLine
from reparam.diagnostics.audit.tracing.statements import Statement
from reparam.diagnostics.audit.tracing.traced import Traced

REFERENCE = "Pass the natural model as reference= to settle it."
RESPONSE = "Name the response with response=, or pass the natural model as reference=."
GUARD = (
    "is nearly right in the posterior's bulk, but not exactly or not far from it. If that comes "
    "from a guard against overflow, remove the guard and audit again."
)
UNCLEAR = (
    "has a singular Jacobian at most test points, or a term that overflows or is lost in rounding."
)
_SHOWN = 8


def listed(names: Iterable[str]) -> str:
    """Names for a sentence, without repeats."""
    own = list(dict.fromkeys(names))
    return ", ".join(own[:_SHOWN]) + (f" and {len(own) - _SHOWN} more" if own[_SHOWN:] else "")


def located(names: Iterable[str], place: SourceLine) -> str:
    """Sites, with a file and line."""
    return listed(names) + (f" ({place})" if place.file else "")


def titled(statements: list[Statement]) -> str:
    """The statements' sites, and where the last is."""
    return located((s.name for s in statements), statements[-1].law.place)


def variables_of(term: Term) -> str:
    """The variables in which a Jacobian is taken."""
    return listed(v.name for v in term.variables)


class AuditBuilder:
    """A report in the making."""

    def __init__(self, traced: Traced) -> None:
        self.traced, self.corrections = traced, list[Correction]()
        self.report = Audit(traced.target.call.model)

    def fault(
        self, kind: str, term: Term, right: Measured, tolerance: Tolerance, remark: str = ""
    ) -> None:
        """Report a term as wrong."""
        traced, statements = self.traced, term.statements
        rows = np.flatnonzero(tolerance.telling(right.value))
        rows = rows[np.argsort(right.value[rows])[np.linspace(0, len(rows) - 1, 5).astype(int)]]
        fix = Writer(traced, term, tolerance.points[rows], right.value[rows]).fix()
        values = {s.value for s in statements}
        behind = traced.latents_of(*(s.residual for s in statements))
        names = [s.name for s in statements]
        names += [n for n in traced.target.names("deterministic") if traced.values[n] in values]
        names += [name for name in traced.latents if name in behind]
        sentences = [
            f"{MEANINGS[kind]} for {titled(statements)}, as a function of {variables_of(term)}.",
            remark,
            fix.advice(
                "Add the fix after that line"
                if kind == "missing"
                else "Replace the term with the fix"
            ),
        ]
        message, place = " ".join(filter(None, sentences)), str(statements[-1].law.place)
        finding = Finding(kind, tuple(dict.fromkeys(names)), message, fix.line, place)
        self.report.findings.append(finding)

    def draw(
        self, terms: list[Term], tolerance: Tolerance, needed: np.ndarray, supplied: np.ndarray
    ) -> None:
        """Keep the points for the report's figure."""
        if title := listed(s.name for term in terms for s in term.statements):
            rows = tolerance.telling(needed)
            self.report.terms[title] = (needed[rows], supplied[rows])

    def finish(self) -> Audit:
        """The report."""
        if self.corrections:
            self.report.corrected = Corrected(self.traced, self.corrections)
        self.report.unchecked = list(dict.fromkeys(self.report.unchecked))
        return self.report
