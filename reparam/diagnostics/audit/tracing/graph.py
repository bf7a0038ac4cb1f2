"""A traced function as a flat graph, which can be cut, edited, and run again in float64.

Rounding in float32 would hide a small Jacobian term, or fake one. Tracing a second time in float64
is no way out, since a model need not run there.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reparam.concrete import quick_jit
from reparam.pytree import Array, Shape

Values = Mapping[int, Array]
Like = tuple[Shape, Any]

# Numbers computed in one run, past which optimizing the program pays.
LARGE = 500_000


class Mark(str):
    """What `checkpoint_name` attaches to a value: its role, and a note. It prints as the role."""

    note: Any

    def __new__(cls, role: str, note: Any = None) -> Mark:
        mark = super().__new__(cls, role)
        mark.note = note
        return mark


@dataclass(eq=False)
class Node:
    """One operation. `apply` takes whether to work in float64, and then the inputs."""

    op: str
    inputs: list[int]
    outputs: list[int]
    apply: Callable[..., Sequence[Array]]
    params: Mapping[str, Any] = field(default_factory=dict)
    # Whether it always runs in the precision in which it was traced.
    narrow: bool = False


def widened(dtype: Any, wide: bool) -> Any:
    """float64 in place of any float type, if `wide`."""
    is_float = isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)
    return np.dtype("float64") if wide and is_float else dtype


def cast(x: Array, dtype: Any) -> Array:
    """`astype`, which also leaves a key alone."""
    return x if x.dtype == dtype else x.astype(dtype)


class Graph:
    """Variables are numbers. `flatten` builds one."""

    def __init__(self, like: Sequence[Like]) -> None:
        self.shapes: list[Shape] = []
        self.dtypes: list[Any] = []
        # What each variable is computed from directly, and the inputs behind that.
        self.parents: list[list[int]] = []
        self.sources: list[frozenset[int]] = []
        self.constants: dict[int, Array] = {}
        self.producers: dict[int, Node] = {}
        self.marks: list[tuple[Mark, int]] = []
        self.inputs, self.outputs = [self.new(*one) for one in like], list[int]()
        self.sources = [frozenset([var]) for var in self.inputs]

    def size(self, var: int) -> int:
        """How many numbers a variable holds."""
        return math.prod(self.shapes[var])

    def like(self, var: int) -> Like:
        """A variable's shape and type."""
        return self.shapes[var], self.dtypes[var]

    def is_real(self, var: int) -> bool:
        """Whether a variable holds floats."""
        return jnp.issubdtype(self.dtypes[var], jnp.floating)

    def op(self, var: int) -> str:
        """The name of the operation that computes a variable, or "" for an input or constant."""
        return self.producers[var].op if var in self.producers else ""

    def ancestors(self, variables: Iterable[int], stop: Callable | None = None) -> set[int]:
        """These variables and all behind them, but nothing behind one for which `stop` holds."""
        found, waiting = set(), list(variables)
        while waiting:
            if (var := waiting.pop()) not in found:
                found.add(var)
                waiting += [] if stop and stop(var) else self.parents[var]
        return found

    def difference(self, left: int, right: int) -> int:
        """A new variable for `left - right`, in the shape of `left`."""
        return self.add("sub", [left, right], [self.like(left)], lambda _, a, b: [a - b])[0]

    def run(
        self, outputs: Sequence[int], given: Values, wide: bool, edits: Values | None = None
    ) -> list[Array]:
        """The outputs, from inputs and any other values. `edits` are functions of variables."""
        nodes = self._nodes(outputs, given)
        used = {*outputs, *(var for node in nodes for var in node.inputs)}
        values: dict[int, Array] = {}

        def keep(var: int, value: Array) -> None:
            values[var] = edits[var](value) if edits and var in edits else value

        for var in used:
            if var in given or var in self.constants:
                value = given[var] if var in given else self.constants[var]
                keep(var, cast(value, widened(self.dtypes[var], wide)))
        for node in nodes:
            for var, value in zip(node.outputs, node.apply(wide, *map(values.get, node.inputs))):
                if var not in given:
                    keep(var, value)
        return [values[var] for var in outputs]

    def call(self, wide: bool, *inputs: Array) -> list[Array]:
        """The traced function itself."""
        return self.run(self.outputs, dict(zip(self.inputs, inputs)), wide)

    def cost(self, outputs: Sequence[int]) -> int:
        """How many numbers are read or computed on the way to these outputs."""
        return sum(map(self.size, self.ancestors(outputs)))

    def is_narrow(self, outputs: Sequence[int]) -> bool:
        """Whether some step towards these outputs keeps float32's rounding."""
        return any(
            node.narrow
            and any(self.dtypes[v] == np.float32 and self.sources[v] for v in node.outputs)
            for node in self._nodes(outputs, {})
        )

    def compile(self, fn: Callable[..., Any], outputs: Sequence[int]) -> Callable[..., Any]:
        """`fn(constants, *args)` in float64, as a function of `args` that gives NumPy arrays.

        The arrays behind `outputs` go in as arguments, which XLA does not try to fold.
        """
        used = {var for node in self._nodes(outputs, {}) for var in node.inputs} | set(outputs)
        program = (jax.jit if self.cost(outputs) > LARGE else quick_jit)(fn)
        with jax.enable_x64():
            arrays = {
                var: jax.device_put(cast(x, widened(self.dtypes[var], True)))
                for var, x in self.constants.items()
                if var in used and x.size > 1
            }

        def call(*args: Any) -> Any:
            with jax.enable_x64():
                return jax.device_get(program(arrays, *args))

        return call

    def _nodes(self, outputs: Sequence[int], given: Values) -> list[Node]:
        found, waiting = set(), list(outputs)
        while waiting:
            node = self.producers.get(var := waiting.pop())
            if node is not None and var not in given and node not in found:
                found.add(node)
                waiting += node.inputs
        return sorted(found, key=lambda node: node.outputs[0])

    def new(self, shape: Shape, dtype: Any, parents: Sequence[int] = ()) -> int:
        """A new variable."""
        self.shapes.append(tuple(shape))
        self.dtypes.append(dtype)
        self.parents.append(list(parents))
        self.sources.append(frozenset().union(*(self.sources[var] for var in parents)))
        return len(self.shapes) - 1

    def add(
        self,
        op: str,
        inputs: list[int],
        like: Sequence[Like],
        apply: Callable,
        parents: Sequence[Sequence[int]] | None = None,
        **fields: Any,
    ) -> list[int]:
        """A new node's outputs. Each depends on all the inputs, unless `parents` says otherwise."""
        outputs = [self.new(*one, own) for one, own in zip(like, parents or [inputs] * len(like))]
        self.producers |= dict.fromkeys(outputs, Node(op, inputs, outputs, apply, **fields))
        return outputs

    def mark(self, mark: Mark, var: int) -> int:
        """Note a mark, and return the variable that the rest of the function should use."""
        if mark == "log_prob":
            # A variable of its own can be replaced without touching the same number elsewhere.
            (var,) = self.add("log_prob", [var], [self.like(var)], lambda _, x: [x])
        self.marks.append((mark, var))
        return var
