"""Which latents each output of a function depends on, read from its traced program."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import partial_eval
from numpyro.ops.provenance import track_deps_jaxpr

from reparam.pytree import Array


class Program:
    """`fn(latents)`, traced once for latents of these shapes.

    `outputs` is the result with a number in place of each array. The methods take such numbers.
    """

    def __init__(self, fn: Callable[[dict[str, Array]], Any], latents: dict[str, Any]) -> None:
        self._latents = dict(sorted(latents.items()))
        self._closed, shapes = jax.make_jaxpr(fn, return_shape=True)(self._latents)
        sources = [frozenset([name]) for name in self._latents]
        self._bounds = track_deps_jaxpr(self._closed.jaxpr, sources)
        self.outputs = jax.tree.unflatten(jax.tree.structure(shapes), range(len(self._bounds)))

    def may_depend_on(self, outputs: Any) -> frozenset[str]:
        """A quick bound, in which whatever leaves a loop depends on all that enters it."""
        return frozenset().union(*(self._bounds[i] for i in jax.tree.leaves(outputs)))

    def depends_on(self, outputs: Any) -> frozenset[str]:
        """The latents that are left once all other outputs are pruned."""
        if not self.may_depend_on(outputs):
            return frozenset()
        used = self._pruned(outputs)[2]
        return frozenset(name for name, is_used in zip(self._latents, used) if is_used)

    def reads_data(self, outputs: Any) -> bool:
        """Whether the outputs use a fixed array of real numbers."""
        used = compress(self._closed.consts, self._pruned(outputs)[1])
        return any(x.size > 1 and jnp.issubdtype(x.dtype, jnp.floating) for x in used)

    def _pruned(self, outputs: Any) -> tuple:
        wanted = np.isin(range(len(self._bounds)), jax.tree.leaves(outputs)).tolist()
        return partial_eval.dce_jaxpr_consts(self._closed.jaxpr, wanted)

    def constants(self, outputs: Any) -> Any:
        """The values of outputs that depend on no latent."""

        def run() -> Any:
            zeros = (np.zeros(like.shape, like.dtype) for like in self._latents.values())
            results = jaxpr_as_fun(self._closed)(*zeros)
            return jax.tree.map(results.__getitem__, outputs)

        return jax.jit(run)() if jax.tree.leaves(outputs) else outputs
