"""L-BFGS from many starts at once.

It runs on the host, so that it needs only the gradients that the sampler has already compiled.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MEMORY = 6
_FINALISTS, _OVERTIME = 8, 2
# The gain in log density that a step may still promise at a peak.
_CONVERGED = 0.01


class Peaks(NamedTuple):
    """Where each climb ended, the log density there, and whether that is a peak."""

    x: np.ndarray
    height: np.ndarray
    converged: np.ndarray


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...d,...d->...", a, b)


def _direction(
    gradient: np.ndarray, steps: np.ndarray, changes: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """The two-loop recursion. Memory is on the first axis, newest first, with zeros if unused."""
    curvature = _dot(steps, changes)
    inverse = np.divide(1, curvature, out=np.zeros_like(curvature), where=curvature > 0)
    direction, weights = gradient.copy(), []
    for step, change, rho in zip(steps, changes, inverse):
        weights.append(rho * _dot(step, direction))
        direction -= weights[-1][:, None] * change
    direction *= scale[:, None]
    for step, change, rho, weight in reversed(list(zip(steps, changes, inverse, weights))):
        direction += (weight - rho * _dot(change, direction))[:, None] * step
    return direction


def climb(evaluate: Callable, x: np.ndarray, steps_for_all: int, floor: float, eps: float) -> Peaks:
    """Maximize from each row of `x`, in whose units a posterior has a spread of about 1.

    `evaluate(rows)` gives the values, whose relative error is `eps`, and the gradients. After
    `steps_for_all`, only the few highest climbs go on, if they are above `floor`.
    """
    x = x.copy()
    height, gradient = evaluate(x)
    steps, changes = np.zeros((2, _MEMORY, *x.shape))
    # A short first step keeps each climb in its own basin.
    reach = np.maximum(1.0, 0.01 * np.linalg.norm(x, axis=1))
    scale = reach / np.maximum(np.linalg.norm(gradient, axis=1), 1e-300)
    length, converged = np.ones(len(x)), np.zeros(len(x), bool)
    live = np.flatnonzero(np.isfinite(height) & np.isfinite(scale))
    for i in range(_OVERTIME * steps_for_all):
        if i == steps_for_all:
            live = live[height[live] > floor]
            live = live[np.argsort(-height[live])[:_FINALISTS]]
        direction = _direction(gradient[live], steps[:, live], changes[:, live], scale[live])
        slope, steepness = _dot(direction, gradient[live]), _dot(gradient[live], gradient[live])
        # A small promise alone may come from a stiff direction that hides the others.
        converged[live] = slope < 2 * _CONVERGED * np.where(steepness < 1, 1.0, 0.01)
        going = ~converged[live] & (length[live] > 1e-8) & np.isfinite(slope)
        live, direction, slope = live[going], direction[going], slope[going]
        if not len(live):
            break
        step = length[live, None] * direction
        new_height, new_gradient = evaluate(x[live] + step)
        gain, least_gain = new_height - height[live], length[live] * slope
        better = gain >= 1e-4 * least_gain - 4 * eps * np.abs(height[live])
        better &= np.isfinite(new_height) & np.isfinite(new_gradient).all(1)
        # Go back to the top of the parabola, or stride on while the slope has hardly eased.
        back = np.clip(np.nan_to_num(least_gain / (2 * (least_gain - gain))), 0.05, 0.5)
        eased = _dot(new_gradient, direction) / slope
        onward = np.where(eased > 0.9, 4, np.where(eased > 0.3, 2, 0)) * length[live]
        length[live] = np.where(better, np.maximum(onward, 1.0), back * length[live])

        change = gradient[live] - new_gradient
        curved = better & (_dot(step, change) > 0)
        for memory, new in ((steps, step), (changes, change)):
            memory[:, live[curved]] = np.concatenate([new[None, curved], memory[:-1, live[curved]]])
        scale[live[curved]] = (_dot(step, change) / _dot(change, change))[curved]
        # A new estimate of the curvature already holds what a long stride has shown.
        length[live[curved]] = np.minimum(length[live[curved]], 2.0)
        moved = live[better]
        x[moved] += step[better]
        height[moved], gradient[moved] = new_height[better], new_gradient[better]
    return Peaks(x, np.nan_to_num(height, nan=-np.inf, posinf=-np.inf, neginf=-np.inf), converged)
