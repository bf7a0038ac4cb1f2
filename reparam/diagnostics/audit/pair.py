"""A model and its reference, traced at the same point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from reparam.diagnostics.audit.jacobians.probes import Scores, Space
from reparam.diagnostics.audit.tracing.recording import Law
from reparam.diagnostics.audit.tracing.remainder import Remainder
from reparam.diagnostics.audit.tracing.statements import Statement
from reparam.diagnostics.audit.tracing.traced import Parts, Traced, site_term, thin_support
from reparam.errors import ReparamError, suggest
from reparam.pytree import Array
from reparam.target import Target
from reparam.transforms import supports


class ReferenceValues(NamedTuple):
    """At each point, for each latent of the reference."""

    # Whether it is in its support, its first entry's distance from the ends, and that entry.
    inside: np.ndarray
    margin: np.ndarray
    first: np.ndarray


def _margin(fn: dist.Distribution, x: Array) -> Array:
    ends = supports.ends(fn.support)
    return jnp.zeros(1) if ends is None else jnp.minimum(x - ends[0], ends[1] - x)


class Pair:
    """`statements` has one for each continuous latent of the reference."""

    def __init__(self, target: Target, reference: Target, to_reference: Callable | None) -> None:
        self._reference, self._to_reference, self._thin = reference, to_reference, dict[str, Any]()
        self.traced = traced = Traced(target, more=self._run_reference)
        values, total, inside, margins, firsts = traced.more
        # Terms that are computed alike cancel exactly, however large they are.
        self.rest = Remainder(traced, [], traced.graph.difference(traced.total, total))
        self.statements = [self._statement(name, var) for name, var in values.items()]
        self.space = Space(
            traced, self.statements, [*inside.values(), *margins.values(), *firsts.values()]
        )
        self.narrow = traced.graph.is_narrow([*self.rest.terms, *values.values()])

    def _run_reference(self, values: Parts) -> tuple[Parts, Array, Parts, Parts, Parts]:
        reference, names = self._reference, self._reference.names("latent")
        values = values | (self._to_reference(dict(values)) if self._to_reference else {})
        for name in reference.names("latent", "discrete"):
            shape = reference.sites[name].shape
            if name not in values or jnp.shape(values[name]) != shape:
                raise ReparamError(
                    f"Site {name!r}: the model has no value of shape {shape} for this latent of "
                    "the reference. Add a deterministic site of that name, or pass "
                    f"to_reference=. {'' if name in values else suggest(name, values)}"
                )
        given = {name: jnp.asarray(values[name]) for name in reference.names("latent", "discrete")}
        trace = reference.trace(given)
        self._thin = {name: thin_support(trace[name]) for name in names}
        scored = reference.names("latent", "discrete", "observed", "factor")
        terms = (site_term(trace[name], given.get(name, trace[name]["value"])) for name in scored)
        return (
            {name: given[name] for name in names},
            sum(terms),
            {name: trace[name]["fn"].support(given[name]).all() for name in names},
            {name: jnp.ravel(_margin(trace[name]["fn"], given[name]))[:1] for name in names},
            {name: jnp.ravel(given[name])[:1] for name in names},
        )

    def _statement(self, name: str, var: int) -> Statement:
        places = self.traced.places
        # A value that only `to_reference` makes is put where the most names are known.
        place = places.get(name) or max(places.values(), key=lambda own: len(own.names))
        statement = Statement(name, Law(thin=self._thin[name], place=place), var, residual=var)
        statement.weigh(np.ones(self.traced.graph.shapes[var]))
        return statement

    def reference_values(self, scores: Scores) -> ReferenceValues:
        """What the model's scores say of the reference."""
        return ReferenceValues(*np.split(scores.watched, 3, -1))
