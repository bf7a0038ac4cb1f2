"""The entries of the reference: every name in an `__all__`, by the package that defines it."""

import inspect
from typing import Any

import reparam
from reparam import flows, plots
from reparam.diagnostics.audit import findings
from reparam.diagnostics.calibrate import Calibration
from reparam.diagnostics.compare import Comparison
from reparam.diagnostics.diagnose import Diagnosis
from reparam.geometry.findings import Finding
from reparam.model.explain import Explanation
from reparam.tuning.report import TuningReport
from reparam.tuning.tuned import Tuned

SECTIONS = {
    "Models": ("model", "densities", "errors"),
    "Inference": ("inference", "tuning"),
    "Diagnostics": ("diagnostics",),
    "Transforms": ("transforms", "families"),
    "Flows": ("flows",),
    "Figures": ("plots",),
}
RESULTS = (
    Explanation, Tuned, TuningReport, Diagnosis, Finding, findings.Audit, findings.Finding,
    Comparison, Calibration,
)  # fmt: skip


def _section(title: str, values: dict[str, Any]) -> str:
    lines = [".. autosummary::", "   :nosignatures:", "", *(f"   ~{name}" for name in values)]
    for name, value in values.items():
        # Users never build a result, so its signature would be noise.
        signature = "()" * (value in RESULTS)
        lines += (
            ["", f".. autoclass:: {name}{signature}", "   :members:"]
            if inspect.isclass(value)
            else ["", f".. autofunction:: {name}"]
        )
    return "\n".join(["", f"## {title}", "", "```{eval-rst}", *lines, "```", ""])


def entries() -> str:
    """Markdown for all the sections."""
    title_of = {package: title for title, packages in SECTIONS.items() for package in packages}
    sections: dict[str, dict[str, Any]] = {title: {} for title in SECTIONS}
    for module in (reparam, flows, plots):
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            if not inspect.ismodule(value := getattr(module, name)):
                title = title_of[value.__module__.split(".")[1]]
                sections[title][f"{module.__name__}.{name}"] = value
    sections["Results"] = {f"{value.__module__}.{value.__name__}": value for value in RESULTS}
    return "".join(_section(*item) for item in sections.items())
