"""JAX's control flow as nodes of a `Graph`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from reparam.diagnostics.audit.tracing.graph import Graph, Like
from reparam.pytree import Array

_MOST_STEPS = 20_000


def add_cond(
    graph: Graph, branches: list[Graph], inputs: list[int], like: Sequence[Like]
) -> list[int]:
    """A `cond` or `switch`. A density inside it stays unseen."""

    def apply(wide: bool, index: Array, *values: Array) -> list[Array]:
        return jax.lax.switch(index, [partial(own.call, wide) for own in branches], *values)

    narrow = any(own.is_narrow(own.outputs) for own in branches)
    return graph.add("cond", inputs, like, apply, narrow=narrow)


def add_while(
    graph: Graph, test: Graph, body: Graph, inputs: list[int], like: Sequence[Like], params: Any
) -> list[int]:
    """A `while` loop that gives up with NaN, since a far probe can make an ODE stiff."""
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def apply(wide: bool, *values: Array) -> list[Array]:
        def goes_on(state: tuple[Array, list[Array]]) -> Array:
            return (state[0] < _MOST_STEPS) & test.call(wide, *values[:first], *state[1])[0]

        def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            return state[0] + 1, body.call(wide, *values[first:second], *state[1])

        count, ends = jax.lax.while_loop(goes_on, step, (0, list(values[second:])))
        spoil = jnp.where(count < _MOST_STEPS, 0.0, jnp.nan)
        return [x + spoil if jnp.issubdtype(x.dtype, jnp.floating) else x for x in ends]

    # A solver's tolerance is about as coarse as float32.
    return graph.add("while", inputs, like, apply, narrow=True)


def add_scan(
    graph: Graph, body: Graph, inputs: list[int], like: Sequence[Like], params: Any
) -> list[int]:
    """A `scan`. Its densities are lifted out by one pass, and fed back in to a second."""
    length = params["length"]
    stepped = sum(graph.shapes[a] != body.shapes[b] for a, b in zip(inputs, body.inputs))
    carried = sum(shape == body.shapes[var] for (shape, _), var in zip(like, body.outputs))
    first, ends = len(inputs) - stepped - carried, body.outputs[:carried]
    carries = dict(zip(body.inputs[first:], ends))

    def add(stacked: list[int], fed: Mapping[int, int], *, final: bool) -> list[int]:
        outer = {**dict(zip(body.inputs, inputs)), **fed}

        def apply(wide: bool, *values: Array) -> list[Array]:
            def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
                given = dict(zip(outer, [*values[:first], *carry, *xs]))
                results = body.run(ends + stacked, given, wide)
                return results[:carried], results[carried:]

            start, xs = list(values[first : first + carried]), list(values[first + carried :])
            last, ys = jax.lax.scan(step, start, xs, length, params["reverse"])
            return last * final + ys

        def behind(var: int) -> list[int]:
            found, more = set[int](), {var}
            while more - found:
                found |= body.ancestors(more, fed.__contains__)
                more = {carries[own] for own in found & carries.keys()}
            return [outer[own] for own in outer if own in found]

        shapes = [body.like(var) for var in ends * final]
        shapes += [((length, *body.shapes[var]), body.dtypes[var]) for var in stacked]
        parents = [behind(var) for var in [*carries] * final + stacked]
        narrow = body.is_narrow(ends + stacked)
        return graph.add("scan", list(outer.values()), shapes, apply, parents, narrow=narrow)

    marks = [(mark, var) for mark, var in body.marks if mark in ("value", "loc", "log_prob")]
    lifted = add([var for _, var in marks], {}, final=False)
    marked = [(mark, var, graph.mark(mark, own)) for (mark, var), own in zip(marks, lifted)]
    fed = {var: own for mark, var, own in marked if mark == "log_prob"}
    return add(body.outputs[carried:], fed, final=True)
