"""A model with its arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from numpyro import handlers
from numpyro.primitives import Messenger

from reparam.errors import ReparamError
from reparam.model.internals import Message, only
from reparam.pytree import Array, is_traced


class _JaxObservations(Messenger):
    """NumPyro checks NumPy data with NumPy, which fails on a bound that depends on a latent."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["is_observed"] and is_traced(msg["fn"].support):
            msg["value"] = jnp.asarray(msg["value"])


@dataclass(frozen=True)
class Call:
    """A model with its arguments."""

    model: Callable
    args: tuple
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, model: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> "Call":
        """Check a user's `model`, `model_args` and `model_kwargs`."""
        if not callable(model):
            raise ReparamError(f"the model is {model!r}. Pass the key first, and then a function.")
        if not isinstance(args, tuple | list):
            raise ReparamError("model_args is not a tuple. For one argument, write (y,).")
        return cls(model, tuple(args), dict(kwargs or {}))

    def __call__(self) -> Any:
        with _JaxObservations():
            return self.model(*self.args, **self.kwargs)

    def to(self, model: Callable) -> "Call":
        """Another model, with the same arguments."""
        return Call(model, self.args, self.kwargs)

    def under(self, handler: Callable, **options: Any) -> "Call":
        """The same call, with the model wrapped in a handler."""
        return self.to(handler(self.model, **options))

    def trace(self, values: dict[str, Array], rng_key: Array = 0) -> dict[str, Message]:
        """The trace with these sample sites set, hidden from any active handlers."""
        with only([]):
            return handlers.trace(
                handlers.substitute(handlers.seed(self, rng_key), values)
            ).get_trace()

    def initial_trace(self, strategy: Callable, rng_key: Array = 0) -> dict[str, Message]:
        """The same, with the latents set by an init strategy."""
        model = handlers.substitute(handlers.seed(self, rng_key), substitute_fn=strategy)
        with only([]):
            return handlers.trace(model).get_trace()
