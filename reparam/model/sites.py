"""The distributions of new sites."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions.constraints import Constraint
from numpyro.primitives import Messenger

from reparam.densities.law import Pushforward
from reparam.model.internals import Message, OuterHandlers
from reparam.model.jacobian import Weights, with_jacobian
from reparam.pytree import Array, Shape
from reparam.transforms import supports
from reparam.transforms.base import Transform, sum_last
from reparam.transforms.scanned import Scannable


class NewSite(Scannable):
    """The distribution of a site that `reparam` adds to a model."""

    def log_jacobian(self, value: Array) -> Array:
        """log|det dx/dy| at the site's value, whether or not the density includes it."""
        raise NotImplementedError


class Coordinate(NewSite):
    """One site's pushforward. `kept` says which layers' log-determinants it includes."""

    pytree_data_fields = ("law", "weights")
    pytree_aux_fields = ("kept",)

    def __init__(self, law: Pushforward, kept: Sequence[bool], weights: Weights) -> None:
        self.law, self.kept, self.weights = law, tuple(kept), weights
        super().__init__(law.batch_shape, law.event_shape)

    @property
    def support(self) -> Constraint:
        return self.law.support

    @property
    def has_rsample(self) -> bool:
        return self.law.has_rsample

    @property
    def is_exact(self) -> bool:
        """Whether this is the pushforward itself, with nothing dropped or weighted."""
        return all(self.kept) and all(weight is None for weight in self.weights)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self.law.sample(key, sample_shape)

    def sample_with_intermediates(self, key: Array, sample_shape: Shape = ()) -> tuple[Array, list]:
        return self.law.sample_with_intermediates(key, sample_shape)

    def log_jacobian(self, value: Array) -> Array:
        return self.law.transform.inverse_and_log_det(value)[1]

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        exact = self.law.log_prob(value, intermediates)
        if self.is_exact:
            return exact
        x, log_dets = self.law.transform.inverse_and_log_dets(value)
        total = exact
        for term, keep in zip(log_dets, self.kept):
            total = with_jacobian(
                total, term, keep=keep, weight=self.weights.jacobian, included=True
            )
        if self.weights.default is not None:
            base = self.law.base_dist
            absorbed = len(base.batch_shape) - len(self.batch_shape)
            total = with_jacobian(total, sum_last(self.weights.default_term(base, x), absorbed))
        return jnp.where(exact == -jnp.inf, exact, total)


class CombinedSite(NewSite):
    """A site that stands for several, whose density only a run of the model can give.

    It holds that density at the site's value in this trace.
    """

    pytree_data_fields = ("_support", "_log_density", "_log_jacobian")

    def __init__(
        self,
        support: Constraint,
        shape: Shape,
        batch_ndim: int = 0,
        log_density: Array = 0.0,
        log_jacobian: Array = 0.0,
    ) -> None:
        self._support = supports.with_event_dim(support, len(shape) - batch_ndim)
        zeros = jnp.zeros(shape[:batch_ndim])
        self._log_density, self._log_jacobian = log_density + zeros, log_jacobian + zeros
        super().__init__(shape[:batch_ndim], shape[batch_ndim:])

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        return self._log_density

    def log_jacobian(self, value: Array) -> Array:
        return self._log_jacobian


class OneSiteModel:
    """`model` with one latent site, `name`, whose last map is `transform`."""

    model: Callable
    name: str
    transform: Transform


class RoundTrips(Messenger):
    """Makes each new site report its value after a round trip, as a deterministic site."""

    SUFFIX = " (round trip)"

    @classmethod
    def send(cls, outside: OuterHandlers, name: str, value: Array | None, **fields: Any) -> None:
        """Emit the report of the site `name`, if it has one. `fields` go on the message."""
        if value is not None:
            report = {"type": "deterministic", "name": name + cls.SUFFIX, "value": value}
            outside.send({**report, "cond_indep_stack": [], **fields})


def send_enumerated_prior(outside: OuterHandlers, site: Message, log_density: Array) -> None:
    """Emit a prior that depends on enumerated parents by itself, so that they can be summed out."""
    unit = dist.Unit(log_density)
    name = f"_{site['name']}_prior"
    changes = {"fn": unit, "value": unit.sample(None), "args": (), "is_observed": True}
    outside.send({**site, "name": name, "infer": {"is_auxiliary": True}, **changes})
