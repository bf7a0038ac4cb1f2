"""The mode, which unlike the posterior depends on the coordinates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from reparam.errors import ReparamError, require_counts
from reparam.model.chart import Chart
from reparam.model.handler import Plain
from reparam.model.placement import values_at
from reparam.model.survey import Call, log_joint, survey
from reparam.pytree import Array

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]
_INVALID = 1e30
# The log density that a Newton step may still promise at a point that we call a mode.
_CONVERGED = 0.01


def _newton_step(objective: Objective, u: np.ndarray) -> tuple[np.ndarray, float]:
    """A Newton step and the gain that it predicts. It uses gradients alone, which keep their
    digits in float32 after the density has stopped changing."""
    from scipy.sparse.linalg import LinearOperator, minres

    def curvature(v: np.ndarray) -> np.ndarray:
        size = jnp.finfo(jnp.result_type(float)).eps ** (1 / 3) / max(np.linalg.norm(v), 1e-30)
        return (objective(u + size * v)[1] - objective(u - size * v)[1]) / (2 * size)

    gradient = objective(u)[1]
    step = minres(LinearOperator((len(u), len(u)), curvature, dtype=float), -gradient, maxiter=200)[
        0
    ]
    return step, abs(gradient @ step) / 2


def find_map(
    rng_key: Array,
    model: Callable,
    *,
    space: str = "model",
    num_starts: int = 4,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
) -> dict[str, Array]:
    """The highest mode that L-BFGS finds from `num_starts` random points.

    With `space="model"` it is the mode of the original sites, whatever is registered. With
    `space="coordinates"` it is the mode of the new sites, returned with the originals.
    """
    from scipy.optimize import minimize

    if space not in ("model", "coordinates"):
        raise ReparamError(f"space is {space!r}. Pass 'model' or 'coordinates'.")
    require_counts(num_starts=num_starts)
    call = Call.of(model, model_args, model_kwargs)
    call = call.under(Plain) if space == "model" else call
    found = survey(call, dependencies=False)
    found.require_whole_data("find_map")
    chart = Chart.plan(found)

    at_minus_one = jax.jit(lambda: values_at(chart, jnp.full(chart.dim, -1.0), call))()
    constrained = [n for n, x in at_minus_one.items() if not np.all(x == -1)]

    @jax.jit
    @jax.value_and_grad
    def loss(u: Array) -> Array:
        return -log_joint(handlers.substitute(call, values_at(chart, u, call)), found)[0]

    def objective(u: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(jnp.asarray(u))
        finite = np.isfinite(value) and np.isfinite(gradient).all()
        return (
            (float(value), np.asarray(gradient, float)) if finite else (_INVALID, np.zeros_like(u))
        )

    def climb(start: np.ndarray) -> tuple[bool, float, np.ndarray]:
        options = {"maxiter": 5000, "maxcor": 30, "ftol": 0.0, "gtol": 1e-10}
        u = minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
        step, gain = _newton_step(objective, u)
        for _ in range(3):
            following, remaining = _newton_step(objective, u + step)
            if remaining < gain and objective(u + step)[0] <= objective(u)[0] + _CONVERGED:
                u, step, gain = u + step, following, remaining
        value = objective(u)[0]
        # A density that grows without limit stops only where the floats do, and is flat past there.
        far = np.sign(u) * (np.abs(u) > 14)
        flat = abs(objective(u + far)[0] - value) < 1e-6
        unbounded = flat and objective(np.where(far, 14 * far, u))[0] > value + _CONVERGED
        # Down a funnel's neck the optimizer stalls while the density is still rising steeply.
        rising = chart.split((np.abs(u) > 8) & (np.sign(u) * objective(u)[1] < -0.5))
        unbounded |= any(rising[name].any() for name in constrained)
        return bool(value >= _INVALID or not gain < _CONVERGED or unbounded), value, u

    starts = jax.random.uniform(rng_key, (num_starts, chart.dim), minval=-2, maxval=2)
    failed, _, u = min(map(climb, np.asarray(starts, float)), key=lambda fit: fit[1])
    if failed:
        distances = {name: np.abs(part).max() for name, part in chart.split(u).items()}
        raise ReparamError(
            f"Site {max(distances, key=distances.__getitem__)!r}: no mode was found. The density "
            "may grow without limit, as in a centered hierarchy, or not be finite. Non-center the "
            "model and pass space='coordinates', or summarize posterior draws instead."
        )
    trace = call.trace(values_at(chart, jnp.asarray(u), call))
    discrete = set(found.names("discrete"))
    names = found.names("latent", "deterministic")
    return {name: trace[name]["value"] for name in names if not found.sites[name].inputs & discrete}
