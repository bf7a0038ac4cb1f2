"""The chains after warm-up: their draws, their tree, and their health."""

import math
from typing import Any

import numpy as np

from reparam.geometry.findings import Finding
from reparam.inference.causes import leading_finding
from reparam.inference.health import TOLERATED_DIVERGENCES, Health, assess
from reparam.inference.run import Run
from reparam.inference.stats import stats_of
from reparam.sampler.driver import Draws
from reparam.sampler.sampler import Plan
from reparam.tuning.state import TuningState

# A run with too many divergences counts as warm-up, and is redone with a smaller step.
SHRINKS = (1.0, 0.8, 0.55, 0.3)


class Chains:
    """They move in frozen coordinates. `draws` and `tree` are as of the last `collect`."""

    def __init__(self, run: Run, state: TuningState) -> None:
        self._run, self._state, self._rng = run, state, state.split()[1]
        self._step_size, self._positions = state.step_size, state.positions
        self._parts: list[Draws] = []
        # What the chains have reached since the last `collect`, kept for an interrupt.
        self._latest: Draws | None = None
        self.tree: Any = None

    @property
    def draws(self) -> Draws:
        """All that are kept."""
        return self._parts[0]

    def _draw(self, count: int, step_size: float, most_divergences: float = np.inf) -> bool:
        """Whether they got to the end with no more than `most_divergences`."""
        sampler, bar, coordinates = self._run.sampler, self._run.tuner.bar, self._state.coordinates
        bar.total, self._latest = bar.n + count, None
        plans = [Plan(coordinates, np.full(count, math.log(step_size)))] * len(self._positions)
        for draws in sampler.stream(self._rng, plans, self._positions):
            self._latest = draws
            if draws.diverging.sum() > most_divergences:
                break
        self._positions = sampler.ends(coordinates, draws, self._positions)
        return bool(draws.diverging.sum() <= most_divergences)

    def collect(self) -> bool:
        """Keep what has been drawn, and make its tree. It says whether there is any draw."""
        if self._latest is not None:
            fields = zip(*self._parts, self._latest)
            joined = Draws(*(np.concatenate(p, 1) if p[1:] else p[0] for p in fields))
            self._parts, self._latest, self.tree = [joined], None, None
        if self._parts and self.tree is None:
            stats = stats_of(self.draws, self._run.tuner.max_tree_depth)
            self.tree = self._run.tree(self.draws.z, stats)
        return bool(self._parts)

    def start(self, count: int) -> None:
        """Draw `count` in each chain, at the largest step that seldom diverges."""
        tolerated = TOLERATED_DIVERGENCES * count * len(self._positions)
        for shrink in SHRINKS:
            limit = tolerated if shrink > SHRINKS[-1] else np.inf
            if self._draw(count, shrink * self._step_size, limit):
                break
        self._step_size *= shrink
        self.collect()

    def extend(self, count: int) -> None:
        """Draw `count` more."""
        # A large model's tree would double the memory while the next one is made.
        self.tree = None
        self._draw(count, self._step_size)
        self.collect()

    def health(self) -> Health:
        """The usual diagnostics, and whether the chains have visited each mode that matters."""
        health = assess(self.tree, self._run.structure)
        with np.errstate(all="ignore"):
            modes = self._state.modes.alarm(self.draws.z, self.draws.lp, mixed=health.mixed)
        return health._replace(modes=modes)

    def cause(self, health: Health) -> Finding | None:
        """The leading one, for chains that are not healthy."""
        sampler, coordinates = self._run.sampler, self._state.coordinates
        with np.errstate(all="ignore"):
            return leading_finding(sampler, coordinates, self.draws, self.tree, health)
