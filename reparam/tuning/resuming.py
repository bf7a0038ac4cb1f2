"""Warm-up in coordinates that were tuned before, perhaps on other data. They are not changed."""

import math

import numpy as np

from reparam.sampler.sampler import Sampler
from reparam.transport.coordinates import Coordinates
from reparam.transport.fisher import ScoredPoints
from reparam.tuning.search import search_modes
from reparam.tuning.settings import Settings
from reparam.tuning.state import Fit, TuningState
from reparam.tuning.windows import choose_step_size, window

# A saved step size is kept while it is within this factor of the one that gives the usual rate of
# acceptance. The ladder chooses within about the same.
_STEP_SLACK = 1.7


def _starts(rng: np.random.Generator, sampler: Sampler, coordinates: Coordinates) -> np.ndarray:
    """Draws of the normal distribution that the coordinates stand for, where they are valid."""
    if sampler.starts.strategy is None:
        z = rng.normal(size=(4 * sampler.chains, coordinates.layout.dim))
        scores = sampler.score(coordinates, coordinates.unwhiten(z)[0], is_w=True)
        valid = scores.u[np.isfinite(scores.log_density_w + scores.score_w.sum(1))]
        if len(valid) >= sampler.chains:
            return valid[: sampler.chains]
    return sampler.find_starts(rng, coordinates, sampler.chains)


def _has_settled(state: TuningState, log_steps_before: np.ndarray) -> bool:
    early, late = np.array_split(state.windows[-1].draws.lp, 2, axis=1)
    climbing = np.median(late, 1) - np.median(early, 1) > 3 + 2 * math.sqrt(state.dim)
    return not climbing.any() and np.abs(state.log_steps - log_steps_before).max() < 1


def resume(
    rng: np.random.Generator,
    sampler: Sampler,
    settings: Settings,
    coordinates: Coordinates,
    step_size: float,
) -> TuningState:
    """Bring the chains to the posterior, check the `step_size`, and search for other modes."""
    log_steps = np.full(sampler.chains, math.log(step_size))
    positions, seed = _starts(rng, sampler, coordinates), int(rng.integers(2**63))
    state = TuningState(settings, seed, Fit(coordinates), positions, log_steps, step_size=step_size)
    for _ in range(settings.most_resuming_windows):
        before, state = state.log_steps, window(sampler, state, settings.resuming_draws)
        if _has_settled(state, before):
            break
    scores = sampler.score(coordinates, state.windows[-1].u[:, -10:].reshape(-1, state.dim))
    state = state._replace(
        fit=Fit(coordinates, ScoredPoints(*coordinates.whiten(scores)[:2]).misfit, scores)
    )
    if abs(np.median(state.log_steps) - math.log(step_size)) > math.log(_STEP_SLACK):
        state = choose_step_size(sampler, state)
    return search_modes(sampler, state)
