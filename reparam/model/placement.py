"""Running a model with every latent set from a chart's vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from numpyro import handlers
from numpyro.primitives import Messenger

from reparam.densities.pushforward import Pushforward, site_of
from reparam.errors import ReparamError, at_site
from reparam.model.chart import Chart, Slot
from reparam.model.internals import Message, Outside, left_control_flow, make_deterministic, step_of
from reparam.model.priors import UNKNOWN, prior_of
from reparam.model.sites import Coordinate, NewSite, send_enumerated_prior
from reparam.model.survey import Call
from reparam.model.transport import Transport
from reparam.pytree import Array, Shape
from reparam.transforms.stack import Stack
from reparam.transforms.unconstrain import free_map


class Placed(NamedTuple):
    """One site in one run: standardized (`w`), unconstrained (`u`) and in the model (`x`)."""

    w: Array
    u: Array
    x: Array
    # log p(x) + log|dx/dw|, and log|dx/dw|.
    log_density: Array
    log_jacobian: Array
    # The variance of each element's conditional prior, where the site has a transport.
    variance: Array


def require_fit(slot: Slot, shape: Shape) -> None:
    """Refuse a site whose shape is not the one that the chart was made for."""
    if shape != slot.shape:
        raise ReparamError(
            f"Site {slot.name!r}: it has shape {shape}, and these coordinates were fitted for "
            f"{slot.shape}. Fit them again for this data, or use the plain model."
        )


def require_all(chart: Chart, met: Any) -> None:
    """Refuse a run in which some site of the chart was not a latent."""
    for slot in chart.slots:
        if slot.name not in met:
            raise ReparamError(
                f"Site {slot.name!r}: these coordinates include it, but the model now has no such "
                "latent. Fit them again for this model, or use the plain model."
            )


class Placement(Messenger):
    """Sets every site of a chart during one run, and collects their densities.

    `given` holds each site's `w` or `u`, as `level` says.
    """

    def __init__(
        self,
        chart: Chart,
        given: dict[str, Array],
        level: str = "w",
        nudges: dict[str, Array] | None = None,
    ) -> None:
        super().__init__()
        self.chart, self.given, self.level, self.nudges = chart, given, level, nudges or {}
        self.slots = {slot.name: slot for slot in chart.slots}
        self.placed: dict[str, Placed] = {}
        self.log_density: Array = 0.0

    def execute(self, model: Callable[[], Any]) -> Any:
        """Run `model`. Its latents come out as deterministic sites."""

        def place(site: Message) -> Array:
            if site["type"] != "sample" or site["is_observed"] or site["name"] not in self.slots:
                return None
            with at_site(site["name"]):
                placed = self._place(self.slots[site["name"]], site)
            # The arguments of a site are among the few things that `scan` and `cond` carry out.
            site["args"] = (placed,)
            return placed.x

        vars(place)["unconstrains"] = True
        with self, handlers.substitute(substitute_fn=place):
            result = model()
        require_all(self.chart, self.placed)
        return result

    def run_hidden(self, model: Callable[[], Any], values: dict[str, Array] | None = None) -> None:
        """Run `model` unseen by any active handler, with `values` for sites outside the chart."""
        Call(self.execute, (model,), {}).trace(values or {})

    def vector(self, level: str) -> Array:
        """All sites' `w` or `u`."""
        return self.chart.join(
            {name: getattr(placed, level) for name, placed in self.placed.items()}
        )

    @property
    def log_jacobian(self) -> Array:
        """log|det dx/dw| over all sites."""
        return sum(placed.log_jacobian.sum() for placed in self.placed.values())

    def _known(self, name: str) -> Array:
        return self.placed[name].u if self.slots[name].kind else self.given[name]

    def _place(self, slot: Slot, site: Message) -> Placed:
        def now(array: Array) -> Array:
            if (step := step_of(site)) is None:
                return array
            return jnp.asarray(array)[len(array) - 1 - step if slot.loop == "reverse" else step]

        fn = site_of(site["fn"])[0]
        if not isinstance(fn, NewSite) and not Outside.of().enumerated_axes(fn):
            steps = slot.shape[:1] if step_of(site) is not None else ()
            require_fit(slot, steps + fn.shape(site["kwargs"]["sample_shape"]))
        free = Stack(free_map(fn.support), event_dim=fn.event_dim)
        w = u = now(self.given[slot.name])

        def log_prob(u: Array) -> Array:
            return Pushforward(fn, free).log_prob(u)

        if slot.kind is None:
            x, log_det = free.inverse_and_log_det(u)
            return Placed(w, u, x, log_prob(u), log_det, jnp.ones_like(u))
        own = site["fn"].law.base_dist if isinstance(site["fn"], Coordinate) else site["fn"]
        prior = UNKNOWN if slot.kind == UNKNOWN.kind else prior_of(own)
        if prior is None or prior.kind != slot.kind:
            raise ReparamError("its prior's family has changed. Fit the coordinates again.")
        evidence = self.chart.evidence[slot.name]
        features = jnp.concatenate(
            [jnp.zeros(0), *(jnp.ravel(self._known(n)) for n in slot.features)]
        )
        per_element = {
            k: now(getattr(evidence, k))
            for k in ("precision", "mean", "slopes", "pulls", "anchors")
        }
        neighbours = [now(self._known(name)) for name in slot.neighbours]
        mean, precision = evidence.replace(**per_element).at(features, neighbours)
        transport = Transport(prior, mean, precision, evidence.active, log_prob)
        if self.level != "w":
            w = transport.standardize(u)
        u, log_density, log_det = transport.move(
            w, now(self.nudges[slot.name]) if self.nudges else 0.0
        )
        x, default = free.inverse_and_log_det(u)
        # Otherwise XLA repeats the transport for every observation that indexes the site.
        x = jax.lax.optimization_barrier(x)
        variance = (prior.scale**2).sum(-1) if prior.kind == "matrix" else prior.scale**2
        variance = jnp.expand_dims(variance, -1) if prior.kind == "walk" else variance
        return Placed(w, u, x, log_density, log_det + default.sum(), variance + jnp.zeros_like(u))

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or not any(isinstance(arg, Placed) for arg in msg["args"]):
            return
        (placed,), fn = msg["args"], msg["fn"]
        name, outside = msg["name"], Outside.of(self)
        self.placed[name] = placed
        log_density, mask = placed.log_density, numpyro.get_mask()
        if msg.get("reparam") == "new":
            # It has weighed its own Jacobian, and expects ours to be left whole.
            if msg["scale"] is not None:
                log_density = (
                    msg["scale"] * (log_density - placed.log_jacobian) + placed.log_jacobian
                )
        elif msg["scale"] is not None or (mask is not None and self.slots[name].kind is None):
            # As NumPyro's samplers do, weigh the default map's term along with the prior.
            prior = (
                fn.log_prob(placed.x)
                if left_control_flow(msg)
                else log_density - placed.log_jacobian
            )
            default = placed.log_jacobian * (1.0 if mask is None else mask)
            log_density = (prior + default) * (1.0 if msg["scale"] is None else msg["scale"])
        if outside.enumerated_axes(fn) and not left_control_flow(msg):
            send_enumerated_prior(outside, {**msg, "scale": None}, log_density)
        else:
            self.log_density = self.log_density + log_density.sum()
        make_deterministic(msg, placed.x)


def density_of(placement: Placement, model: Callable[[], Any]) -> Callable[[], None]:
    """A model with no continuous latents, whose log density is that of the placement's `w`."""

    def placed() -> None:
        placement.execute(model)
        numpyro.factor("_reparam_priors", placement.log_density)

    return placed


def values_at(chart: Chart, vector: Array, model: Callable[[], Any]) -> dict[str, Array]:
    """Each site's value, as `model` sees it, at this vector."""
    placement = Placement(chart, chart.split(vector))
    placement.run_hidden(model)
    return {name: placed.x for name, placed in placement.placed.items()}
