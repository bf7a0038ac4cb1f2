"""The monotone curves that a conditioner steers. All-zero parameters give the identity.

Parameters come on the axis before the elements: `(..., count, elements)`.
"""

import jax.numpy as jnp
import numpy as np

from reparam.devices import full_precision
from reparam.pytree import Array, Record, static


def _positive(raw: Array) -> Array:
    """1 at zero, linear above and reciprocal below: as safe as softplus, and cheaper."""
    far = jnp.sqrt(raw**2 / 4 + 1) + jnp.where(raw < 0, -raw, raw) / 2
    return jnp.where(raw < 0, 1 / far, far)


class AffineCurve(Record, tag="AffineCurve"):
    """y = scale * x + shift."""

    count = 2
    label = "affine"

    def apply(self, x: Array, raw: Array, *, inverse: bool) -> tuple[Array, Array]:
        """The curve or its inverse at `x`, and the log of its slope there."""
        shift, steepness = raw[..., 0, :], raw[..., 1, :]
        # A bounded scale keeps a deep stack's tails linear, and its inverse accurate.
        scale = _positive(steepness / jnp.sqrt(1 + (steepness / 10) ** 2))
        if inverse:
            return (x - shift) / scale, -jnp.log(scale)
        return scale * x + shift, jnp.log(scale)


class SplineCurve(Record, tag="SplineCurve"):
    """A rational-quadratic spline on (-bound, bound), and the identity outside it.

    Durkan et al. (2019), Neural Spline Flows.
    """

    bins: int = static(default=8)
    bound: float = static(default=4.0)
    label = "spline"

    @property
    def count(self) -> int:
        """Widths, heights, and the slopes at the inner knots."""
        return 3 * self.bins - 1

    @full_precision()
    def _bin(self, t: Array, raw: Array, *, inverse: bool) -> list[Array]:
        """The corner, size and end slopes of the bin that holds `t`, which starts at zero."""
        bins = self.bins
        weights = _positive(raw[..., : 2 * bins, :]).reshape((*raw.shape[:-2], 2, bins, -1)) ** 2
        # A product with a triangle of ones is far quicker than a cumulative sum.
        running = jnp.einsum("ij,...jd->...id", np.tri(bins, dtype=raw.dtype), weights)
        share = 2 * self.bound * 0.99 / running[..., -1, :]
        # A floor on every bin keeps the inverse well conditioned.
        floor = 2 * self.bound * 0.01 / bins
        axis = int(inverse)
        stops = (
            running[..., axis, :-1, :] * share[..., axis, None, :]
            + floor * np.arange(1, bins)[:, None]
        )
        index = (stops <= t[..., None, :]).sum(-2, keepdims=True)
        size, stop = (
            jnp.take_along_axis(a, index[..., None, :, :], -2, mode="promise_in_bounds")[..., 0, :]
            * share
            for a in (weights, running)
        )
        corner, size = stop - size + floor * index, size + floor
        knots = jnp.concatenate([index, index + 1], -2)
        slopes = jnp.take_along_axis(
            raw, jnp.minimum(knots + 2 * bins - 1, self.count - 1), -2, mode="promise_in_bounds"
        )
        slopes = _positive(jnp.where((knots > 0) & (knots < bins), slopes, 0.0))
        return [part for pair in (corner, size, slopes) for part in jnp.unstack(pair, axis=-2)]

    def apply(self, x: Array, raw: Array, *, inverse: bool) -> tuple[Array, Array]:
        """The curve or its inverse at `x`, and the log of its slope there."""
        inside = jnp.abs(x) < self.bound
        t = jnp.where(inside, x, 0.0) + self.bound
        left, bottom, width, height, first, second = self._bin(t, raw, inverse=inverse)
        mean = height / width
        bend = first + second - 2 * mean
        if inverse:
            rise = jnp.clip((t - bottom) / height, 0.0, 1.0)
            b = first - rise * bend
            # The discriminant as a sum of squares, which rounding cannot make negative.
            root = jnp.sqrt(
                (first * (1 - rise) - second * rise) ** 2 + 4 * mean**2 * rise * (1 - rise)
            )
            p = 2 * mean * rise / (b + root)
        else:
            p = (t - left) / width
        denominator = mean + bend * p * (1 - p)
        slope = (second * p**2 + 2 * mean * p * (1 - p) + first * (1 - p) ** 2) * (
            mean / denominator
        ) ** 2
        y = (
            left + p * width
            if inverse
            else bottom + height * (mean * p**2 + first * p * (1 - p)) / denominator
        )
        log_slope = jnp.where(inside, jnp.log(slope), 0.0)
        return jnp.where(inside, y - self.bound, x), -log_slope if inverse else log_slope


Curve = AffineCurve | SplineCurve
