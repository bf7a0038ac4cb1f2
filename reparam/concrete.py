"""Running a small program at once, even while JAX traces a model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from reparam.programs import Effort
from reparam.pytree import Array, is_array, is_traced

_LIBRARIES = ("reparam", "numpyro", "builtins")


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Whole:
    """A user's object, which may not survive flattening. It is compiled in, by its identity."""

    content: Any

    def __hash__(self) -> int:
        return id(self.content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Whole) and other.content is self.content


def _is_foreign(node: Any) -> bool:
    return type(node).__module__.partition(".")[0] not in _LIBRARIES


def _wrapped(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if is_array(x) else _Whole(x), tree, is_leaf=_is_foreign)


def _unwrapped(tree: Any) -> Any:
    def is_whole(node: Any) -> bool:
        return isinstance(node, _Whole)

    return jax.tree.map(lambda x: x.content if is_whole(x) else x, tree, is_leaf=is_whole)


def _call(fn: Callable, args: tuple) -> Any:
    return fn(*_unwrapped(args))


# One unoptimized program compiles in about the time of two eager operations.
quick_jit = partial(jax.jit, compiler_options=dict(Effort.NONE.value))
_program = quick_jit(_call, static_argnums=0)


def _needs_tracers(traced: Any, args: Any) -> bool:
    """JAX makes each traced value that a function closes over into one more input."""
    return len(traced.jaxpr.in_avals) > len(jax.tree.leaves(args))


def evaluate(fn: Callable, *args: Any) -> Any:
    """`fn(*args)` in NumPy arrays, or None if it needs a value that is being traced.

    Calls that differ only in their numbers share one program.
    """
    if is_traced(args):
        return None
    args = _wrapped(args)
    with jax.core.eval_context():
        if _needs_tracers(_program.trace(fn, args), args):
            return None
        return jax.device_get(_program(fn, args))


def evaluate_each(fn: Callable[[Array], Any], points: Iterable[float]) -> Iterator[Any]:
    """`fn` at each point, from one program. Its result may hold distributions and transforms.

    Nothing is yielded if it needs a value that is being traced.
    """
    found: list[Any] = []

    def computed(point: Array) -> list[Array]:
        found[:] = jax.tree.flatten(fn(point), is_leaf=_is_foreign)
        return [leaf for leaf in found[0] if isinstance(leaf, jax.core.Tracer)]

    with jax.core.eval_context():
        traced = quick_jit(computed).trace(0.0)
        if _needs_tracers(traced, 0.0):
            return
        program = traced.lower().compile()
    for point in points:
        with jax.core.eval_context():
            arrays = iter(jax.device_get(program(point)))
        leaves = (next(arrays) if isinstance(x, jax.core.Tracer) else x for x in found[0])
        yield jax.tree.unflatten(found[1], leaves)


def holds_tracers(tree: Any) -> bool:
    """Whether a user's object in `tree` keeps a traced value, which no program can give back."""
    leaves = jax.tree.leaves(tree, is_leaf=_is_foreign)
    return any(is_traced(getattr(x, "__dict__", None)) for x in leaves if not is_array(x))
