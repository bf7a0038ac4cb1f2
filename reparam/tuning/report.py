"""What tuning chose, in plain words."""

import numpy as np

from reparam.geometry.centering import Centering, nearest_centering
from reparam.geometry.spec import Spec
from reparam.pytree import Record, static
from reparam.tables import Report, Table
from reparam.target.structure import SiteInfo, Structure
from reparam.transport.joint.block import JointGaussian
from reparam.tuning.state import TuningState

# A longer spec is not printed with the report.
_MOST_CODE = 600


class TuningReport(Record, Report, tag="TuningReport"):
    """What tuning chose, and why.

    Attributes:
        choices: For each site, its name, the choice and the reason.
        notes: What else happened, such as a restarted chain or a joint block.
        misfit: The Fisher divergence that is left, per dimension. It is zero for a standard normal.
        step_size: The one that was chosen for NUTS.
        warmup_gradients: The model's gradients that tuning used.
        centerings: The numbers behind `spec`, by site.
    """

    choices: tuple[tuple[str, str, str], ...] = static()
    notes: tuple[str, ...] = static()
    misfit: float = static()
    step_size: float = static()
    warmup_gradients: int = static()
    centerings: dict[str, Centering]

    @property
    def spec(self) -> Spec:
        """The nearest spec of named transforms, which has each hierarchical site's centering."""
        return Spec({name: centering.layers for name, centering in self.centerings.items()})

    def table(self) -> Table:
        fit = "close to" if self.misfit < 0.3 else "near" if self.misfit < 1 else "still far from"
        verdict = (
            f"In the new coordinates the posterior is {fit} a standard normal (Fisher divergence "
            f"{self.misfit:.2g} per dimension, on held-out draws). Tuning used "
            f"{self.warmup_gradients:,} gradients, and chose a step size of {self.step_size:.2g}."
        )
        notes, code = self.notes, ""
        if self.centerings:
            notes += (
                "The nearest spec for reparam.apply is report.spec. It has the centering alone.",
            )
            code = text if len(text := repr(self.spec)) <= _MOST_CODE else ""
        return Table(verdict, ("site", "choice", "why"), self.choices, notes, code)


def _why_alone(site: SiteInfo, structure: Structure) -> str:
    if site.role == "new":
        return "it has a registered transform"
    if site.parents & set(structure.names("discrete")):
        return "its prior depends on a discrete latent"
    if site.parents:
        return f"its {site.family.__name__} prior has no location and scale to remove"
    return "its prior depends on no other latent"


def _choice(name: str, state: TuningState, structure: Structure) -> tuple[str, str]:
    (coordinates, _, scores), blocks = state.fit, state.coordinates.blocks.values()
    if any(isinstance(b, JointGaussian) and name in b.hyperparameters for b in blocks):
        return "hyperparameter", "the joint Gaussian block is standardized given its value"
    if name not in coordinates.by_site:
        return "left alone", _why_alone(structure.sites[name], structure)
    if scores is None:
        return "not fitted", "no fit was finite, so this is the starting guess"
    variance = np.median(coordinates.layout.split(scores.variance)[name], 0)
    return coordinates.by_site[name].part(name).describe(structure, variance)


def _centerings(state: TuningState, structure: Structure) -> dict[str, Centering]:
    coordinates, _, scores = state.fit
    if scores is None:
        return {}
    variances = coordinates.layout.split(np.median(scores.variance, 0))
    found = {
        name: nearest_centering(block.part(name), structure.sites[name], variances[name])
        for name, block in coordinates.by_site.items()
    }
    return {name: centering for name, centering in found.items() if centering}


def summarize(state: TuningState, structure: Structure, gradients: int) -> TuningReport:
    """The report of a finished warm-up."""
    whitening, layout = state.coordinates.transform, state.coordinates.layout
    choices = [(name, *_choice(name, state, structure)) for name in structure.names("latent")]
    choices += [(name, "enumerated", "it is discrete") for name in structure.names("discrete")]
    notes = [*filter(None, [state.joint.note]), "Every element is shifted and scaled."]
    if rank := np.count_nonzero(whitening.linear.log_stretches):
        notes.append(f"A linear map removes correlation, along {rank} of {state.dim} directions.")
    skews = {} if whitening.tails is None else layout.split(whitening.tails.skew)
    if skewed := [name for name, skew in skews.items() if skew.any()]:
        notes.append(f"Skew and tail weight are evened out for {', '.join(skewed)}.")
    if whitening.flow is not None:
        notes.append("The posterior was still curved, and a coupling flow straightens it.")
    notes += [*state.notes, state.modes.summary]
    misfit = state.fit.misfit / state.dim
    return TuningReport(
        tuple(choices),
        tuple(notes),
        misfit,
        state.step_size,
        gradients,
        _centerings(state, structure),
    )
