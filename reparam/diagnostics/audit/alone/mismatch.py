"""When no whole multiples fit: is the rest a wrong term, or a density written as a formula?"""

from itertools import combinations

import numpy as np

from reparam.diagnostics.audit.alone.group import Group
from reparam.diagnostics.audit.alone.options import Need
from reparam.diagnostics.audit.alone.readings import Reading
from reparam.diagnostics.audit.builder import GUARD, AuditBuilder
from reparam.diagnostics.audit.corrected import needed, without
from reparam.diagnostics.audit.jacobians.determinants import Term
from reparam.diagnostics.audit.jacobians.multiples import Tolerance

_LOGARITHMS = {"log", "log1p", "logaddexp", "slogdet", "xlogy", "xlog1py"}
# A Jacobian's logarithms have small coefficients. A likelihood's are counts.
_LARGEST_COEFFICIENT = 3
# No usual prior is a higher power of a scale than this.
_LARGEST_POWER = 4.5
_MOST_PARTS = 10


class Mismatch:
    """A group under its most usual reading, which is the first of the `plausible`."""

    def __init__(self, group: Group, plausible: list[tuple[Reading, Tolerance]]) -> None:
        self.group, self.plausible = group, plausible
        self.reading, self.tolerance = plausible[0]
        self.terms = group.varying(self.reading, self.tolerance)
        self.varying = np.array([not self.tolerance.is_level(part) for part in group.parts.T], bool)
        self.varying &= ~group.chances | (self.varying <= group.chances).all()
        self.varying |= not self.varying.any()
        self.parts, self.total = group.parts[:, self.varying], group.total(self.terms)
        self.supplied = self.parts.sum(1)

    def judge(self, builder: AuditBuilder) -> None:
        """Add the group's verdict."""
        group, tolerance, error = self.group, self.tolerance, self.supplied - self.total
        holder = group.held_by(self.varying)
        if self.terms and tolerance.is_nearly(self.supplied, self.total):
            builder.report.unchecked.append(f"the term in {holder} {GUARD}")
        elif self._is_due() and self._is_attempt():
            wrong = self._reached(error)
            remark = f"What {holder} adds is not that term, and may lack a part."
            for term in [t for t in self.terms if group.moves(tolerance, t) & wrong] or self.terms:
                builder.fault("other", term, group.measured[term], tolerance, remark)
            builder.corrections += map(needed, self.terms)
            builder.corrections.append(without(group.rest, group.index[self.varying]))
            builder.draw(self.terms, tolerance, self.total, self.supplied)
        else:
            # Whatever the rest holds, it holds no term in latents on which it does not depend.
            for term in self.terms if self._is_due() and len(self.plausible) == 1 else ():
                if not group.moves(tolerance, term) & self._reached(self.supplied):
                    builder.fault("missing", term, group.measured[term], tolerance)
                    builder.corrections.append(needed(term))
            builder.report.unchecked.append(
                f"{holder} adds to the log density by a formula, which may hide a density with or "
                "without its Jacobian. Write each density with a distribution's log_prob, or pass "
                "the natural model as reference=."
            )

    def _reached(self, values: np.ndarray) -> set[str]:
        names = enumerate(self.group.names)
        return {
            name for i, name in names if not self.tolerance.is_level(values, self.tolerance.only(i))
        }

    def _is_due(self) -> bool:
        def is_due(term: Term) -> bool:
            needs = {self.reading.needs[s] for s in term.statements}
            return needs == {Need.DUE} and not self.group.folds(self.tolerance, term)

        return bool(self.terms) and all(map(is_due, self.terms))

    def _is_attempt(self) -> bool:
        """Whether the rest can only be a try at the Jacobian, and not a prior or a likelihood."""
        group, tolerance, error = self.group, self.tolerance, self.supplied - self.total
        is_multiple = tolerance.is_proportional(self.supplied, self.total)
        for name in filter(self._lacks_prior, self._reached(error)):
            log_scale = group.log_jacobian(name)
            log_scale = log_scale if log_scale.any() else group.values(name).sum(1)
            if not is_multiple or tolerance.range(error) < _LARGEST_POWER * tolerance.range(
                log_scale
            ):
                return False
        slopes = (group.measured[term].unlogged for term in self.terms)
        if is_multiple or any(tolerance.is_proportional(self.supplied, own) for own in slopes):
            return True
        return not self._holds_right_term() and self._is_logarithmic()

    def _lacks_prior(self, name: str) -> bool:
        reader = self.group.reader
        is_read = any(v.name == name for v in reader.latents)
        return name in self.reading.uncovered if is_read else not reader.priors(name)

    def _holds_right_term(self) -> bool:
        """Whether, under some reading, a few of the parts are all that is needed."""
        count = self.parts.shape[1]
        sizes = range(count if count <= _MOST_PARTS else 3)
        subsets = (list(own) for size in sizes for own in combinations(range(count), size))
        totals = [
            (tolerance, self.group.total(reading.terms)) for reading, tolerance in self.plausible
        ]
        sums = (self.parts[:, own].sum(1) for own in subsets)
        return any(tolerance.is_level(own - total) for own in sums for tolerance, total in totals)

    def _is_logarithmic(self) -> bool:
        group, graph = self.group, self.group.traced.graph
        inside = graph.ancestors(s.residual for s in group.statements)
        size = sum(np.abs(s.weights).sum() for term in self.terms for s in term.statements)
        coefficients = group.rest.coefficients[group.index[self.varying]]
        return bool((coefficients <= _LARGEST_COEFFICIENT * size).all()) and all(
            graph.op(var) in _LOGARITHMS or var in inside for var in group.variables[self.varying]
        )
