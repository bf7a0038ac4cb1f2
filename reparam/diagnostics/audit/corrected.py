"""A model with its faults mended."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers

from reparam.diagnostics.audit.jacobians.determinants import Term
from reparam.diagnostics.audit.tracing.graph import Values
from reparam.diagnostics.audit.tracing.traced import Traced
from reparam.errors import ReparamError
from reparam.pytree import Array, is_traced

# What to add to the log density, given the latents by the graph's variables.
Correction = Callable[[Values], Array]


def needed(term: Term, multiple: float = 1.0) -> Correction:
    """A multiple of a Jacobian term, in a form that JAX can differentiate."""

    def correction(given: Values) -> Array:
        entries = {}
        for slopes in term.picks:
            rows, columns, _ = slopes.pattern
            sums = slopes.products(given, jnp.asarray(slopes.seeds(), float), False)
            entries[slopes] = sums[slopes.colours[columns], rows]
        return multiple * (term.log_dets(entries)[1] * term.weights).sum()

    return correction


@dataclass(eq=False)
class Corrected:
    """Runs the model, and adds one factor."""

    traced: Traced
    corrections: list[Correction]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        traced, call = self.traced, self.traced.target.call
        with handlers.trace() as trace:
            result = call.model(*args, **kwargs)
        sites, given = traced.target.sites, {}
        # A run that draws the data is a prediction, which no factor affects.
        if any(not trace[name].get("is_observed") for name in traced.target.names("observed")):
            return result
        self._require_same(args, kwargs)
        for name, var in traced.latents.items():
            if jnp.shape(trace[name]["value"]) != sites[name].shape:
                raise ReparamError(
                    f"Site {name!r}: the corrected model needs one value of this latent, and "
                    "cannot sum it out. Paste the report's fix into the model instead."
                )
            given[var] = jnp.asarray(trace[name]["value"])
        numpyro.factor("jacobian_correction", sum(own(given) for own in self.corrections))
        return result

    def _require_same(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """The terms were derived for the audited arguments, and would be stale for any others."""
        call = self.traced.target.call
        own, audited = (
            jax.tree.leaves((list(a), k)) for a, k in ((args, kwargs), (call.args, call.kwargs))
        )

        def is_same(a: Any, b: Any) -> bool:
            return a is b or (not is_traced(a) and np.array_equal(a, b))

        if len(own) != len(audited) or not all(map(is_same, own, audited)):
            raise ReparamError(
                "the corrected model holds the terms for the audited arguments, and these are "
                "others, or are traced. Pass the same ones, or paste the report's fix instead."
            )
