"""What tuning chose, in plain words."""

import numpy as np

from reparam.model.chart import Slot
from reparam.model.survey import SiteInfo, Survey
from reparam.pytree import Record, static
from reparam.tables import Report, Table
from reparam.tuning.warmup import Warmup


class TuningReport(Record, Report, tag="TuningReport"):
    """For each site, the choice and its reason. `misfit` is zero for a standard normal."""

    choices: tuple[tuple[str, str, str], ...] = static()
    notes: tuple[str, ...] = static()
    misfit: float = static()
    step_size: float = static()
    warmup_gradients: int = static()

    def table(self) -> Table:
        fit = "close to" if self.misfit < 0.3 else "near" if self.misfit < 1 else "still far from"
        verdict = (
            f"In the new coordinates the posterior is {fit} a standard normal (Fisher divergence "
            f"{self.misfit:.2g} per dimension, on held-out draws). Tuning used "
            f"{self.warmup_gradients:,} gradients, and chose a step size of {self.step_size:.2g}."
        )
        return Table(verdict, ("site", "choice", "why"), self.choices, self.notes)


def _why_alone(site: SiteInfo, found: Survey) -> str:
    if site.role == "new":
        return "it has a registered transform"
    if site.parents & set(found.names("discrete")):
        return "its prior depends on a discrete latent"
    if site.parents:
        return f"its {site.family} prior has no location and scale to remove"
    return "its prior depends on no other latent"


def _choice(slot: Slot, warmup: Warmup, found: Survey) -> tuple[str, str]:
    chart, scores = warmup.fitted.coordinates.chart, warmup.fitted.scores
    if slot.kind is None:
        return "left alone", _why_alone(found.sites[slot.name], found)
    evidence = chart.evidence[slot.name]
    if not evidence.active:
        return "left alone", "a transport did no better, on held-out draws"
    if scores is None:
        return "partly non-centered", "no fit was finite, so this is the starting guess"
    sizes = {other.name: other.size for other in chart.slots}
    inputs = [name for name in slot.features for _ in range(sizes[name])] + list(slot.neighbours)
    drivers, benders = (
        " and ".join(dict.fromkeys(inputs[j] for j in np.flatnonzero(used)))
        for used in (evidence.rates.any(0), evidence.bends)
    )
    curves = benders and f"; its mean curves with {benders}"
    if not found.sites[slot.name].is_hierarchical:
        why = f"its spread varies with {drivers}" if drivers else "it shifts with the other latents"
        return "standardized given the others", why + curves
    precision = evidence.precision
    if precision.ndim > evidence.mean.ndim:
        precision = np.diagonal(precision, axis1=-2, axis2=-1)
    ratio = precision * np.median(chart.split(scores.variance)[slot.name], 0)
    low, high = np.quantile(ratio / (1 + ratio), [0.05, 0.95])
    choice = "non-centered" if high < 0.2 else "centered" if low > 0.8 else "partly centered"
    share = f"{low:.0%}" if high - low < 0.01 else f"{low:.0%} to {high:.0%}"
    varying = drivers and f", varying with {drivers}"
    return choice, f"data give {share} of its precision{varying}{curves}"


def summarize(warmup: Warmup) -> TuningReport:
    """The report of a finished warm-up."""
    coordinates, found = warmup.fitted.coordinates, warmup.engine.found
    chart = coordinates.chart
    choices = [(slot.name, *_choice(slot, warmup, found)) for slot in chart.slots]
    choices += [(name, "enumerated", "it is discrete") for name in found.names("discrete")]
    rank = np.count_nonzero(coordinates.linear.log_stretches)
    notes = ["Every element is shifted and scaled."]
    if rank:
        notes.append(f"A linear map removes correlation, along {rank} of {chart.dim} directions.")
    skews = {} if coordinates.tails is None else chart.split(coordinates.tails.skew)
    if skewed := [name for name, skew in skews.items() if skew.any()]:
        notes.append(f"Skew and tail weight are evened out for {', '.join(skewed)}.")
    if coordinates.has_flow:
        notes.append("The posterior was still curved, and a coupling flow straightens it.")
    return TuningReport(
        tuple(choices),
        (*notes, *warmup.notes),
        warmup.fitted.misfit / chart.dim,
        warmup.step_size,
        warmup.engine.gradients,
    )
