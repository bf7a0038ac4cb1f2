"""The stage that looks for modes other than the one that the chains are in."""

import math
from functools import partial

import numpy as np

from reparam.devices import map_rows
from reparam.indices import element_names
from reparam.programs import run_once
from reparam.sampler.sampler import Sampler
from reparam.tables import show
from reparam.target import Target
from reparam.tuning.modes import Mode, Modes, Profile
from reparam.tuning.peaks import LocalOptima, find_peaks
from reparam.tuning.regions import Candidates, Region, loosest_error, staying, weigh
from reparam.tuning.state import TuningState

# A mode with this much less log mass, at the greatest width that it may have, gets no trial.
_TOO_LOW = 12.0


def _groups(profiles: list[Profile]) -> list[int]:
    """For each profile, the first that it is not apart from."""
    first: list[int] = []
    for i, profile in enumerate(profiles):
        first.append(next((j for j in sorted(set(first)) if not profile.is_apart(profiles[j])), i))
    return first


def _candidates(state: TuningState, optima: LocalOptima) -> Candidates:
    """The ends that get a trial: the highest, and those that most starts reach, which are wide."""
    most = state.settings.most_trials
    heights = optima.ends.log_density_w
    # A low peak can matter only if it is wide, and then several starts reach it.
    width = np.where(
        optima.hits > 1, optima.log_room, min(optima.log_room, _TOO_LOW) - state.dim / 2
    )
    high = heights > optima.level - _TOO_LOW - np.where(optima.converged, width, -state.dim / 2)
    chosen = []
    for eligible, count in ((high & optima.converged, most), (high & ~optima.converged, most // 4)):
        rows = np.flatnonzero(eligible)
        widest = rows[np.argsort(-optima.hits[rows], kind="stable")][: count // 2]
        chosen += [*dict.fromkeys([*widest, *rows])][:count]
    trials = Candidates(optima.ends.u, np.zeros_like(optima.converged), optima.converged)
    return trials.take(np.array(chosen, int))


def _places(target: Target, regions: list[Region]) -> list[str]:
    """Each region's values of the model's own elements that best tell the regions apart."""
    names = [name for name in target.plain.names("latent") if name in target.sites]

    def values(u: np.ndarray) -> dict:
        trace = target.trace(target.constrain(u))
        return target.structure.turned({name: trace[name]["value"] for name in names})

    draws = run_once(partial(map_rows, values), np.concatenate([r.u for r in regions]))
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


def _weighty(state: TuningState, regions: list[Region]) -> list[Region]:
    """The distinct regions that may hold a share that matters, heaviest first."""
    regions = sorted(regions, key=lambda region: region.error)
    regions = [regions[i] for i in sorted(set(_groups([r.profile for r in regions])))]
    floor = max(r.log_mass - r.error for r in regions) + math.log(state.settings.least_share)
    return sorted((r for r in regions if r.log_mass + r.error > floor), key=lambda r: -r.log_mass)


def _unsearched_peaks(state: TuningState, optima: LocalOptima, best: Profile) -> int:
    """The number of peaks outside `best`, if they are many and few starts reached it."""
    z = state.coordinates.whiten(optima.ends).z
    inside = (np.abs(z - best.center[: state.dim]) < 5 * best.spread[: state.dim]).all(1)
    others = int((optima.converged & ~inside).sum())
    # In many dimensions most climbs do not end, and say nothing either way.
    elsewhere = optima.hits[optima.converged & ~inside].sum() > optima.hits.sum() / 2
    doubtful = elsewhere and optima.hits[inside].sum() < state.settings.least_hits
    return others + 1 if doubtful and others >= state.settings.many_peaks else 0


def search_modes(sampler: Sampler, state: TuningState) -> TuningState:
    """Set `modes`. The last window must be in the final coordinates."""
    if state.fit.scores is None:
        return state
    state, rng = state.split()
    window = state.windows[-1].draws
    profiles = [Profile.of(z, lp) for z, lp in zip(window.z, window.lp)]
    groups = _groups(profiles)
    leaders = sorted(set(groups))
    optima = find_peaks(sampler, state, rng)
    modes = Modes(starts=optima.starts)
    homes = [profiles[i] for i in leaders]
    away = staying(sampler, state, rng, _candidates(state, optima), homes)
    at_home = Candidates(state.positions[leaders], *np.ones((2, len(leaders)), bool))
    trials = Candidates(*map(np.concatenate, zip(at_home, away)))
    regions = weigh(sampler, state, rng, trials, homes) if len(trials.u) > 1 else []
    if not regions:
        return state._replace(
            modes=modes._replace(unsearched_peaks=_unsearched_peaks(state, optima, profiles[0]))
        )
    weighty = _weighty(state, regions)
    misplaced = tuple(
        chain
        for chain, profile in enumerate(profiles)
        if all(profile.is_apart(region.profile) for region in weighty)
    )
    if len(weighty) > 1 or misplaced:
        masses = np.exp([region.log_mass - weighty[0].log_mass for region in weighty])
        known = all(region.error < loosest_error(state.dim) for region in weighty)
        shares = masses / masses.sum() if known or len(weighty) == 1 else np.nan * masses
        found = zip(weighty, shares, _places(sampler.target, weighty))
        modes = modes._replace(found=tuple(Mode(r.profile, r.u, s, at) for r, s, at in found))
    unsearched_peaks = _unsearched_peaks(state, optima, weighty[0].profile)
    return state._replace(
        modes=modes._replace(misplaced=misplaced, unsearched_peaks=unsearched_peaks)
    )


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
