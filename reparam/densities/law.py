"""The law of a transformed random variable."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.densities.preimages import PreimageSum
from reparam.densities.routes import FreeLaw, family_behind, has_a_tail, route
from reparam.errors import ReparamError
from reparam.families.quantiles import quantile
from reparam.families.table import has_atoms
from reparam.pytree import Array, Shape
from reparam.transforms import supports
from reparam.transforms.autoregression import Stationary, draw_stationary
from reparam.transforms.base import Site, as_float, sum_last
from reparam.transforms.binding import bind, direction
from reparam.transforms.box_cox import BoxCox
from reparam.transforms.branches import Branches
from reparam.transforms.circular import Circular
from reparam.transforms.scalar import Affine, Power
from reparam.transforms.scanned import Scannable
from reparam.transforms.stack import Stack
from reparam.transforms.wrappers import unwrap


class Pushforward(Scannable):
    """The law of `transform(X)`, for a stack that is already bound to the support of X.

    It is computed from `start`, a law in closed form, and the `rest` of the way from there.
    """

    pytree_data_fields = ("base_dist", "transform", "start", "rest", "_support")
    pytree_aux_fields = ("_absorbed", "starts_at_value")
    base_dist: dist.Distribution
    transform: Stack

    def __init__(self, base: dist.Distribution, transform: Stack) -> None:
        if isinstance(base, Pushforward):
            event_dim = base.transform.event_dim + transform.event_dim - base.event_dim
            base, transform = base.base_dist, Stack(base.transform, transform, event_dim=event_dim)
        self.base_dist, self.transform = base, transform
        self._absorbed = transform.event_dim - base.event_dim
        self.start, layers = route(base, list(transform.layers))
        self.rest = Stack(layers, event_dim=self.start.event_dim + self._absorbed)
        self.starts_at_value = self.start is base
        self._support = transform.codomain
        shape = transform.forward_shape(base.shape())
        cut = len(base.batch_shape) - self._absorbed
        super().__init__(shape[:cut], shape[cut:])

    @property
    def support(self) -> Constraint:
        return self._support

    @property
    def has_rsample(self) -> bool:
        return self.base_dist.has_rsample

    @property
    def is_free_law(self) -> bool:
        """Whether the new coordinate is just the family's own unconstrained one, masked or not."""
        law = family_behind(self.start)
        own = isinstance(law, FreeLaw) and law.core is unwrap(self.base_dist).core
        return own and not self.rest.layers

    @property
    def is_flat(self) -> bool:
        """Whether the base's density is masked out whole."""
        return unwrap(self.base_dist).mask is False

    @property
    def is_truncated(self) -> bool:
        """Whether the transform takes only the stationary part of the base's support."""
        first = supports.elementwise(self.transform.domain)
        return isinstance(first, Stationary) and supports.is_real(self.base_dist.support)

    def sample_with_intermediates(self, key: Array, sample_shape: Shape = ()) -> tuple[Array, list]:
        """A draw, and the base's own if there was one, which no rounding in the map has touched."""
        draw = partial(self.start.sample, sample_shape=sample_shape)
        start = y = draw_stationary(draw, key) if self.is_truncated else draw(key)
        for i, layer in enumerate(self.rest.layers):
            turns = isinstance(layer, Circular)
            y = layer.draw(jax.random.fold_in(key, i), y) if turns else layer(y)
        ends = supports.ends(self.support)
        y = y if ends is None else supports.keep_inside(y, *ends)
        return y, [start] if self.starts_at_value else []

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self.sample_with_intermediates(key, sample_shape)[0]

    def _off_the_ends(self, value: Array) -> Array:
        """A value on a closed end has a density, which is taken from just inside it."""
        ends = supports.ends(self.support)
        if ends is None or supports.elementwise(self.support) is constraints.positive:
            return value
        on_end = (value == ends[0]) | (value == ends[1])
        return jnp.where(on_end, supports.keep_inside(value, *ends), value)

    def pull_back(self, value: Array) -> tuple[Array, Array]:
        """The point of `start` that leads to `value`, and log|det| of the way back."""
        value = as_float(value)
        return self.rest.inverse_and_log_det(
            value if supports.is_real(self.support) else self._off_the_ends(value)
        )

    def _inside(self, value: Array) -> Array:
        return self.support(value) | jnp.isnan(sum_last(value, self.event_dim))

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        """`intermediates` may be the result of `pull_back(value)`."""
        value = safe = as_float(value)
        bounded = not supports.is_real(self.support)
        if not intermediates or len(intermediates) < 2:
            if bounded:
                # Outside the image the inverse may give NaN, which would reach the gradient.
                keep = self._inside(value)[(..., *(None,) * self.event_dim)]
                safe = jnp.where(keep, value, self.support.feasible_like(keep * value))
            intermediates = self.pull_back(safe)
        start, log_det = intermediates
        result = self.start.log_prob(start)
        result = sum_last(result, self._absorbed) + log_det
        is_half_line = has_a_tail(self.start.support) and not supports.is_real(self.start.support)
        if self.starts_at_value and is_half_line and any(m.trusted for m in self.rest.layers):
            # Built-in maps stop at the largest float, where the Jacobian alone would keep rising.
            held = jnp.abs(start) > jnp.finfo(start.dtype).max / 8
            result = jnp.where(held.any(tuple(range(-self.rest.event_dim, 0))), -jnp.inf, result)
        result = result + jnp.zeros(self.batch_shape, result.dtype)
        # Outside the image the inverse may also run, and land on a phantom mode.
        return jnp.where(self._inside(value), result, -jnp.inf) if bounded else result

    def _monotone(self) -> tuple[dist.Distribution, Array]:
        if self.event_dim or any(isinstance(layer, Circular) for layer in self.transform.layers):
            raise ReparamError(
                f"{self.transform.label} gives vectors or angles, which have no cdf or icdf. Use a "
                "scalar distribution and monotone transforms."
            )
        signs = (direction(layer, self.shape()) for layer in self.transform.layers)
        return unwrap(self.base_dist).core, math.prod(signs) > 0

    def cdf(self, value: Array) -> Array:
        core, rising = self._monotone()
        low, high = supports.ends(self.support) or (-math.inf, math.inf)
        value = as_float(value) + jnp.zeros(self.batch_shape)
        below, above = value <= low, value >= high
        safe = jnp.where(below | above, self.support.feasible_like(value), value)
        q = core.cdf(self.transform.inv(safe))
        return jnp.where(below, 0.0, jnp.where(above, 1.0, jnp.where(rising, q, 1 - q)))

    def icdf(self, q: Array) -> Array:
        core, rising = self._monotone()
        q = as_float(q) + jnp.zeros(self.batch_shape)
        return self.transform(quantile(core, jnp.where(rising, q, 1 - q)))


def site_of(distribution: dist.Distribution, enumerated: int = 0) -> tuple[dist.Distribution, Site]:
    """`distribution` with its true support, and what a transform may know about it."""
    core, grouped, mask = unwrap(distribution)
    if has_atoms(core) and not core.support.is_discrete:
        raise ReparamError(
            f"{type(core).__name__} puts mass on single points, where a Jacobian does not apply. "
            "Model the discrete and the continuous part as separate sites."
        )
    if type(core) is dist.TransformedDistribution and not core.support.is_discrete:
        # NumPyro reports the last transform's codomain, even if the base covers only a part of it.
        inner = Stack(core.transforms)
        if inner.trusted and inner.event_dim == 0 and supports.ends(core.base_dist.support):
            batch = distribution.shape()[: len(distribution.shape()) - core.event_dim]
            exact = law_of(core.base_dist.expand(batch), inner)
            distribution = (exact if mask is None else exact.mask(mask)).to_event(grouped)
    return distribution, Site(distribution.support, distribution.shape(), distribution, enumerated)


def law_of(distribution: dist.Distribution, transform: Any) -> dist.Distribution:
    """`pushforward`, without the check at the distribution's mass."""
    layers = Stack(transform).layers
    if not layers:
        return distribution
    for i, layer in enumerate(layers):
        if isinstance(layer, Branches):
            folded = PreimageSum(site_of(law_of(distribution, layers[:i]))[0], layer)
            return law_of(folded, layers[i + 1 :])
    shape = distribution.shape()
    for layer in layers:
        # As in any NumPyro distribution, parameters with more axes make a batch.
        if isinstance(layer, Affine | Power | BoxCox) and supports.ends(distribution.support):
            shape = layer.forward_shape(shape)
    distribution, site = site_of(distribution.expand(shape[: len(shape) - distribution.event_dim]))
    return Pushforward(distribution, bind(Stack(layers), site))
