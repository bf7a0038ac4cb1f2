"""Handlers for running a model forwards."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from numpyro.primitives import Messenger

from reparam.model.internals import Message, OuterHandlers


class Forget(Messenger):
    """Draws the named sites afresh, also inside `scan` and `cond`."""

    def __init__(self, fn: Callable, names: Sequence[str]) -> None:
        super().__init__(fn)
        self.names = names

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            OuterHandlers([]).wrap_bodies(msg, lambda body: Forget(body, self.names))
        elif msg.get("is_observed") and msg["name"] in self.names:
            # Data may be longer than its distribution's batch, which then repeats.
            fn = msg["fn"]
            batch = jnp.shape(msg["value"])[: jnp.ndim(msg["value"]) - fn.event_dim]
            msg.update(
                fn=fn.expand(jnp.broadcast_shapes(batch, fn.batch_shape)),
                value=None,
                is_observed=False,
            )


class WholeData(Messenger):
    """Turns subsampling off."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate":
            msg["args"], msg["value"] = (msg["args"][0], None), jnp.arange(msg["args"][0])
