"""The mode, which unlike the posterior depends on the coordinates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.sparse.linalg import LinearOperator, minres

from reparam.devices import full_precision
from reparam.errors import ReparamError, require_counts
from reparam.keys import generator
from reparam.pytree import Array
from reparam.target import Target
from reparam.target.starts import Starts, row_by_row

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]
_INVALID = 1e30
# The log density that a Newton step may still promise at a point that we call a mode.
_CONVERGED = 0.01


def _newton_step(objective: Objective, u: np.ndarray) -> tuple[np.ndarray, float]:
    """A Newton step and the gain that it predicts. It uses gradients alone, which keep their
    digits in float32 after the density has stopped changing."""

    def curvature(v: np.ndarray) -> np.ndarray:
        size = jnp.finfo(jnp.result_type(float)).eps ** (1 / 3) / max(np.linalg.norm(v), 1e-30)
        return (objective(u + size * v)[1] - objective(u - size * v)[1]) / (2 * size)

    gradient = objective(u)[1]
    step = minres(LinearOperator((len(u), len(u)), curvature, dtype=float), -gradient, maxiter=200)[
        0
    ]
    return step, abs(gradient @ step) / 2


@full_precision()
def find_map(
    rng_key: Array,
    model: Callable,
    *,
    space: str = "model",
    num_starts: int = 4,
    init_strategy: Callable | None = None,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
) -> dict[str, Array]:
    """The highest mode that L-BFGS finds, with the deterministic sites' values there.

    Args:
        rng_key: A JAX key, for the starting points.
        model: A NumPyro model.
        space: "model" gives the mode of the original sites, whatever is registered. "coordinates"
            gives the mode of the new sites, and returns the originals too.
        num_starts: The number of starting points.
        init_strategy: Where they are, as in `nuts`.
        model_args: The model's positional arguments.
        model_kwargs: Its keyword arguments.

    Returns:
        A dict of values by site.

    Raises:
        ReparamError: If the density has no mode, as in a centered hierarchy, or for any model that
            `nuts` refuses.

    Example:
        >>> mode = reparam.find_map(key, lambda: numpyro.sample("x", dist.Gamma(3, 2)))
        >>> print(f"{mode['x']:.2f}")
        1.00
    """
    if space not in ("model", "coordinates"):
        raise ReparamError(f"space is {space!r}. Pass 'model' or 'coordinates'.")
    require_counts(num_starts=num_starts)
    rng, target = generator(rng_key), Target.of(model, model_args, model_kwargs)
    target = target.plain if space == "model" else target
    target.require_exact("find_map")
    layout, starts = target.layout, Starts(target, init_strategy)
    at_minus_one = jax.jit(target.constrain)(np.full(layout.dim, -1.0))
    constrained = [n for n, x in at_minus_one.items() if not np.all(x == -1)]
    height = jax.jit(jax.value_and_grad(lambda u: target.log_joint(target.constrain(u))))

    def objective(u: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = height(u)
        finite = np.isfinite(value) and np.isfinite(gradient).all()
        return (
            (-float(value), -np.asarray(gradient, float))
            if finite
            else (_INVALID, np.zeros_like(u))
        )

    def climb(start: np.ndarray) -> tuple[bool, float, np.ndarray]:
        options = {"maxiter": 5000, "maxcor": 30, "ftol": 0.0, "gtol": 1e-10}
        u = minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
        value, (step, gain) = objective(u)[0], _newton_step(objective, u)
        for _ in range(3):
            following, remaining = _newton_step(objective, u + step)
            if not (remaining < gain and (reached := objective(u + step)[0]) <= value + _CONVERGED):
                break
            u, value, step, gain = u + step, reached, following, remaining
        # A density that grows without limit stops only where the floats do, and is flat past there.
        far = np.sign(u) * (np.abs(u) > 14)
        flat = abs(objective(u + far)[0] - value) < 1e-6
        unbounded = flat and objective(np.where(far, 14 * far, u))[0] > value + _CONVERGED
        # Down a funnel's neck the optimizer stalls while the density is still rising steeply.
        rising = layout.split((np.abs(u) > 8) & (np.sign(u) * objective(u)[1] < -0.5))
        unbounded |= any(rising[name].any() for name in constrained)
        return bool(value >= _INVALID or not gain < _CONVERGED or unbounded), value, u

    failed, _, u = min(
        map(climb, starts.find(rng, num_starts, row_by_row(height))), key=lambda fit: fit[1]
    )
    if failed:
        distances = {name: np.abs(part).max(initial=0) for name, part in layout.split(u).items()}
        raise ReparamError(
            f"Site {max(distances, key=distances.__getitem__)!r}: no mode was found. The density "
            "may grow without limit, as in a centered hierarchy, or not be finite. Non-center the "
            "model and pass space='coordinates', or summarize posterior draws instead."
        )
    discrete = set(target.names("discrete"))
    names = [
        n for n in target.names("latent", "deterministic") if not target.sites[n].inputs & discrete
    ]

    def values(u: Array) -> list[Array]:
        trace = target.trace(target.constrain(u))
        return [trace[name]["value"] for name in names]

    return dict(zip(names, jax.jit(values)(u)))
