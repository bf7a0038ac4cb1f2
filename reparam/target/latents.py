"""The effect handlers that set a model's latents from a vector, and collect their densities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from numpyro import handlers
from numpyro.primitives import Messenger

from reparam.densities.law import Pushforward, site_of
from reparam.errors import ReparamError, at_site
from reparam.families.parameters import log_validity
from reparam.model.call import Call
from reparam.model.internals import (
    Message,
    OuterHandlers,
    left_control_flow,
    make_deterministic,
    name_in_scan,
    step_of,
)
from reparam.model.jacobian import with_jacobian
from reparam.model.sites import NewSite, send_enumerated_prior
from reparam.pytree import Array
from reparam.target.layout import Layout, Slot
from reparam.target.structure import may_be_angle, turned
from reparam.transforms.base import sum_last
from reparam.transforms.circular import wrap
from reparam.transforms.stack import Stack
from reparam.transforms.unconstrain import free_map
from reparam.transforms.wrappers import unwrap


class ParameterCheck(Messenger):
    """Gives a run no density if any distribution's parameter is outside its constraint."""

    log_density: Array = 0.0

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample":
            self.log_density = self.log_density + log_validity(msg["fn"])


class Moved(NamedTuple):
    """A site's unconstrained value `u`, as a map of its standardized value `w`."""

    u: Array
    log_det: Array = 0.0
    # log p(u), where the map knows a more accurate way to it than through `u`.
    log_prior: Array = None
    # Of each element's conditional prior.
    variance: Array = 1.0
    # What is added to `u` for later sites alone.
    offset: Array = None


class Latent(NamedTuple):
    """One site in one run: standardized (`w`), unconstrained (`u`) and in the model (`x`)."""

    w: Array
    u: Array
    x: Array
    # log p(u), log|dx/du| and log|du/dw|.
    log_prior: Array
    log_jacobian: Array
    log_det: Array
    variance: Array


class SetLatents(Messenger):
    """Sets every site of a layout during one run. Here `w` is `u`; a transport overrides `move`.

    `vector` may be split by site already. `log_det` is that of any map that has led to it.
    """

    def __init__(self, layout: Layout, vector: Array, log_det: Array = 0.0) -> None:
        super().__init__()
        self.layout, self.log_det = layout, log_det
        self.given = vector if isinstance(vector, dict) else layout.split(vector)
        self.slots = {slot.name: slot for slot in layout.slots}
        self.latents: dict[str, Latent] = {}
        # Each site's term in the log density of `w`, unless it waits for enumeration.
        self.terms: dict[str, Array] = {}
        self.check = ParameterCheck()
        # Each `obs_mask=`, by the name of the latent that it adds.
        self._masks: dict[str, Array] = {}

    def execute(self, model: Callable[[], Any]) -> Any:
        """Run `model`. Its latents come out as deterministic sites."""

        def place(site: Message) -> Array:
            if site["type"] != "sample" or site["is_observed"] or site["name"] not in self.slots:
                return None
            with at_site(site["name"]):
                latent = self._latent(self.slots[site["name"]], site)
            # The arguments of a site are among the few things that `scan` and `cond` carry out.
            site["args"] = (latent,)
            return latent.x

        vars(place)["latent_names"] = self.slots
        with self, handlers.substitute(substitute_fn=place), self.check:
            result = model()
        self.layout.require_all(self.latents)
        return result

    def run(self, model: Callable[[], Any], values: dict[str, Array] | None = None) -> SetLatents:
        """Run `model` unseen by any active handler, with `values` for sites outside the layout."""
        Call(self.execute, (model,), {}).trace(values or {})
        return self

    def vector(self, field: str) -> Array:
        """One field of `Latent`, over all sites."""
        parts = {n: turned(getattr(self.latents[n], field), s.loop) for n, s in self.slots.items()}
        return self.layout.join(parts)

    @property
    def values(self) -> dict[str, Array]:
        """Each latent, as the model saw it."""
        return {name: latent.x for name, latent in self.latents.items()}

    @property
    def log_prior(self) -> Array:
        """The log density of the vector, without the observed sites' terms."""
        return with_jacobian(sum(self.terms.values(), self.check.log_density), self.log_det)

    @property
    def log_jacobian(self) -> Array:
        """log|det| of the map from the vector to the model's values."""
        own = (site.log_jacobian.sum() + site.log_det.sum() for site in self.latents.values())
        return sum(own, self.log_det)

    def move(self, slot: Slot, site: Message, at_step: Callable) -> tuple[Array, Moved]:
        """A site's `w`, and where it leads. `at_step` picks this step's part of an array."""
        w = at_step(self.given[slot.name])
        return w, Moved(w)

    def _latent(self, slot: Slot, site: Message) -> Latent:
        def at_step(array: Array) -> Array:
            if (step := step_of(site)) is None:
                return array
            return jnp.asarray(array)[len(array) - 1 - step if slot.loop == "reverse" else step]

        fn = site_of(site["fn"])[0]
        free = Stack(free_map(fn.support), event_dim=fn.event_dim)
        enumerated = OuterHandlers.of().enumerated_axes(fn)
        if enumerated and step_of(site) is not None:
            raise ReparamError(
                "it is in a scan and depends on a discrete latent, which NumPyro cannot then sum "
                "out. Use a mixture distribution, or sample with NumPyro's DiscreteHMCGibbs."
            )
        if not isinstance(fn, NewSite) and not enumerated:
            steps = slot.shape[:1] if step_of(site) is not None else ()
            slot.require_shape(steps + fn.shape(site["kwargs"]["sample_shape"]))
        if free.forward_shape(slot.shape) != slot.free_shape or slot.circular > may_be_angle(site):
            raise ReparamError(
                "its support is of another kind than when these coordinates were fitted. Fit "
                "them again for this model, or use the plain model."
            )
        w, (u, log_det, log_prior, variance, offset) = self.move(slot, site, at_step)
        if slot.circular:
            x = wrap(u)
            log_prior = fn.log_prob(x)
            log_jacobian = jnp.zeros_like(log_prior)
        else:
            own, u = u, u if offset is None else u + offset
            x, log_jacobian = free.inverse_and_log_det(u)
            if log_prior is None:
                log_prior = Pushforward(fn, free).log_prob(own)
            else:
                log_prior = sum_last(log_prior, log_prior.ndim - u.ndim + free.codomain.event_dim)
        if jnp.ndim(x) > len(slot.shape):
            raise ReparamError(
                "its bounds depend on a discrete latent, so no one coordinate suits every value "
                "of that latent. Sample a fraction of the range, and scale it in the model."
            )
        if u is not w:
            # Otherwise XLA repeats the transport for every observation that indexes the site.
            x = jax.lax.optimization_barrier(x)
        variance = variance + jnp.zeros_like(u)
        return Latent(w, u, x, log_prior, log_jacobian, jnp.sum(log_det), variance)

    def _keep(self, name: str, latent: Latent, *, stacked: bool) -> None:
        """Store a site's values, after those of any steps that were run apart."""
        parts = [latent if stacked else jax.tree.map(lambda x: x[None], latent)]
        if name in self.latents:
            parts.insert(0, self.latents[name])
        self.latents[name] = (
            jax.tree.map(lambda *x: jnp.concatenate(x), *parts) if parts[1:] else parts[0]
        )

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["is_observed"] and msg["name"].endswith("_observed"):
            self._masks[msg["name"].removesuffix("_observed") + "_unobserved"] = _kept_by(msg["fn"])
        if msg["type"] != "sample" or not any(isinstance(arg, Latent) for arg in msg["args"]):
            return
        (latent,), outside = msg["args"], OuterHandlers.of(self)
        self._keep(name_in_scan(msg), latent, stacked=name_in_scan(msg) == msg["name"])
        log_prior = _weighted(msg, latent)
        if outside.enumerated_axes(msg["fn"]) and not left_control_flow(msg):
            send_enumerated_prior(outside, {**msg, "scale": None}, log_prior)
            log_prior = jnp.zeros(())
        if msg["name"] in self._masks:
            # The data take the place of these elements. With no density they would drift for ever.
            unused = self._masks[msg["name"]] & ~_kept_by(msg["fn"])
            squares = sum_last(latent.u**2, latent.u.ndim - latent.log_prior.ndim)
            log_prior = log_prior.sum() - jnp.where(unused, squares, 0).sum() / 2
        self.terms[msg["name"]] = with_jacobian(log_prior.sum(), latent.log_det.sum())
        make_deterministic(msg, latent.x)


def _kept_by(fn: Any) -> Array:
    """Where a site's batch has a density."""
    _, grouped, mask = unwrap(fn)
    return jnp.all(jnp.array(True if mask is None else mask, ndmin=grouped), range(-grouped, 0))


def _weighted(msg: Message, latent: Latent) -> Array:
    """log p(u) under the site's scale and mask."""
    scale, mask = msg["scale"], numpyro.get_mask()
    if scale is None and (mask is None or msg.get("reparam") == "new"):
        return latent.log_prior
    if left_control_flow(msg):
        # A handler outside the loop has only now reached the site.
        prior = msg["fn"].log_prob(latent.x)
    else:
        prior = with_jacobian(latent.log_prior, latent.log_jacobian, keep=False, included=True)
    if msg.get("reparam") == "new":
        # It has weighed its own Jacobian, and expects ours to be left whole.
        return with_jacobian(scale * prior, latent.log_jacobian)
    # As NumPyro's samplers do, weigh the default map's term along with the prior.
    total = with_jacobian(prior, latent.log_jacobian, weight=None if mask is None else 1.0 * mask)
    return total if scale is None else scale * total
