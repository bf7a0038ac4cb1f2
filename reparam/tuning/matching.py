"""Fitting coordinates with no chain, to the scores at draws of the normal that they stand for.

Each round is like one of batch and match (Cai et al., arXiv:2402.14758). It is exact for a normal
posterior, and has no step size.
"""

import jax.numpy as jnp
import numpy as np

from reparam.sampler.driver import Draws
from reparam.sampler.sampler import Sampler
from reparam.transport.coordinates import Coordinates
from reparam.transport.fisher import ScoredPoints
from reparam.tuning.climbing import climb
from reparam.tuning.refit import refit
from reparam.tuning.state import Fit, TuningState, Window

# The draws of a round: for each dimension, and their limits.
_PER_DIMENSION, _DRAWS = 4, (48, 192)
_FIRST_SPREAD, _SHRINK = 0.05, 0.2
_CLIMBING_PAIRS, _CLIMBING_STEPS = 2, 6
# In standard deviations: a shift that needs a climb, and changes that count as none.
_FAR, _SETTLED_SHIFT, _SETTLED_LOG_SCALE = 2.0, 0.2, 0.25


def scored(sampler: Sampler, coordinates: Coordinates, z: np.ndarray) -> tuple[np.ndarray, ...]:
    """The `u`, the score and the log density at rows of `z`. An invalid row has no density."""
    scores = sampler.score(coordinates, coordinates.unwhiten(z)[0], is_w=True)
    _, score, log_density = coordinates.whiten(scores)
    valid = np.isfinite(log_density + score.sum(1) + scores.u.sum(1))
    return scores.u, score, np.where(valid, log_density, -np.inf)


def _moved(coordinates: Coordinates, z: np.ndarray, spread: float = 1.0) -> Coordinates:
    """Linear coordinates, with their center at `z` and `spread` times as wide."""
    whitening = coordinates.transform
    diagonal = whitening.diagonal.replace(
        loc=coordinates.unwhiten(z[None])[0][0],
        log_scale=whitening.diagonal.log_scale + np.log(spread),
    )
    return coordinates.replace(transform=whitening.replace(diagonal=diagonal))


def _climbed(sampler: Sampler, coordinates: Coordinates, rng: np.random.Generator) -> Coordinates:
    """With a better center. Unlike the peak, the mean over a few draws is in no funnel's neck."""
    dim = coordinates.layout.dim
    noise = rng.normal(size=(_CLIMBING_PAIRS, dim))
    noise = np.concatenate([noise, -noise])

    def evaluate(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, score, height = scored(sampler, coordinates, x + noise)
        return height.mean(keepdims=True), score.mean(0, keepdims=True)

    for _ in range(4):
        if np.isfinite(evaluate(np.zeros((1, dim)))[0]):
            break
        noise *= _SHRINK
    eps = float(jnp.finfo(jnp.result_type(float)).eps)
    return _moved(
        coordinates, climb(evaluate, np.zeros((1, dim)), _CLIMBING_STEPS, -np.inf, eps).x[0]
    )


def _own_draws(
    sampler: Sampler, coordinates: Coordinates, rng: np.random.Generator, count: int
) -> np.ndarray:
    """Rows of `u`. Far from the posterior a fit can be much too wide, and is narrowed."""
    dim = coordinates.layout.dim
    z, (top,) = rng.normal(size=(count, dim)), scored(sampler, coordinates, np.zeros((1, dim)))[2]
    for _ in range(8):
        heights = scored(sampler, coordinates, z[:8])[2]
        if np.median(heights) > top - 4 * dim - 20 - 0.1 * abs(top):
            break
        z *= _SHRINK
    w = coordinates.unwhiten(z)[0]
    return sampler.score(coordinates, w, is_w=True).u if coordinates.blocks else w


def _best_start(sampler: Sampler, state: TuningState) -> Coordinates:
    scores = sampler.score(state.coordinates, state.positions)
    return _moved(state.coordinates, scores.w[scores.log_density_w.argmax()], _FIRST_SPREAD)


def _round(
    sampler: Sampler, state: TuningState, old: Coordinates, rng: np.random.Generator, count: int
) -> tuple[Fit, bool]:
    """The next fit, and whether it is nearly the same as the last."""
    fit = refit(sampler, state.settings, old, _own_draws(sampler, old, rng, count), blocks=True)
    if fit.scores is None:
        return Fit(_moved(old, np.zeros(state.dim), _SHRINK)), False
    z, score, _ = fit.coordinates.whiten(fit.scores)
    # In these coordinates that is Newton's step. The noise in it must not look like progress.
    shift, chance = (z + score).mean(0), np.sqrt((2 + 2 * np.log(state.dim)) / len(z))
    noise = chance * np.sqrt(1 + (z + score).var(0))
    if not np.abs(shift).max() < _FAR:
        return fit._replace(coordinates=_climbed(sampler, fit.coordinates, rng)), False
    settled = (np.abs(shift) < _SETTLED_SHIFT + noise).all() and (
        np.abs(np.log(z.std(0))).max() < _SETTLED_LOG_SCALE + chance
    )
    return fit._replace(coordinates=_moved(fit.coordinates, shift)), bool(settled)


def _own_window(sampler: Sampler, state: TuningState, count: int) -> TuningState:
    """The state with about `count` of the fit's own draws in place of a window of chains."""
    state, rng = state.split()
    chains = len(state.positions)
    z = rng.normal(size=(count, state.dim))
    u, score, lp = scored(sampler, state.coordinates, z)
    valid = np.flatnonzero(lp > -np.inf)
    if len(valid) < count / 2:
        return state._replace(fit=Fit(state.coordinates), windows=())
    rows = np.resize(valid, (chains, max(len(valid) // chains, 1)))
    zeros = np.zeros(rows.shape)
    window = Window(Draws(z[rows], zeros, zeros > 0, zeros, zeros, lp[rows], zeros), u[rows])
    fit = state.fit._replace(misfit=ScoredPoints(z, score).take(valid).misfit)
    log_steps = np.full(chains, -np.log(state.dim) / 4)
    return state._replace(
        fit=fit,
        positions=window.u[:, -1],
        log_steps=log_steps,
        windows=(window,),
        step_size=np.exp(log_steps[0]),
    )


def match_scores(sampler: Sampler, state: TuningState) -> TuningState:
    """Refit until nothing changes. By default, a fit that never settles leaves no window."""
    state, rng = state.split()
    settings, coordinates = state.settings, _best_start(sampler, state)
    count = int(np.clip(_PER_DIMENSION * state.dim, *_DRAWS))
    count = min(count, max(settings.most_fitted_numbers // state.dim, _DRAWS[0]))
    for _ in range(settings.matching_rounds):
        fit, settled = _round(sampler, state, coordinates, rng, count)
        coordinates = fit.coordinates
        sampler.on_draws(settings.draws_for_a_round)
        if settled:
            break
    if settled or settings.keeps_unsettled_fit:
        return _own_window(sampler, state._replace(fit=fit), count)
    return state._replace(windows=())
