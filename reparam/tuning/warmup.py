"""Warm-up: windows of NUTS, with a new fit of the coordinates after each."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from reparam import flows
from reparam.model.chart import Chart, movable
from reparam.model.survey import Call, Survey
from reparam.pytree import Array
from reparam.transforms.stack import Stack
from reparam.tuning.coordinates import FLOW_LIMIT, Coordinates
from reparam.tuning.engine import Draws, Engine, Plan
from reparam.tuning.refit import Fitted, refit, refit_flow
from reparam.tuning.starts import is_rough, log_mass, random_starts
from reparam.tuning.steps import LADDER_DRAWS, choose_step, ladder

# Draws per chain: first with coordinates of each chain's own, and then with shared ones.
_SOLO = (15, 20, 25)
_SHARED = (30, 50, 100, 150)
_SETTLE = 25
ITERATIONS = sum(_SOLO) + sum(_SHARED) + _SETTLE + LADDER_DRAWS
_MOST_EXTRA_SOLO = 8
_MOST_EXTRA_SHARED = 3
_FLOW_ROUNDS = 6
_FIRST_LOG_STEP = math.log(0.1)


def _pooled(*windows: Draws, skip: float = 0.0) -> np.ndarray:
    parts = [w.u[:, int(skip * w.u.shape[1]) :] for w in windows]
    return np.concatenate([u.reshape(-1, u.shape[-1]) for u in parts], dtype=float)


class Warmup:
    """Holds the chains and the coordinates as they improve."""

    def __init__(
        self,
        key: Array,
        call: Call,
        found: Survey,
        chains: int,
        depth: int,
        advance: Callable[[int], Any],
    ) -> None:
        self.key, self.advance, self.chains = key, advance, chains
        self.chart = Chart.plan(found, movable(found, local=True))
        flow = None
        if 1 < self.chart.dim <= FLOW_LIMIT:
            # Only the shapes are needed until a flow is trained.
            flow = jax.tree.map(lambda leaf: np.zeros(leaf.shape), jax.eval_shape(self._new_flow))
        self.fitted = Fitted(Coordinates.identity(self.chart, flow))
        self.engine = Engine(
            call, found, self.fitted.coordinates, np.asarray(jax.random.key_data(key)), depth
        )
        self.log_steps = np.full(chains, _FIRST_LOG_STEP)
        self.positions = np.zeros((chains, self.chart.dim))
        self.notes: list[str] = []

    def _new_flow(self) -> Stack:
        return flows.coupling_flow(self.key, self.chart.dim, layers=4, width=16)

    def _window(self, length: int, own: list[Coordinates] | None = None) -> Draws:
        """Run every chain, in its `own` coordinates with short paths, or in the shared ones."""
        plans = [
            Plan(coordinates, np.full(length, log_step), 1.5 if own else 0.7, early=bool(own))
            for coordinates, log_step in zip(
                own or [self.fitted.coordinates] * self.chains, self.log_steps
            )
        ]
        draws, self.positions = self.engine.run(plans, self.positions, self.advance)
        self.log_steps = np.log(draws.step_size[:, length // 2 :] + 1e-30).mean(1, dtype=float)
        return draws

    def _is_trapped(self, chain: int) -> bool:
        stalled = self.log_steps[chain] < math.log(0.05)
        return stalled and is_rough(self.engine, self.fitted.coordinates, self.positions[chain])

    def _start_again(self, chain: int) -> None:
        """A new random start favours no mode, as another chain's position would."""
        (self.positions[chain],) = random_starts(self.engine, self.fitted.coordinates, 1)
        self.log_steps[chain] = _FIRST_LOG_STEP
        note = (
            f"Chain {chain} strayed to where rounding error swamps the log density, and was "
            "started again from a random point."
        )
        if note not in self.notes:
            self.notes.append(note)

    def _arrive(self) -> Draws:
        """Let each chain find the posterior by itself, so that no straggler spoils a shared fit."""
        own = [self.fitted.coordinates] * self.chains
        lengths, earliest, best = _SOLO + _SOLO[-1:] * _MOST_EXTRA_SOLO, len(_SOLO) - 1, -np.inf
        for i, length in enumerate(lengths):
            draws = self._window(length, own)
            fits = [
                refit(
                    self.engine,
                    coordinates,
                    u[length // 3 :].astype(float),
                    chart=False,
                    margins=False,
                )
                for coordinates, u in zip(own, draws.u)
            ]
            own = [fit.coordinates for fit in fits]
            trapped = np.array([self._is_trapped(chain) for chain in range(self.chains)])
            self.log_steps = np.clip(self.log_steps, _FIRST_LOG_STEP, 0.0)
            masses = np.array([log_mass(fit) for fit in fits])
            # Rounding error can fake any mass, so a trapped chain neither leads nor follows.
            before, best = best, masses[~trapped].max(initial=-np.inf)
            # Far wider than the estimate's error, so a chain this far behind is in no real mode.
            margin = 30 + self.chart.dim / 4
            behind = ~trapped & (masses < best - margin)
            if trapped.any() and i < len(lengths) - len(_SOLO):
                for chain in np.flatnonzero(trapped).tolist():
                    self._start_again(chain)
                    own[chain] = self.fitted.coordinates
                earliest = i + len(_SOLO)
            if i >= earliest and not behind.any() and best < before + margin:
                return draws
        leaders = np.flatnonzero(~behind & ~trapped)
        for n, chain in enumerate(np.flatnonzero(behind).tolist()):
            leader = leaders[n % len(leaders)]
            self.positions[chain], draws.u[chain] = self.positions[leader], draws.u[leader]
            gap = masses[chain] - best
            self.notes.append(
                f"Chain {chain} was stuck in a region with about exp({gap:.3g}) times the mass "
                f"of the best one, and was restarted from chain {leader}."
            )
        return draws

    def _refit(self, u: np.ndarray, *, margins: bool) -> None:
        self.fitted = refit(self.engine, self.fitted.coordinates, u, chart=True, margins=margins)
        self.log_steps = np.clip(self.log_steps, math.log(0.2), 0.2)

    def _is_slow(self, draws: Draws) -> bool:
        """Whether paths are longer than a normal posterior needs, or diverge."""
        expected = 4 * self.chart.dim**0.25
        return bool(draws.n_steps.mean() > 2 * expected or draws.diverging.mean() > 0.01)

    def _add_flow(self, windows: list[Draws]) -> None:
        flow = self._new_flow()
        for round_ in range(_FLOW_ROUNDS):
            key = jax.random.fold_in(self.key, round_)
            self.fitted = refit_flow(key, self.engine, self.fitted, flow, _pooled(*windows[-2:]))
            coordinates = self.fitted.coordinates
            if coordinates.switch is None or not coordinates.has_flow:
                return
            if round_ == _FLOW_ROUNDS - 1 or (
                round_ and self.fitted.misfit < 0.01 * self.chart.dim
            ):
                return
            flow = Stack(coordinates.switch.flow)
            windows.append(self._window(_SHARED[-1]))

    def run(self) -> None:
        """Fit the coordinates and the step size, and leave the chains in the posterior."""
        self.positions = random_starts(self.engine, self.fitted.coordinates, self.chains)
        windows = [self._arrive()]
        for i, length in enumerate(_SHARED):
            self._refit(_pooled(windows[-1], skip=0.3), margins=i == len(_SHARED) - 1)
            windows = [windows[-1], self._window(length)]
        for extra in range(_MOST_EXTRA_SHARED + 1):
            before = self.fitted.misfit
            self._refit(_pooled(*windows), margins=True)
            if extra == _MOST_EXTRA_SHARED or not (
                self._is_slow(windows[-1]) and self.fitted.misfit < before / 2
            ):
                break
            windows = [windows[-1], self._window(_SHARED[-1])]
        curved = self.fitted.misfit > self.chart.dim and self._is_slow(windows[-1])
        if curved and self.fitted.coordinates.switch is not None and self.fitted.scores is not None:
            self._add_flow(windows)
        self._window(_SETTLE)
        centre = float(np.median(self.log_steps))
        plans = [Plan(self.fitted.coordinates, ladder(centre, i)) for i in range(self.chains)]
        draws, self.positions = self.engine.run(plans, self.positions, self.advance, keep_u=False)
        self.step_size = choose_step(draws)
