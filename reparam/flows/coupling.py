"""Coupling layers: one half of a vector steers a curve on the other half."""

import jax.numpy as jnp

from reparam.errors import require_counts
from reparam.flows.conditioner import Conditioner
from reparam.flows.curves import AffineCurve, Curve, SplineCurve
from reparam.flows.layer import Layer
from reparam.pytree import Array


class _Coupling(Layer):
    network: Conditioner
    curve: Curve

    def _build(
        self, key: Array, dim: int, curve: Curve, width: int, depth: int, activation: str
    ) -> None:
        self._start(dim, curve=curve)
        outputs = curve.count * (dim - dim // 2)
        self._set(
            network=Conditioner(
                key, dim // 2, outputs, width=width, depth=depth, activation=activation
            )
        )

    def _run(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        fixed, moving = jnp.split(x, [self.dim // 2], -1)
        raw = self.network(fixed).reshape((*x.shape[:-1], self.curve.count, moving.shape[-1]))
        moved, log_slopes = self.curve.apply(moving, raw, inverse=inverse)
        return jnp.concatenate([fixed, moved], -1), log_slopes.sum(-1)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._run(x, inverse=False)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._run(y, inverse=True)


class AffineCoupling(_Coupling, tag="AffineCoupling"):
    """Shifts and scales the second half of a vector, given the first.

    Args:
        key: A JAX key, for the hidden weights.
        dim: The length of the vectors.
        width: The units in each hidden layer.
        depth: The number of hidden layers.
        activation: Its name, such as "silu" or "tanh".

    Raises:
        ReparamError: If a count is not a positive whole number, or the activation is unknown.

    Example:
        >>> print(flows.AffineCoupling(key, 2)(jnp.array([1.0, 2.0])))  # the identity at first
        [1. 2.]
    """

    def __init__(
        self, key: Array, dim: int, *, width: int = 32, depth: int = 1, activation: str = "silu"
    ) -> None:
        self._build(key, dim, AffineCurve(), width, depth, activation)


class SplineCoupling(_Coupling, tag="SplineCoupling"):
    """Applies a rational-quadratic spline to the second half of a vector, given the first.

    Args:
        key: A JAX key, for the hidden weights.
        dim: The length of the vectors.
        bins: The spline's number of pieces.
        bound: The spline covers `-bound` to `bound`, and is the identity outside.
        width: The units in each hidden layer.
        depth: The number of hidden layers.
        activation: Its name, such as "silu" or "tanh".

    Raises:
        ReparamError: If a count is not a positive whole number, or the activation is unknown.

    Example:
        >>> print(flows.SplineCoupling(key, 2)(jnp.array([1.0, 2.0])).round(2))  # as yet untrained
        [1. 2.]
    """

    def __init__(
        self,
        key: Array,
        dim: int,
        *,
        bins: int = 8,
        bound: float = 4.0,
        width: int = 32,
        depth: int = 1,
        activation: str = "silu",
    ) -> None:
        require_counts(bins=bins)
        self._build(key, dim, SplineCurve(bins, float(bound)), width, depth, activation)
