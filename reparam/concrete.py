"""Running a small program at once, even while JAX traces a model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from numpyro.distributions import Distribution, Levy

from reparam.programs import Effort
from reparam.pytree import Array, Record, is_array, is_traced, static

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
    # Flattening loses a Levy's support.
    return isinstance(node, Levy) or type(node).__module__.partition(".")[0] not in _LIBRARIES


class _ByName(Record):
    """A distribution, which NumPyro would flatten in an order that differs between processes.

    The persistent cache could then not find its program again.
    """

    fields: dict[str, Any]
    family: Any = static()
    fixed: Any = static()


def _has_unordered_fields(node: Any) -> bool:
    return getattr(type(node), "tree_flatten", None) is Distribution.tree_flatten


def _wrapped(tree: Any) -> Any:
    def wrap(node: Any) -> Any:
        if _is_foreign(node) or not _has_unordered_fields(node):
            return node if is_array(node) else _Whole(node)
        children, fixed = node.tree_flatten()
        return _ByName(
            _wrapped(dict(zip(node.gather_pytree_data_fields(), children))), type(node), fixed
        )

    return jax.tree.map(wrap, tree, is_leaf=lambda x: _is_foreign(x) or _has_unordered_fields(x))


def _unwrapped(tree: Any) -> Any:
    def unwrap(node: Any) -> Any:
        if not isinstance(node, _ByName):
            return node.content if isinstance(node, _Whole) else node
        children = [node.fields[name] for name in node.family.gather_pytree_data_fields()]
        return node.family.tree_unflatten(node.fixed, _unwrapped(children))

    return jax.tree.map(unwrap, tree, is_leaf=lambda x: isinstance(x, _Whole | _ByName))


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
