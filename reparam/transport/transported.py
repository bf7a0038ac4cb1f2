"""A model whose continuous latents all come from one site."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from reparam.devices import full_precision
from reparam.errors import ReparamError
from reparam.model.call import Call
from reparam.model.handler import Plain
from reparam.model.internals import Message, OuterHandlers, make_deterministic, sample_message
from reparam.model.sites import CombinedSite, OneSiteModel
from reparam.pytree import Array
from reparam.target.layout import Layout
from reparam.transforms.base import as_float
from reparam.transport.coordinates import Coordinates, Transport


class _FromPrior(Messenger):
    """Draws a layout's sites as the plain model would, and reports them as deterministic."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.slots = {slot.name: slot for slot in layout.slots}
        self.free: dict[str, Array] = {}
        self.others: dict[str, Array] = {}

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or msg["is_observed"] or msg["name"] not in self.slots:
            return
        x = as_float(OuterHandlers.of(self).draw(msg) if msg["value"] is None else msg["value"])
        slot = self.slots[msg["name"]]
        slot.require_shape(x.shape)
        self.free[slot.name] = slot.unconstrain({**msg, "value": x})
        make_deterministic(msg, x)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] in ("param", "plate") or (
            msg["type"] == "sample" and not msg["is_observed"]
        ):
            self.others[msg["name"]] = msg["value"]


class Transported(OneSiteModel):
    """An ordinary NumPyro model, with one latent site `name`: the `z` of some coordinates.

    The original sites are deterministic. If any of them is pinned, the plain model runs instead.
    """

    def __init__(self, model: Callable, coordinates: Coordinates, name: str) -> None:
        functools.update_wrapper(self, model, assigned=(), updated=())
        self.model, self.coordinates, self.name = model, coordinates, name
        self.transform = coordinates.transform

    def _is_pinned(self, outside: OuterHandlers) -> bool:
        layout = self.coordinates.layout
        probes = [(slot.name, slot.shape) for slot in layout.slots]
        probes += [(name, ()) for name in layout.aliases]
        return any(
            outside.supplied(sample_message(name, CombinedSite(constraints.real, shape)))
            is not None
            for name, shape in probes
        )

    @full_precision()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, outside, layout = (
            Call(self.model, args, kwargs),
            OuterHandlers.of(),
            self.coordinates.layout,
        )
        if outside.has(Plain) or self._is_pinned(outside):
            return call()
        if outside.weighs() or outside.has_plate():
            raise ReparamError(
                f"Site {self.name!r}: a scale, mask or plate around this model would also act on "
                "its Jacobian. Put that handler around the plain model, and fit again."
            )
        probe = sample_message(self.name, CombinedSite(constraints.real, (layout.dim,)))
        supplied = outside.supplied(probe)
        z = outside.start_value(probe) if supplied is None else supplied.value
        if z is None:
            prior = _FromPrior(layout)
            with prior:
                result = call()
            layout.require_all(prior.free)
            handler = Transport(self.coordinates, layout.join(prior.free), inverse=True)
            w = handler.run(call, prior.others).vector("w")
            drawn, log_det = self.transform.forward_and_log_det(w)
            handler.log_det -= log_det
        else:
            handler, drawn = self.coordinates.at(jnp.asarray(z)), None
            result = handler.execute(call)
        fn = CombinedSite(
            constraints.real, (layout.dim,), 0, handler.log_prior, handler.log_jacobian
        )
        outside.send(sample_message(self.name, fn, value=drawn, reparam="new"))
        return result
