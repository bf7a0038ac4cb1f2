"""One whole chain of any NumPyro kernel, as a function that can be vectorized."""

from typing import Any

import jax

from reparam.model.call import Call
from reparam.pytree import Array


def run_kernel(
    key: Array, kernel: Any, call: Call, warmup: int, draws: int, thinning: int, walkers: int
) -> tuple[dict[str, Array], Array]:
    """One whole chain of any kernel on its own model: the draws, and whether any diverged.

    An ensemble has this many `walkers`, and the draws are those of the first.
    """
    ensemble = kernel.is_ensemble_kernel
    key = jax.random.split(key, walkers) if ensemble else key
    state = kernel.init(key, warmup, None, call.args, call.kwargs)

    def record(state: Any) -> tuple:
        z = getattr(state, kernel.sample_field)
        first = jax.tree.map(lambda x: x[0], z) if ensemble else z
        return first, getattr(getattr(state, "hmc_state", state), "diverging", False)

    def step(state: Any, _: None) -> tuple[Any, tuple]:
        new = kernel.sample(state, call.args, call.kwargs)
        return new, record(new)

    total = warmup + draws * thinning
    z, diverging = jax.lax.scan(step, state, length=total)[1]
    kept = jax.tree.map(lambda x: x[warmup + thinning - 1 :: thinning], z)
    return jax.vmap(kernel.postprocess_fn(call.args, call.kwargs))(kept), diverging[warmup:].any()
