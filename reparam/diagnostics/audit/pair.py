"""A model and its reference, traced at the same point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from reparam.diagnostics.audit.jacobians.probes import Scores, Space
from reparam.diagnostics.audit.tracing.graph import Values
from reparam.diagnostics.audit.tracing.recording import Law
from reparam.diagnostics.audit.tracing.statements import Statement
from reparam.diagnostics.audit.tracing.traced import Parts, Traced, site_term, thin_support
from reparam.errors import ReparamError, suggest
from reparam.pytree import Array
from reparam.target import Target
from reparam.transforms import supports


class Watched(NamedTuple):
    """At each point: the summands of the difference, and facts about each reference latent."""

    parts: np.ndarray
    inside: np.ndarray
    interior: np.ndarray
    sums: np.ndarray


def _is_interior(fn: dist.Distribution, x: Array) -> Array:
    """Whether some entry is clear of the ends of its support, and of those of the floats."""
    if (ends := supports.ends(fn.support)) is None:
        return jnp.array(False)
    low, high = (jnp.where(jnp.isinf(end), 0, 1e-30 + 1e-6 * jnp.abs(end)) for end in ends)
    return ((x - ends[0] > low) & (ends[1] - x > high) & (jnp.abs(x) < 1e30)).any()


class Pair:
    """`statements` has one for each continuous latent of the reference."""

    def __init__(self, target: Target, reference: Target, to_reference: Callable | None) -> None:
        self._reference, self._to_reference, self._thin = reference, to_reference, dict[str, Any]()
        self.traced = traced = Traced(target, more=self._run_reference)
        values, terms, inside, interior = traced.more
        # Terms that are computed alike cancel exactly, however large they are.
        self._signs = dict.fromkeys([*traced.terms.values(), *terms.values()], 0)
        for sign, own in ((1, traced.terms), (-1, terms)):
            for var in own.values():
                self._signs[var] += sign
        self._signs = {var: sign for var, sign in self._signs.items() if sign}
        self.statements = [self._statement(name, var) for name, var in values.items()]
        self.space = Space(
            traced, [], [*self._signs, *inside.values(), *interior.values(), *values.values()]
        )
        self.narrow = traced.graph.is_narrow([*self._signs, *values.values()])

    def _run_reference(self, values: Parts) -> tuple[Parts, Parts, Parts, Parts]:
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
        return (
            {name: given[name] for name in names},
            {
                name: site_term(trace[name], given.get(name, trace[name]["value"]))
                for name in scored
            },
            {name: trace[name]["fn"].support(given[name]).all() for name in names},
            {name: _is_interior(trace[name]["fn"], given[name]) for name in names},
        )

    def _statement(self, name: str, var: int) -> Statement:
        places = self.traced.places
        # A value that only `to_reference` makes is put where the most names are known.
        place = places.get(name) or max(places.values(), key=lambda own: len(own.names))
        statement = Statement(name, Law("", thin=self._thin[name], place=place), var, residual=var)
        statement.weigh(np.ones(self.traced.graph.shapes[var]))
        return statement

    def watched(self, scores: Scores) -> Watched:
        """What the model's scores say of the reference."""
        cuts = len(self._signs) + len(self.statements) * np.arange(3)
        parts, *facts = np.split(scores.watched, cuts, -1)
        return Watched(parts * list(self._signs.values()), *facts)

    def shortfall(self, given: Values) -> Array:
        """The reference's log density, less the model's."""
        terms = self.traced.graph.run(list(self._signs), given, False)
        return -sum(sign * term for sign, term in zip(self._signs.values(), terms))
