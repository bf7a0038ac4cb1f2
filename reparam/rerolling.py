"""Turning the copies that a Python loop leaves in a traced program back into array operations.

XLA takes time and memory for every operation, so 200 scalar sites would compile for a minute.
Equal operations at the same depth do not depend on each other, and run as one under `vmap`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var, jaxprs_in_params

from reparam.pytree import Array

# Stacking costs operations too, so a program is left alone unless it would shrink by this factor.
_LEAST_GAIN = 3
_LEAST_COPIES, _LONG_SUM = 3, 8
_SUMS = ("add", "add_any")


def uses(jaxpr: Any, *primitives: str) -> bool:
    """Whether any of these is in a traced program, at any depth."""
    return any(
        eqn.primitive.name in primitives
        or any(uses(inner, *primitives) for inner in jaxprs_in_params(eqn.params))
        for eqn in jaxpr.eqns
    )


class _Step(NamedTuple):
    """An equation. The last of a long sum stands for all, and has all their `inputs`."""

    eqn: Any
    inputs: list


class _Row(NamedTuple):
    """A value that is one row of a stack, and is not taken out unless it has to be."""

    stack: Array
    row: int


def _steps(jaxpr: Any) -> list[_Step]:
    atoms = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    readers = Counter(map(id, atoms))
    # For each sum: its terms, and the partial sums that nothing else reads.
    sums: dict[int, tuple[list, list]] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _SUMS and len({atom.aval.shape for atom in eqn.invars}) == 1:
            parts = [
                sums.pop(id(a)) if readers[id(a)] == 1 and id(a) in sums else ([a], [])
                for a in eqn.invars
            ]
            (terms, merged), shorter = sorted(parts, key=lambda part: -len(part[0]))
            terms += shorter[0]
            merged += [*shorter[1], eqn]
            sums[id(eqn.outvars[0])] = terms, merged
    long = [(terms, merged) for terms, merged in sums.values() if len(terms) >= _LONG_SUM]
    dropped = {id(eqn) for _, merged in long for eqn in merged[:-1]}
    inputs = {id(merged[-1]): terms for terms, merged in long}
    return [_Step(e, inputs.get(id(e), e.invars)) for e in jaxpr.eqns if id(e) not in dropped]


def _kind(step: _Step) -> Any:
    """Equal for steps that do the same to their inputs."""
    eqn = step.eqn
    params = tuple((k, v if _is_hashable(v) else id(v)) for k, v in eqn.params.items())
    return eqn.primitive, params, tuple(atom.aval for atom in step.inputs)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _groups(jaxpr: Any) -> list[list[_Step]]:
    """Steps of one kind and depth, in an order in which they can run."""
    depths: dict[int, int] = {}
    groups = defaultdict(list)
    for step in _steps(jaxpr):
        depth = 1 + max((depths.get(id(atom), 0) for atom in step.inputs), default=0)
        depths.update(dict.fromkeys(map(id, step.eqn.outvars), depth))
        groups[depth, _kind(step)].append(step)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


class _Run:
    """The values of a program's variables, while it is traced again."""

    def __init__(self, jaxpr: Any, inputs: list) -> None:
        self.jaxpr = jaxpr
        self.values: dict[Any, Any] = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs))

    def _held(self, atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else self.values[atom]

    def _identity(self, atom: Any) -> Any:
        if isinstance(atom, Literal):
            return np.asarray(atom.val).tobytes()
        held = self.values[atom]
        return (id(held.stack), held.row) if isinstance(held, _Row) else id(held)

    def read(self, atom: Any) -> Array:
        held = self._held(atom)
        return (
            jax.lax.index_in_dim(held.stack, held.row, 0, False) if isinstance(held, _Row) else held
        )

    def stacked(self, atoms: Sequence) -> Array:
        """These values along a new first axis, taken from their stacks all at once."""
        held = list(map(self._held, atoms))
        stacks = {id(x.stack): x.stack for x in held if isinstance(x, _Row)}
        loose = [x for x in held if not isinstance(x, _Row)]
        starts = dict(zip(stacks, np.cumsum([len(loose), *map(len, stacks.values())])))
        places = iter(range(len(loose)))
        rows = [starts[id(x.stack)] + x.row if isinstance(x, _Row) else next(places) for x in held]
        xp = jnp if any(isinstance(x, jax.Array) for x in loose) else np
        first = [xp.stack(loose, dtype=atoms[0].aval.dtype)] if loose else []
        whole = jnp.concatenate([*first, *stacks.values()]) if stacks else first[0]
        return (
            whole[rows[0] : rows[-1] + 1] if (np.diff(rows) == 1).all() else whole[np.array(rows)]
        )

    def _function(self, eqn: Any) -> Callable:
        inputs = [Var(atom.aval) for atom in eqn.invars]
        alone = self.jaxpr.replace(
            constvars=[], invars=inputs, outvars=eqn.outvars, eqns=[eqn.replace(invars=inputs)]
        )
        return partial(jax.core.eval_jaxpr, alone, [])

    def alone(self, step: _Step) -> list:
        """The results of one step."""
        eqn, inputs = step
        name, alike = eqn.primitive.name, len({atom.aval.shape for atom in inputs}) == 1
        if name in _SUMS and len(inputs) > 2:
            return [self.stacked(inputs).sum(0, eqn.outvars[0].aval.dtype)]
        if name in ("concatenate", "stack") and alike and not any(eqn.params.values()):
            return [self.stacked(inputs).reshape(eqn.outvars[0].aval.shape)]
        if name == "split" and not eqn.params["axis"]:
            whole, start, results = self.read(inputs[0]), 0, []
            for size, run in groupby(eqn.params["sizes"]):
                count = len(list(run))
                stack = whole[start : (start := start + count * size)].reshape(
                    count, size, *whole.shape[1:]
                )
                results += [_Row(stack, row) for row in range(count)]
            return results
        return self._function(eqn)(*map(self.read, inputs))

    def together(self, group: list[_Step]) -> list[list]:
        """The results of each of some steps of one kind."""
        columns = list(zip(*(step.inputs for step in group)))
        axes = [0 if len(set(map(self._identity, column))) > 1 else None for column in columns]
        if 0 not in axes:
            return [self.alone(group[0])] * len(group)
        inputs = [
            self.read(c[0]) if axis is None else self.stacked(c) for c, axis in zip(columns, axes)
        ]
        stacks = jax.vmap(self._function(group[0].eqn), axes)(*inputs)
        return [[_Row(stack, row) for stack in stacks] for row in range(len(group))]


def rerolled(closed: Any) -> Any:
    """A closed jaxpr that computes the same, up to the order of its sums."""
    jaxpr = closed.jaxpr
    groups = [] if jaxpr.effects else _groups(jaxpr)
    if not groups or len(jaxpr.eqns) < _LEAST_GAIN * len(groups):
        return closed

    def run(*inputs: Array) -> list[Array]:
        state = _Run(jaxpr, [*closed.consts, *inputs])
        for group in groups:
            merge = len(group) >= _LEAST_COPIES and _can_merge(group[0])
            for step, results in zip(
                group, state.together(group) if merge else map(state.alone, group)
            ):
                state.values.update(zip(step.eqn.outvars, results))
        return list(map(state.read, jaxpr.outvars))

    return jax.make_jaxpr(run)(*closed.in_avals)


def _can_merge(step: _Step) -> bool:
    # These may have no rule for `vmap`, or one that runs every branch.
    alone = SimpleNamespace(eqns=[step.eqn])
    return len(step.inputs) == len(step.eqn.invars) and not uses(
        alone, "cond", "while", "pure_callback", "ffi_call"
    )
