"""The map from any support to real space."""

from dataclasses import field

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, Shape
from reparam.transforms import supports
from reparam.transforms.adapter import Adapter
from reparam.transforms.base import Site, Transform
from reparam.transforms.scalar import Log, Logit, finite_exp


class Unconstrain(Transform, tag="Unconstrain"):
    """The coordinate that NumPyro's NUTS would use: log, logit, stick-breaking, and so on.

    Args:
        support: The set to map from. A site's own takes its place.
        name: That of the new site.

    Raises:
        ReparamError: If no bijection reaches the support, as with a sphere.

    Example:
        >>> law = reparam.pushforward(dist.LKJCholesky(3), reparam.Unconstrain())
        >>> law.event_shape
        (3,)
    """

    support: Constraint = field(default_factory=lambda: constraints.real)
    suffix = "unconstrained"
    takes_site_support = True

    def specialize(self, site: Site) -> Transform:
        support = supports.elementwise(site.support)
        if (ends := supports.ends(support)) and supports.any_infinite(*jax.tree.leaves(support)):
            # NumPyro's own maps fail wherever a declared bound is infinite.
            support = supports.between(*ends)
        try:
            biject_to(support)
        except NotImplementedError:
            raise ReparamError(
                f"no bijection maps real space onto the support {supports.describe(support)}. "
                "Sample an unconstrained parent, and derive this value from it."
            ) from None
        return self.replace(support=support)

    @property
    def _map(self) -> Transform:
        support = self.support
        if support is constraints.positive:
            return Log()
        if isinstance(support, constraints.interval) and not isinstance(support, supports.Span):
            return Logit(support.lower_bound, support.upper_bound)
        return (
            _StickBreaking() if support is constraints.simplex else Adapter(biject_to(support).inv)
        )

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._map.forward_and_log_det(x)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x, log_det = self._map.inverse_and_log_det(y)
        if isinstance(self._map, Adapter) and (ends := supports.ends(self.support)):
            x = supports.keep_inside(x, *ends)
        return x, log_det

    @property
    def domain(self) -> Constraint:
        return self.support

    @property
    def codomain(self) -> Constraint:
        return supports.with_event_dim(constraints.real, self._map.codomain.event_dim)

    @property
    def sign(self) -> Array:
        low, high = supports.ends(self.support) or (0.0, 0.0)
        return jnp.where(jnp.isinf(low) & ~jnp.isinf(high), -1, 1)

    def forward_shape(self, shape: Shape) -> Shape:
        return self._map.forward_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._map.inverse_shape(shape)

    def between_free(self, support: Constraint) -> list[Transform] | None:
        return []


def free_map(support: Constraint) -> Transform:
    """`Unconstrain` for one support."""
    return Unconstrain().specialize(Site(support, ()))


def stick_offsets(size: int) -> Array:
    """The shifts that put the centre of a simplex with `size` free coordinates at zero."""
    return np.log(size - np.arange(size)).astype(jnp.result_type(float))


def stick_log_parts(y: Array) -> Array:
    """The logarithms of the parts, from stick-breaking coordinates."""
    y = y - stick_offsets(y.shape[-1])
    # One transcendental serves both the share that is taken and the share that is left.
    right = y > 0
    shared = jnp.log1p(jnp.exp(jnp.where(right, -y, y)))
    taken, left = jnp.where(right, 0, y) - shared, jnp.where(right, -y, 0) - shared
    zero = jnp.zeros((*y.shape[:-1], 1), y.dtype)
    return jnp.concatenate([taken, zero], -1) + jnp.concatenate([zero, jnp.cumsum(left, -1)], -1)


class _StickBreaking(Transform):
    """NumPyro's stick-breaking, in logarithms, so that tiny proportions keep their digits."""

    domain = constraints.simplex
    codomain = constraints.real_vector

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        rest = jnp.cumsum(x[..., :0:-1], axis=-1)[..., ::-1]
        y = jnp.log(x[..., :-1]) - jnp.log(rest) + stick_offsets(x.shape[-1] - 1)
        return y, -jnp.log(x).sum(-1)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        log_x = stick_log_parts(y)
        x = finite_exp(log_x)
        return x / x.sum(-1, keepdims=True), log_x.sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] + 1)
