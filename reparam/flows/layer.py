"""What all flow layers share."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from reparam.concrete import quick_jit
from reparam.errors import ReparamError, require_counts
from reparam.pytree import Array, Shape, namespace, static
from reparam.transforms.base import Transform, VectorTransform

Pulled = tuple[Array, Array, Array]
# Always the same count, so that a layer compiles once.
_ROWS = 256


def pull_back(flow: Transform, draws: Array, scores: Array) -> Pulled:
    """The draws and the target's scores in the noise coordinates, and the forward log|det|."""
    noise = flow(draws)
    (_, log_det), backward = jax.vjp(flow.inverse_and_log_det, noise)
    return noise, backward((scores, jnp.ones_like(log_det)))[0], -log_det


_compiled_pull_back = quick_jit(pull_back)
_compiled_inverse = quick_jit(lambda layer, y: layer.inverse_and_log_det(y))


class Layer(VectorTransform):
    """A transform of vectors of `dim` elements. Forward takes data to noise."""

    dim: int = static()
    # Whether its maps keep NumPy arrays in NumPy.
    in_numpy: ClassVar[bool] = False

    def _start(self, dim: int, **fields: object) -> None:
        require_counts(dim=dim)
        self._set(dim=int(dim), name=None, **fields)

    def forward_shape(self, shape: Shape) -> Shape:
        if shape[-1:] != (self.dim,):
            raise ReparamError(
                f"{self.label} takes vectors of {self.dim} elements, but the value has shape "
                f"{shape}. Build it with dim equal to the last axis."
            )
        return shape

    inverse_shape = forward_shape

    def _in_rows(self, compiled: Callable, *arrays: np.ndarray) -> Any:
        parts = [
            compiled(self, *(np.resize(a[i : i + _ROWS], (_ROWS, self.dim)) for a in arrays))
            for i in range(0, len(arrays[0]), _ROWS)
        ]
        return tuple(np.concatenate(p, dtype=float)[: len(arrays[0])] for p in zip(*parts))

    def pull_back(self, x: np.ndarray, score: np.ndarray) -> Pulled:
        """`pull_back` through this layer, for rows on the host. Simple layers compile nothing."""
        return self._in_rows(_compiled_pull_back, x, score)

    def invert(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`inverse_and_log_det`, likewise."""
        return self.inverse_and_log_det(y) if self.in_numpy else self._in_rows(_compiled_inverse, y)


def per_vector(x: Array, log_det: Array = 0.0) -> Array:
    """The same log-determinant for every vector in `x`."""
    return namespace(x).zeros(x.shape[:-1], x.dtype) + log_det
