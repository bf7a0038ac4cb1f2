"""A model whose continuous latents all come from one site."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from reparam.densities.pushforward import site_of
from reparam.errors import ReparamError
from reparam.model.chart import Chart
from reparam.model.handler import Plain
from reparam.model.internals import Message, Outside, make_deterministic, only, sample_message
from reparam.model.placement import Placement, require_all, require_fit
from reparam.model.sites import Carrier
from reparam.model.survey import Call
from reparam.pytree import Array
from reparam.transforms.base import Transform, as_float
from reparam.transforms.unconstrain import free_map


class _FromPrior(Messenger):
    """Draws a chart's sites as the plain model would, and reports them as deterministic."""

    def __init__(self, chart: Chart) -> None:
        super().__init__()
        self.slots = {slot.name: slot for slot in chart.slots}
        self.free: dict[str, Array] = {}
        self.others: dict[str, Array] = {}

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or msg["is_observed"] or msg["name"] not in self.slots:
            return
        x = as_float(Outside.of(self).draw(msg) if msg["value"] is None else msg["value"])
        require_fit(self.slots[msg["name"]], x.shape)
        self.free[msg["name"]] = _unconstrained(msg, x)
        make_deterministic(msg, x)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] in ("param", "plate") or (
            msg["type"] == "sample" and not msg["is_observed"]
        ):
            self.others[msg["name"]] = msg["value"]


def locate_in(chart: Chart, call: Call, fixed: Callable[[], Any]) -> Array:
    """The chart's vector for one run of `fixed`, which is `call` with its latents seeded or set."""
    with only([]):
        trace = handlers.trace(fixed).get_trace()
    free = {
        slot.name: _unconstrained(trace[slot.name], trace[slot.name]["value"])
        for slot in chart.slots
    }
    placement = Placement(chart, free, "u")
    placement.run_hidden(call)
    return placement.vector("w")


def _unconstrained(site: Message, x: Array) -> Array:
    return free_map(site_of(site["fn"])[1].support)(x)


class Transported:
    """An ordinary NumPyro model, with one latent site `name`: `transform` of a chart's vector.

    The original sites are deterministic. If any of them is pinned, the plain model runs instead.
    """

    def __init__(self, model: Callable, chart: Chart, transform: Transform, name: str) -> None:
        self.model, self.chart, self.transform, self.name = model, chart, transform, name

    def _is_pinned(self, outside: Outside) -> bool:
        probes = [(slot.name, slot.shape) for slot in self.chart.slots]
        probes += [(name, ()) for name in self.chart.aliases]
        return any(
            outside.supply(sample_message(name, Carrier(constraints.real, shape))) is not None
            for name, shape in probes
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, outside, chart = Call(self.model, args, kwargs), Outside.of(), self.chart
        if outside.has(Plain) or self._is_pinned(outside):
            return call()
        if outside.weighs() or outside.has_plate():
            raise ReparamError(
                f"Site {self.name!r}: a scale, mask or plate around this model would also act on "
                "its Jacobian. Put that handler around the plain model, and fit again."
            )
        probe = sample_message(self.name, Carrier(constraints.real, (chart.dim,)))
        supply = outside.supply(probe)
        z = outside.start_value(probe) if supply is None else supply.value
        if z is None:
            prior = _FromPrior(chart)
            with prior:
                result = call()
            require_all(chart, prior.free)
            placement = Placement(chart, prior.free, "u")
            placement.run_hidden(call, prior.others)
            drawn, log_det = self.transform.forward_and_log_det(placement.vector("w"))
            log_det = -log_det
        else:
            w, log_det = self.transform.inverse_and_log_det(jnp.asarray(z))
            placement, drawn = Placement(chart, chart.split(w)), None
            result = placement.execute(call)
        terms = (placement.log_density + log_det, placement.log_jacobian + log_det)
        fn = Carrier(constraints.real, (chart.dim,), 0, *terms)
        outside.send(sample_message(self.name, fn, value=drawn, reparam="new"))
        return result
