"""Trainable layers with no conditioner."""

import math

import jax.numpy as jnp
import numpy as np

from reparam.devices import full_precision
from reparam.flows.layer import Layer, Pulled, per_vector
from reparam.pytree import Array, namespace
from reparam.triangular import solve_lower


class ElementwiseAffine(Layer, tag="ElementwiseAffine"):
    """y = (x - loc) / scale, with a trainable location and scale for each element.

    Args:
        dim: The length of the vectors.

    Raises:
        ReparamError: If `dim` is not a positive whole number, or is not a site's length.

    Example:
        >>> print(flows.ElementwiseAffine(2)(jnp.array([1.0, 2.0])))  # as yet untrained
        [1. 2.]
    """

    loc: Array
    log_scale: Array
    in_numpy = True

    def __init__(self, dim: int) -> None:
        self._start(dim)
        self._set(loc=jnp.zeros(dim), log_scale=jnp.zeros(dim))

    @classmethod
    def of(cls, loc: Array, log_scale: Array) -> ElementwiseAffine:
        """The layer with these weights."""
        return cls.from_fields(dim=len(loc), name=None, loc=loc, log_scale=log_scale)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        y = (x - self.loc) * namespace(x, self).exp(-self.log_scale)
        return y, per_vector(y, -self.log_scale.sum())

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x = self.loc + y * namespace(y, self).exp(self.log_scale)
        return x, per_vector(x, self.log_scale.sum())

    def pull_back(self, x: np.ndarray, score: np.ndarray) -> Pulled:
        y, log_det = self.forward_and_log_det(x)
        return y, score * np.exp(self.log_scale), log_det


class LowRank(Layer, tag="LowRank"):
    """Stretches along a few orthonormal directions. Unused directions are zero."""

    directions: Array
    log_stretches: Array
    in_numpy = True

    @full_precision()
    def _stretch(self, x: Array, log_factors: Array) -> tuple[Array, Array]:
        xp = namespace(x, self)
        along = (x @ self.directions) * xp.expm1(log_factors)
        # Written with `.T`, this would copy the matrix at every step of the sampler.
        y = x + xp.tensordot(along, self.directions, (-1, 1))
        return y, per_vector(y, log_factors.sum())

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._stretch(x, -self.log_stretches)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._stretch(y, self.log_stretches)

    def pull_back(self, x: np.ndarray, score: np.ndarray) -> Pulled:
        y, log_det = self.forward_and_log_det(x)
        # The map is symmetric, so its transpose is itself.
        return y, self.inverse_and_log_det(score)[0], log_det


class TriangularLinear(Layer, tag="TriangularLinear"):
    """x = L y, with L lower triangular and positive on its diagonal.

    Args:
        dim: The length of the vectors.

    Raises:
        ReparamError: If `dim` is not a positive whole number, or is not a site's length.

    Example:
        >>> print(flows.TriangularLinear(2)(jnp.array([1.0, 2.0])))  # as yet untrained
        [1. 2.]
    """

    log_diagonal: Array
    lower: Array

    def __init__(self, dim: int) -> None:
        self._start(dim)
        self._set(log_diagonal=jnp.zeros(dim), lower=jnp.zeros((dim, dim)))

    def _unit(self) -> Array:
        # The division keeps a step of the same size on every weight from growing with dim.
        return jnp.tril(self.lower, -1) / self.dim**0.5 + jnp.eye(self.dim, dtype=self.lower.dtype)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        y = solve_lower(self._unit(), x * jnp.exp(-self.log_diagonal))
        return y, per_vector(x, -self.log_diagonal.sum())

    @full_precision()
    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x = (y @ self._unit().T) * jnp.exp(self.log_diagonal)
        return x, per_vector(y, self.log_diagonal.sum())


class HeavyTails(Layer, tag="HeavyTails"):
    """x = sinh(weight * asinh(y) + skew). Tails grow as y^weight, so above 1 they are heavier.

    Args:
        dim: The length of the vectors. Each element has its own weight and skew.

    Raises:
        ReparamError: If `dim` is not a positive whole number, or is not a site's length.

    Example:
        >>> print(flows.HeavyTails(2)(jnp.array([1.0, 2.0])).round(2))  # as yet untrained
        [1. 2.]
    """

    log_weight: Array
    skew: Array
    in_numpy = True

    def __init__(self, dim: int) -> None:
        self._start(dim)
        self._set(log_weight=jnp.zeros(dim), skew=jnp.zeros(dim))

    @classmethod
    def of(cls, log_weight: Array, skew: Array) -> HeavyTails:
        """The layer with these weights."""
        return cls.from_fields(dim=len(skew), name=None, log_weight=log_weight, skew=skew)

    def _forward_angle(self, x: Array) -> Array:
        xp = namespace(x, self)
        return (xp.arcsinh(x) - self.skew) * xp.exp(-self.log_weight)

    @staticmethod
    def _run(x: Array, angle: Array, log_slope: Array) -> tuple[Array, Array]:
        xp = namespace(angle)
        # Far out, the density must come to zero, and not to infinity minus infinity.
        most = math.log(jnp.finfo(angle.dtype).max) - 1
        angle = xp.clip(angle, -most, most)
        # Two exponentials give both sinh and cosh, in under half the time of those functions.
        up, down = xp.exp(angle) / 2, xp.exp(-angle) / 2
        series = angle * (1 + angle**2 / 6 * (1 + angle**2 / 20 * (1 + angle**2 / 42)))
        y = xp.where(xp.abs(angle) < 0.04, series, up - down)
        return y, (log_slope + xp.log((up + down) / xp.hypot(1.0, x))).sum(-1)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._run(x, self._forward_angle(x), -self.log_weight)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        xp = namespace(y, self)
        angle = xp.exp(self.log_weight) * xp.arcsinh(y) + self.skew
        return self._run(y, angle, self.log_weight)

    def pull_back(self, x: np.ndarray, score: np.ndarray) -> Pulled:
        y = np.sinh(self._forward_angle(x))
        slope = np.exp(self.log_weight) * np.sqrt((1 + x**2) / (1 + y**2))
        return y, (score + x / (1 + x**2)) * slope - y / (1 + y**2), -np.log(slope).sum(-1)


class SomeTails(Layer, tag="SomeTails"):
    """`tails` for the elements at some distinct `places`, where all would cost too much."""

    places: Array
    tails: HeavyTails
    in_numpy = True

    def _put(self, whole: Array, part: Array) -> Array:
        if namespace(whole, part) is jnp:
            return jnp.asarray(whole).at[..., self.places].set(part, unique_indices=True)
        whole = whole.copy()
        whole[..., self.places] = part
        return whole

    def _take(self, whole: Array) -> Array:
        return namespace(whole, self).take(whole, self.places, -1)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        part, log_det = self.tails.forward_and_log_det(self._take(x))
        return self._put(x, part), log_det

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        part, log_det = self.tails.inverse_and_log_det(self._take(y))
        return self._put(y, part), log_det

    def pull_back(self, x: np.ndarray, score: np.ndarray) -> Pulled:
        part, own, log_det = self.tails.pull_back(self._take(x), self._take(score))
        return self._put(x, part), self._put(score, own), log_det

    @property
    def skew(self) -> np.ndarray:
        """Each element's."""
        return self._put(np.zeros(self.dim), self.tails.skew)

    def like(self, tails: HeavyTails) -> SomeTails:
        """The same size of layer for the elements that `tails` changes most."""
        places = np.argsort(-np.abs(tails.skew) - np.abs(tails.log_weight))[: len(self.places)]
        own = HeavyTails.of(tails.log_weight[places], tails.skew[places])
        return self.replace(places=places.astype(np.uint32), tails=own)
