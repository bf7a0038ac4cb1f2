"""Aitchison's log-ratio coordinates of a simplex."""

import math
from abc import abstractmethod

import jax.numpy as jnp
from jax.nn import log_softmax, softmax
from numpyro.distributions import constraints
from numpyro.distributions.transforms import ZeroSumTransform

from reparam.pytree import Array, Shape
from reparam.transforms.base import Transform


class LogRatio(Transform):
    """A linear map of the logarithms of the parts, which ignores their total."""

    domain = constraints.simplex
    codomain = constraints.real_vector

    @abstractmethod
    def ratios(self, log_parts: Array) -> Array:
        """The coordinates. The parts need not sum to 1."""

    @abstractmethod
    def logits(self, y: Array) -> Array:
        """The logarithms of the parts, up to a constant."""

    def log_parts(self, y: Array) -> Array:
        """The logarithms of the parts."""
        return log_softmax(self.logits(y))

    def log_volume(self, log_parts: Array) -> float:
        """log|det| of the map from these coordinates to the additive ones."""
        return 0.0

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        log_x = jnp.log(x)
        return self.ratios(log_x), -log_x.sum(-1) - self.log_volume(log_x)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        log_x = self.log_parts(y)
        x = jnp.maximum(softmax(self.logits(y)), jnp.finfo(y.dtype).tiny)
        return x, log_x.sum(-1) + self.log_volume(log_x)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] + 1)


class AdditiveLogRatio(LogRatio, tag="AdditiveLogRatio"):
    """y[i] = log(x[i] / x[-1]), for all parts but the last.

    Args:
        name: That of the new site.

    Raises:
        ReparamError: If it is applied to a site that is no simplex.

    Example:
        >>> print(reparam.AdditiveLogRatio().inv(jnp.log(jnp.array([2.0, 1.0]))).round(2))
        [0.5  0.25 0.25]
    """

    suffix = "alr"

    def ratios(self, log_parts: Array) -> Array:
        return log_parts[..., :-1] - log_parts[..., -1:]

    def logits(self, y: Array) -> Array:
        return jnp.concatenate([y, jnp.zeros((*y.shape[:-1], 1), y.dtype)], -1)


class IsometricLogRatio(LogRatio, tag="IsometricLogRatio"):
    """The centred logarithms, in the orthonormal basis of NumPyro's `ZeroSumTransform`.

    Args:
        name: That of the new site.

    Raises:
        ReparamError: If it is applied to a site that is no simplex.

    Example:
        >>> print(reparam.IsometricLogRatio().inv(jnp.zeros(3)))
        [0.25 0.25 0.25 0.25]
    """

    suffix = "ilr"

    def ratios(self, log_parts: Array) -> Array:
        return ZeroSumTransform().inv(log_parts - log_parts.mean(-1, keepdims=True))

    def logits(self, y: Array) -> Array:
        return ZeroSumTransform()(y)

    def log_volume(self, log_parts: Array) -> float:
        return math.log(log_parts.shape[-1]) / 2
