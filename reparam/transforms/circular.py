"""An angle, sampled on the whole line so that it has no cut.

No bijection takes a line to a circle. Instead `w` has the density `p(wrap(w)) h(w)`, where the
shifts of the window `h` by whole turns sum to 1. Wrapping `w` then gives exactly `p`, and the
window makes the density proper.
"""

import math
from dataclasses import field

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array
from reparam.transforms import supports
from reparam.transforms.base import Site, Transform

# The window is level for several turns, so a chain that stays in one copy of a mode is not tilted.
_TURNS, _EDGE = 8, 0.5


def wrap(angle: Array) -> Array:
    """The same angle, between -pi and pi."""
    return jnp.clip(angle - 2 * math.pi * jnp.round(angle / (2 * math.pi)), -math.pi, math.pi)


def log_window(w: Array, turns: int, edge: float) -> Array:
    """log((sigmoid((w + a) / edge) - sigmoid((w - a) / edge)) / turns), for a = turns * pi."""
    half = turns * math.pi / edge
    near = log_sigmoid(half - jnp.abs(w) / edge)
    far = log_sigmoid(half + jnp.abs(w) / edge) if half < 40 else 0.0
    return near + far + math.log(-math.expm1(-2 * half) / turns)


class Circular(Transform, tag="Circular"):
    """An angle, or any value whose two bounds are the same point, in radians on the whole line.

    Its term in the log density is that of a window, which takes the place of a Jacobian.

    Args:
        name: That of the new site.
        low: Where the circle starts. A site's own bounds take the place of both.
        high: Where it ends, one turn later.

    Raises:
        ReparamError: If the site is no angle, and lacks two bounds.

    Example:
        >>> print(f"{reparam.Circular().inv(1 + 4 * np.pi):.2f}")
        1.00
    """

    low: Array = field(default=-math.pi, kw_only=True)
    high: Array = field(default=math.pi, kw_only=True)
    suffix = "unwrapped"
    sign = 1

    @property
    def domain(self) -> Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def _middle_and_radius(self) -> tuple[Array, Array]:
        return (self.low + self.high) / 2, (self.high - self.low) / (2 * math.pi)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        middle, radius = self._middle_and_radius
        w = (x - middle) / radius
        return w, -self.inverse_and_log_det(w)[1]

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        middle, radius = self._middle_and_radius
        x = wrap(y)
        if not (supports.equals(middle, 0) and supports.equals(radius, 1)):
            x = supports.keep_inside(middle + radius * x, self.low, self.high)
        return x, log_window(y, _TURNS, _EDGE) + jnp.log(radius)

    def draw(self, key: Array, x: Array) -> Array:
        """A coordinate of `x`, on a turn that is chosen with the window's weights."""
        first, second = jax.random.split(key)
        turn = jax.random.randint(first, x.shape, 0, _TURNS) - (_TURNS - 1) / 2
        near = 2 * math.pi * turn + _EDGE * jax.random.logistic(second, x.shape, x.dtype)
        return near + wrap(self(x) - near)

    def specialize(self, site: Site) -> Transform:
        own = supports.ends(site.support) or (-math.inf, math.inf)
        if supports.any_infinite(*own):
            raise ReparamError(
                "Circular needs an angle, or a support with two bounds, but found "
                f"{supports.describe(site.support)}. Use a prior such as VonMises or Uniform."
            )
        return self.replace(low=own[0], high=own[1])
