"""Many-to-one maps. They give densities, and never coordinates."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import jax.numpy as jnp
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, static
from reparam.transforms import supports
from reparam.transforms.base import Site, Transform


class Branches(Transform):
    """An elementwise map that is one-to-one on each of several intervals.

    `pushforward` sums the density over the preimages.

    Args:
        forward: The map.
        branches: Pairs of an interval, as a constraint, and the inverse on it.

    Raises:
        ReparamError: If the intervals overlap or leave a gap, or it is given to `apply`.

    Example:
        >>> left = constraints.less_than(0.0), lambda y: -y / 2
        >>> right = constraints.positive, lambda y: y
        >>> fold = reparam.Branches(lambda x: jnp.maximum(-2 * x, x), [left, right])
        >>> print(f"{jnp.exp(reparam.pushforward(dist.Uniform(-1, 1), fold).log_prob(0.5)):.2f}")
        0.75
    """

    forward: Callable = static()
    inverses: tuple[Callable, ...] = static()
    intervals: tuple[tuple[float, float], ...] = static()

    def __init__(self, forward: Callable, branches: Sequence[tuple[Constraint, Callable]]) -> None:
        pieces = []
        for interval, inverse in branches:
            ends = supports.ends(interval) if isinstance(interval, Constraint) else None
            if ends is None or not callable(inverse):
                raise ReparamError("Give each branch as a pair: (interval constraint, inverse).")
            pieces.append(((float(ends[0]), float(ends[1])), inverse))
        pieces.sort(key=lambda piece: piece[0])
        intervals = tuple(ends for ends, _ in pieces)
        if not pieces or any(a[1] != b[0] for a, b in pairwise(intervals)):
            raise ReparamError(
                f"the branches {intervals} overlap or leave a gap. Start each where another ends."
            )
        inverses = tuple(inverse for _, inverse in pieces)
        self._set(forward=forward, inverses=inverses, intervals=intervals, name=None)

    def _refusal(self) -> ReparamError:
        return ReparamError(
            f"{self.label} is not one-to-one, so it is no change of coordinates. Use it in "
            "reparam.pushforward, which sums over preimages, or use Power on a positive site."
        )

    def __call__(self, x: Array) -> Array:
        return self.forward(x)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        raise self._refusal()

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self.forward_and_log_det(y)

    def specialize(self, site: Site) -> Transform:
        raise self._refusal()


def _negative_root(y: Array) -> Array:
    return -jnp.sqrt(y)


def _halves(left: Callable, right: Callable) -> list[tuple[Constraint, Callable]]:
    return [(constraints.interval(-math.inf, 0.0), left), (constraints.positive, right)]


class Square(Branches):
    """y = x ** 2 on the real line, for `pushforward`.

    Raises:
        ReparamError: If it is given to `apply`, since y does not tell the sign of x.

    Example:
        >>> law = reparam.pushforward(dist.Normal(), reparam.Square())
        >>> print(f"{law.log_prob(1.5):.3f} {dist.Chi2(1).log_prob(1.5):.3f}")
        -1.872 -1.872
    """

    def __init__(self) -> None:
        super().__init__(jnp.square, _halves(_negative_root, jnp.sqrt))


class Abs(Branches):
    """y = abs(x), for `pushforward`.

    Raises:
        ReparamError: If it is given to `apply`, since y does not tell the sign of x.

    Example:
        >>> law = reparam.pushforward(dist.Normal(), reparam.Abs())
        >>> print(f"{law.log_prob(1.0):.3f} {dist.HalfNormal().log_prob(1.0):.3f}")
        -0.726 -0.726
    """

    def __init__(self) -> None:
        super().__init__(jnp.abs, _halves(jnp.negative, jnp.positive))
