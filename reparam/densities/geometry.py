"""Measurements of a transform that the teaching figures draw."""

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from reparam.densities.law import Pushforward, site_of
from reparam.densities.preimages import PreimageSum
from reparam.densities.pushforward import pushforward
from reparam.errors import ReparamError
from reparam.families.quantiles import quantile
from reparam.pytree import Array
from reparam.transforms.base import Entry
from reparam.transforms.stack import Stack


class Curve(NamedTuple):
    """A scalar density before and after a map, with the CDF at each point."""

    probability: np.ndarray
    x: np.ndarray
    y: np.ndarray
    density_x: np.ndarray
    density_y: np.ndarray


def trace_density(distribution: Distribution, transform: Any, tail: float = 0.002) -> Curve:
    """The curve between the quantiles `tail` and `1 - tail`."""
    law = pushforward(distribution, transform)
    if (
        distribution.shape()
        or not isinstance(law, Pushforward)
        or isinstance(law.base_dist, PreimageSum)
    ):
        raise ReparamError(
            "this figure needs a scalar distribution and a one-to-one transform. Pass one element."
        )
    core = site_of(distribution)[0]

    @jax.jit
    def measure() -> tuple[Array, ...]:
        ends = quantile(core, jnp.array([tail, 1 - tail]))
        # Even steps in both coordinates keep both curves smooth.
        images = law.transform(ends)
        x = jnp.sort(
            jnp.concatenate(
                [
                    jnp.linspace(ends[0], ends[1], 400),
                    law.transform.inv(jnp.linspace(images[0], images[1], 400)),
                ]
            )
        )
        y = law.transform(x)
        return core.cdf(x), x, y, jnp.exp(core.log_prob(x)), jnp.exp(law.log_prob(y))

    return Curve(*map(np.asarray, measure()))


def on_plane(transform: Any) -> Stack:
    """`transform` as a map of points in the plane."""
    stack = Stack(transform, event_dim=1)
    if stack.event_dim > 1 or stack.forward_shape((2,)) != (2,):
        raise ReparamError(
            f"{stack.label} is no map of the plane. Pass one that takes vectors of 2."
        )
    return stack


class Patch(NamedTuple):
    """A small square, its image, and the Jacobian at its centre."""

    outline: np.ndarray
    image: np.ndarray
    jacobian: np.ndarray
    determinant: float
    area_ratio: float


def _area(outline: np.ndarray) -> float:
    x, y = (outline - outline.mean(0)).astype(float).T
    return abs(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


class Warp:
    """A map of the plane, blended with the identity: `amount` 0 is none of it and 1 is all."""

    def __init__(self, transform: Any) -> None:
        stack = on_plane(transform)

        def blend(points: Array, amount: Array) -> Array:
            return points + amount * (stack(points) - points)

        self._apply, self._jacobian = jax.jit(blend), jax.jit(jax.jacfwd(blend))

    def __call__(self, points: np.ndarray, amount: float = 1.0) -> np.ndarray:
        return np.asarray(self._apply(points, amount))

    def patch(self, centre: Sequence[float], side: float, amount: float = 1.0) -> Patch:
        """Measure the image of a square by the shoelace formula, which uses no derivative."""
        corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]]) * side / 2 + centre
        outline = np.linspace(corners[:-1], corners[1:], 25, endpoint=False, axis=1).reshape(-1, 2)
        image = self(outline, amount)
        jacobian = np.asarray(self._jacobian(np.asarray(centre, float), amount))
        return Patch(
            outline, image, jacobian, float(np.linalg.det(jacobian)), _area(image) / _area(outline)
        )


def ledger_on_grid(transform: Any, limits: tuple[float, float], size: int = 121) -> list[Entry]:
    """Each layer's log-determinant over a square of the plane, with rows along the second axis."""
    axis = np.linspace(*limits, size)
    return on_plane(transform).ledger(np.stack(np.meshgrid(axis, axis), -1))


def time_determinants(sizes: Sequence[int]) -> dict[str, list[float]]:
    """Seconds for log|det| of a triangular matrix, by LU factorization and from its diagonal."""
    methods: dict[str, Callable] = {
        "dense": lambda matrix: np.linalg.slogdet(matrix)[1],
        "triangular": lambda matrix: np.log(np.abs(matrix.diagonal())).sum(),
    }
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    for size in sizes:
        matrix = np.tril(np.random.default_rng(0).normal(size=(size, size))) / size + np.eye(size)
        for name, method in methods.items():
            seconds[name].append(min(timeit.repeat(partial(method, matrix), number=1, repeat=5)))
    return seconds
