"""The loop that steps a NumPyro kernel, and the two ways in which a kernel enters it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS, BarkerMH
from numpyro.infer.util import ParamInfo

from reparam.model.call import Call
from reparam.pytree import Array
from reparam.sampler.choices import tree_key

TARGET_ACCEPTANCE = 0.8


class Adaptation(NamedTuple):
    """NumPyro's own warm-up, of a step size and a diagonal mass matrix."""

    num_warmup: int
    target_accept_prob: float


class Chain(NamedTuple):
    """What a chain of NUTS carries from one chunk of draws to the next."""

    z: Array
    potential_energy: Array
    gradient: Array
    # What the acceptance rates so far have added to the log step size.
    drift: Array = 0.0
    # The count of draws and the adapter's state, under an `Adaptation`.
    adapter: Any = None


class Schedule(NamedTuple):
    """How to make one chunk. A step size moves by `gains` times the excess acceptance rate."""

    count: Array
    # Whether to use the shallower of the two limits on a tree's depth.
    shallow: Array
    # These have a row for each draw. `noise` is standard normal, and becomes the momentum.
    log_steps: Array
    gains: Array
    noise: Array
    seeds: Array


class Draws(NamedTuple):
    """Draws with NUTS's statistics, under ArviZ's names."""

    z: Array
    n_steps: Array
    diverging: Array
    acceptance_rate: Array
    energy: Array
    lp: Array
    step_size: Array

    @classmethod
    def of(cls, rows: np.ndarray) -> "Draws":
        """From the rows that `advance_nuts` writes."""
        steps, diverging, *others = np.moveaxis(rows[..., 1 - len(cls._fields) :], -1, 0)
        return cls(rows[..., : 1 - len(cls._fields)], steps.astype(int), diverging > 0, *others)


def iterate(step: Callable, carry: Any, count: Array, empty: Any) -> tuple[Any, Any]:
    """Call `step(i, carry)` `count` times, and write each row that it returns into `empty`."""

    def body(i: Array, both: tuple) -> tuple:
        def write(column: Array, value: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(
                column, jnp.asarray(value, column.dtype), i, 0
            )

        carry, row = step(i, both[0])
        return carry, jax.tree.map(write, both[1], row)

    return jax.lax.fori_loop(0, count, body, (carry, empty))


def _rows(count: int, row: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((count, *jnp.shape(x)), jnp.result_type(x)), row)


def start_nuts(
    potential: Callable, chain: Chain, depths: tuple, adaptation: Adaptation | None = None
) -> tuple[NUTS, Any]:
    """The kernel, and its state at `chain` before any adaptation."""
    warmup, acceptance = adaptation or Adaptation(1, TARGET_ACCEPTANCE)
    kernel = NUTS(
        potential_fn=potential,
        adapt_step_size=adaptation is not None,
        adapt_mass_matrix=adaptation is not None,
        target_accept_prob=acceptance,
        max_tree_depth=depths,
    )
    return kernel, kernel.init(tree_key(np.zeros(2, np.uint32)), warmup, ParamInfo(*chain[:3]))


def step_nuts(kernel: NUTS, state: Any, noise: Array, seed: Array) -> Any:
    """One draw, from standard normal `noise` and two random words."""
    momentum = state.adapt_state.mass_matrix_sqrt * noise
    return kernel.sample(state._replace(r=momentum, rng_key=tree_key(seed)), (), {})._replace(
        r=None
    )


def with_step(state: Any, step_size: Array, shallow: Array = False) -> Any:
    """The state of a kernel that does not adapt, set for its next draw."""
    # NumPyro picks the limit on the depth by the iteration's number.
    number = jnp.where(shallow, 0, 1).astype(state.i.dtype)
    return state._replace(i=number, adapt_state=state.adapt_state._replace(step_size=step_size))


def adapter_of(state: Any) -> tuple:
    """`Chain.adapter` for a kernel's state."""
    return state.i, state.adapt_state._replace(rng_key=None)


def advance_nuts(kernel: NUTS, fresh: Any, chain: Chain, schedule: Schedule) -> tuple[Chain, Array]:
    """One chunk of draws. Each is one row, since every array that a loop fills has to compile."""

    def step(i: Array, chain: Chain) -> tuple[Chain, Array]:
        state = fresh._replace(
            z=chain.z, potential_energy=chain.potential_energy, z_grad=chain.gradient
        )
        if chain.adapter is None:
            state = with_step(state, jnp.exp(schedule.log_steps[i] + chain.drift), schedule.shallow)
        else:
            adapter = chain.adapter[1]._replace(rng_key=state.adapt_state.rng_key)
            state = state._replace(i=chain.adapter[0], adapt_state=adapter)
        s = step_nuts(kernel, state, schedule.noise[i], schedule.seeds[i])
        drift = chain.drift + schedule.gains[i] * (s.accept_prob - TARGET_ACCEPTANCE)
        size = s.adapt_state.step_size
        row = Draws(
            s.z, s.num_steps, s.diverging, s.accept_prob, s.energy, -s.potential_energy, size
        )
        after = Chain(s.z, s.potential_energy, s.z_grad, drift, chain.adapter and adapter_of(s))
        return after, jnp.hstack(row, dtype=s.z.dtype)

    if chain.adapter is not None:
        keep = partial(jnp.where, chain.adapter[0] > 0)
        chain = chain._replace(adapter=jax.tree.map(keep, chain.adapter, adapter_of(fresh)))
    empty = jnp.zeros((len(schedule.noise), len(chain.z) + len(Draws._fields) - 1))
    return iterate(step, chain, schedule.count, empty)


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

    def step(_: Array, state: Any) -> tuple[Any, tuple]:
        new = kernel.sample(state, call.args, call.kwargs)
        if isinstance(kernel, BarkerMH):
            # It rejects a proposal that overflows, but lets the NaN into its step size for good.
            keep = partial(jnp.where, jnp.isnan(new.accept_prob))
            new = new._replace(adapt_state=jax.tree.map(keep, state.adapt_state, new.adapt_state))
        return new, record(new)

    total = warmup + draws * thinning
    z, diverging = iterate(step, state, total, _rows(total, record(state)))[1]
    kept = jax.tree.map(lambda x: x[warmup + thinning - 1 :: thinning], z)
    return jax.vmap(kernel.postprocess_fn(call.args, call.kwargs))(kept), diverging[warmup:].any()
