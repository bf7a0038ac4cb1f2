"""Layers that preserve volume, and so cost nothing in a ledger."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from reparam.devices import full_precision
from reparam.errors import ReparamError, require_counts
from reparam.flows.layer import Layer, per_vector
from reparam.keys import require_key
from reparam.pytree import Array, static


class Permutation(Layer, tag="Permutation"):
    """y = x[order].

    Args:
        order: Each index from 0 up, once.

    Raises:
        ReparamError: If `order` is no permutation.

    Example:
        >>> print(flows.Permutation([2, 0, 1])(jnp.array([10.0, 20.0, 30.0])))
        [30. 10. 20.]
    """

    order: tuple[int, ...] = static()

    def __init__(self, order: Sequence[int]) -> None:
        indices = tuple(np.asarray(order).tolist())
        if sorted(indices) != list(range(len(indices))):
            raise ReparamError(f"{order} is no permutation. List each index from 0 up, once.")
        self._start(len(indices), order=indices)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return x[..., np.array(self.order)], per_vector(x)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return y[..., np.argsort(self.order)], per_vector(y)


class Householder(Layer, tag="Householder"):
    """A rotation, as pairs of reflections. The two of a pair start equal, and so cancel.

    Args:
        key: A JAX key, for the planes of reflection.
        dim: The length of the vectors.
        pairs: The number of pairs.

    Raises:
        ReparamError: If a count is not a positive whole number.

    Example:
        >>> print(f"{jnp.linalg.norm(flows.Householder(key, 2)(jnp.array([3.0, 4.0]))):.2f}")
        5.00
    """

    normals: Array

    def __init__(self, key: Array, dim: int, *, pairs: int = 1) -> None:
        require_key(key)
        require_counts(dim=dim, pairs=pairs)
        self._start(dim, normals=jnp.repeat(jax.random.normal(key, (pairs, dim)), 2, axis=0))

    @full_precision()
    def _reflect(self, x: Array, *, reverse: bool) -> tuple[Array, Array]:
        def step(x: Array, normal: Array) -> tuple[Array, None]:
            return x - 2 * (x @ normal / (normal @ normal))[..., None] * normal, None

        x = x.astype(jnp.result_type(x, self.normals))
        return jax.lax.scan(step, x, self.normals, reverse=reverse)[0], per_vector(x)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._reflect(x, reverse=False)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._reflect(y, reverse=True)


class RadialRotation(Layer, tag="RadialRotation"):
    """Turns each pair of neighbouring elements by `angle + twist * log(1 + radius^2)`.

    Args:
        dim: The length of the vectors. An odd one's last element stays as it is.
        angle: The first value of the turn at the origin, in radians.
        twist: The first value of its growth with the radius.

    Raises:
        ReparamError: If `dim` is not a positive whole number, or is not a site's length.

    Example:
        >>> print(flows.RadialRotation(twist=1.5).forward_and_log_det(jnp.ones(2))[1])
        0.0
    """

    angle: Array
    twist: Array

    def __init__(self, dim: int = 2, *, angle: float = 0.0, twist: float = 0.0) -> None:
        self._start(dim)
        self._set(angle=jnp.zeros(dim // 2) + angle, twist=jnp.zeros(dim // 2) + twist)

    def _turn(self, x: Array, sign: int) -> tuple[Array, Array]:
        paired = self.dim // 2 * 2
        a, b = x[..., 0:paired:2], x[..., 1:paired:2]
        angle = sign * (self.angle + self.twist * jnp.log1p(a**2 + b**2))
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1)
        turned = turned.reshape((*x.shape[:-1], paired))
        return jnp.concatenate([turned, x[..., paired:]], -1), per_vector(x)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._turn(x, 1)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._turn(y, -1)
