"""One round of fitting. Each stage is kept only if it does better on draws that it has not seen."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reparam import flows
from reparam.indices import spaced
from reparam.model.chart import Chart
from reparam.model.survey import Survey
from reparam.pytree import Array
from reparam.transforms.stack import Stack
from reparam.tuning.coordinates import Coordinates
from reparam.tuning.engine import Engine, Scores
from reparam.tuning.evidence import fit_evidence
from reparam.tuning.whitening import Cloud, fit_diagonal, fit_linear, fit_margins

# A fit sees at most this many numbers, which bounds its time and memory in high dimension.
_MOST_NUMBERS = 1_200_000
# Always the same count, so that training compiles once.
_FLOW_DRAWS = 640


class Fitted(NamedTuple):
    """Coordinates, the held-out Fisher divergence that they leave, and the draws behind them."""

    coordinates: Coordinates
    misfit: float = np.inf
    scores: Scores | None = None


def _held_out(count: int) -> np.ndarray:
    """A quarter of the rows, in runs, since neighbouring draws are alike."""
    return np.arange(count) // max(count // 16, 1) % 4 == 3


def _usable(scores: Scores) -> np.ndarray:
    return np.all([np.isfinite(a).all(1) for a in (scores.w, scores.score_w, scores.downstream)], 0)


def _grade(scores: Scores, blank: Coordinates) -> float:
    """The held-out misfit that a chart leaves after the linear maps."""
    if not _usable(scores).all():
        return np.inf
    held = _held_out(len(scores.w))
    cloud = fit_diagonal(Cloud(scores.w, scores.score_w))[1]
    return fit_linear(cloud, held, blank.linear, refit=False)[1].take(held).misfit


def _rivals(chart: Chart, found: Survey) -> Iterator[str]:
    """The sites to try leaving alone. A normal hierarchy's transport already includes that."""
    for slot in chart.slots:
        site = found.sites[slot.name]
        normal = site.parents and site.family in ("Normal", "LogNormal", "ZeroSumNormal")
        if slot.kind in ("scalar", "learned") and not normal:
            yield slot.name


def _improve_chart(engine: Engine, old: Coordinates, scores: Scores) -> tuple[Chart, Scores]:
    held = _held_out(len(scores.u))
    best = (_grade(scores, old), old.chart, scores)

    def attempt(chart: Chart) -> tuple[float, Chart, Scores]:
        rescored = engine.score(old._replace(chart=chart), scores.u)
        return _grade(rescored, old), chart, rescored

    # Each sweep passes messages one level further up.
    for _ in range(3):
        latest = fit_evidence(best[1], best[2].take(~held))
        previous, trial = best[0], attempt(latest)
        best = trial if trial[0] < previous else best
        if not trial[0] < 0.8 * previous:
            break
    for name in _rivals(old.chart, engine.found) if len(held) > 100 else ():
        evidence = best[1].evidence
        flipped = latest.evidence[name].replace(active=1 - evidence[name].active)
        trial = attempt(best[1].replace(evidence={**evidence, name: flipped}))
        # A site outside any hierarchy has to earn its transport.
        spare = evidence[name].active and not engine.found.sites[name].is_hierarchical
        best = trial if trial[0] < (1.02 if spare else 0.9) * best[0] else best
    return best[1:]


def refit(engine: Engine, old: Coordinates, u: np.ndarray, *, chart: bool, margins: bool) -> Fitted:
    """New coordinates for the draws `u`, or `old` if no finite fit is found."""
    scores = engine.score(old, u[spaced(len(u), max(_MOST_NUMBERS // u.shape[1], 100))])
    scores = scores.take(_usable(scores))
    if len(scores.u) < 8:
        return Fitted(old)
    new, held = (
        Coordinates.identity(old.chart, old.switch and old.switch.flow),
        _held_out(len(scores.u)),
    )
    try:
        if chart and old.chart.evidence:
            improved, scores = _improve_chart(engine, old, scores)
            new = new._replace(chart=improved)
        diagonal, cloud = fit_diagonal(Cloud(scores.w, scores.score_w))
        linear, cloud = fit_linear(cloud, held, old.linear)
        new = new._replace(diagonal=diagonal, linear=linear)
        if margins and old.tails is not None:
            affine, tails, cloud = fit_margins(cloud, held)
            new = new._replace(margins=affine, tails=tails)
    except np.linalg.LinAlgError:
        return Fitted(old)
    return Fitted(new, cloud.take(held).misfit, scores) if cloud.misfit < np.inf else Fitted(old)


def refit_flow(key: Array, engine: Engine, old: Fitted, flow: Stack, u: np.ndarray) -> Fitted:
    """`old` with `flow` trained on top, or as it is if that does not pay."""
    coordinates, switch = old.coordinates, old.coordinates.switch
    assert switch is not None
    below = engine.score(coordinates._replace(switch=switch.replace(on=np.zeros(()))), u)
    below = below.take(_usable(below) & np.isfinite(below.z + below.score_z).all(1))
    held = _held_out(len(below.u))
    train = np.flatnonzero(~held)[np.linspace(0, (~held).sum() - 1, _FLOW_DRAWS).astype(int)]
    options = {"learning_rate": 0.01, "batch_size": 64, "max_epochs": 250, "patience": 30}
    fit = flows.fit_fisher(
        key, flow, below.z[train], below.score_z[train], progress_bar=False, **options
    )
    trial = coordinates._replace(switch=switch.replace(flow=fit.flow, on=np.ones(())))
    rescored = (engine.score(candidate, below.u[held]) for candidate in (coordinates, trial))
    before, after = (Cloud(scores.z, scores.score_z).misfit for scores in rescored)
    if after < (1.0 if coordinates.has_flow else 0.6) * before:
        return old._replace(coordinates=trial, misfit=after)
    return old._replace(misfit=before)
