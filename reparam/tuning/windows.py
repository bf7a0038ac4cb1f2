"""Windows of draws in shared coordinates, and what is fitted to them."""

import math

import numpy as np

from reparam.memory import release_memory
from reparam.sampler.sampler import Plan, Sampler
from reparam.tuning.refit import refit
from reparam.tuning.state import TuningState, Window
from reparam.tuning.steps import choose_step, ladder, settled


def window(sampler: Sampler, state: TuningState, length: int, depth: float = np.inf) -> TuningState:
    """Draws in the shared coordinates, while each chain adapts its step size."""
    state, rng = state.split()
    gain = state.settings.shared_gain
    plans = [Plan(state.coordinates, np.full(length, x), gain, depth) for x in state.log_steps]
    draws = sampler.run(rng, plans, state.positions)
    u = sampler.unconstrain(state.coordinates, draws.z, state.positions)
    windows = (*state.windows[-1:], Window(draws, u))
    return state._replace(positions=u[:, -1], log_steps=settled(draws), windows=windows)


def pooled(state: TuningState, windows: int, skip: float = 0.0) -> np.ndarray:
    """Rows of `u` from the latest `windows`, without the first share `skip` of each."""
    parts = [w.u[:, int(skip * w.u.shape[1]) :] for w in state.windows[-windows:]]
    return np.concatenate([u.reshape(-1, state.dim) for u in parts], dtype=float)


def refitted(
    sampler: Sampler, state: TuningState, u: np.ndarray, *, margins: bool, blocks: bool = True
) -> TuningState:
    """The state with its coordinates fitted to these draws."""
    if state.dim > state.settings.large_dim:
        release_memory()
    fit = refit(sampler, state.settings, state.coordinates, u, blocks=blocks, margins=margins)
    return state._replace(fit=fit, log_steps=np.clip(state.log_steps, math.log(0.2), 0.2))


def is_slow(state: TuningState) -> bool:
    """Whether paths are longer than a normal posterior needs, or diverge."""
    draws, expected = state.windows[-1].draws, 4 * state.dim**0.25
    return bool(draws.n_steps.mean() > 2 * expected or draws.diverging.mean() > 0.01)


def is_close(state: TuningState) -> bool:
    """Whether the posterior is so nearly normal that a better fit would gain nothing."""
    return state.fit.misfit < state.settings.close_misfit * state.dim and not is_slow(state)


def choose_step_size(sampler: Sampler, state: TuningState, depth: float = np.inf) -> TuningState:
    """Let the step size settle, and measure a ladder of sizes around it."""
    state, rng = window(sampler, state, state.settings.settling_draws, depth).split()
    center, chains = float(np.median(state.log_steps)), range(len(state.positions))
    ladders = [ladder(state.settings, center, i) for i in chains]
    plans = [Plan(state.coordinates, log_steps, depth=depth + 1) for log_steps in ladders]
    draws = sampler.run(rng, plans, state.positions)
    u = sampler.unconstrain(state.coordinates, draws.z[:, ::-10][:, ::-1], state.positions)
    return state._replace(
        positions=u[:, -1],
        windows=(Window(draws, u),),
        step_size=choose_step(state.settings, draws, normal=is_close(state)),
    )
