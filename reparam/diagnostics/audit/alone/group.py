"""Latents, and the statements and terms that involve them and no others."""

import numpy as np

from reparam.diagnostics.audit.alone.options import Reader
from reparam.diagnostics.audit.alone.readings import Reading
from reparam.diagnostics.audit.builder import located
from reparam.diagnostics.audit.jacobians.determinants import Measured, Term
from reparam.diagnostics.audit.jacobians.multiples import Tolerance
from reparam.diagnostics.audit.tracing.remainder import Remainder
from reparam.diagnostics.audit.tracing.statements import Statement


class Group:
    """`parts` has what each of its terms in the rest adds to the log density, at each probe."""

    def __init__(
        self,
        reader: Reader,
        rest: Remainder,
        names: list[str],
        statements: list[Statement],
        parts: np.ndarray,
        measured: dict[Term, Measured],
    ) -> None:
        self.reader, self.rest, self.names, self.statements = reader, rest, names, statements
        self.traced, self.probes, self.measured = reader.traced, reader.probes, measured
        self.index = np.flatnonzero([own & set(names) != set() for own in rest.latents])
        self.parts, self.variables = parts[:, self.index], np.array(rest.terms, int)[self.index]
        # The chance of censoring or truncation is no Jacobian.
        self.chances = rest.holds_probability[self.index]
        self.log_probs = dict(zip(rest.statements, self.probes.scores.log_probs.T))
        self.zeros = np.zeros(len(parts))
        self.possible = np.isfinite(sum(map(self.log_probs.__getitem__, statements), self.zeros))
        self._narrow = self.traced.graph.is_narrow(
            [*self.variables, *(s.residual for s in statements)]
        )

    def tolerance(self, reading: Reading) -> Tolerance:
        """The probes that can be trusted under a reading."""
        terms = [self.measured[term] for term in reading.terms]
        return Tolerance(self.probes, terms, self.parts, self.possible, self._narrow)

    def varying(self, reading: Reading, tolerance: Tolerance) -> list[Term]:
        """A reading's terms that are more than constants."""
        return [term for term in reading.terms if tolerance.varies(self.measured[term])]

    def total(self, terms: list[Term]) -> np.ndarray:
        """Their sum at each probe."""
        return sum((self.measured[term].value for term in terms), self.zeros)

    def moves(self, tolerance: Tolerance, term: Term | None) -> set[str]:
        """The latents with which a term changes."""
        if term is None or not tolerance.varies(own := self.measured[term]):
            return set()
        found = {n for i, n in enumerate(self.names) if tolerance.varies(own, tolerance.only(i))}
        return found or set(self.names)

    def folds(self, tolerance: Tolerance, term: Term) -> bool:
        """Whether a map of latents turns back on itself. Data may be scaled by either sign."""
        turned = self.measured[term].turned[tolerance.good & self.possible]
        return term.variables[0].latent and bool(turned.any())

    def log_jacobian(self, name: str) -> np.ndarray:
        """The term that NumPyro adds for a latent's constraint."""
        return self.probes.scores.log_jacobians[:, list(self.traced.latents).index(name)]

    def values(self, name: str) -> np.ndarray:
        """A latent's entries at each probe."""
        return self.probes.scores.x[:, self.traced.columns[name]]

    def holders(self, chosen: np.ndarray) -> list[str]:
        """The sites that hold these of its terms in the rest."""
        return [
            name for name, own in self.rest.by_site.items() if own & set(self.variables[chosen])
        ]

    def held_by(self, chosen: np.ndarray) -> str:
        """Those sites, and where the first is."""
        names = self.holders(chosen)
        return located(names, self.traced.places[names[0]])
