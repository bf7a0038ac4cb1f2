"""The loop that steps a NumPyro kernel, and the two ways in which a kernel enters it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.infer import NUTS, BarkerMH
from numpyro.infer.util import ParamInfo

from reparam.model.call import Call
from reparam.pytree import Array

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
    log_steps: Array
    gains: Array
    # Whether to use the shallower of the two limits on a tree's depth.
    shallow: Array


class Draws(NamedTuple):
    """Draws with NUTS's statistics, under ArviZ's names."""

    z: Array
    u: Array
    n_steps: Array
    diverging: Array
    acceptance_rate: Array
    energy: Array
    lp: Array
    step_size: Array


def iterate(step: Callable, carry: Any, count: Array, empty: Any) -> tuple[Any, Any]:
    """Call `step(i, carry)` `count` times, and write each row that it returns into `empty`."""

    def body(i: Array, both: tuple) -> tuple:
        carry, row = step(i, both[0])
        return carry, jax.tree.map(lambda column, value: column.at[i].set(value), both[1], row)

    return jax.lax.fori_loop(0, count, body, (carry, empty))


def _rows(count: int, row: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((count, *jnp.shape(x)), jnp.result_type(x)), row)


def start_nuts(
    key: Array, potential: Callable, chain: Chain, depths: tuple, adaptation: Adaptation | None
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
    return kernel, kernel.init(key, warmup, ParamInfo(*chain[:3]))


def adapter_of(state: Any) -> tuple:
    """`Chain.adapter` for a kernel's state."""
    return state.i, state.adapt_state._replace(rng_key=None)


def advance_nuts(
    kernel: NUTS, state: Any, chain: Chain, schedule: Schedule, unconstrain: Callable
) -> tuple[Chain, Draws]:
    """One chunk of draws. `unconstrain` gives the `u` of each `z`."""
    adapts = chain.adapter is not None
    if adapts:
        i, adapter = jax.tree.map(
            lambda kept, new: jnp.where(chain.adapter[0] > 0, kept, new),
            chain.adapter,
            adapter_of(state),
        )
        state = state._replace(i=i, adapt_state=adapter._replace(rng_key=state.adapt_state.rng_key))

    def record(s: Any, u: Array) -> Draws:
        size = s.adapt_state.step_size
        return Draws(
            s.z, u, s.num_steps, s.diverging, s.accept_prob, s.energy, -s.potential_energy, size
        )

    def step(i: Array, carry: tuple) -> tuple[tuple, Draws]:
        state, drift = carry
        if not adapts:
            adapter = state.adapt_state._replace(step_size=jnp.exp(schedule.log_steps[i] + drift))
            # NumPyro picks the limit on the depth by the iteration's number.
            number = jnp.where(schedule.shallow, 0, 1).astype(state.i.dtype)
            state = state._replace(i=number, adapt_state=adapter)
        state = kernel.sample(state, (), {})
        drift += schedule.gains[i] * (state.accept_prob - TARGET_ACCEPTANCE)
        return (state, drift), record(state, unconstrain(state.z))

    empty = _rows(len(schedule.log_steps), record(state, state.z))
    (state, drift), draws = iterate(step, (state, chain.drift), schedule.count, empty)
    adapter = adapter_of(state) if adapts else None
    return Chain(state.z, state.potential_energy, state.z_grad, drift, adapter), draws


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
