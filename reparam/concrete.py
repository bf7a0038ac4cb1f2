"""Running a small program at once, even while JAX traces a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from reparam.pytree import is_array, is_traced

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


def _call(fn: Callable, args: tuple) -> Any:
    def is_whole(node: Any) -> bool:
        return isinstance(node, _Whole)

    return fn(*jax.tree.map(lambda x: x.content if is_whole(x) else x, args, is_leaf=is_whole))


# One unoptimized program compiles in about the time of two eager operations.
_program = jax.jit(_call, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})


def evaluate(fn: Callable, *args: Any) -> Any:
    """`fn(*args)` in NumPy arrays, or None if it needs a value that is being traced.

    Calls that differ only in their numbers share one program.
    """
    if is_traced(args):
        return None
    args = jax.tree.map(lambda x: x if is_array(x) else _Whole(x), args, is_leaf=_is_foreign)
    with jax.core.eval_context():
        if is_traced(_program.trace(fn, args).jaxpr.consts):
            return None
        return jax.device_get(_program(fn, args))
