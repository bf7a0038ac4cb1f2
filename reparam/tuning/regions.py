"""Trial chains: which starting points lie in a mode of their own, and how much mass it has.

A point is in a separate mode only if a chain that starts there stays. By reversibility, a region
that the kernel soon leaves either has little mass or is often visited.
"""

import math
from itertools import compress
from typing import NamedTuple

import numpy as np

from reparam.sampler.sampler import Plan, Sampler
from reparam.tuning.burn_in import is_rough, log_mass, per_chain_window
from reparam.tuning.modes import Profile
from reparam.tuning.state import TuningState

_LEAST_ERROR = 0.3


class Candidates(NamedTuple):
    """Unconstrained points. Those that `count` are peaks, or where chains already are."""

    u: np.ndarray
    at_home: np.ndarray
    counts: np.ndarray

    def take(self, rows: np.ndarray) -> Candidates:
        """These rows."""
        return Candidates(*(field[rows] for field in self))


class Region(NamedTuple):
    """Draws from one mode, with its log mass and a generous bound on that estimate's error."""

    profile: Profile
    u: np.ndarray
    log_mass: float
    error: float


def loosest_error(dim: int) -> float:
    """The error of Laplace's estimate, which serves where a region is far from normal."""
    return 5 + dim / 8


def _is_away(z: np.ndarray, log_density: np.ndarray, homes: list[Profile]) -> bool:
    late = slice(len(z) * 3 // 8, None)
    return all(map(Profile.of(z[late], log_density[late]).is_apart, homes))


def staying(
    sampler: Sampler, state: TuningState, rng: np.random.Generator, trials: Candidates, homes: list
) -> Candidates:
    """Where those chains end that do not soon come back to any of `homes`."""
    settings, shared = state.settings, state.coordinates
    if not len(trials.u):
        return trials
    # From the very peak, the tuned step would be rejected.
    log_steps = np.full(settings.trial_draws, math.log(state.step_size / 2))
    plans = [Plan(shared, log_steps, settings.per_chain_gain, settings.per_chain_depth)] * len(
        trials.u
    )
    draws = sampler.run(rng, plans, trials.u)
    ends = sampler.ends(shared, draws, trials.u)
    stays = [
        _is_away(z, lp, homes) and not is_rough(sampler, rng, shared, end)
        for z, lp, end in zip(draws.z, draws.lp, ends)
    ]
    return trials._replace(u=ends).take(np.array(stays))


def _estimate(z: np.ndarray, log_density: np.ndarray) -> tuple[float, float]:
    """The log mass and its error, by reciprocal importance sampling (Gelfand and Dey 1994)."""
    # Over the posterior, a standard normal's density divided by ours averages to 1 / mass.
    log_ratios = log_density.astype(float) + (z.astype(float) ** 2).sum(1) / 2
    estimate = math.log(len(z)) - np.logaddexp.reduce(-log_ratios)
    return float(estimate), _LEAST_ERROR + float(log_ratios.std())


def weigh(
    sampler: Sampler, state: TuningState, rng: np.random.Generator, trials: Candidates, homes: list
) -> list[Region]:
    """Tune a chain alone from each trial, and estimate the mass of the regions that may matter.

    There are none if only one home is left.
    """
    settings, shared = state.settings, state.coordinates
    own = [shared.replace(transform=shared.transform.replace(flow=None))] * len(trials.u)
    log_steps = np.full(len(own), math.log(settings.first_step_size))
    for i, length in enumerate(settings.per_chain_windows + settings.weighing_windows, 1):
        (draws, u), log_steps, fits = per_chain_window(
            sampler, settings, rng, own, trials.u, log_steps, length
        )
        seen = [shared.whiten(sampler.score(shared, chain)) for chain in u]
        kept = trials.at_home | [_is_away(s.z, s.log_density, homes) for s in seen]
        masses = np.array([log_mass(fit) + state.dim / 2 for fit in fits])
        if i == len(settings.per_chain_windows):
            masses[[is_rough(sampler, rng, shared, chain[-1]) for chain in u]] = -np.inf
            best = masses[kept & trials.counts].max()
            kept &= masses >= best - settings.lagging_margin(state.dim)
        if len(homes) == 1 and trials.at_home[kept].all():
            return []
        trials = trials._replace(u=u[:, -1]).take(kept)
        own, log_steps = [fit.coordinates for fit in compress(fits, kept)], log_steps[kept]
    regions, loosest = [], loosest_error(state.dim)
    for j, counts, at_home in zip(np.flatnonzero(kept), trials.counts, trials.at_home):
        mass, error = _estimate(draws.z[j], draws.lp[j])
        if at_home and len(homes) == 1:
            # The shared coordinates were fitted here, to many more draws.
            tuned = _estimate(seen[j].z, seen[j].log_density)
            mass, error = tuned if tuned[1] < error else (mass, error)
        if not error < loosest:
            # A climb with no peak, whose chain then finds no normal shape, has met a funnel's neck.
            mass, error = masses[j] if counts else np.nan, loosest
        profile = Profile.of(seen[j].z, seen[j].log_density)
        if np.isfinite(mass) and profile.spread[: state.dim].all():
            regions.append(Region(profile, u[j], mass, error))
    return regions
