"""The masked autoregressive layer."""

from itertools import pairwise

import jax
import jax.numpy as jnp

from reparam.errors import ReparamError, require_counts
from reparam.flows.conditioner import Conditioner
from reparam.flows.curves import AffineCurve, Curve, SplineCurve
from reparam.flows.layer import Layer
from reparam.pytree import Array, static


class MaskedAutoregressive(Layer, tag="MaskedAutoregressive"):
    """Each element's curve depends on the elements before it.

    Args:
        key: A JAX key, for the hidden weights.
        dim: The length of the vectors.
        fast: The direction that takes one pass of the network, where the other takes `dim`. Choose
            "forward" to score data, and "inverse" to draw samples.
        bins: The number of pieces of a spline. By default the curve is affine.
        bound: A spline covers `-bound` to `bound`, and is the identity outside.
        width: The units in each hidden layer.
        depth: The number of hidden layers.
        activation: Its name, such as "silu" or "tanh".

    Raises:
        ReparamError: If a count is not a positive whole number, or the activation or the direction
            is unknown.

    Example:
        >>> layer = jax.tree.map(lambda w: w + 0.1, flows.MaskedAutoregressive(key, 3))
        >>> print(jnp.triu(jax.jacfwd(layer)(jnp.ones(3)), 1).any())  # the Jacobian is triangular
        False
    """

    network: Conditioner
    curve: Curve
    fast: str = static()

    def __init__(
        self,
        key: Array,
        dim: int,
        *,
        fast: str = "forward",
        bins: int | None = None,
        bound: float = 4.0,
        width: int = 32,
        depth: int = 1,
        activation: str = "silu",
    ) -> None:
        if fast not in ("forward", "inverse"):
            raise ReparamError(f"fast is {fast!r}. Pass 'forward' or 'inverse'.")
        if bins is not None:
            require_counts(bins=bins)
        curve = AffineCurve() if bins is None else SplineCurve(bins, float(bound))
        self._start(dim, curve=curve, fast=fast)
        network = Conditioner(
            key, dim, curve.count * dim, width=width, depth=depth, activation=activation
        )
        self._set(network=network)

    def _parameters(self, x: Array) -> Array:
        elements = jnp.arange(self.dim)
        hidden = [jnp.arange(len(b)) * (self.dim - 1) // len(b) for b in self.network.biases[:-1]]
        masks = [a[:, None] <= b for a, b in pairwise([elements, *hidden])]
        masks.append(hidden[-1][:, None] < jnp.tile(elements, self.curve.count))
        return self.network(x, masks).reshape((*x.shape[:-1], self.curve.count, self.dim))

    def _one_pass(self, x: Array) -> tuple[Array, Array]:
        y, log_slopes = self.curve.apply(x, self._parameters(x), inverse=False)
        return y, log_slopes.sum(-1)

    def _solve(self, y: Array) -> tuple[Array, Array]:
        def step(x: Array, i: Array) -> tuple[Array, Array]:
            raw = jax.lax.dynamic_index_in_dim(self._parameters(x), i, -1)
            solved, log_slope = self.curve.apply(y[..., i, None], raw, inverse=True)
            return x.at[..., i].set(solved[..., 0]), log_slope[..., 0]

        start = jnp.zeros(y.shape, jnp.result_type(y, self.network.biases[0]))
        x, log_slopes = jax.lax.scan(step, start, jnp.arange(self.dim))
        return x, log_slopes.sum(0)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._one_pass(x) if self.fast == "forward" else self._solve(x)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._solve(y) if self.fast == "forward" else self._one_pass(y)
