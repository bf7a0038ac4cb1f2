"""A subsampled model whose whole data are too many for chains. Its fit is judged by its scores.

The noise of a subsample, in posterior standard deviations, is the root of the number of batches.
Averaging it away takes about as many passes over the data as fitting to whole-data scores does.
"""

from typing import Any

import numpy as np

from reparam.indices import element_name
from reparam.inference.run import Run
from reparam.inference.variational.autoguides import Autoguide
from reparam.inference.variational.fitting import NormalGuide
from reparam.inference.variational.importance import MOST_K, Corrected, smoothed
from reparam.transport.fisher import ScoredPoints
from reparam.tuning.matching import match_scores, scored
from reparam.tuning.search import search_modes
from reparam.tuning.settings import Settings
from reparam.tuning.stages import Stages
from reparam.tuning.state import TuningState
from reparam.tuning.tuner import Tuner
from reparam.tuning.work import Work

# In the microseconds of `Work`. A fit with chains takes some 20,000 gradients.
_EXPENSIVE_STEP = 1000.0
SETTINGS = Settings(
    search_starts=12,
    most_search_starts=24,
    enough_hits=3,
    climbing_steps=30,
    per_chain_windows=(10, 10),
    weighing_windows=(30,),
    per_chain_depth=3,
    matching_rounds=40,
    keeps_unsettled_fit=True,
)
STAGES: Stages = (match_scores, search_modes)
_SCORED, _RATIOS, _TRUSTED = 300, 250, 2000
# For a normal posterior, this bounds the error of a quantile by about 0.4 standard deviations.
_MOST_ERROR = 0.35


def is_expensive(tuner: Tuner) -> bool:
    """Whether the model subsamples data that are too many for chains."""
    gradient, dim = tuner.sampler.gradient_program(tuner.first), tuner.first.layout.dim
    return tuner.given is not tuner.target and Work.of(gradient, dim).step > _EXPENSIVE_STEP


def plates(tuner: Tuner) -> str:
    """The subsampled ones, with their sizes."""
    sizes = tuner.given.structure.subsampled.items()
    return " and ".join(f"all {size:,} elements of the subsampled plate {n!r}" for n, size in sizes)


class ScoreCheck:
    """Stands in for `ChainCheck`, with draws of the default guide, if its scores vouch for it."""

    compares_default = False

    def __init__(self, run: Run, state: TuningState, rng: np.random.Generator) -> None:
        self._run, self._rng, self._state, self._modes = run, rng, state, state.modes
        self._guide = NormalGuide(run.sampler, state.coordinates)
        self.z = z = rng.normal(size=(_SCORED, state.dim))
        _, score, lp = scored(run.sampler, state.coordinates, z)
        score[lp == -np.inf] = np.nan
        self._error, self._direction = ScoredPoints(z, score).worst_direction()
        log_ratios = lp + (z**2).sum(1) / 2
        self.pareto_k, self.ess = smoothed(rng, log_ratios)[1], float(_TRUSTED)
        # With so few draws k is noisy, so it counts only beside ratios that really vary.
        self._has_tail = (
            self.pareto_k > MOST_K and not np.ptp(np.sort(log_ratios)[_SCORED // 2 :]) < 2
        )
        self._has_tail &= state.dim < _SCORED / 10
        self.ok = self._error < _MOST_ERROR and not self._has_tail and state.modes.is_settled
        self.evidence = f"the default guide, whose scores match the posterior's at {_SCORED} draws"

    @property
    def tree(self) -> Any:
        """New draws of the default guide."""
        return self._run.tree(self._guide.draw(self._rng, _TRUSTED)[None], {})

    def default_draws(self, rng: np.random.Generator, count: int) -> Corrected:
        """Those of the default guide. A correction would take a pass over the data for each."""
        return Corrected(self._guide.draw(rng, count), np.arange(count), self.pareto_k, 0.0)

    def guide_draws(self, guide: Autoguide, rng: np.random.Generator, count: int) -> Corrected:
        """Those of an autoguide, trained on subsamples unless a latent is subsampled too."""
        given, layout = self._run.tuner.given, self._state.coordinates.layout
        subsampled = given if given.layout.matches(layout) else None
        guide.train(rng, self._run.sampler, self._state, self.z, subsampled)
        k = smoothed(rng, guide.propose(rng, _RATIOS).log_ratios)[1]
        return Corrected(guide.propose(rng, count, with_ratios=False).z, np.arange(count), k, 0.0)

    @property
    def scope(self) -> list[str]:
        """What was used, and what was not checked."""
        return [
            f"The scores are from {plates(self._run.tuner)}. That is too many for chains, so "
            "mass far in the fit's tails, such as a funnel's neck, was not checked."
        ]

    def extend(self) -> bool:
        """More draws would show nothing more."""
        return False

    @property
    def doubt(self) -> str:
        """As in `ChainCheck`."""
        if self._modes.found:
            return (
                f"the posterior has several modes ({self._modes.listing}), and the fit covers one"
            )
        if self._error < _MOST_ERROR and not self._has_tail:
            return str(self._modes.doubt)
        parts = self._guide.coordinates.layout.split(self._direction**2)
        worst = sorted(parts, key=lambda name: -parts[name].sum())
        names = [
            repr(element_name(name, parts[name].shape, parts[name].argmax()))
            for name in worst[:5]
            if parts[name].sum() >= parts[worst[0]].sum() / 10
        ]
        return (
            f"the posterior is not close enough to normal at {', '.join(names)} for scores to "
            f"vouch for a fit (they are off by {self._error:.2g}). Remove subsample_size, so that "
            "chains refine and check it"
        )
