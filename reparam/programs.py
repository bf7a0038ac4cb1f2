"""Compiling a function, or reusing the code of an equal one.

Reuse is keyed on the lowered program, whose data are arguments. So it follows whatever a model
reads, globals included, and other data of the same shapes compile nothing.
"""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr

from reparam.pytree import Array
from reparam.rerolling import rerolled

# A call of `nuts` makes three, and a few more for maps, modes or a flow.
_KEPT_PROGRAMS = 32
# Left in the code, these let the compiler drop or simplify an operation.
_STRUCTURAL = (0.0, 0.5, 1.0, 2.0, np.inf, 2 * np.pi)
_UNUSED = np.zeros((), bool)


def _is_datum(atom: Any) -> bool:
    aval = atom.aval
    if not isinstance(atom, Literal) or not jnp.issubdtype(aval.dtype, jnp.floating):
        return False
    size = np.abs(np.asarray(atom.val, aval.dtype))
    return not (size.ndim or np.isnan(size) or size in np.array(_STRUCTURAL, size.dtype))


class Replay:
    """`fn`, run once and then replayed, for arguments shaped like `example`.

    JAX would write scalars such as `y.mean()` into the code. Here they become arrays.
    """

    def __init__(self, fn: Callable, *example: Any) -> None:
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*example)
        closed = rerolled(closed)
        scalars: dict[tuple, Var] = {}

        def lifted(atom: Any) -> Any:
            if not _is_datum(atom):
                return atom
            return scalars.setdefault((float(atom.val), atom.aval), Var(atom.aval))

        eqns = [eqn.replace(invars=list(map(lifted, eqn.invars))) for eqn in closed.jaxpr.eqns]
        self.jaxpr = closed.jaxpr.replace(
            invars=[*closed.jaxpr.invars, *scalars.values()], eqns=eqns
        )
        self._scalars = [np.full(1, value, aval.dtype) for value, aval in scalars]
        self._constants, self._tree = closed.consts, jax.tree.structure(shapes)

    def __call__(self, *arguments: Any) -> Any:
        inputs = jax.tree.leaves(arguments) + [jax.lax.reshape(x, ()) for x in self._scalars]
        return jax.tree.unflatten(
            self._tree, jax.core.eval_jaxpr(self.jaxpr, self._constants, *inputs)
        )


class Effort(Enum):
    """How hard XLA tries, by its options. The later ones compile faster."""

    FULL = ()
    LESS = (("xla_backend_optimization_level", 1),)
    # Each operation in a loop then costs a call, which only an inner loop makes costly.
    UNFUSED_LOOPS = (*LESS, ("xla_disable_hlo_passes", "small-while-loop-hoisting"))
    # XLA's library of sums and products holds on to memory from every step of a loop, until the
    # program ends. With long vectors that comes to gigabytes.
    NO_LIBRARY = (*LESS, ("xla_disable_hlo_passes", "dot-library-rewriter"))
    # This runs about five times slower.
    NONE = (("xla_backend_optimization_level", 0),)


def _leaves(arguments: tuple, types: list) -> list:
    return [
        x if isinstance(x, jax.Array) and x.dtype == like.dtype else np.asarray(x, like.dtype)
        for x, like in zip(jax.tree.leaves(arguments), types, strict=True)
    ]


class _Lowered(NamedTuple):
    """`code` takes the `constants` and arrays of these `types`. `tree` is that of its result."""

    code: Any
    constants: list
    types: list
    tree: Any
    digest: bytes
    # A Python callback is part of the compiled code, and the digest covers only its number.
    has_callbacks: bool


def _lower(fn: Callable, example: tuple) -> _Lowered:
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*example)

    # JAX 0.12 never frees the code of a program from which it has dropped no argument.
    def program(constants: list, leaves: list, _unused: Array) -> list:
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *leaves)

    inputs = jax.device_put(list(closed.consts)), _leaves(example, closed.in_avals), _UNUSED
    traced = jax.jit(program).trace(*inputs)
    code, jaxpr = traced.lower(), traced.jaxpr.jaxpr
    # The code does not show which arguments were dropped.
    used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    text = f"{jax.tree.map(jax.typeof, inputs)}{used}{code.as_text()}"
    digest, tree = hashlib.sha256(text.encode()).digest(), jax.tree.structure(shapes)
    return _Lowered(code, inputs[0], closed.in_avals, tree, digest, "callback" in text)


def fingerprint(fn: Callable, *example: Any) -> bytes:
    """It changes whenever what `fn` computes, or any of its data, does."""
    lowered = _lower(Replay(fn, *example), example)
    digest = hashlib.sha256(lowered.digest)
    for x in lowered.constants:
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(x) if is_key else x).tobytes())
    return digest.digest()


@contextmanager
def outside_traces() -> Iterator[None]:
    """Run programs at once, even while `jit`, `vmap` or `pmap` traces the caller."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


@lru_cache(_KEPT_PROGRAMS)
def _cache_slot(*key: Any) -> list[Future]:
    return []


class Program:
    """`fn`, traced now and compiled in the background, for arguments shaped like `example`.

    Any thread may call it.
    """

    def __init__(self, fn: Callable, *example: Any, effort: Effort = Effort.FULL) -> None:
        self._x64 = jnp.result_type(float) == np.float64
        self._device = jax.config.values["jax_default_device"]
        lowered = _lower(fn, example)
        self._constants, self._types, self._tree = lowered.constants, lowered.types, lowered.tree
        slot = [] if lowered.has_callbacks else _cache_slot(lowered.digest, effort, self._device)
        if not slot:
            pool = ThreadPoolExecutor(1)
            slot.append(pool.submit(self._in_context, lowered.code.compile, dict(effort.value)))
            pool.shutdown(wait=False)
        self.compiled = slot[0]

    def _in_context(self, work: Callable, *args: Any) -> Any:
        # What a context manager sets does not reach other threads by itself.
        with jax.enable_x64(self._x64), jax.default_device(self._device):
            return work(*args)

    def on_device(self, *arguments: Any) -> Any:
        """The result, left where it was computed."""
        leaves = self._in_context(
            self.compiled.result(), self._constants, _leaves(arguments, self._types), _UNUSED
        )
        return jax.tree.unflatten(self._tree, leaves)

    def __call__(self, *arguments: Any) -> Any:
        """The result, in NumPy arrays."""
        return jax.tree.map(np.asarray, self.on_device(*arguments))


def run_once(fn: Callable, *arguments: Any) -> Any:
    """`fn(*arguments)` in NumPy arrays, for work that takes less time than its compilation."""
    return Program(Replay(fn, *arguments), *arguments, effort=Effort.NONE)(*arguments)


def iterate(step: Callable, carry: Any, count: Array, empty: Any) -> tuple[Any, Any]:
    """Call `step(i, carry)` `count` times, and write each row that it returns into `empty`."""

    def body(i: Array, both: tuple) -> tuple:
        carry, row = step(i, both[0])
        write = partial(jax.lax.dynamic_update_index_in_dim, index=i, axis=0)
        return carry, jax.tree.map(write, both[1], row)

    return jax.lax.fori_loop(0, count, body, (carry, empty))
