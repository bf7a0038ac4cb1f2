"""Ready stacks. Their layers run in a `scan`, so depth adds nothing to compile time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from reparam.errors import require_counts
from reparam.flows.autoregressive import MaskedAutoregressive
from reparam.flows.coupling import AffineCoupling, SplineCoupling
from reparam.flows.direct import ElementwiseAffine
from reparam.flows.layer import Layer, per_vector
from reparam.keys import require_key
from reparam.pytree import Array, static
from reparam.transforms.base import Entry, as_float
from reparam.transforms.stack import Stack


class Repeat(Layer, tag="Repeat"):
    """Many layers of one kind, with their weights stacked on a first axis.

    Between layers the vector is rolled by `shift`, or reversed if that is None. It ends in its
    first order, so that identity layers make an identity.
    """

    stacked: Layer
    shift: int | None = static()

    @property
    def depth(self) -> int:
        """The number of layers."""
        return len(jax.tree.leaves(self.stacked)[0])

    @property
    def label(self) -> str:
        return f"{self.depth} x {self.stacked.label}"

    def _reorder(self, x: Array, times: int) -> Array:
        if self.shift is None:
            return jnp.flip(x, -1) if times % 2 else x
        return jnp.roll(x, self.shift * times, -1)

    def _promote(self, x: Array) -> Array:
        return x.astype(jnp.result_type(x, *jax.tree.leaves(self.stacked)))

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        def step(state: tuple[Array, Array], layer: Layer) -> tuple[tuple[Array, Array], None]:
            y, log_det = layer.forward_and_log_det(state[0])
            return (self._reorder(y, 1), state[1] + log_det), None

        x = self._promote(x)
        (y, log_det), _ = jax.lax.scan(step, (x, per_vector(x)), self.stacked)
        return self._reorder(y, -self.depth), log_det

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        def step(state: tuple[Array, Array], layer: Layer) -> tuple[tuple[Array, Array], None]:
            x, log_det = layer.inverse_and_log_det(self._reorder(state[0], -1))
            return (x, state[1] + log_det), None

        y = self._reorder(self._promote(y), self.depth)
        return jax.lax.scan(step, (y, per_vector(y)), self.stacked, reverse=True)[0]

    def ledger(self, x: Array) -> list[Entry]:
        entries, x = [], as_float(x)
        for i in range(self.depth):
            layer = jax.tree.map(lambda weights, i=i: weights[i], self.stacked)
            y, log_det = layer.forward_and_log_det(self._reorder(x, i))
            x = self._reorder(y, -i)
            entries.append(Entry(f"{layer.label} {i + 1}", x, log_det))
        return entries


def _flow(
    key: Array, dim: int, layers: int, make: Callable, shift: int | None, options: dict[str, Any]
) -> Stack:
    require_key(key)
    require_counts(dim=dim, layers=layers)
    name = options.pop("name", None)
    stacked = jax.vmap(lambda key: make(key, dim, **options))(jax.random.split(key, layers))
    return Stack(ElementwiseAffine(dim), Repeat(dim, stacked, shift), name=name)


def _coupling_shift(dim: int) -> int:
    """Swaps the halves, and slides the cut so that every pair of elements is parted in time."""
    return dim - dim // 2 + (dim // 8 or int(dim in (4, 6)))


def coupling_flow(key: Array, dim: int, *, layers: int = 6, **options: Any) -> Stack:
    """An `ElementwiseAffine`, and coupling layers that take the elements in turn.

    Args:
        key: A JAX key.
        dim: The length of the vectors.
        layers: The number of coupling layers.
        options: Those of `AffineCoupling`.

    Returns:
        A `Stack` that starts at the identity, up to the order of the elements.

    Raises:
        ReparamError: If a count is not a positive whole number.

    Example:
        >>> print(flows.coupling_flow(key, 4, layers=2).forward_and_log_det(jnp.ones(4))[1] == 0)
        True
    """
    return _flow(key, dim, layers, AffineCoupling, _coupling_shift(dim), options)


def spline_flow(key: Array, dim: int, *, layers: int = 6, **options: Any) -> Stack:
    """An `ElementwiseAffine`, and spline couplings that take the elements in turn.

    Args:
        key: A JAX key.
        dim: The length of the vectors.
        layers: The number of coupling layers.
        options: Those of `SplineCoupling`.

    Returns:
        A `Stack` that starts at the identity, up to the order of the elements.

    Raises:
        ReparamError: If a count is not a positive whole number.

    Example:
        >>> flows.spline_flow(key, 3, layers=2, bins=4)(jnp.ones((5, 3))).shape
        (5, 3)
    """
    return _flow(key, dim, layers, SplineCoupling, _coupling_shift(dim), options)


def autoregressive_flow(key: Array, dim: int, *, layers: int = 4, **options: Any) -> Stack:
    """An `ElementwiseAffine`, and masked autoregressive layers.

    Args:
        key: A JAX key.
        dim: The length of the vectors.
        layers: The number of autoregressive layers.
        options: Those of `MaskedAutoregressive`.

    Returns:
        A `Stack` that starts at the identity, up to the order of the elements.

    Raises:
        ReparamError: If a count is not a positive whole number.

    Example:
        >>> flows.autoregressive_flow(key, 3, layers=2, fast="inverse").inv(jnp.ones((5, 3))).shape
        (5, 3)
    """
    return _flow(key, dim, layers, MaskedAutoregressive, None, options)
