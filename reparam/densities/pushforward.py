"""`reparam.pushforward`."""

from typing import Any

from numpyro import distributions as dist

from reparam.densities.law import Pushforward, law_of
from reparam.densities.mass_checks import MappedPriors, find_loss
from reparam.errors import ReparamError


def pushforward(distribution: dist.Distribution, transform: Any) -> dist.Distribution:
    """The law of `transform(X)` for `X ~ distribution`.

    Args:
        distribution: A continuous NumPyro distribution.
        transform: A name, a transform or a list of them. It may have declared branches.

    Returns:
        A NumPyro distribution with the exact support. A scalar one has `cdf` and `icdf`, if the
        base has a CDF.

    Raises:
        ReparamError: If the distribution is discrete, or the transform does not suit its support or
            loses its mass to rounding.

    Example:
        >>> law = reparam.pushforward(dist.Normal(), "exp")
        >>> print(f"{law.log_prob(2.0):.3f} {dist.LogNormal().log_prob(2.0):.3f}")
        -1.852 -1.852
    """
    if not isinstance(distribution, dist.Distribution):
        raise ReparamError(f"cannot push {distribution!r} forward. Pass a NumPyro distribution.")
    law = law_of(distribution, transform)
    mapped = MappedPriors.of(law) if isinstance(law, Pushforward) else None
    # Parameters that latents can move say nothing about where the mass will be.
    if mapped and mapped.is_fixed and (refusal := find_loss(mapped, informed=True)):
        raise refusal
    return law
