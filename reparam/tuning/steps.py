"""Choosing the step size by measured efficiency.

NUTS doubles its path, so the cost of a draw jumps as the step size changes. The best step is seldom
the one that gives a set acceptance rate.
"""

import math

import numpy as np

from reparam.sampler.driver import Draws
from reparam.tuning.settings import Settings

# In whitened coordinates, a step below this is a quarter of the longest stable one.
_SHORT_STEP = 0.5


def settled(draws: Draws) -> np.ndarray:
    """Each chain's mean log step size over the second half of a window."""
    late = draws.step_size[:, draws.step_size.shape[1] // 2 :]
    return np.log(late + 1e-30).mean(1, dtype=float)


def ladder(settings: Settings, log_step: float, chain: int) -> np.ndarray:
    """Log step sizes around `log_step`, which take turns."""
    return log_step + np.resize(np.roll(np.log(settings.ladder), -chain), settings.ladder_draws)


def _effective_share(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Effective draws per draw for each column, if the chain were autoregressive."""
    variance = (before.var(0) + after.var(0)) / 2 + 1e-300
    distance = np.clip(np.mean((after - before) ** 2, 0) / (2 * variance), 0.0, 1.5)
    return distance / (2 - distance)


def _is_limited_by_dimension(step: float, acceptance: float, dim: int) -> bool:
    """Whether a short step is refused hardly more often than a standard normal would refuse it."""
    return step < _SHORT_STEP and acceptance > math.erfc(step**2 * math.sqrt(dim / 128)) - 0.03


def choose_step(settings: Settings, draws: Draws, *, normal: bool) -> float:
    """The step size on a ladder with the most effective draws for the work, among the safe ones.

    Unless the posterior is nearly `normal`, a long step sticks in tails that a ladder never sees.
    """
    before, after = draws.z[:, :-1], draws.z[:, 1:]
    size, cost = draws.step_size[:, 1:], draws.n_steps[:, 1:] + settings.overhead
    diverging, accepted = draws.diverging[:, 1:], draws.acceptance_rate[:, 1:]
    rungs = np.unique(size)
    best, choice = 0.0, 0.8 * rungs[0]
    for rung in rungs:
        rows = size == rung
        x, y = before[rows], after[rows]
        # The worst elements count most. Long paths flatter the means, so the squares must keep up.
        means, squares = _effective_share(x, y) + 1e-9, _effective_share(x**2, y**2) + 1e-9
        share = min(np.mean(means**-4) ** -0.25, 9 / np.mean(1 / squares))
        acceptance = accepted[rows].mean()
        safe = normal or _is_limited_by_dimension(rung, acceptance, x.shape[1])
        if diverging[rows].any() or acceptance < (0.65 if safe else 0.76):
            break
        if share / cost[rows].mean() > 1.03 * best:
            best, choice = share / cost[rows].mean(), rung
    return float(choice)
