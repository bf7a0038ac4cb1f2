"""One round of fitting. Each part is kept only if it does better on draws that it has not seen."""

import jax
import numpy as np

from reparam import flows
from reparam.indices import spaced
from reparam.pytree import Array
from reparam.sampler.sampler import Sampler
from reparam.transforms.stack import Stack
from reparam.transport.block import Block
from reparam.transport.coordinates import Coordinates, Scores
from reparam.transport.fisher import ScoredPoints, fit_diagonal, fit_linear, fit_margins
from reparam.tuning.settings import Settings
from reparam.tuning.state import Fit


def _held_out(count: int) -> np.ndarray:
    """A quarter of the rows, in runs, since neighbouring draws are alike."""
    return np.arange(count) // max(count // 16, 1) % 4 == 3


def _usable(scores: Scores) -> np.ndarray:
    return np.all([np.isfinite(a).all(1) for a in (scores.w, scores.score_w, scores.downstream)], 0)


def _improve_blocks(sampler: Sampler, old: Coordinates, scores: Scores) -> Fit:
    """Better blocks, with the held-out misfit that they leave after the linear maps."""
    held = _held_out(len(scores.u))

    def graded(coordinates: Coordinates, scores: Scores) -> Fit:
        if not _usable(scores).all():
            return Fit(coordinates, np.inf, scores)
        whitened = fit_diagonal(ScoredPoints(scores.w, scores.score_w))[1]
        whitened = fit_linear(whitened, held, old.transform.linear, refit=False)[1]
        return Fit(coordinates, whitened.take(held).misfit, scores)

    def attempt(blocks: dict[str, Block]) -> Fit:
        coordinates = old.replace(blocks=blocks)
        return graded(coordinates, sampler.score(coordinates, scores.u))

    best = graded(old, scores)
    # Each sweep passes messages one level further up.
    for _ in range(3):
        assert best.scores is not None
        train = best.scores.take(~held)
        u, downstream = old.layout.split(train.u), old.layout.split(train.downstream)
        latest = {name: b.fit(u, downstream) for name, b in best.coordinates.blocks.items()}
        previous, trial = best.misfit, attempt(latest)
        best = trial if trial.misfit < previous else best
        if not trial.misfit < 0.8 * previous:
            break
    for name in old.blocks if len(held) > 100 else ():
        blocks = best.coordinates.blocks
        if other := blocks[name].alternative(latest[name], sampler.target.sites[name]):
            trial = attempt({**blocks, name: other[0]})
            best = trial if trial.misfit < other[1] * best.misfit else best
    return best


def refit(
    sampler: Sampler,
    settings: Settings,
    old: Coordinates,
    u: np.ndarray,
    *,
    blocks: bool = False,
    margins: bool = False,
) -> Fit:
    """New coordinates for the draws `u`, or `old` if no finite fit is found."""
    u = u[spaced(len(u), max(settings.most_fitted_numbers // u.shape[1], 48))]
    parts = old.layout.split(u)
    new = old.replace(blocks={name: block.locate(parts) for name, block in old.blocks.items()})
    scores = sampler.score(new, u)
    scores = scores.take(_usable(scores))
    if len(scores.u) < 8:
        return Fit(old)
    held = _held_out(len(scores.u))
    try:
        if blocks and old.blocks:
            new, _, scores = _improve_blocks(sampler, new, scores)  # type: ignore[assignment]
        diagonal, whitened = fit_diagonal(ScoredPoints(scores.w, scores.score_w))
        linear, whitened = fit_linear(whitened, held, old.transform.linear)
        whitening = old.transform.cleared().replace(diagonal=diagonal, linear=linear)
        if margins and whitening.tails is not None:
            affine, tails, whitened = fit_margins(whitened, held)
            whitening = whitening.with_margins(affine, tails)
    except np.linalg.LinAlgError:
        return Fit(old)
    if not whitened.misfit < np.inf:
        return Fit(old)
    return Fit(new.replace(transform=whitening), whitened.take(held).misfit, scores)


def refit_flow(
    key: Array, sampler: Sampler, settings: Settings, old: Fit, flow: Stack, u: np.ndarray
) -> Fit:
    """`old` with `flow` trained on top, or as it is if that does not pay."""

    def with_flow(flow: Stack | None) -> Coordinates:
        return old.coordinates.replace(transform=old.coordinates.transform.replace(flow=flow))

    scores = sampler.score(old.coordinates, u)
    z, score, _ = with_flow(None).whiten(scores)
    finite = np.flatnonzero(_usable(scores) & np.isfinite(z + score).all(1))
    held = _held_out(len(finite))
    train = finite[~held][np.linspace(0, (~held).sum() - 1, settings.flow_draws).astype(int)]
    options = {"learning_rate": 0.01, "batch_size": 64, "max_epochs": 250, "patience": 30}
    fit = flows.fit_fisher(key, flow, z[train], score[train], progress_bar=False, **options)
    trial, test = with_flow(jax.device_get(fit.flow)), scores.take(finite[held])
    before, after = (ScoredPoints(*c.whiten(test)[:2]).misfit for c in (old.coordinates, trial))
    if after < (0.6 if old.coordinates.transform.flow is None else 1.0) * before:
        return old._replace(coordinates=trial, misfit=after)
    return old._replace(misfit=before)
