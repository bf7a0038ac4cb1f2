"""The distributions of new sites. The Jacobian is added, or dropped, here and nowhere else."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro.distributions.constraints import Constraint

from reparam.densities.pushforward import Pushforward
from reparam.model.internals import Message, Outside, Supply
from reparam.pytree import Array, Shape
from reparam.transforms import supports
from reparam.transforms.base import sum_last
from reparam.transforms.scanned import Scannable
from reparam.transforms.unconstrain import free_map
from reparam.transforms.wrappers import unwrap


class Weights(NamedTuple):
    """How much of each Jacobian keeps a scaled or masked site's posterior that of the plain model.

    Both are relative to the site's `scale`, which NumPyro will multiply everything by. None
    stands for no change.
    """

    # Our term is tempered only as far as the guide's density is.
    jacobian: Array | None = None
    # NumPyro's samplers scale and mask the term of their own default map, so we must too.
    default: Array | None = None

    @classmethod
    def of(cls, outside: Outside, site: Message, supply: Supply | None) -> "Weights":
        tempering = site.get("plate_to_scale", {}).get(None)
        if supply is not None and supply.guide_trace is not None:
            guide = supply.guide_trace[supply.name]
            mask = (
                unwrap(guide["fn"]).mask
                if isinstance(guide["fn"], dist.MaskedDistribution)
                else None
            )
            if guide["scale"] is None and site["scale"] is None and mask is None:
                return cls()
            if mask is not None:
                mask = jnp.all(mask, tuple(range(-unwrap(guide["fn"]).grouped, 0)))
            return cls(_or_one(guide["scale"]) * _or_one(mask) / _or_one(site["scale"]))
        jacobian = None if tempering is None else 1 / tempering
        mask = numpyro.get_mask() if outside.unconstrains() else None
        if not outside.unconstrains() or (mask is None and tempering is None):
            return cls(jacobian)
        return cls(jacobian, 1.0 * _or_one(mask) - _or_one(jacobian))

    def correction(self, log_jacobian: Array, *, keep: bool) -> Array:
        """What to add to a density that holds `log_jacobian` once."""
        if keep and self.jacobian is None:
            return 0.0
        return (keep * _or_one(self.jacobian) - 1) * log_jacobian

    def default_term(self, fn: dist.Distribution, x: Array) -> Array:
        """The share of NumPyro's own log-determinant at `x`, in the batch shape of `fn`."""
        free = free_map(fn.support)
        log_det = -free.forward_and_log_det(x)[1]
        return self.default * sum_last(log_det, fn.event_dim - free.domain.event_dim)


def _or_one(value: Array | None) -> Array:
    return 1.0 if value is None else value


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

    def log_jacobian(self, value: Array) -> Array:
        return self.law.transform.inverse_and_log_det(value)[1]

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        exact = self.law.log_prob(value)
        if self.is_exact:
            return exact
        x, log_dets = self.law.transform.inverse_and_log_dets(value)
        change = sum(self.weights.correction(t, keep=keep) for t, keep in zip(log_dets, self.kept))
        if self.weights.default is not None:
            base = self.law.base_dist
            absorbed = len(base.batch_shape) - len(self.batch_shape)
            change = change + sum_last(self.weights.default_term(base, x), absorbed)
        return jnp.where(exact == -jnp.inf, exact, exact + change)


class Carrier(NewSite):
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


def send_enumerated_prior(outside: Outside, site: Message, log_density: Array) -> None:
    """Emit a prior that depends on enumerated parents by itself, so that they can be summed out."""
    unit = dist.Unit(log_density)
    name = f"_{site['name']}_prior"
    changes = {"fn": unit, "value": unit.sample(None), "args": (), "is_observed": True}
    outside.send({**site, "name": name, "infer": {"is_auxiliary": True}, **changes})
