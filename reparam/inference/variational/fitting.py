"""The default guide: a normal distribution in the tuned coordinates."""

from functools import partial

import numpy as np
from scipy.special import ndtri

from reparam.indices import spaced
from reparam.inference.variational.importance import Corrected, Proposals, correct
from reparam.sampler.sampler import Sampler
from reparam.transport.coordinates import Coordinates
from reparam.transport.fisher import ScoredPoints
from reparam.tuning.burn_in import burn_in
from reparam.tuning.matching import match_scores, scored
from reparam.tuning.search import search_modes
from reparam.tuning.stages import Stages, fit_coordinates
from reparam.tuning.state import TuningState
from reparam.tuning.steps import settled
from reparam.tuning.windows import is_slow, pooled, window

# A fit is not refined if no direction has a larger error in its score.
_CLOSE = 0.5
_NUMBERS_AT_ONCE, _CENTERING_DRAWS = 2**20, 250
# In more dimensions, a wider radius adds little to any one element's tail.
_HEAVY_DIM = 50


def _refine(sampler: Sampler, state: TuningState) -> TuningState:
    """A fit's own draws cannot show it what it misses, so chains carry them to the posterior."""
    if not state.windows:
        return fit_coordinates(sampler, burn_in(sampler, state))
    state = window(sampler, state._replace(windows=()), state.settings.shared_windows[0])
    draws = state.coordinates.whiten(sampler.score(state.coordinates, pooled(state, 1)))
    if is_slow(state) or not ScoredPoints(*draws[:2]).worst_direction()[0] < _CLOSE:
        return fit_coordinates(sampler, state)
    return state._replace(
        step_size=0.8 * float(np.exp(np.median(settled(state.windows[-1].draws))))
    )


STAGES: Stages = (match_scores, _refine, search_modes)


class NormalGuide:
    """Independent normals in `z`. They are standard ones, unless posterior draws `z` object."""

    def __init__(self, sampler: Sampler, coordinates: Coordinates) -> None:
        self.sampler, self.coordinates = sampler, coordinates
        self.loc, self.scale = np.zeros(coordinates.layout.dim), np.ones(coordinates.layout.dim)

    def widen(self, z: np.ndarray, ess: float) -> None:
        """Scores make a fit too narrow wherever it is not exact. Chance gaps are left alone."""
        low, middle, high = np.quantile(z, [0.1, 0.5, 0.9], axis=0)
        loc, log_scale = (low + middle + high) / 3, np.log((high - low) / 2.563 + 1e-9)
        noise = np.sqrt((1 + np.log(len(loc))) * 2 / ess)
        self.loc = np.where(np.abs(loc) > noise * np.exp(log_scale), loc, 0.0)
        self.scale = np.exp(np.where(np.abs(log_scale) > noise, log_scale, 0.0))
        # Where an element is nearly normal, its score cancels the noise in its mean.
        some = z[spaced(len(z), _CENTERING_DRAWS)]
        errors = some + scored(self.sampler, self.coordinates, some)[1]
        self.loc = np.where(errors.var(0) < 0.1, errors.mean(0), self.loc)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Rows of `z` from a Latin hypercube, whose quantiles have little noise."""
        strata = ndtri((np.arange(count) + rng.uniform(0.01, 0.99, count)) / count)
        z = np.repeat(strata.astype(np.float32)[None], len(self.loc), 0)
        z = rng.permuted(z, axis=1, out=z).T
        z *= self.scale
        z += self.loc
        return z

    def _propose(self, rng: np.random.Generator, count: int, degrees: float = 0.0) -> Proposals:
        """With some `degrees` of freedom, from a multivariate t in place of the normal."""
        z, lp, squares = self.draw(rng, count), [], []
        if degrees:
            widths = np.sqrt(degrees / rng.chisquare(degrees, (count, 1)))
            z = self.loc + (z - self.loc) * widths
        for part in np.array_split(z, min(-(-z.size // _NUMBERS_AT_ONCE), count)):
            lp.append(scored(self.sampler, self.coordinates, part)[2])
            squares.append((((part - self.loc) / self.scale) ** 2).sum(1))
        radii = np.concatenate(squares)
        radii = (degrees + z.shape[1]) * np.log1p(radii / degrees) if degrees else radii
        return Proposals(z, np.concatenate(lp) + radii / 2)

    def corrected(self, rng: np.random.Generator, count: int) -> Corrected:
        """Draws by importance sampling, from heavier tails if the normal's are too light."""
        plain, dim = correct(rng, self._propose, count), len(self.loc)
        if plain.effective or dim > _HEAVY_DIM:
            return plain
        heavy = correct(rng, partial(self._propose, degrees=4.0 + dim / 2), count)
        return heavy if heavy.effective else plain
