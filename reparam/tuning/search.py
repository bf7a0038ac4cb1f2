"""The stage that looks for modes other than the one that the chains are in.

A peak is a separate mode only if a chain that starts there stays. By reversibility, a region that
the kernel soon leaves either has little mass or is often visited.
"""

import math
from itertools import compress
from typing import NamedTuple

import jax
import numpy as np

from reparam.indices import element_names
from reparam.sampler.sampler import Plan, Sampler
from reparam.tables import show
from reparam.target import Target
from reparam.tuning.arrival import is_rough, log_mass, solo_window
from reparam.tuning.modes import Mode, Modes, Profile
from reparam.tuning.peaks import Landscape, find_peaks
from reparam.tuning.state import TuningState

# A mode with this much less log mass, at the greatest width that it may have, gets no trial.
_TOO_LOW = 12.0
_LEAST_ERROR = 0.3


class _Region(NamedTuple):
    """Draws from one mode, with its log mass and a generous bound on that estimate's error."""

    profile: Profile
    u: np.ndarray
    log_mass: float
    error: float


def _groups(profiles: list[Profile]) -> list[int]:
    """For each profile, the first that it is not apart from."""
    first: list[int] = []
    for i, profile in enumerate(profiles):
        first.append(next((j for j in sorted(set(first)) if not profile.is_apart(profiles[j])), i))
    return first


def _candidates(state: TuningState, land: Landscape) -> np.ndarray:
    """The ends that get a trial: the highest, and those that most starts reach, which are wide."""
    most = state.settings.most_trials
    heights = land.ends.log_density_w
    # A low peak can matter only if it is wide, and then several starts reach it.
    width = np.where(land.hits > 1, land.log_room, min(land.log_room, _TOO_LOW) - state.dim / 2)
    high = heights > land.level - _TOO_LOW - np.where(land.converged, width, -state.dim / 2)
    chosen = []
    for eligible, count in ((high & land.converged, most), (high & ~land.converged, most // 4)):
        rows = np.flatnonzero(eligible)
        widest = rows[np.argsort(-land.hits[rows], kind="stable")][: count // 2]
        chosen += [*dict.fromkeys([*widest, *rows])][:count]
    return land.ends.u[np.array(chosen, int)]


def _is_away(z: np.ndarray, log_density: np.ndarray, homes: list[Profile]) -> bool:
    late = slice(len(z) * 3 // 8, None)
    return all(map(Profile.of(z[late], log_density[late]).is_apart, homes))


def _staying(
    sampler: Sampler, state: TuningState, rng: np.random.Generator, u: np.ndarray, homes: list
) -> np.ndarray:
    """Where those chains end that start at `u` and do not come back to any of `homes`."""
    settings, shared = state.settings, state.coordinates
    # From the very peak, the tuned step would be rejected.
    log_steps = np.full(settings.trial_draws, math.log(state.step_size / 2))
    plan = Plan(shared, log_steps, settings.solo_gain, shallow=True)
    if len(u):
        draws, u = sampler.run(rng, [plan] * len(u), u, keep_u=False)
        u = u[[_is_away(z, lp, homes) for z, lp in zip(draws.z, draws.lp)]]
    return u[[not is_rough(sampler, rng, shared, end) for end in u]]


def _weigh(
    sampler: Sampler, state: TuningState, rng: np.random.Generator, u: np.ndarray, homes: list
) -> list[_Region]:
    """Tune a chain alone at each of `u`, and estimate the mass of the regions that may count.

    The first are at `homes`. There is nothing to compare once only one chain is left.
    """
    settings, shared = state.settings, state.coordinates
    flowless = shared.replace(transform=shared.transform.replace(flow=None))
    own, at_home = [flowless] * len(u), np.arange(len(u)) < len(homes)
    log_steps = np.full(len(u), math.log(settings.first_step_size))
    for i, length in enumerate(settings.solo_windows + settings.weighing_windows, 1):
        draws, log_steps, fits = solo_window(sampler, settings, rng, own, u, log_steps, length)
        seen = [shared.whiten(sampler.score(shared, chain)) for chain in draws.u]
        kept = at_home | [_is_away(s.z, s.log_density, homes) for s in seen]
        if i == len(settings.solo_windows):
            rough = [is_rough(sampler, rng, shared, chain[-1]) for chain in draws.u]
            masses = np.where(rough, -np.inf, [log_mass(fit) for fit in fits])
            kept &= masses >= masses[kept].max() - settings.lagging_margin(state.dim)
        if len(homes) == 1 and at_home[kept].all():
            return []
        u, log_steps, at_home = draws.u[kept, -1].astype(float), log_steps[kept], at_home[kept]
        own = [fit.coordinates for fit in compress(fits, kept)]
    regions = []
    fields = (field.astype(float) for field in (draws.u, draws.z, draws.lp))
    for at, u, z, lp in compress(zip(seen, *fields), kept):
        # Over the posterior, a standard normal's density divided by ours averages to 1 / mass.
        log_ratios = lp + (z**2).sum(1) / 2
        estimate = math.log(len(lp)) - np.logaddexp.reduce(-log_ratios)
        if np.isfinite(estimate):
            profile = Profile.of(at.z, at.log_density)
            regions.append(_Region(profile, u, estimate, _LEAST_ERROR + log_ratios.std()))
    return regions


def _places(target: Target, regions: list[_Region]) -> list[str]:
    """Each region's values of the model's own elements that best tell the regions apart."""
    names = [name for name in target.plain.names("latent") if name in target.sites]

    def values(u: np.ndarray) -> dict:
        trace = target.trace(target.constrain(u))
        return {name: trace[name]["value"] for name in names}

    draws = jax.jit(lambda u: jax.lax.map(values, u))(np.concatenate([r.u for r in regions]))
    shapes = [target.sites[name].shape for name in names]
    x = np.concatenate(
        [
            np.reshape(draws[n], (len(regions), len(regions[0].u), math.prod(s)))
            for n, s in zip(names, shapes)
        ],
        -1,
        dtype=float,
    )
    centers, spreads = np.median(x, 1), x.std(1)
    contrast = np.nan_to_num(np.ptp(centers, axis=0) / spreads.max(0))
    contrast += np.nan_to_num(np.log(spreads.max(0) / spreads.min(0)), posinf=0.0)
    labels = [label for name, shape in zip(names, shapes) for label in element_names(name, shape)]
    shown = [j for j in np.argsort(-contrast)[:2] if contrast[j] >= contrast.max() / 3]

    return [
        " and ".join(f"{labels[j]} = {show(center[j], spread[j])} ± {spread[j]:.2g}" for j in shown)
        for center, spread in zip(centers, spreads)
    ]


def _weighty(state: TuningState, regions: list[_Region]) -> list[_Region]:
    """The distinct regions that may hold a share that matters, heaviest first."""
    regions = sorted(regions, key=lambda region: region.error)
    regions = [regions[i] for i in sorted(set(_groups([r.profile for r in regions])))]
    floor = max(r.log_mass - r.error for r in regions) + math.log(state.settings.least_share)
    return sorted((r for r in regions if r.log_mass + r.error > floor), key=lambda r: -r.log_mass)


def _rugged(state: TuningState, land: Landscape, best: Profile) -> int:
    """The number of peaks outside `best`, if they are many and few starts reached it."""
    z = state.coordinates.whiten(land.ends).z
    inside = (np.abs(z - best.center[: state.dim]) < 5 * best.spread[: state.dim]).all(1)
    others = int((land.converged & ~inside).sum())
    doubtful = land.hits[inside].sum() < state.settings.least_hits
    return others + 1 if doubtful and others >= state.settings.rugged_peaks else 0


def search_modes(sampler: Sampler, state: TuningState) -> TuningState:
    """Set `modes`. The last window must be in the final coordinates."""
    if state.fit.scores is None:
        return state
    state, rng = state.split()
    window = state.windows[-1]
    profiles = [Profile.of(z, lp) for z, lp in zip(window.z, window.lp)]
    groups = _groups(profiles)
    leaders = sorted(set(groups))
    land = find_peaks(sampler, state, rng)
    modes = Modes(starts=land.starts)
    homes = [profiles[i] for i in leaders]
    staying = _staying(sampler, state, rng, _candidates(state, land), homes)
    positions = np.concatenate([state.positions[leaders], staying])
    regions = _weigh(sampler, state, rng, positions, homes) if len(positions) > 1 else []
    if not regions:
        return state._replace(modes=modes._replace(rugged=_rugged(state, land, profiles[0])))
    weighty = _weighty(state, regions)
    masses = np.exp([region.log_mass - weighty[0].log_mass for region in weighty])
    misplaced = tuple(
        chain
        for chain, profile in enumerate(profiles)
        if all(profile.is_apart(region.profile) for region in weighty)
    )
    found: tuple[Mode, ...] = ()
    if len(weighty) > 1 or misplaced:
        found = tuple(
            Mode(region.profile, region.u, mass / masses.sum(), place)
            for region, mass, place in zip(weighty, masses, _places(sampler.target, weighty))
        )
    rugged = _rugged(state, land, weighty[0].profile)
    return state._replace(modes=modes._replace(found=found, misplaced=misplaced, rugged=rugged))


def move_chains(sampler: Sampler, state: TuningState) -> TuningState:
    """Move the chains that are in a negligible mode to the heaviest."""
    state, rng = state.split()
    best, chains = state.modes.found[0], list(state.modes.misplaced)
    positions = state.positions.copy()
    positions[chains] = rng.choice(best.u, len(chains))
    left = (*state.abandoned, *state.positions[chains], *(mode.u[-1] for mode in state.modes.found))
    first = np.full(len(positions), math.log(state.settings.first_step_size))
    state = state._replace(positions=positions, log_steps=first, abandoned=left)
    return state.noting(
        f"A search from {state.modes.starts} starts found far more mass at {best.place} than where "
        f"{len(chains)} of the chains were stuck. They were moved there, and tuning began again."
    )
