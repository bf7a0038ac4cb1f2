"""The law of a many-to-one function of a random variable."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.families.quantiles import invert
from reparam.pytree import Array, Shape, is_constant, is_traced
from reparam.transforms import supports
from reparam.transforms.base import Site, as_float, sum_last
from reparam.transforms.bijection import Bijection
from reparam.transforms.binding import bind
from reparam.transforms.branches import Abs, Branches, Square
from reparam.transforms.scanned import Scannable
from reparam.transforms.stack import Stack
from reparam.transforms.wrappers import unwrap


class PreimageSum(Scannable):
    """The law of `fold(X)`: each branch adds the density of one preimage."""

    pytree_data_fields = ("core", "fold", "_support")

    def __init__(self, base: dist.Distribution, fold: Branches) -> None:
        core, _, mask = unwrap(base)
        ends = supports.ends(core.support)
        if ends is None or core.event_dim or mask is not None:
            raise ReparamError(
                f"{fold.label} needs an unmasked scalar family on an interval, but found "
                f"{type(core).__name__}. Apply mask and to_event to the result instead."
            )
        covered = (fold.intervals[0][0], fold.intervals[-1][1])
        if not is_traced(ends) and (np.any(ends[0] < covered[0]) or np.any(ends[1] > covered[1])):
            raise ReparamError(
                f"the branches cover {covered}, but the support is "
                f"{supports.describe(core.support)}. Add branches for the rest."
            )
        if not isinstance(fold, Square | Abs):
            for interval, inverse in zip(fold.intervals, fold.inverses):
                bind(Stack(Bijection(fold.forward, inverse)), Site(supports.between(*interval), ()))
        self.core, self.fold = core, fold
        with jax.ensure_compile_time_eval():
            pieces = list(self._pieces())
            low = jnp.min(
                jnp.stack([jnp.where(a < b, jnp.minimum(*f), jnp.inf) for _, a, b, f in pieces]), 0
            )
            high = jnp.max(
                jnp.stack([jnp.where(a < b, jnp.maximum(*f), -jnp.inf) for _, a, b, f in pieces]), 0
            )
        if is_constant(ends) and not is_traced((low, high)):
            low, high = np.asarray(low)[()], np.asarray(high)[()]
        self._support = supports.with_event_dim(supports.between(low, high), base.event_dim)
        super().__init__(base.batch_shape, base.event_shape)

    def _pieces(self) -> Iterator[tuple[Callable, Array, Array, tuple[Array, Array]]]:
        """Each branch's inverse, the ends of its share of the support, and their images."""
        ends = supports.ends(self.core.support) or (-math.inf, math.inf)
        bounds = jnp.broadcast_arrays(*map(as_float, ends))
        for (start, stop), inverse in zip(self.fold.intervals, self.fold.inverses):
            a, b = (jnp.clip(end, start, stop) for end in bounds)
            yield inverse, a, b, (self.fold(a), self.fold(b))

    @property
    def support(self) -> Constraint:
        return self._support

    @property
    def has_rsample(self) -> bool:
        return self.core.has_rsample

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self.fold(self.core.expand(self.shape()).sample(key, sample_shape))

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        value = as_float(value) + jnp.zeros(self.shape())
        terms = []
        for inverse, a, b, images in self._pieces():
            low, high = jnp.minimum(*images), jnp.maximum(*images)
            reached = (a < b) & (value >= low) & (value <= high)
            # Unreached branches get harmless inputs, or their gradients would be NaN.
            spare = supports.Span(low, jnp.where(a < b, high, low + 1)).feasible_like(value)
            y = jnp.where(reached, value, jax.lax.stop_gradient(spare))
            x, slope = jax.jvp(inverse, (y,), (jnp.ones_like(y),))
            x = supports.keep_inside(x, *(supports.ends(self.core.support) or ()))
            x = jnp.where(reached, x, self.core.support.feasible_like(x))
            term = self.core.log_prob(x) + jnp.log(jnp.abs(jnp.where(reached, slope, 1.0)))
            terms.append(jnp.where(reached, term, -jnp.inf))
        return sum_last(jax.nn.logsumexp(jnp.stack(terms), 0), self.event_dim)

    def cdf(self, value: Array) -> Array:
        total = jnp.zeros(self.batch_shape)
        for inverse, a, b, (first, last) in self._pieces():
            x = inverse(
                jnp.clip(as_float(value), jnp.minimum(first, last), jnp.maximum(first, last))
            )
            start = jnp.where(first < last, a, b)
            mass = jnp.abs(self.core.cdf(jnp.clip(x, a, b)) - self.core.cdf(start))
            total = total + jnp.where(a < b, mass, 0.0)
        return total

    def icdf(self, q: Array) -> Array:
        return invert(self, self.cdf, as_float(q))
