"""Rewriting one site."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from reparam.densities.law import Pushforward, site_of
from reparam.densities.returns import returned
from reparam.errors import ReparamError
from reparam.families.non_centered import Standardize
from reparam.model.conflicts import require_no_family
from reparam.model.internals import Message, OuterHandlers, SuppliedValue, make_deterministic
from reparam.model.jacobian import Weights
from reparam.model.sites import CombinedSite, Coordinate, RoundTrips
from reparam.pytree import Array
from reparam.transforms import supports
from reparam.transforms.binding import bind
from reparam.transforms.stack import Stack


def rewrite(
    outside: OuterHandlers, msg: Message, stack: Stack, name: str, latents: Mapping, *, keep: bool
) -> Pushforward | None:
    """Emit the site `name`, and make `msg` deterministic. Returns its law, unless it is pinned."""
    pin = outside.supplied(msg)
    supplied = outside.supplied({**msg, "name": name}, only_whether=True)
    if pin is not None and not (pin.substituted and supplied is not None and supplied.substituted):
        return None
    if isinstance(msg["fn"], CombinedSite):
        raise ReparamError("it is already a joint coordinate. Put this transform in that map.")
    rest, new, final = outside.settle(msg)
    inner = new["fn"] if isinstance(new["fn"], Coordinate) else None
    enumerated = outside.enumerated_axes(new["fn"])
    fn, site = site_of(inner.law if inner else new["fn"], enumerated)
    if enumerated and any(
        jnp.ndim(end) > len(site.shape) - enumerated for end in jax.tree.leaves(site.support)
    ):
        raise ReparamError(
            "its bounds depend on an enumerated parent, so no one coordinate suits every value "
            "of that parent. Sample a fraction of the range, and scale it in the model."
        )
    bound = bind(stack, site._replace(latents=latents))
    if bound.event_dim > fn.event_dim:
        _require_mixable(stack, new, final, enumerated, OuterHandlers.of().subsamples())
        # The plates are now inside the event, so the log-determinant is counted once.
        bound = Stack(bound, event_dim=len(site.shape))
        new["cond_indep_stack"] = []
    if supplied is not None and supplied.guide_trace is not None:
        _require_guidable(bound, supplied, enumerated)

    weights = Weights.of(outside, final, supplied)
    if inner is not None:
        weights = weights._replace(default=inner.weights.default)
    kept = (inner.kept if inner else ()) + (keep,) * len(bound.layers)
    law = Pushforward(fn, bound)
    new.update(name=name, fn=Coordinate(law, kept, weights), reparam="new")
    require_no_family(rest, new)
    if (start := outside.start_value({**msg, "fn": fn})) is not None:
        shape = fn.shape(new["kwargs"]["sample_shape"])
        rest = rest.starting_at(new, bound(jnp.broadcast_to(start, shape)))
    y = rest.send(new)
    if outside.has(RoundTrips):
        back = returned(law, y) if all(kept) else y
        RoundTrips.send(rest, name, back, original=msg["name"], kept=all(kept))
    known = new.get("intermediates")
    if known is not None and not known:
        # The density reads these, so that a gradient passes through the inverse only once. A draw
        # from the prior may have left its own value there instead.
        known.extend(law.pull_back(y))
    x = known[0] if known and law.starts_at_value and law.base_dist is fn else bound.inv(y)
    make_deterministic(msg, x if pin is None else pin.value)
    return law


def _require_mixable(
    stack: Stack, site: Message, final: Message, enumerated: int, subsampled: bool
) -> None:
    if enumerated:
        cause = "its prior depends on an enumerated parent"
    elif len(final["cond_indep_stack"]) > len(site["cond_indep_stack"]):
        cause = "its plate is outside reparam.apply"
    elif subsampled or np.ndim(site["scale"]):
        cause = "its elements are subsampled or scaled separately"
    else:
        return
    raise ReparamError(
        f"{stack.label} mixes the elements of a batch of {math.prod(site['fn'].batch_shape)}, but "
        f"{cause}. Use an elementwise transform, or give the site an event dimension."
    )


@jax.custom_jvp
def _must_not_move(end: Array) -> Array:
    return end


@_must_not_move.defjvp
def _moved(primals: tuple, tangents: tuple) -> tuple:
    # JAX calls this only if the bound depends on the guide's parameters.
    raise ReparamError(
        "the new site's bounds depend on another latent, and NumPyro's autoguides would freeze "
        "them at their first value. End the stack with 'unconstrain', or use reparam.AutoFlow."
    )


def _require_guidable(bound: Stack, supplied: SuppliedValue, enumerated: int) -> None:
    if enumerated and any(isinstance(layer, Standardize) for layer in bound.layers):
        raise ReparamError(
            "its location or scale depends on an enumerated parent, which a guide's draws do not "
            "include. Leave this site centered under SVI."
        )
    if not supports.is_fixed(bound.codomain) and any(
        (name.startswith(f"{supplied.name}_") and name.endswith("_loc"))
        or (name.startswith("_") and name.endswith("_latent"))
        for name in supplied.guide_trace or ()
    ):
        jax.tree.map(_must_not_move, bound.codomain)
