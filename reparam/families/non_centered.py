"""Removing a prior's location and scale."""

import math

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints

from reparam.errors import ReparamError
from reparam.families.scales import Diagonal, Scale, pool
from reparam.families.table import location_scale
from reparam.pytree import Array, Shape, is_traced, namespace, static
from reparam.transforms import supports
from reparam.transforms.base import Bound, Site, Template, Transform
from reparam.transforms.scalar import Log, as_parameter, finite_exp
from reparam.transforms.wrappers import unwrap


class NonCentered(Template, tag="NonCentered"):
    """y = (x - loc) / scale, with the location and scale of the site's own prior.

    Args:
        centered: Weights from 0 to 1, one for all elements or one for each. As in NumPyro's
            `LocScaleReparam`, y then has the location `centered * loc` and the scale `scale **
            centered`, so that 1 leaves an element as it is.
        name: That of the new site.

    Raises:
        ReparamError: If a weight is outside 0 to 1, the prior has no location or scale to take, or
            it is not first in its stack.

    Example:
        >>> law = reparam.pushforward(dist.Normal(50, 4), reparam.NonCentered())
        >>> print(f"{law.icdf(0.975):.2f}")
        1.96
    """

    centered: Array = 0.0
    suffix = "standard"

    def __post_init__(self) -> None:
        self._set(centered=(weights := as_parameter(self.centered)))
        if not is_traced(weights) and not np.all((weights >= 0) & (weights <= 1)):
            raise ReparamError("NonCentered's weights are not all from 0 to 1. Clip them.")

    def specialize(self, site: Site) -> Transform:
        core = None if site.distribution is None else unwrap(site.distribution).core
        parts = None if core is None else location_scale(core)
        after_log = parts is not None and parts.log and [*map(type, site.earlier)] == [Log]
        if core is None or (site.earlier and not after_log):
            raise ReparamError(
                "NonCentered needs the prior's location and scale, which earlier layers have "
                "changed. Put it first in the stack."
            )
        if parts is None or parts.standard is None:
            raise ReparamError(
                f"NonCentered needs a location-scale family, but the prior is "
                f"{type(core).__name__}. Use 'unconstrain' or Affine, or let reparam.tune choose."
            )
        # A coordinate cannot depend on a parent that is summed out, so average over its values.
        own = len(site.shape) - site.enumerated
        whole = Standardize(
            constraints.real if after_log else core.support,
            parts.standard.support,
            pool(parts.loc, own),
            parts.scale.pooled(own),
            None if site.enumerated else parts.standard,
            parts.log and not after_log,
        )
        if supports.equals(self.centered, 0):
            return whole
        return self._partly(whole, site.shape[site.enumerated :])

    def _partly(self, whole: Standardize, shape: Shape) -> Transform:
        if not isinstance(whole.scale, Diagonal):
            raise ReparamError(
                "centered= weighs each element's own scale, and this prior's elements are "
                "correlated. Leave it out, or use OffsetMultiplier."
            )
        require_fits("NonCentered's weights", self.centered, shape)
        loc, scale = self.centered * whole.loc, whole.scale.factor**self.centered

        def moved(end: Array) -> Array:
            """An end at infinity, or at zero with no location, is one that no latent can move."""
            stays = supports.equals(end, math.inf) or supports.equals(end, 0) & supports.equals(
                whole.loc, 0
            )
            return end if stays else loc + scale * end

        ratio, target, offset = whole.scale.factor / scale, whole.target, 0.0
        if not supports.equals(whole.loc, 0):
            offset = whole.loc - loc * ratio
        if not supports.is_real(target):
            target = supports.between(*map(moved, supports.ends(target) or ()))
        return whole.replace(
            target=target,
            loc=offset,
            scale=Diagonal(ratio),
            law=None if whole.law is None else shifted_law(whole.law, loc, scale),
            is_standard=False,
        )


def require_fits(what: str, parameter: Array, shape: Shape) -> None:
    """Refuse a parameter that does not broadcast to a site's shape."""
    own = np.shape(parameter)
    if len(own) > len(shape) or any(m not in (1, n) for m, n in zip(own[::-1], shape[::-1])):
        raise ReparamError(
            f"the shape of {what} is {own}, and the site's is {shape}. Give one number, or one "
            "for each element."
        )


class _Shifted(dist.Distribution):
    """The law of `loc + scale * Z`. Constant parameters cost a gradient nothing but a product."""

    pytree_data_fields = ("standard", "loc", "scale")
    support = constraints.real

    def __init__(self, standard: dist.Distribution, loc: Array, scale: Array) -> None:
        self.standard, self.loc, self.scale = standard, loc, scale
        shape = np.broadcast_shapes(standard.batch_shape, np.shape(loc), np.shape(scale))
        super().__init__(shape, validate_args=False)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self.loc + self.scale * self.standard.expand(self.batch_shape).sample(
            key, sample_shape
        )

    def log_prob(self, value: Array) -> Array:
        log_scale = namespace(self.scale).log(abs(self.scale))
        z = (value - self.loc) * (1 / self.scale)
        # The choice also keeps XLA from spreading each constant into an array of its own.
        return jnp.where(jnp.isinf(z), -jnp.inf, self.standard.log_prob(z) - log_scale)


def shifted_law(standard: dist.Distribution, loc: Array, scale: Array) -> dist.Distribution | None:
    """That of `loc + scale * Z`, if the `standard` law is of real scalars."""
    scalar = not standard.event_dim and supports.is_real(standard.support)
    return _Shifted(standard, loc, scale) if scalar else None


def standardized_law(
    core: dist.Distribution, offset: Array, multiplier: Array
) -> dist.Distribution | None:
    """The law of `(X - offset) / multiplier`, for a real family, without rounding X."""
    parts = location_scale(core)
    if not parts or parts.log or parts.standard is None or not isinstance(parts.scale, Diagonal):
        return None
    loc, scale = (parts.loc - offset) / multiplier, parts.scale.factor / multiplier
    return shifted_law(parts.standard, loc, scale)


class Standardize(Bound):
    """y = (x - loc) / scale for one site. `law` is that of y, where it is known in closed form."""

    loc: Array
    scale: Scale
    law: dist.Distribution | None
    log: bool = static(default=False)
    # Whether y is the family's standard value, and the transform that made this one.
    is_standard: bool = static(default=True)
    maker: str = static(default="NonCentered")

    @property
    def label(self) -> str:
        return self.maker

    @property
    def sign(self) -> Array:
        if self.is_standard or not isinstance(self.scale, Diagonal):
            return 1
        return jnp.sign(self.scale.factor)

    def _log_scale(self, value: Array) -> Array:
        batch = value.shape[: value.ndim - self.scale.event_dim]
        return self.scale.log_det(value.shape) + jnp.zeros(batch, value.dtype)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        x = jnp.log(x) if self.log else x
        y = self.scale.solve(x - self.loc)
        return y, -self._log_scale(y) - (x if self.log else 0.0)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x = self.loc + self.scale.times(y)
        if self.log:
            return finite_exp(x), self._log_scale(x) + x
        if self.source is not constraints.real and (ends := supports.ends(self.source)):
            x = supports.keep_inside(x, *ends)
        return x, self._log_scale(x)
