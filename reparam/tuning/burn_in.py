"""The stage in which each chain finds the posterior alone, so that no straggler spoils a fit."""

import math

import jax.numpy as jnp
import numpy as np

from reparam.sampler.sampler import Plan, Sampler
from reparam.transport.coordinates import Coordinates
from reparam.tuning.refit import refit
from reparam.tuning.settings import Settings
from reparam.tuning.state import Fit, TuningState, Window
from reparam.tuning.steps import settled


def log_mass(fit: Fit) -> float:
    """Laplace's estimate of the log posterior mass around one chain."""
    if fit.scores is None:
        return -np.inf
    return float(np.median(fit.scores.log_density_w) + fit.coordinates.transform.log_volume)


def is_rough(
    sampler: Sampler, rng: np.random.Generator, coordinates: Coordinates, u: np.ndarray
) -> bool:
    """Whether rounding error, and not the model, sets the density around `u`."""
    w = sampler.score(coordinates, u[None]).w
    reach = 64 * np.finfo(jnp.result_type(float)).eps * (1 + np.abs(w))
    near = sampler.score(coordinates, w + reach * rng.uniform(-1, 1, (32, w.size)), is_w=True)
    # The trapezoid rule is exact for a quadratic, so a narrow peak does not count as rough.
    rise = (np.diff(near.w, axis=0) * (near.score_w[1:] + near.score_w[:-1])).sum(1) / 2
    error = np.median(np.abs(np.diff(near.log_density_w) - rise))
    return bool(error > 0.5 + 1e-5 * np.abs(near.log_density_w).max())


def per_chain_window(
    sampler: Sampler,
    settings: Settings,
    rng: np.random.Generator,
    own: list[Coordinates],
    positions: np.ndarray,
    log_steps: np.ndarray,
    length: int,
) -> tuple[Window, np.ndarray, list[Fit]]:
    """Short paths in each chain's `own` coordinates: the draws, the step sizes, and new fits."""
    first = math.log(settings.first_step_size)
    plans = [
        Plan(
            coordinates,
            np.full(length, log_step),
            settings.per_chain_gain,
            settings.per_chain_depth,
        )
        for coordinates, log_step in zip(own, np.clip(log_steps, first, 0.0))
    ]
    draws = sampler.run(rng, plans, positions)
    u = np.concatenate([*map(sampler.unconstrain, own, draws.z[:, None], positions[:, None])])
    fits = [refit(sampler, settings, c, chain[length // 3 :]) for c, chain in zip(own, u)]
    return Window(draws, u), settled(draws), fits


def _restart_lagging(state: TuningState, masses: np.ndarray, behind: np.ndarray) -> TuningState:
    leaders, u = np.flatnonzero(~behind & ~np.isnan(masses)), state.windows[-1].u.copy()
    for n, chain in enumerate(np.flatnonzero(behind).tolist()):
        leader, gap = leaders[n % len(leaders)], masses[chain] - np.nanmax(masses)
        state = state._replace(abandoned=(*state.abandoned, state.positions[chain])).noting(
            f"Chain {chain} was stuck in a region with about exp({gap:.3g}) times the mass "
            f"of the best one, and was restarted from chain {leader}."
        )
        u[chain] = u[leader]
    windows = (state.windows[-1]._replace(u=u),)
    return state._replace(positions=u[:, -1], windows=windows)


def burn_in(sampler: Sampler, state: TuningState) -> TuningState:
    """Run the chains until all are in regions of comparable mass, and that mass has settled."""
    state, rng = state.split()
    settings, shared = state.settings, state.coordinates
    own, positions, log_steps = [shared] * len(state.positions), state.positions, state.log_steps
    usual, margin = len(settings.per_chain_windows), settings.lagging_margin(state.dim)
    lengths = (
        settings.per_chain_windows + settings.per_chain_windows[-1:] * settings.most_extra_per_chain
    )
    earliest, best = usual - 1, -np.inf
    for i, length in enumerate(lengths):
        window, log_steps, fits = per_chain_window(
            sampler, settings, rng, own, positions, log_steps, length
        )
        own, positions = [fit.coordinates for fit in fits], window.u[:, -1].copy()
        stalled = log_steps < math.log(0.05)
        trapped = np.array(
            [s and is_rough(sampler, rng, shared, u) for s, u in zip(stalled, positions)]
        )
        # Rounding error can fake any mass, so a trapped chain neither leads nor follows.
        masses = np.where(trapped, np.nan, [log_mass(fit) for fit in fits])
        before, best = best, masses[~trapped].max(initial=-np.inf)
        behind = masses < best - margin
        for chain in np.flatnonzero(trapped & (i < len(lengths) - usual)).tolist():
            # A new random start favours no mode, as another chain's position would.
            (positions[chain],) = sampler.find_starts(rng, shared, 1)
            own[chain], earliest = shared, i + usual
            state = state.noting(
                f"Chain {chain} strayed to where rounding error swamps the log density, and was "
                "started again from a random point."
            )
        if i >= earliest and not behind.any() and best < before + margin:
            break
    state = state._replace(positions=positions, log_steps=log_steps, windows=(window,))
    return _restart_lagging(state, masses, behind)
