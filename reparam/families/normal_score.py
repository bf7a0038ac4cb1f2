"""Any scalar prior, mapped to a standard normal through its CDF."""

import math

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import constraints

from reparam.errors import ReparamError
from reparam.families.non_centered import NonCentered
from reparam.families.quantiles import invert, quantile
from reparam.families.table import family_of, free_location_scale, location_scale
from reparam.pytree import Array
from reparam.transforms import supports
from reparam.transforms.base import Bound, Site, Template, Transform
from reparam.transforms.probit import log_normal, nearer_tail, normal_reach, score_of
from reparam.transforms.wrappers import unwrap


class NormalScore(Template, tag="NormalScore"):
    """y is the standard normal value with as much mass below it as the site's prior has below x.

    Args:
        name: That of the new site.

    Raises:
        ReparamError: If the prior has no CDF or has an enumerated parent, or it is not first in its
            stack.

    Example:
        >>> law = reparam.pushforward(dist.Gamma(3, 2), reparam.NormalScore())
        >>> print(f"{law.log_prob(0.0):.3f}")  # -log(2 pi) / 2
        -0.919
    """

    suffix = "score"

    def specialize(self, site: Site) -> Transform:
        if site.distribution is None or site.earlier:
            raise ReparamError(
                "NormalScore needs the prior's CDF, which earlier layers have changed. Put it "
                "first in the stack."
            )
        core = unwrap(site.distribution).core
        if family_of(type(core)).gaussian and location_scale(core):
            return NonCentered().specialize(site).replace(maker=self.label)
        if site.enumerated:
            raise ReparamError(
                "its prior depends on an enumerated parent, so it has no one CDF. Use a mixture "
                "distribution, or 'unconstrain'."
            )
        if core.event_dim or not _has_cdf(core):
            raise ReparamError(
                f"NormalScore needs a scalar prior with a CDF, and {type(core).__name__} has "
                "none. Use 'unconstrain' or 'non_centered'."
            )
        return Score(core.support, constraints.real, core)


def _has_cdf(core: dist.Distribution) -> bool:
    if family_of(type(core)).tails:
        return True
    try:
        jax.eval_shape(lambda: core.cdf(jnp.ones(core.shape())))
    except NotImplementedError, ImportError:
        return False
    return supports.ends(core.support) is not None


class Score(Bound):
    """`NormalScore` for one prior."""

    core: dist.Distribution
    label = "NormalScore"
    sign = 1

    @property
    def law(self) -> dist.Distribution:
        """That of the result."""
        return dist.Normal(0.0, 1.0, validate_args=False)

    @property
    def reach(self) -> float:
        """The largest score that still gives its own value. A plain CDF ends at 1 - eps."""
        dtype = jnp.result_type(float)
        if family_of(type(self.core)).tails:
            return normal_reach(dtype)
        return math.sqrt(-2 * math.log(jnp.finfo(dtype).eps)) - 1

    def _score(self, x: Array) -> Array:
        if tails := family_of(type(self.core)).tails:
            return score_of(*tails.masses(self.core, x))
        below = self.core.cdf(x)
        return score_of(below, 1 - below)

    def _value(self, y: Array) -> Array:
        core, tails = self.core, family_of(type(self.core)).tails
        info = jnp.finfo(y.dtype)
        mass = jnp.maximum(nearer_tail(y), info.tiny)
        if tails is None:
            return quantile(core, jnp.where(y > 0, 1 - jnp.maximum(mass, info.eps), mass))
        if tails.value is not None:
            return tails.value(core, mass, y > 0)
        rough = free_location_scale(core)
        start = 0.0 if rough is None else rough.loc + rough.scale.times(3 * jnp.tanh(y / 3))
        # Newton's last step squares the error.
        return invert(core, self._score, y, start, tolerance=math.sqrt(info.eps))

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        y = self._score(x)
        return y, self.core.log_prob(x) - log_normal(y)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x = supports.keep_inside(self._value(y), *(supports.ends(self.source) or ()))
        return x, log_normal(y) - self.core.log_prob(x)
