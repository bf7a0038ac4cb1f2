"""Warm-up, as a list of stages: windows of NUTS, with a new fit of the coordinates after each."""

import math
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from reparam import flows
from reparam.keys import from_seed, seeds
from reparam.programs import run_once
from reparam.sampler.sampler import Plan, Sampler
from reparam.target import Target
from reparam.transport.coordinates import Coordinates
from reparam.transport.plan import plan_blocks
from reparam.transport.whitening import Whitening
from reparam.tuning.burn_in import burn_in
from reparam.tuning.joint import try_joint
from reparam.tuning.refit import refit_flow
from reparam.tuning.search import move_chains, search_modes
from reparam.tuning.settings import Settings
from reparam.tuning.state import Fit, JointTrial, TuningState
from reparam.tuning.windows import choose_step_size, is_close, is_slow, pooled, refitted, window


def first_coordinates(target: Target, settings: Settings) -> Coordinates:
    """Unfitted coordinates, with room for all that warm-up may fit except a flow."""
    dim = target.layout.dim
    large = dim > settings.large_dim
    rank = settings.large_rank if large else min(dim, settings.rank)
    whitening = Whitening.identity(dim, rank, skew=not large)
    blocks = plan_blocks(target.structure, local=True, longest_scan=settings.long_scan)
    return Coordinates(target.layout, blocks, whitening)


def _early_window(sampler: Sampler, state: TuningState, length: int) -> TuningState:
    settings = state.settings
    shallow = length == settings.shared_windows[0] and state.dim > settings.large_dim
    state = refitted(sampler, state, pooled(state, 1, 0.3), margins=False)
    return window(sampler, state, length, settings.per_chain_depth + 1 if shallow else np.inf)


def fit_windows(sampler: Sampler, state: TuningState) -> TuningState:
    """Fit shared coordinates to ever longer windows."""
    *early, last = state.settings.shared_windows[len(state.settings.joint_least_gains) - 1 :]
    for length in early:
        state = _early_window(sampler, state, length)
    state = refitted(sampler, state, pooled(state, 1, skip=0.1), margins=True)
    return state if is_close(state) else refine(sampler, window(sampler, state, last))


def refine(sampler: Sampler, state: TuningState) -> TuningState:
    """Fit to the last two windows, and go on while sampling is slow and the fit improves fast."""
    for extra in range(state.settings.most_extra_shared, -1, -1):
        before = state.fit.misfit
        state = refitted(sampler, state, pooled(state, 2), margins=True)
        if not (extra and is_slow(state) and state.fit.misfit < before / 2):
            break
        state = window(sampler, state, state.settings.shared_windows[-1])
    return state


def add_flow(sampler: Sampler, state: TuningState) -> TuningState:
    """Train a flow, if the posterior is still curved and its dimension is low."""
    settings, curved = state.settings, state.fit.misfit > state.dim and is_slow(state)
    if not (curved and 1 < state.dim <= settings.flow_dim) or state.fit.scores is None:
        return state
    state, rng = state.split()
    new = partial(flows.coupling_flow, dim=state.dim, layers=4, width=16)
    # NUTS compiles for the flow's shapes while the flow is made and trained.
    shapes = jax.eval_shape(new, key := from_seed(seeds(rng)))
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes)
    sampler.prepare(
        state.coordinates.replace(transform=state.coordinates.transform.replace(flow=blank))
    )
    flow = run_once(new, key)
    for round_ in range(1, settings.flow_rounds + 1):
        key = from_seed(seeds(rng))
        fit = refit_flow(key, sampler, settings, state.fit, flow, pooled(state, 2))
        state, whitening = state._replace(fit=fit), fit.coordinates.transform
        straight = round_ > 1 and fit.misfit < 0.01 * state.dim
        if whitening.flow is None or straight or round_ == settings.flow_rounds:
            break
        flow = whitening.flow
        state = window(sampler, state, settings.shared_windows[-1])
    return state


def fit_coordinates(sampler: Sampler, state: TuningState) -> TuningState:
    """Site by site, unless a joint block may gain much at the start, or enough at the end."""
    *early, late = state.settings.joint_least_gains
    for length, least_gain in zip(state.settings.shared_windows, early):
        state = try_joint(sampler, _early_window(sampler, state, length), least_gain)
        if state.joint.is_used:
            return state
    for stage in (fit_windows, add_flow, choose_step_size):
        state = stage(sampler, state)
    if not state.joint.has_failed:
        return try_joint(sampler, state, late)
    # One straggling chain can spoil a fit to early draws.
    again = try_joint(sampler, state._replace(joint=JointTrial()), state.settings.retry_least_gain)
    return again if again.joint.note else state


Stages = tuple[Callable[[Sampler, TuningState], TuningState], ...]
STAGES: Stages = (burn_in, fit_coordinates, search_modes)


def warm_up(
    rng: np.random.Generator,
    sampler: Sampler,
    settings: Settings,
    coordinates: Coordinates,
    stages: Stages,
) -> TuningState:
    """Fit the coordinates and the step size, and leave the chains in the posterior."""
    positions = sampler.find_starts(rng, coordinates, sampler.chains)
    log_steps = np.full(sampler.chains, math.log(settings.first_step_size))
    state = TuningState(settings, int(rng.integers(2**63)), Fit(coordinates), positions, log_steps)
    for moves_left in range(settings.most_moves, -1, -1):
        for stage in stages:
            state = stage(sampler, state)
        if not (moves_left and state.modes.misplaced):
            break
        state = move_chains(
            sampler, state._replace(fit=Fit(coordinates), step_size=np.nan, joint=JointTrial())
        )
    return state


def add_chains(sampler: Sampler, state: TuningState, count: int) -> TuningState:
    """Start `count` chains from those that were tuned, and let the copies part ways."""
    if count == len(state.positions):
        return state
    state, rng = state.split()
    plan = Plan(
        state.coordinates, np.full(state.settings.settling_draws, math.log(state.step_size))
    )
    starts = np.resize(state.last_draws, (count, state.dim))
    draws = sampler.run(rng, [plan] * count, starts)
    return state._replace(positions=sampler.ends(state.coordinates, draws, starts))
