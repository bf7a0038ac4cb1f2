"""The most accurate way from a distribution to its image under a stack."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import constraints, transforms

from reparam.families.non_centered import Standardize, standardized_law
from reparam.families.normal_score import Score
from reparam.families.table import family_of
from reparam.pytree import Array, Shape
from reparam.transforms import supports
from reparam.transforms.autoregression import PartialAutocorrelation
from reparam.transforms.base import Transform
from reparam.transforms.log_ratio import LogRatio
from reparam.transforms.scalar import Affine
from reparam.transforms.unconstrain import Unconstrain, free_map
from reparam.transforms.wrappers import unwrap


class Route(NamedTuple):
    """A law with the batch shape of the original, and the layers that remain after it."""

    law: dist.Distribution
    layers: list[Transform]


class FreeLaw(dist.Distribution):
    """The law of a family's unconstrained coordinate, by its formulas in the table."""

    pytree_data_fields = ("core",)

    def __init__(self, core: dist.Distribution) -> None:
        self.core = core
        event_shape = free_map(core.support).forward_shape(core.shape())[len(core.batch_shape) :]
        super().__init__(core.batch_shape, event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return supports.with_event_dim(constraints.real, self.event_dim)

    @property
    def formulas(self) -> Any:
        return family_of(type(self.core)).formulas

    def log_prob(self, value: Array) -> Array:
        return self.formulas.log_prob(self.core, value)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        if self.formulas.sample is None:
            return free_map(self.core.support)(self.core.sample(key, sample_shape))
        return self.formulas.sample(self.core, key, sample_shape + self.batch_shape)


class LogRatioLaw(dist.Distribution):
    """The law of a simplex's log-ratio coordinates, by its family's formulas in the table."""

    pytree_data_fields = ("core", "layer")
    support = constraints.real_vector

    def __init__(self, core: dist.Distribution, layer: LogRatio) -> None:
        self.core, self.layer = core, layer
        super().__init__(
            core.batch_shape, layer.forward_shape(core.event_shape), validate_args=False
        )

    @property
    def formulas(self) -> Any:
        return family_of(type(self.core)).log_parts

    def log_prob(self, value: Array) -> Array:
        log_parts = self.layer.log_parts(value)
        return self.formulas.log_prob(self.core, log_parts) + self.layer.log_volume(log_parts)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self.layer.ratios(
            self.formulas.sample(self.core, key, sample_shape + self.batch_shape)
        )


class PartlyFlat(dist.Distribution):
    """`law` where `mask` holds. Elsewhere the value before `first` has a flat density."""

    pytree_data_fields = ("law", "first", "where")

    def __init__(self, law: dist.Distribution, first: Transform, where: Array) -> None:
        self.law, self.first, self.where = law, first, where
        super().__init__(law.batch_shape, law.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self.law.support

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self.law.sample(key, sample_shape)

    def log_prob(self, value: Array) -> Array:
        where = jnp.reshape(self.where, jnp.shape(self.where) + (1,) * self.event_dim)
        safe = jnp.where(where, value, self.support.feasible_like(value))
        flat = self.first.inverse_and_log_det(value)[1]
        return jnp.where(self.where, self.law.log_prob(safe), flat)


def family_behind(law: dist.Distribution) -> dist.Distribution:
    """A route's law, without its plates and masks."""
    core = unwrap(law).core
    return unwrap(core.law).core if isinstance(core, PartlyFlat) else core


def _swap_core(
    base: dist.Distribution, law: dist.Distribution, first: Transform
) -> dist.Distribution:
    """`base` with its family replaced by `law`, the law of that family after `first`."""
    core, grouped, mask = unwrap(base)
    law = law.expand(base.shape()[: len(base.shape()) - core.event_dim])
    return (law if mask is None else PartlyFlat(law, first, mask)).to_event(grouped)


def has_a_tail(support: constraints.Constraint) -> bool:
    """Whether `support` is a line or a half-line."""
    ends = supports.ends(support)
    return ends is not None and any(supports.equals(abs(end), math.inf) for end in ends)


def _undoes(layer: Transform, earlier: transforms.Transform) -> bool:
    if type(earlier) is transforms.OrderedTransform:
        return isinstance(layer, Unconstrain)
    return isinstance(layer, PartialAutocorrelation) and type(earlier.inv) is type(layer)


def _law_after(core: dist.Distribution, layer: Transform) -> dist.Distribution | None:
    """The law of `layer(X)`, where it can be had without forming X."""
    if isinstance(layer, Standardize | Score):
        return layer.law
    if isinstance(layer, Affine):
        return standardized_law(core, -layer.loc / layer.scale, 1 / layer.scale)
    if isinstance(layer, LogRatio) and family_of(type(core)).log_parts:
        return LogRatioLaw(core, layer)
    if type(core) is dist.TransformedDistribution and len(core.transforms) == 1:
        (earlier,) = core.transforms
        whole = supports.same(core.base_dist.support, earlier.domain)
        return core.base_dist if whole and _undoes(layer, earlier) else None
    return None


def route(base: dist.Distribution, layers: list[Transform]) -> Route:
    """Start from a law that is known in closed form as far along `layers` as possible."""
    if layers and (after := _law_after(unwrap(base).core, layers[0])) is not None:
        return route(_swap_core(base, after, layers[0]), layers[1:])
    if len(layers) > 1 and _undoes(layers[1], layers[0]):
        return route(base, layers[2:])
    best = Route(base, layers)
    core = unwrap(base).core
    if family_of(type(core)).formulas:
        law = _swap_core(base, FreeLaw(core), free_map(core.support))
    elif supports.is_real(base.support):
        law = base
    else:
        return best
    steps: list[Transform] = []
    support = core.support
    for count, layer in enumerate(layers, 1):
        if (more := layer.between_free(support)) is None:
            break
        steps, support = steps + more, layer.codomain
        # Between two bounds there is no tail to protect, and the bounds themselves have a density.
        if has_a_tail(support):
            back = [] if supports.is_real(support) else [free_map(support).inv]
            best = Route(law, [*steps, *back, *layers[count:]])
    return best
