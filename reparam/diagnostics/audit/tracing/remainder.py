"""A model's log density with each stated density set to zero.

What is left holds every Jacobian term, however the user has split it among factors.
"""

from collections.abc import Callable
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from reparam.diagnostics.audit.tracing.graph import Values
from reparam.diagnostics.audit.tracing.statements import Statement
from reparam.diagnostics.audit.tracing.traced import Traced
from reparam.pytree import Array

_LINEAR = {
    "add", "add_any", "sub", "neg", "reduce_sum", "broadcast_in_dim", "reshape", "squeeze", "slice",
    "transpose", "concatenate", "stack", "unstack", "split", "cumsum", "convert_element_type",
    "log_prob",
}  # fmt: skip
# Linear while the operands at these positions are fixed.
_LINEAR_GIVEN = {
    "mul": (0, 1), "dot_general": (0, 1), "div": (1,), "select_n": (0,), "gather": (1,),
}  # fmt: skip


class Remainder:
    """The variable `total`, with the densities of `statements` set to zero, as a sum of terms."""

    def __init__(self, traced: Traced, statements: list[Statement], total: int) -> None:
        self.traced, self.statements, self.total = traced, statements, total
        self.log_probs = [var for s in statements for var in s.log_probs]
        graph, stated = traced.graph, set(self.log_probs)

        def is_term(var: int) -> bool:
            return var in stated or not traced.latents_of(var) or not self._is_linear(var)

        def summands(var: int) -> set[int]:
            return set(filter(is_term, graph.ancestors([var], is_term))) - stated

        self.by_site = {name: summands(term) for name, term in traced.terms.items()}
        self.terms = sorted(filter(traced.latents_of, summands(total)))
        # The sum of the sizes of the weights on each term's entries.
        self.coefficients = np.zeros(len(self.terms))
        behind = [graph.ancestors([var], stated.__contains__) for var in self.terms]
        self.latents = [{n for n, var in traced.latents.items() if var in own} for own in behind]
        probabilities = {var for mark, var in graph.marks if mark == "probability"}
        probabilities -= graph.ancestors(s.value for s in statements)
        self.holds_probability = np.array([bool(own & probabilities) for own in behind], bool)

    def _is_linear(self, var: int) -> bool:
        graph, op = self.traced.graph, self.traced.graph.op(var)
        fixed = (
            not self.traced.latents_of(graph.parents[var][i]) for i in _LINEAR_GIVEN.get(op, ())
        )
        is_real = all(graph.is_real(own) for own in graph.parents[var])
        return (op in _LINEAR and is_real) or any(fixed)

    def _stand_ins(self, level: Array) -> dict[int, Array]:
        graph = self.traced.graph
        return {
            var: level * jnp.sin(var + jnp.arange(graph.size(var))).reshape(graph.shapes[var])
            for var in self.log_probs
        }

    def contributions(self, given: Values, wide: bool) -> tuple[Array, Array]:
        """What each term adds to the total, and its coefficient."""
        graph, given = self.traced.graph, {**given, **self._stand_ins(0.0)}
        values = graph.run(self.terms, given, wide)

        def total(terms: list[Array]) -> Array:
            return graph.run([self.total], given | dict(zip(self.terms, terms)), wide)[0]

        weights = jax.grad(total)(values)
        sums = [jnp.where(weight == 0, 0, weight * x).sum() for weight, x in zip(weights, values)]
        return jnp.array(sums), jnp.array([jnp.abs(weight).sum() for weight in weights])

    @cached_property
    def _program(self) -> Callable:
        traced = self.traced

        def run(constants: Values, x: Array, level: Array) -> tuple[Array, Array, Values]:
            given = {**constants, **traced.split(x)}

            def total(log_probs: Values) -> Array:
                return traced.graph.run([self.total], {**given, **log_probs}, True)[0]

            return *self.contributions(given, True), jax.grad(total)(self._stand_ins(level))

        return traced.graph.compile(run, [self.total])

    def at(self, points: np.ndarray) -> np.ndarray:
        """The contributions at each point."""
        rows = [self._program(x, 0.0)[0] for x in points] if self.terms else []
        return np.array(rows).reshape(len(points), len(self.terms))

    def jittered(self, points: np.ndarray) -> np.ndarray:
        """The sum at each point, had the model's constants been rounded the other way."""
        graph, rng = self.traced.graph, np.random.default_rng(0)
        changed = {
            var: x
            + rng.choice([-1.0, 1.0], x.shape) * np.spacing(x) * (x != np.round(x).clip(-1e4, 1e4))
            for var, x in graph.constants.items()
            if graph.is_real(var)
        }

        def run(_: Values, constants: Values, x: Array) -> Array:
            return self.contributions({**constants, **self.traced.split(x)}, True)[0].sum()

        program = graph.compile(run, [])
        return np.array([program(changed, x) for x in points])

    def weigh(self, points: np.ndarray) -> None:
        """Find each statement's weights. They must be the same at every one of these points."""
        graph = self.traced.graph
        _, coefficients, found = zip(
            *(self._program(x, float(i > 0)) for i, x in enumerate(points))
        )
        self.coefficients = coefficients[0]
        for s in self.statements:
            shape = graph.shapes[s.value]
            first, *others = (
                sum(_per_entry(own[var], shape, s.law.event_dim) for var in s.log_probs)
                for own in found
            )
            s.mixed = not all(np.allclose(first, own, 1e-5, 1e-9) for own in others)
            s.weigh(np.round(np.nanmax([first, *others], 0), 9) if s.mixed else np.round(first, 9))


def _per_entry(weights: np.ndarray, shape: tuple[int, ...], event_dim: int) -> np.ndarray:
    batch = shape[: len(shape) - event_dim]
    weights = np.sum(weights, tuple(range(np.ndim(weights) - len(batch))))
    weights = weights.sum(tuple(i for i, size in enumerate(batch) if size == 1), keepdims=True)
    return np.broadcast_to(weights.reshape(batch + (1,) * event_dim), shape)
