"""Where chains start, and how to judge the place that one has reached."""

import jax.numpy as jnp
import numpy as np

from reparam.errors import ReparamError
from reparam.tuning.coordinates import Coordinates
from reparam.tuning.engine import Engine
from reparam.tuning.refit import Fitted


def random_starts(engine: Engine, coordinates: Coordinates, chains: int) -> np.ndarray:
    """A random point for each chain, at which the density and its gradient are finite."""
    for radius in (2.0, 2.0, 1.0, 0.3, 5.0, 20.0):
        tried = engine.rng.uniform(-radius, radius, (max(32, 2 * chains), coordinates.chart.dim))
        scores = engine.score(coordinates, tried, is_w=True)
        good = np.isfinite(scores.log_density) & np.isfinite(scores.score_w).all(1)
        if good.any():
            # Half start at the best points, so that some surely arrive. Half start anywhere,
            # so that the choice favours no mode.
            rows = np.flatnonzero(good)
            best = rows[np.argsort(-scores.log_density[rows])][: chains // 2]
            return scores.u[np.resize(np.append(best, rows), chains)]
    gradients = coordinates.chart.split(scores.score_w)
    name = max(gradients, key=lambda name: np.mean(~np.isfinite(gradients[name])))
    raise ReparamError(
        f"Site {name!r}: the log density or its gradient is not finite at any starting point. "
        "Check for NaN in the data, and for observations outside their distribution's support."
    )


def log_mass(fit: Fitted) -> float:
    """Laplace's estimate of the log posterior mass around one chain."""
    if fit.scores is None:
        return -np.inf
    volume = fit.coordinates.diagonal.log_scale.sum() + fit.coordinates.linear.log_stretches.sum()
    return float(np.median(fit.scores.log_density_w) + volume)


def is_rough(engine: Engine, coordinates: Coordinates, u: np.ndarray) -> bool:
    """Whether rounding error, and not the model, sets the density around `u`."""
    w = engine.score(coordinates, u[None]).w
    reach = 64 * np.finfo(jnp.result_type(float)).eps * (1 + np.abs(w))
    near = engine.score(coordinates, w + reach * engine.rng.uniform(-1, 1, (32, w.size)), is_w=True)
    # The trapezoid rule is exact for a quadratic, so a narrow peak does not count as rough.
    rise = (np.diff(near.w, axis=0) * (near.score_w[1:] + near.score_w[:-1])).sum(1) / 2
    error = np.median(np.abs(np.diff(near.log_density_w) - rise))
    return bool(error > 0.5 + 1e-5 * np.abs(near.log_density_w).max())
