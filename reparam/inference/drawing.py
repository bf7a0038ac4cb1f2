"""Drawing in frozen coordinates: through divergences, to a wanted ESS, or until an interrupt."""

import math

import numpy as np

from reparam.inference.health import TOLERATED_DIVERGENCES
from reparam.progress import Progress
from reparam.sampler.driver import Draws
from reparam.sampler.sampler import Plan, Sampler
from reparam.tuning.state import TuningState

# A run with too many divergences counts as warm-up, and is redone with a smaller step.
SHRINKS = (1.0, 0.8, 0.55, 0.3)


class Drawing:
    """The chains after warm-up, and the `draws` that are kept so far."""

    def __init__(self, sampler: Sampler, state: TuningState, bar: Progress) -> None:
        self.sampler, self.coordinates, self.bar = sampler, state.coordinates, bar
        self.rng, self.step_size = state.split()[1], state.step_size
        self.positions = state.positions
        self.draws: Draws | None = None
        # The latest run, which is not yet part of `draws`.
        self._run: Draws | None = None

    def _draw(self, count: int, step_size: float, most_divergences: float = np.inf) -> bool:
        """Whether the run got to its end with no more than `most_divergences`."""
        self.bar.total, self._run = self.bar.n + count, None
        plans = [Plan(self.coordinates, np.full(count, math.log(step_size)))] * len(self.positions)
        for run in self.sampler.stream(self.rng, plans, self.positions):
            self._run = run
            if run.diverging.sum() > most_divergences:
                break
        self.positions = self.sampler.ends(self.coordinates, run, self.positions)
        return bool(run.diverging.sum() <= most_divergences)

    def keep(self) -> Draws | None:
        """All the draws, with whatever the latest run has reached."""
        if self._run is not None:
            parts = [self._run] if self.draws is None else [self.draws, self._run]
            joined = (np.concatenate(p, 1) if p[1:] else p[0] for p in zip(*parts))
            self.draws, self._run = Draws(*joined), None
        return self.draws

    def start(self, count: int) -> None:
        """Draw `count` in each chain, at the largest step that seldom diverges."""
        tolerated = TOLERATED_DIVERGENCES * count * len(self.positions)
        for shrink in SHRINKS:
            if self._draw(
                count, shrink * self.step_size, tolerated if shrink > SHRINKS[-1] else np.inf
            ):
                break
        self.step_size *= shrink

    def extend(self, count: int) -> None:
        """Draw `count` more."""
        self._draw(count, self.step_size)
