"""Compiling a function, or reusing the code of an equal one.

Reuse is keyed on the lowered program, whose data are arguments. So it follows whatever a model
reads, globals included, and other data of the same shapes compile nothing.
"""

import hashlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

# A call of `nuts` makes about five.
_KEPT_PROGRAMS = 32
# Left in the code, these let the compiler drop or simplify an operation.
_STRUCTURAL = (0.0, 0.5, 1.0, 2.0, np.inf, 2 * np.pi)


def _is_datum(atom: Any) -> bool:
    if not isinstance(atom, Literal) or not jnp.issubdtype(atom.aval.dtype, jnp.floating):
        return False
    size = np.abs(np.asarray(atom.val, atom.aval.dtype))
    return not size.ndim and size == size and size not in np.array(_STRUCTURAL, size.dtype)


def traced(fn: Callable, *example: Any) -> Callable:
    """`fn`, run once and then replayed, for arguments shaped like `example`.

    JAX would write scalars such as `y.mean()` into the code. Here they become arrays.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*example)
    jaxpr, tree = closed.jaxpr, jax.tree.structure(shapes)
    scalars: dict[tuple, Var] = {}

    def lifted(atom: Any) -> Any:
        if not _is_datum(atom):
            return atom
        return scalars.setdefault((float(atom.val), atom.aval), Var(atom.aval))

    eqns = [eqn.replace(invars=list(map(lifted, eqn.invars))) for eqn in jaxpr.eqns]
    opened = jaxpr.replace(invars=[*jaxpr.invars, *scalars.values()], eqns=eqns)
    arrays = [np.full(1, value, aval.dtype) for value, aval in scalars]

    def replay(*args: Any) -> Any:
        values = [jax.lax.reshape(array, ()) for array in arrays]
        leaves = jax.core.eval_jaxpr(opened, closed.consts, *jax.tree.leaves(args), *values)
        return jax.tree.unflatten(tree, leaves)

    return replay


@lru_cache(_KEPT_PROGRAMS)
def _shelf(*key: Any) -> list[Future]:
    return []


class Program:
    """`fn`, traced now and compiled in the background, for arguments shaped like `example`.

    `effort` is XLA's optimization level: 0 compiles fastest. Any thread may call the result.
    """

    def __init__(self, fn: Callable, *example: Any, effort: int | None = None) -> None:
        self._x64 = jnp.result_type(float) == np.float64
        self._device = jax.config.values["jax_default_device"]
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*example)
        self._tree, self._types = jax.tree.structure(shapes), closed.in_avals

        def program(constants: list, leaves: list) -> list:
            return jax.core.eval_jaxpr(closed.jaxpr, constants, *leaves)

        self._constants = jax.device_put(list(closed.consts))
        inputs = (self._constants, self._leaves(example))
        lowered = jax.jit(program, keep_unused=True).lower(*inputs)
        text = lowered.as_text()
        digest = hashlib.sha256(f"{jax.tree.map(jax.typeof, inputs)}{text}".encode()).digest()
        # A Python callback is part of the compiled code, and the text holds only its number.
        shelf = [] if "callback" in text else _shelf(digest, effort, self._device)
        if not shelf:
            options = {} if effort is None else {"xla_backend_optimization_level": effort}
            pool = ThreadPoolExecutor(1)
            shelf.append(pool.submit(self._in_context, lowered.compile, options))
            pool.shutdown(wait=False)
        self.compiled = shelf[0]

    def _leaves(self, arguments: tuple) -> list:
        return [
            x if isinstance(x, jax.Array) and x.dtype == like.dtype else np.asarray(x, like.dtype)
            for x, like in zip(jax.tree.leaves(arguments), self._types, strict=True)
        ]

    def _in_context(self, work: Callable, *args: Any) -> Any:
        # What a context manager sets does not reach other threads by itself.
        with jax.enable_x64(self._x64), jax.default_device(self._device):
            return work(*args)

    def on_device(self, *arguments: Any) -> Any:
        """The result, left where it was computed."""
        leaves = self._in_context(self.compiled.result(), self._constants, self._leaves(arguments))
        return jax.tree.unflatten(self._tree, leaves)

    def __call__(self, *arguments: Any) -> Any:
        """The result, in NumPy arrays."""
        return jax.tree.map(np.asarray, self.on_device(*arguments))


def run_once(fn: Callable, *arguments: Any, effort: int = 0) -> Any:
    """`fn(*arguments)` in NumPy arrays, for work that takes less time than its compilation."""
    return Program(traced(fn, *arguments), *arguments, effort=effort)(*arguments)
