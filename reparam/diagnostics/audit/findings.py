"""The result of an audit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from reparam.tables import Report, Table

_MEANINGS = {
    "missing": "The Jacobian is missing",
    "doubled": "The Jacobian is counted twice",
    "wrong_sign": "The Jacobian has the wrong sign",
    "other": "The log density is off by a term that is no whole multiple of the Jacobian",
}
# How each built-in takes the model's value to the coordinate.
_BUILT_INS: dict[str, Callable] = {
    '"log"': np.log,
    '"logit"': lambda x: np.log(x / (1 - x)),
    '"precision_to_scale"': lambda x: x**-0.5,
    '"variance_to_scale"': np.sqrt,
    '"softplus"': lambda x: np.log(np.expm1(x)),
    '"exp"': np.exp,
    '["precision_to_scale", "log"]': lambda x: -np.log(x) / 2,
    '["variance_to_scale", "log"]': lambda x: np.log(x) / 2,
    "reparam.Power(-1)": lambda x: 1 / x,
    "reparam.Power(2)": np.square,
    "reparam.Power(-2)": lambda x: x**-2.0,
}


class Finding(NamedTuple):
    """One fault. `kind` is "missing", "doubled", "wrong_sign" or "other"."""

    kind: str
    sites: tuple[str, ...]
    message: str
    fix: str


def finding(
    kind: str, outputs: tuple[str, ...], inputs: tuple[str, ...], fix: str, remark: str = ""
) -> Finding:
    """A fault in the map from the sampled `inputs` to the quantities that have the density."""
    sampled = "" if outputs == inputs else f", from {', '.join(inputs)}"
    message = f"{_MEANINGS[kind]} for {', '.join(outputs)}{sampled}. {remark}".strip()
    return Finding(kind, tuple(dict.fromkeys(outputs + inputs)), message, fix)


def apply_line(outputs: dict[str, np.ndarray], inputs: dict[str, np.ndarray]) -> str:
    """The call of `reparam.apply` that makes the change of variables seen in these values."""
    if len(outputs) > 1 or len(inputs) > 1:
        entry = f"{tuple(outputs)!r}: reparam.Joint(forward, inverse, names={tuple(inputs)!r})"
    else:
        ((name, x),), (y,) = outputs.items(), inputs.values()
        with np.errstate(all="ignore"):
            known = [
                t
                for t, f in _BUILT_INS.items()
                if x.shape == y.shape and np.allclose(f(x), y, 1e-3, 1e-3)
            ]
        entry = f"{name!r}: {known[0] if known else 'reparam.Bijection(forward, inverse)'}"
    return f"reparam.apply(natural_model, {{{entry}}})".replace('"', "'")


@dataclass(repr=False)
class Audit(Report):
    """What an audit found, what it verified, and what it could not check."""

    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    # For each group of sites: the term that is needed, and the one supplied, at the test points.
    terms: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether no fault was found. See `unchecked` for what that leaves open."""
        return not self.findings

    @property
    def verdict(self) -> str:
        """The finding in plain words."""
        if self.findings:
            return " ".join(finding.message for finding in self.findings)
        text = (
            "No Jacobian fault found."
            if self.checked or self.unchecked
            else "No change of variables found."
        )
        return text + (" Some parts could not be checked." if self.unchecked else "")

    def table(self) -> Table:
        rows = [(f.kind, ", ".join(f.sites), f.fix) for f in self.findings]
        notes = [f"Right: {text}" for text in self.checked] + [
            f"Not checked: {text}" for text in self.unchecked
        ]
        return Table(self.verdict, ("kind", "sites", "fix"), rows, notes)

    def plot(self, most: int = 4) -> Any:
        """The supplied term against the needed one, as a matplotlib figure."""
        from reparam.plots import reports

        return reports.supplied_against_needed(dict(list(self.terms.items())[:most]))
