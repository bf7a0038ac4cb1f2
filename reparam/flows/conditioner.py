"""The small network that computes a curve's parameters."""

from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp

from reparam.devices import full_precision
from reparam.errors import ReparamError, require_counts, suggest
from reparam.keys import require_key
from reparam.pytree import Array, Record, static

_ACTIVATIONS = {"relu": jax.nn.relu, "silu": jax.nn.silu, "tanh": jnp.tanh}


class Conditioner(Record, tag="Conditioner"):
    """A multilayer perceptron whose output starts at zero."""

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]
    activation: str = static()

    def __init__(
        self, key: Array, inputs: int, outputs: int, *, width: int, depth: int, activation: str
    ) -> None:
        require_key(key)
        require_counts(width=width, depth=depth)
        if activation not in _ACTIVATIONS:
            raise ReparamError(
                f"no activation is called {activation!r}. {suggest(activation, _ACTIVATIONS)}"
            )
        weights, biases = [], []
        for i, (fan_in, fan_out) in enumerate(pairwise([inputs] + [width] * depth)):
            drawn = jax.random.uniform(jax.random.fold_in(key, i), (fan_in + 1, fan_out), minval=-1)
            weights.append(drawn[:-1] * (3 / max(fan_in, 1)) ** 0.5)
            biases.append(drawn[-1])
        weights.append(jnp.zeros((width, outputs)))
        biases.append(jnp.zeros(outputs))
        self._set(weights=tuple(weights), biases=tuple(biases), activation=activation)

    @full_precision()
    def __call__(self, x: Array, masks: Sequence[Array] | None = None) -> Array:
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases)):
            x = _ACTIVATIONS[self.activation](x) if i else x
            x = x @ (weight if masks is None else jnp.where(masks[i], weight, 0.0)) + bias
        return x
