"""NumPyro's own tools that cannot share a site with a transform."""

from numpyro.infer.reparam import CircularReparam, LocScaleReparam, TransformReparam

from reparam.errors import ReparamError
from reparam.model.internals import Message, OuterHandlers


def require_unclaimed(outside: OuterHandlers, msg: Message, new_names: tuple[str, ...]) -> None:
    """Refuse a registered site that a reparameterizer or a Gibbs block also expects to find."""
    if (other := outside.reparameterizer(msg, listed=True)) is not None:
        raise ReparamError(
            f"it has both a registered transform and NumPyro's {type(other).__name__}. Keep one. "
            "In a spec, 'non_centered' does what LocScaleReparam(0) does."
        )
    if outside.in_gibbs_block(msg):
        raise ReparamError(
            "a block of a Gibbs kernel names it, but its transform has made it deterministic. "
            f"Leave it out of the spec, or give the block its new site {new_names[0]!r}."
        )


def require_no_family(outside: OuterHandlers, new: Message) -> None:
    """Refuse a reparameterizer that would read a family's parameters from a new site."""
    other = outside.reparameterizer(new)
    if isinstance(other, LocScaleReparam | TransformReparam | CircularReparam):
        raise ReparamError(
            f"{type(other).__name__} needs one of NumPyro's families, which the new site "
            f"{new['name']!r} does not have. Put 'non_centered' in this site's stack instead."
        )
