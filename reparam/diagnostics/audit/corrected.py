"""A model with its faults mended."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.primitives import Messenger

from reparam.diagnostics.audit.jacobians.determinants import Term
from reparam.diagnostics.audit.tracing.graph import Values
from reparam.diagnostics.audit.tracing.remainder import Remainder
from reparam.diagnostics.audit.tracing.traced import Traced
from reparam.errors import ReparamError
from reparam.pytree import Array, is_traced, namespace


class Correction(NamedTuple):
    """What to add to the log density, given the graph's inputs, and the variables that it reads."""

    term: Callable[[Values], Array]
    reads: list[int]


def needed(term: Term, multiple: float = 1.0) -> Correction:
    """A multiple of a Jacobian term, in a form that JAX can differentiate."""

    def total(given: Values) -> Array:
        entries = {}
        for slopes in term.picks:
            rows, columns, _ = slopes.pattern
            sums = slopes.products(given, jnp.asarray(slopes.seeds(), float), False)
            entries[slopes] = sums[slopes.colours[columns], rows]
        return float(multiple) * (term.log_dets(entries)[1] * term.weights).sum()

    return Correction(total, [s.residual for s in term.statements])


def without(rest: Remainder, index: np.ndarray) -> Correction:
    """What takes these terms of the rest out of the log density."""
    used = [rest.terms[i] for i in index]
    return Correction(lambda given: -rest.contributions(given, False)[0][index].sum(), used)


class Corrected(Messenger):
    """Runs the model, and adds one factor."""

    def __init__(self, traced: Traced, corrections: list[Correction]) -> None:
        super().__init__(traced.target.call.model)
        self._traced, self._corrections = traced, corrections

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        traced, target = self._traced, self._traced.target
        with handlers.trace() as trace:
            result = self.fn(*args, **kwargs)
        # A run that draws the data is a prediction, which no factor affects.
        if not all(trace.get(name, {}).get("is_observed") for name in target.names("observed")):
            return result
        is_same, given = self._has_audited(args, kwargs), {}
        used = traced.latents_of(*(var for own in self._corrections for var in own.reads))
        for name, var in traced.latents.items():
            shape, dtype = traced.graph.like(var)
            is_summed = jnp.shape(trace[name]["value"]) != shape
            if is_summed and name in used:
                raise ReparamError(
                    f"Site {name!r}: the correction depends on this latent, so it cannot be summed "
                    "out. Paste the report's fix into the model instead."
                )
            given[var] = jnp.zeros(shape, dtype) if is_summed else jnp.asarray(trace[name]["value"])
        total = sum(own.term(given) for own in self._corrections)
        numpyro.factor("jacobian_correction", jnp.where(is_same, total, jnp.nan))
        return result

    def _has_audited(self, args: tuple, kwargs: dict[str, Any]) -> Array:
        """The terms were derived for the audited arguments, and would be stale for any others."""
        call = self._traced.target.call
        sides = ((args, kwargs), (call.args, call.kwargs))
        own, audited = (jax.tree.leaves((list(a), k)) for a, k in sides)
        same = [len(own) == len(audited)]
        for a, b in zip(own, audited):
            if a is not b:
                is_real = np.asarray(b).dtype.kind == "f"
                same.append(namespace(a, b).array_equal(a, b, equal_nan=is_real))
        if not all(flag for flag in same if not is_traced(flag)):
            raise ReparamError(
                "the corrected model holds the terms for the audited arguments, and these are "
                "others. Audit with these, or paste the report's fix into the model."
            )
        return jnp.array(same).all()
