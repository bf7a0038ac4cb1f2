"""Inverting a monotone elementwise function, at any scale."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from reparam.pytree import Array

# Bisection alone would take one step for each bit.
_STEPS_PER_BIT = 4
_HOPEFUL_STEPS = 8


class _Search(NamedTuple):
    x: Array
    low: Array
    high: Array
    # The most that the next Newton step may move.
    reach: Array
    done: Array
    steps: Array


def _halfway(low: Array, high: Array) -> tuple[Array, Array]:
    """The float with as many floats on each side, and whether the ends are neighbours."""
    integer = jnp.dtype(f"int{jnp.finfo(low.dtype).bits}")

    def in_order(bits: Array) -> Array:
        return jnp.where(bits < 0, jnp.iinfo(integer).min - bits, bits)

    a, b = (in_order(jax.lax.bitcast_convert_type(end, integer)) for end in (low, high))
    middle = (a >> 1) + (b >> 1) + (a & b & 1)
    return jax.lax.bitcast_convert_type(in_order(middle), low.dtype), middle <= a


def _newton(residual: Callable, start: Array, close_enough: Array) -> tuple[Array, Array]:
    """A few steps with no safeguard, and where they have converged."""

    def step(x: Array) -> tuple[Array, Array]:
        error, slope = jax.jvp(residual, (x,), (jnp.ones_like(x),))
        rounding = jnp.finfo(x.dtype).eps * jnp.abs(slope * x)
        return x - error / slope, (jnp.abs(error) <= close_enough + rounding) & jnp.isfinite(
            rounding
        )

    x = jax.lax.fori_loop(0, _HOPEFUL_STEPS, lambda _, x: step(x)[0], start, unroll=True)
    return x, step(x)[1]


def solve(
    fn: Callable[[Array], Array],
    target: Array,
    start: Array,
    ends: tuple[Array, Array] = (-jnp.inf, jnp.inf),
    tolerance: float = 0.0,
    hopeful: bool = False,
) -> Array:
    """The point between `ends` where the rising `fn` reaches `target`, with implicit gradients.

    Newton's method is used while its steps shrink. Otherwise the bracket is halved in the order
    of the floats, which needs no guess at the scale. One last step follows a residual that is
    within `tolerance` or rounding error. If `hopeful`, plain Newton steps are tried first, which
    pays where `fn` is cheaper than the safeguards.
    """
    info = jnp.finfo(target.dtype)
    zeros = jnp.zeros_like(target)
    start, low, high = (jax.lax.stop_gradient(x + zeros).astype(info.dtype) for x in (start, *ends))
    close_enough = tolerance + 2 * info.eps * jnp.abs(jax.lax.stop_gradient(target))

    def search(residual: Callable, start: Array) -> Array:
        if not hopeful:
            return guarded(residual, start, jnp.isnan(close_enough))
        x, done = _newton(residual, start, close_enough)
        done = done & (x > low) & (x < high)
        x = jnp.where(done, x, start)
        return guarded(residual, x, done)

    def guarded(residual: Callable, first_x: Array, done: Array) -> Array:
        def advance(s: _Search) -> _Search:
            error, slope = jax.jvp(residual, (s.x,), (jnp.ones_like(s.x),))
            # Formulas overflow into NaN only far from the start.
            above = jnp.where(jnp.isnan(error), s.x > start, error > 0)
            low, high = jnp.where(above, s.low, s.x), jnp.where(above, s.x, s.high)
            middle, adjacent = _halfway(low, high)
            step = jnp.where(jnp.isinf(slope), jnp.nan, error / slope)
            newton = (s.x - step > low) & (s.x - step < high) & (jnp.abs(step) < s.reach)
            found = (jnp.abs(error) <= close_enough) | (jnp.abs(step) <= info.eps * jnp.abs(s.x))
            stop = found | adjacent
            x = jnp.where(newton & ~s.done, s.x - step, jnp.where(s.done | stop, s.x, middle))
            reach = jnp.where(newton, 0.75 * jnp.abs(step), jnp.inf)
            return _Search(x, low, high, reach, s.done | stop, s.steps + 1)

        first = _Search(first_x, low, high, zeros + jnp.inf, done, jnp.array(0))
        most = _STEPS_PER_BIT * info.bits
        last = jax.lax.while_loop(lambda s: ~s.done.all() & (s.steps < most), advance, first)
        return jnp.where(jnp.isnan(close_enough), jnp.nan, last.x)

    def implicit(linear: Callable, change: Array) -> Array:
        slope = linear(jnp.ones_like(change))
        # Where the floats end, the root stays put.
        moves = (slope > 0) & jnp.isfinite(slope)
        return jnp.where(moves, change, 0.0) / jnp.where(moves, slope, 1.0)

    return jax.lax.custom_root(lambda x: fn(x) - target, start, search, implicit)
