"""The result of an audit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from reparam.tables import Report, Table
lazy from reparam.plots import reports

MEANINGS = {
    "missing": "The Jacobian is missing",
    "doubled": "The Jacobian is counted twice",
    "wrong_sign": "The Jacobian has the wrong sign",
    "other": "The log density is off by a term that is no whole multiple of the Jacobian",
}


class Finding(NamedTuple):
    """One fault that an audit found.

    Attributes:
        kind: "missing", "doubled", "wrong_sign" or "other".
        sites: The sites that hold the density, and then the latents behind its value.
        message: The fault and its remedy, in plain words.
        fix: A line of code for the right term.
        location: The file and line of the site.
    """

    kind: str
    sites: tuple[str, ...]
    message: str
    fix: str
    location: str = ""


@dataclass(repr=False)
class Audit(Report):
    """What an audit found, what it verified, and what it could not decide.

    Attributes:
        corrected: The model with every finding mended by autodiff, for the same arguments.
        findings: The faults.
        checked: A sentence for each part that is right.
        unchecked: A sentence for each undecided part: the site, why, and what would settle it.
        terms: For each group of sites, the needed and the supplied term at the test points.
    """

    corrected: Callable
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    terms: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    @property
    def status(self) -> str:
        """It is "faulty" if anything is wrong, "undecided" if anything is open, or else "sound"."""
        return "faulty" if self.findings else "undecided" if self.unchecked else "sound"

    @property
    def ok(self) -> bool:
        """Whether the status is "sound"."""
        return self.status == "sound"

    @property
    def verdict(self) -> str:
        """The finding in plain words."""
        if self.findings:
            return " ".join(["Faulty.", *(finding.message for finding in self.findings)])
        if self.unchecked:
            return "Undecided. No fault was found, but some parts could not be checked."
        return "Sound. " + ("Every term is right." if self.checked else "No variable is changed.")

    def table(self) -> Table:
        rows = [(f.kind, ", ".join(f.sites), f.fix) for f in self.findings]
        notes = [f"Undecided: {text}" for text in self.unchecked]
        notes += [f"Right: {text}" for text in self.checked]
        return Table(self.verdict, ("kind", "sites", "fix"), rows, notes)

    def plot(self, most: int = 4) -> Any:
        """Draw the supplied term against the needed one.

        Args:
            most: The largest number of panels. Faults come first.

        Returns:
            A matplotlib figure.

        Raises:
            ReparamError: If the audit met no Jacobian that varies.
        """
        worst = sorted(self.terms.items(), key=lambda item: -np.ptp(np.subtract(*item[1])))
        return reports.supplied_against_needed(dict(worst[:most]))
