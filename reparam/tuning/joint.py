"""The stage that tries a joint Gaussian block, and keeps it if it gives more for the work."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from reparam.sampler.sampler import Sampler
from reparam.target.structure import Structure
from reparam.transport.joint.block import JointGaussian
from reparam.transport.joint.curvature import Curvature
from reparam.transport.joint.fitting import NoBlockError, fit_joint
from reparam.transport.joint.ordering import Plan
from reparam.transport.joint.roles import MOST_CONSTRAINED, first_roles
from reparam.tuning.settings import Settings
from reparam.tuning.state import Fit, JointTrial, TuningState
from reparam.tuning.windows import choose_step_size, pooled, refitted, window
from reparam.tuning.work import Mixing, Work

# The draws of a default run, over all chains, and what a trial adds to them.
_DRAWS, _TRIAL_DRAWS = 4500, 1000
# The second compilation, with that of the Hessian, as a multiple of the first.
_RECOMPILATION = 1.25
# A window is too short to tell a share below this from one that would leave the run unhealthy.
_DOUBTFUL_SHARE = 0.2
# The noise in a misfit, for each dimension. And a distance in `z` that no window's median reaches.
_NOISE, _FAR = 0.05, 4.0


class _Option(NamedTuple):
    """One way to go on: the work before its draws, the work of a step, and the mixing."""

    before: float
    step: float
    mixing: Mixing

    @property
    def rate(self) -> float:
        """Effective draws for each unit of work."""
        return self.mixing.share / (self.before + _DRAWS * self.mixing.steps * self.step)


def _listed(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")


def _obstacle(structure: Structure, settings: Settings) -> str | None:
    """What rules a block out, from the sites alone."""
    sites, (hyperparameters, members) = structure.sites, first_roles(structure)
    if (count := sum(sites[name].size for name in hyperparameters)) > settings.most_hyperparameters:
        return f"it follows at most {settings.most_hyperparameters} hyperparameters, not {count}"
    for name in members:
        if sites[name].constrained and any(name in sites[other].parents for other in members):
            return (
                f"the {sites[name].size:,} elements of {name} are parameters of other priors, and "
                "that is too many to follow. Each makes a funnel of its own"
            )
    return None


def _is_settled(state: TuningState) -> bool:
    """Whether the linear map can do all that a block would, since no small site moves enough."""
    parts = state.coordinates.layout.split(pooled(state, 1, 0.2)).values()
    spread = sum(x.var(0).sum() for x in parts if x[0].size <= MOST_CONSTRAINED)
    return state.dim <= 2 * state.settings.rank and state.dim * spread < 1


def _form(block: JointGaussian, plan: Plan) -> str:
    elimination, size = block.elimination, len(plan.order)
    if not elimination.sparse:
        return f"Its precision matrix is dense, with {size:,} rows."
    corner = f", and a dense corner of {elimination.dense} rows" * bool(elimination.dense)
    return (
        f"Its precision matrix is sparse: the {'' if plan.complete else 'incomplete '}factor has "
        f"{len(elimination.transposed.rows):,} entries below its {size:,} pivots{corner}."
    )


def _with(sampler: Sampler, state: TuningState, block: JointGaussian) -> TuningState:
    """The state with `block` for all but the angles, and a whitening for the latest draws."""
    sites, old = sampler.target.sites, state.coordinates
    angles = {name: own for name, own in old.blocks.items() if sites[name].circular}
    # What is left to do is mostly in the hyperparameters, whose skew then matters at any size.
    whitening = old.transform.cleared()
    whitening = whitening.with_some_tails() if whitening.tails is None else whitening
    start = old.replace(blocks={block.site: block, **angles}, transform=whitening)
    state = state._replace(fit=Fit(start))
    return refitted(sampler, state, pooled(state, 1, 0.2), margins=False, blocks=False)


def _misfit(state: TuningState, block: JointGaussian) -> float:
    """The whitened one, or the block's own, which stays small where chains have yet to arrive."""
    if (scores := state.fit.scores) is None:
        return np.inf
    errors = state.coordinates.layout.split((scores.w + scores.score_w).var(0))
    return min(state.fit.misfit, sum(errors[name].sum() for name in block.sites))


def _has_moved(state: TuningState) -> bool:
    """Whether the last window has left the region that the whitening was fitted to."""
    z = state.windows[-1].draws.z
    return bool(np.abs(np.median(z[:, z.shape[1] // 2 :], (0, 1))).max() > _FAR)


def _depth(state: TuningState) -> int:
    """In nearly normal coordinates a path can miss its U-turn, and these gradients cost much."""
    return max(math.ceil(math.log2(3 * state.dim**0.25)), 4)


def _burn_in(sampler: Sampler, state: TuningState) -> tuple[TuningState, bool]:
    """Short windows until the chains stay, and whether they had far to go."""
    settings, count, moved = state.settings, 0, True
    while moved and count <= settings.most_joint_repeats:
        state, count = window(sampler, state, settings.joint_windows[0], _depth(state)), count + 1
        moved = _has_moved(state)
        draws = pooled(state, 1, 0.5 if moved else 0.1)
        state = refitted(sampler, state, draws, margins=False, blocks=False)
    return state, count > 1


def _trial(
    sampler: Sampler, state: TuningState, pays: Callable[[float], bool]
) -> tuple[TuningState, JointGaussian, Plan]:
    """Warm-up with a block whose cost `pays`."""
    try:
        curvature = Curvature(sampler.target)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise NoBlockError("JAX cannot take this model's second derivatives") from error
    state, rng = state.split()
    try:
        block, plan = fit_joint(curvature, pooled(state, 1, 0.2), rng, pays)
        trial = _with(sampler, state, block)
        if not _misfit(trial, block) < state.fit.misfit + _NOISE * state.dim:
            raise NoBlockError(f"even given the rest, {_listed(block.sites)} are far from normal")
        trial, moved = _burn_in(sampler, trial)
        if moved:
            block, plan = fit_joint(curvature, pooled(trial, 1, 0.2), rng, pays)
            trial = _with(sampler, trial, block)
    finally:
        sampler.gradients += 2 * curvature.products
    trial = window(sampler, trial, state.settings.joint_windows[1], _depth(state))
    trial = refitted(sampler, trial, pooled(trial, 2, 0.1), margins=True, blocks=False)
    return choose_step_size(sampler, trial, _depth(state)), block, plan


def try_joint(sampler: Sampler, state: TuningState, least_gain: float) -> TuningState:
    """If the block is kept, the state has its step size too. One with a note is left as it is.

    It costs nothing unless ideal mixing would give `least_gain` times the effective draws for the
    work, with the second compilation counted.
    """
    settings, structure = state.settings, sampler.target.structure
    members = sum(structure.sites[name].size for name in first_roles(structure).members)
    if state.joint.note or members < settings.least_members:
        return state
    work = Work.of(sampler.gradient_program(state.coordinates), state.dim)
    spent = work.compilation + sampler.gradients * work.step
    now = _Option(spent, work.step, Mixing.of(state.windows[-1].draws))
    ideal = Mixing(2.5 * state.dim**0.25, 1.0)

    def with_block(cost: float, mixing: Mixing) -> _Option:
        trial = _RECOMPILATION * work.compilation + _TRIAL_DRAWS * mixing.steps * (work.step + cost)
        return _Option(spent + trial, work.step + cost, mixing)

    def declined(why: str, *, has_failed: bool = False) -> TuningState:
        note = f"A joint Gaussian block is not used: {why}."
        return state._replace(joint=JointTrial(False, note, has_failed))

    if with_block(0.0, ideal).rate < least_gain * now.rate or _is_settled(state):
        return state
    if obstacle := _obstacle(structure, settings):
        return declined(obstacle)
    try:
        trial, block, plan = _trial(sampler, state, lambda c: with_block(c, ideal).rate > now.rate)
    except NoBlockError as error:
        return declined(str(error), has_failed=True)
    tried = with_block(plan.cost, Mixing.of(trial.windows[-1].draws))
    # The trial's work is spent either way.
    gain = tried.rate / now._replace(before=tried.before).rate
    rescues = now.mixing.share < _DOUBTFUL_SHARE and 3 * trial.fit.misfit < state.fit.misfit
    if gain < 1 and not rescues:
        return declined(f"it was tried on {_listed(block.sites)}, and did no better for the work")
    given = f", given {_listed(block.hyperparameters)}" * bool(block.hyperparameters)
    note = (
        f"The sites {_listed(block.sites)} are standardized together, by a normal approximation to "
        f"their posterior{given}. {_form(block, plan)} In warm-up this gave about {gain:.2g} times "
        "the effective draws for the work that treating each site alone did."
    )
    return trial._replace(joint=JointTrial(True, note))
