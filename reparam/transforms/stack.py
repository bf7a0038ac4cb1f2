"""Transforms applied one after another."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.pytree import Array, Shape, static
from reparam.transforms import registry, supports
from reparam.transforms.base import Entry, Transform, as_float, sum_last


class Stack(Transform, tag="Stack"):
    """Layers applied from left to right. In a spec, a list means the same.

    Args:
        layers: Registered names, transforms, or lists of them.
        event_dim: The least number of the input's axes that log-determinants are summed over.
        name: That of the new site.

    Raises:
        ReparamError: If a name is not registered, or a layer is no transform.

    Example:
        >>> stack = reparam.Stack("precision_to_scale", "log")
        >>> print(f"{stack(np.exp(4)):.2f}", stack.suffix)
        -2.00 scale_log
    """

    layers: tuple[Transform, ...]
    event_dim: int = static(default=0)

    def __init__(self, *layers: Any, event_dim: int = 0, name: str | None = None) -> None:
        flat: list[Transform] = []
        given = None
        for layer in registry.resolve(list(layers)):
            flat.extend(layer.layers if isinstance(layer, Stack) else [layer])
            given = layer.name or given
        change = 0
        for layer in flat:
            event_dim = max(event_dim, layer.domain.event_dim - change)
            change += layer.codomain.event_dim - layer.domain.event_dim
        self._set(layers=tuple(flat), event_dim=event_dim, name=name or given)

    def _extra_axes(self) -> Iterator[tuple[Transform, int]]:
        """Each layer, and the event axes that it does not sum over by itself."""
        event_dim = self.event_dim
        for layer in self.layers:
            extra = event_dim - layer.domain.event_dim
            yield layer, extra
            event_dim = layer.codomain.event_dim + extra

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        total = self._zero(x, self.event_dim)
        for layer, extra in self._extra_axes():
            x, log_det = layer.forward_and_log_det(x)
            total = total + sum_last(log_det, extra)
        return x, total

    def inverse_and_log_dets(self, y: Array) -> tuple[Array, list[Array]]:
        """The value, and each layer's log|det dx/dy| in the order of `layers`."""
        log_dets = []
        for layer, extra in reversed(list(self._extra_axes())):
            y, log_det = layer.inverse_and_log_det(y)
            log_dets.append(sum_last(log_det, extra))
        return y, log_dets[::-1]

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x, log_dets = self.inverse_and_log_dets(y)
        return x, sum(log_dets, self._zero(x, self.event_dim))

    @staticmethod
    def _zero(x: Array, event_dim: int) -> Array:
        return jnp.zeros(jnp.shape(x)[: jnp.ndim(x) - event_dim], jnp.result_type(x, float))

    def ledger(self, x: Array) -> list[Entry]:
        entries, x = [], as_float(x)
        for layer, extra in self._extra_axes():
            entries += [e._replace(log_det=sum_last(e.log_det, extra)) for e in layer.ledger(x)]
            x = entries[-1].value
        return entries

    @property
    def domain(self) -> Constraint:
        first = self.layers[0].domain if self.layers else constraints.real
        return supports.with_event_dim(first, self.event_dim)

    @property
    def codomain(self) -> Constraint:
        if not self.layers:
            return self.domain
        last, extra = list(self._extra_axes())[-1]
        return supports.with_event_dim(last.codomain, last.codomain.event_dim + extra)

    @property
    def sign(self) -> Array:
        return math.prod(layer.sign for layer in self.layers)

    @property
    def suffix(self) -> str:
        return "_".join(dict.fromkeys(layer.suffix for layer in self.layers))

    @property
    def label(self) -> str:
        return " > ".join(layer.label for layer in self.layers)

    @property
    def trusted(self) -> bool:
        return all(layer.trusted for layer in self.layers)

    def forward_shape(self, shape: Shape) -> Shape:
        for layer in self.layers:
            shape = layer.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        for layer in reversed(self.layers):
            shape = layer.inverse_shape(shape)
        return shape
