"""Finding a density's bulk along one line, with no gradient and no idea of its scale."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

# Beyond these sizes, a value has left the range in which a sampler could hold it.
TINY, HUGE = 1e-30, 1e30
# A vague prior reaches scales so small that their products are lost beside other values.
_SHRINKAGE = 1e-4
# Any scale, and finer steps through the range of a logarithm.
_STEPS = np.union1d(10.0 ** np.arange(-9, 13, 1.5), [5, 12, 20, 45, 60])
_GOLDEN = (3 - math.sqrt(5)) / 2


def _peak(f: Callable[[float], float], start: float) -> tuple[float, float] | None:
    """The place and height of the highest point on a line, at any scale."""
    grid = start + np.concatenate([-_STEPS[::-1], [0], _STEPS])
    heights = np.full(len(grid), -np.inf)
    heights[len(_STEPS)] = f(start)
    for side in (range(len(_STEPS) + 1, len(grid)), range(len(_STEPS) - 1, -1, -1)):
        for i in side:
            heights[i] = f(grid[i])
            if not heights[i] >= heights[len(_STEPS)] - 50 and np.isfinite(heights[len(_STEPS)]):
                break
    best = int(np.nan_to_num(heights, nan=-np.inf, neginf=-np.inf).argmax())
    if not np.isfinite(heights[best]) or best in (0, len(grid) - 1):
        return None
    # Points that are too close to tell apart do not bracket the peak.
    lower = np.flatnonzero(~(heights > heights[best] - 0.1))
    if not lower.size or lower[0] > best or lower[-1] < best:
        return None
    sides = [(grid[i], heights[i]) for i in (lower[lower < best][-1], lower[lower > best][0])]
    mode, top = grid[best], heights[best]
    for _ in range(80):
        wider = int(sides[1][0] - mode > mode - sides[0][0])
        if sides[wider][1] > top - 0.1 or sides[1][0] - sides[0][0] < 1e-9 * abs(mode):
            break
        t = mode + _GOLDEN * (sides[wider][0] - mode)
        if (height := f(t)) > top:
            sides[1 - wider], mode, top = (mode, top), t, height
        else:
            sides[wider] = t, height
    return None if np.isnan([height for _, height in sides]).any() else (mode, top)


def find_bulk(
    score: Callable[[float], Any], start: float, fall: float
) -> tuple[float, float, float] | None:
    """A point in the bulk, and the distances below and above it at which the density has fallen.

    `score` gives a `log_density`, and the `sizes` of the values behind it. The result is None if
    the density is level, or rises until the floats end.
    """

    def f(t: float) -> float:
        return float(score(t).log_density)

    if (peak := _peak(f, start)) is None:
        return None
    mode, top = peak
    sizes = score(mode).sizes
    is_held = (sizes < HUGE) & ((sizes > TINY) | ~(score(start).sizes > TINY))
    if not is_held.all():
        return None

    def reach(side: int, fall: float) -> float:
        def is_high(distance: float) -> bool:
            there = score(mode + side * distance)
            is_held = (there.sizes < HUGE) & (there.sizes >= _SHRINKAGE * sizes)
            return bool(is_held.all() and there.log_density > top - fall)

        return _farthest(is_high)

    ends = {side: reach(side, fall) for side in (-1, 1)}
    falling = [side for side in ends if not f(mode + 1.5 * side * ends[side]) > top - fall / 2]
    if not falling or max(ends.values()) >= _STEPS[-1]:
        return None
    if len(falling) == 2:
        return mode, ends[-1], ends[1]
    # On a plateau the peak is anywhere. Its shoulder is where the data or the prior begin to speak.
    (side,) = falling
    shoulder = reach(side, fall / 8)
    width = max(ends[side] - shoulder, 0.02 * ends[side])
    return mode + side * shoulder, width, width


def _farthest(holds: Callable[[float], bool]) -> float:
    """The distance at which a condition stops holding, to a few per cent."""
    low = 1e-12
    # Going outwards spares the model values that are far from any mass.
    while low < _STEPS[-1] and holds(1000 * low):
        low *= 1000
    high = 1000 * low
    while high > 1.03 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
