"""Stan's offset and multiplier."""

from collections.abc import Callable, Mapping
from typing import Any

from numpyro.distributions import constraints

from reparam.errors import ReparamError, suggest
from reparam.families.non_centered import Standardize, require_fits, standardized_law
from reparam.families.scales import Diagonal, pool
from reparam.pytree import Array, is_constant, static
from reparam.transforms import supports
from reparam.transforms.base import Site, Template, Transform
from reparam.transforms.scalar import as_parameter, require_nonzero
from reparam.transforms.wrappers import unwrap


class OffsetMultiplier(Template, tag="OffsetMultiplier"):
    """y = (x - offset) / multiplier, for any real site.

    Args:
        offset: A function `lambda latents: (offset, multiplier)`, where `latents` has the values of
            the earlier sites by name. Or else a fixed offset.
        multiplier: A fixed multiplier, to go with a fixed offset.
        name: That of the new site.

    Raises:
        ReparamError: If a fixed multiplier is zero, the function names a site that is not earlier,
            or the site is constrained.

    Example:
        >>> def model():
        ...     tau = numpyro.sample("tau", dist.HalfNormal())
        ...     numpyro.sample("x", dist.StudentT(4, 0, tau))
        >>> raw = reparam.OffsetMultiplier(lambda latents: (0.0, latents["tau"]))
        >>> print(f"{reparam.explain(model, {'x': raw}, values={'tau': 2.0}).total:.3f}")  # log 2
        0.693
    """

    offset: Array
    multiplier: Array
    function: Callable | None = static()
    suffix = "raw"

    def __init__(
        self, offset: Any = 0.0, multiplier: Any = None, *, name: str | None = None
    ) -> None:
        function = offset if callable(offset) else None
        if callable(multiplier) or (function and multiplier is not None):
            raise ReparamError(
                "OffsetMultiplier takes one function that returns both, or two fixed values. "
                "Write OffsetMultiplier(lambda latents: (offset, multiplier))."
            )
        offset = as_parameter(0.0 if function else offset)
        multiplier = as_parameter(1.0 if multiplier is None else multiplier)
        require_nonzero(multiplier, "OffsetMultiplier's multiplier")
        self._set(offset=offset, multiplier=multiplier, function=function, name=name)

    def _parameters(self, latents: Mapping[str, Array]) -> tuple[Array, Array]:
        if self.function is None:
            return self.offset, self.multiplier
        try:
            result = self.function(latents)
        except KeyError as error:
            raise ReparamError(
                f"OffsetMultiplier asks for {error.args[0]!r}, which is not an earlier site. "
                + suggest(str(error.args[0]), latents)
            ) from None
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ReparamError("OffsetMultiplier's function must return (offset, multiplier).")
        offset, multiplier = map(as_parameter, result)
        if is_constant(multiplier):
            require_nonzero(multiplier, "OffsetMultiplier's multiplier")
        return offset, multiplier

    def specialize(self, site: Site) -> Transform:
        if not supports.is_real(site.support):
            raise ReparamError(
                f"OffsetMultiplier needs a real site, but found {supports.describe(site.support)}. "
                "Put 'unconstrain' before it in a stack."
            )
        shape = site.shape[site.enumerated :]
        offset, multiplier = self._parameters(site.latents)
        if site.enumerated:
            # A coordinate cannot depend on a parent that is summed out.
            offset, multiplier = pool(offset, len(shape)), pool(multiplier, len(shape))
        require_fits("the offset", offset, shape)
        require_fits("the multiplier", multiplier, shape)
        law = None
        if site.distribution is not None and not site.earlier and not site.enumerated:
            law = standardized_law(unwrap(site.distribution).core, offset, multiplier)
        real, scale = constraints.real, Diagonal(multiplier)
        return Standardize(real, real, offset, scale, law, is_standard=False, maker=self.label)
