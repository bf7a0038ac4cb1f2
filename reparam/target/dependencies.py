"""Which latents each output of a function depends on, read from its traced program."""

from collections.abc import Callable
from itertools import compress
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import partial_eval
from numpyro.ops.provenance import track_deps_jaxpr

from reparam.programs import run_once
from reparam.pytree import Array
from reparam.rerolling import uses


def _is_real_array(x: Array) -> bool:
    return x.size > 1 and jnp.issubdtype(x.dtype, jnp.floating)


class Dependencies:
    """`fn(latents)`, traced once for latents of these shapes.

    `outputs` is the result with a number in place of each array. The methods take such numbers.
    """

    def __init__(self, fn: Callable[[dict[str, Array]], Any], latents: dict[str, Any]) -> None:
        self._latents = dict(sorted(latents.items()))
        self._closed, shapes = jax.make_jaxpr(fn, return_shape=True)(self._latents)
        sources = [frozenset([name]) for name in self._latents]
        data = [frozenset([None] * _is_real_array(x)) for x in self._closed.consts]
        jaxpr = self._closed.jaxpr
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        whole = SimpleNamespace(invars=inputs, eqns=jaxpr.eqns, outvars=jaxpr.outvars)
        self._bounds = track_deps_jaxpr(whole, data + sources)
        # Pruning takes a pass over the whole program, and only control flow makes it needed.
        self._is_exact = not uses(jaxpr, "scan", "while", "cond", "remat2")
        self.outputs = jax.tree.unflatten(jax.tree.structure(shapes), range(len(self._bounds)))

    def may_depend_on(self, outputs: Any) -> frozenset[str]:
        """A quick bound, in which whatever leaves a loop depends on all that enters it."""
        return self._sources(outputs) - {None}

    def _sources(self, outputs: Any) -> frozenset:
        """Latents by name, and None for any fixed array of real numbers."""
        return frozenset().union(*(self._bounds[i] for i in jax.tree.leaves(outputs)))

    def depends_on(self, outputs: Any) -> frozenset[str]:
        """The latents that are left once all other outputs are pruned."""
        if not (bound := self.may_depend_on(outputs)) or self._is_exact:
            return bound
        used = self._pruned(outputs)[2]
        return frozenset(name for name, is_used in zip(self._latents, used) if is_used)

    def reads_data(self, outputs: Any) -> bool:
        """Whether the outputs use a fixed array of real numbers."""
        if not (bound := None in self._sources(outputs)) or self._is_exact:
            return bound
        return any(map(_is_real_array, compress(self._closed.consts, self._pruned(outputs)[1])))

    def _pruned(self, outputs: Any) -> tuple:
        wanted = np.isin(range(len(self._bounds)), jax.tree.leaves(outputs)).tolist()
        return partial_eval.dce_jaxpr_consts(self._closed.jaxpr, wanted)

    def constants(self, outputs: Any) -> Any:
        """The values of outputs that depend on no latent."""

        def run() -> Any:
            zeros = (np.zeros(like.shape, like.dtype) for like in self._latents.values())
            results = jaxpr_as_fun(self._closed)(*zeros)
            return jax.tree.map(results.__getitem__, outputs)

        return run_once(run) if jax.tree.leaves(outputs) else outputs
