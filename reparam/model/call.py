"""A model with its arguments."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from reparam.errors import ReparamError
from reparam.model.internals import Message, only
from reparam.pytree import Array, is_array


def signature_of(fn: Callable) -> inspect.Signature:
    """That of a user's function, whose annotations may name things that were never imported."""
    return inspect.signature(fn, annotation_format=Format.FORWARDREF)


class _ArrayObservations(Messenger):
    """Makes each observation an array that the model's density can take."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or not msg["is_observed"]:
            return
        if not is_array(msg["value"]):
            msg["value"] = np.asarray(msg["value"])


class _Unseeded(Messenger):
    """Drops the keys of a model's own `seed`, with which every draw would be the same."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] in ("sample", "control_flow"):
            msg["kwargs"]["rng_key"] = None


@dataclass(frozen=True)
class Call:
    """A model with its arguments."""

    model: Callable
    args: tuple
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, model: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Call:
        """Check a user's `model`, `model_args` and `model_kwargs`."""
        if not callable(model):
            raise ReparamError(f"the model is {model!r}. Pass the key first, and then a function.")
        if not isinstance(args, tuple | list):
            raise ReparamError("model_args is not a tuple. For one argument, write (y,).")
        return cls(model, tuple(args), dict(kwargs or {}))

    def __call__(self) -> Any:
        with _ArrayObservations():
            return self.model(*self.args, **self.kwargs)

    def require_arguments(self) -> None:
        """Refuse arguments that do not fit the model's signature."""
        try:
            signature_of(self.model).bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise ReparamError(
                f"the model cannot take these arguments ({error}). Pass its own, in model_args "
                "and model_kwargs, or after the params in a new guide's sample_posterior."
            ) from None

    def to(self, model: Callable) -> Call:
        """Another model, with the same arguments."""
        return Call(model, self.args, self.kwargs)

    def under(self, handler: Callable, **options: Any) -> Call:
        """The same call, with the model wrapped in a handler."""
        return self.to(handler(self.model, **options))

    def _trace(self, rng_key: Array, **substitution: Any) -> dict[str, Message]:
        model = handlers.substitute(handlers.seed(_Unseeded(self), rng_key), **substitution)
        with only([]):
            return handlers.trace(model).get_trace()

    def trace(self, values: dict[str, Array], rng_key: Array = 0) -> dict[str, Message]:
        """The trace with these sample sites set, hidden from any active handlers."""
        return self._trace(rng_key, data=values)

    def initial_trace(self, strategy: Callable, rng_key: Array = 0) -> dict[str, Message]:
        """The same, with the latents set by an init strategy."""
        return self._trace(rng_key, substitute_fn=strategy)
