"""The monotone curves that a conditioner steers. All-zero parameters give the identity.

Parameters come on the axis before the elements: `(..., count, elements)`.
"""

import jax
import jax.numpy as jnp

from reparam.pytree import Array, Record, static


def _positive(raw: Array) -> Array:
    """1 at zero, linear above and reciprocal below: as safe as softplus, and cheaper."""
    far = jnp.sqrt(raw**2 / 4 + 1) + jnp.where(raw < 0, -raw, raw) / 2
    return jnp.where(raw < 0, 1 / far, far)


class AffineCurve(Record):
    """y = scale * x + shift."""

    count = 2
    label = "affine"

    def apply(self, x: Array, raw: Array, *, inverse: bool) -> tuple[Array, Array]:
        """The curve or its inverse at `x`, and the log of its slope there."""
        shift, scale = raw[..., 0, :], _positive(raw[..., 1, :])
        if inverse:
            return (x - shift) / scale, -jnp.log(scale)
        return scale * x + shift, jnp.log(scale)


class SplineCurve(Record):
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

    def _sizes(self, raw: Array) -> Array:
        weights = _positive(raw) ** 2
        shares = weights / weights.sum(-2, keepdims=True)
        # A floor on every bin keeps the inverse well conditioned.
        return 2 * self.bound * (0.99 * shares + 0.01 / self.bins)

    def apply(self, x: Array, raw: Array, *, inverse: bool) -> tuple[Array, Array]:
        """The curve or its inverse at `x`, and the log of its slope there."""
        bins = self.bins
        widths, heights = self._sizes(raw[..., :bins, :]), self._sizes(raw[..., bins : 2 * bins, :])
        inside = jnp.abs(x) < self.bound
        t = jnp.where(inside, x, 0.0) + self.bound

        # Masked sums pick the bin: on a CPU they beat a search and a gather, and so do their gradients.
        stops = jnp.cumsum(jax.lax.stop_gradient(heights if inverse else widths), -2)
        index = (stops[..., :-1, :] <= t[..., None, :]).sum(-2, keepdims=True)
        order = jnp.arange(bins)[:, None]

        def total(chosen: Array, values: Array) -> Array:
            return jnp.where(chosen, values, 0.0).sum(-2)

        left, bottom = total(order < index, widths), total(order < index, heights)
        width, height = total(order == index, widths), total(order == index, heights)
        knots = raw[..., 2 * bins :, :]
        first = _positive(total(order[1:] == index, knots))
        second = _positive(total(order[:-1] == index, knots))
        mean = height / width
        bend = first + second - 2 * mean
        if inverse:
            rise = jnp.clip((t - bottom) / height, 0.0, 1.0)
            b = first - rise * bend
            # The discriminant as a sum of squares, which rounding cannot make negative.
            root = jnp.sqrt((first * (1 - rise) - second * rise) ** 2 + 4 * mean**2 * rise * (1 - rise))
            p = 2 * mean * rise / (b + root)
        else:
            p = (t - left) / width
        denominator = mean + bend * p * (1 - p)
        slope = (second * p**2 + 2 * mean * p * (1 - p) + first * (1 - p) ** 2) * (mean / denominator) ** 2
        y = left + p * width if inverse else bottom + height * (mean * p**2 + first * p * (1 - p)) / denominator
        log_slope = jnp.where(inside, jnp.log(slope), 0.0)
        return jnp.where(inside, y - self.bound, x), -log_slope if inverse else log_slope


Curve = AffineCurve | SplineCurve
