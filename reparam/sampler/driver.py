"""The one place that calls NumPyro's NUTS, and the loop around it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import hmc_util

from reparam.pytree import Array
from reparam.sampler.choices import tree_key

TARGET_ACCEPTANCE = 0.8


class Chain(NamedTuple):
    """What a chain carries from one draw to the next."""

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
    depth: Array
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

    def row(self) -> Array:
        """One draw as one vector, since every array that a loop fills adds to its compilation."""
        return jnp.hstack(self, dtype=self.z.dtype)

    @classmethod
    def of(cls, z: np.ndarray, stats: np.ndarray) -> Draws:
        """From the two parts of an array of such rows."""
        steps, diverging, *others = np.moveaxis(stats, -1, 0)
        return cls(z, steps.astype(int), diverging > 0, *others)


def _unused_key() -> Array:
    """NumPyro's adapter splits one, for a search that is turned off."""
    return tree_key(np.zeros(2, np.uint32))


class Adaptation(NamedTuple):
    """NumPyro's own warm-up, of a step size and a diagonal mass matrix."""

    num_warmup: int
    target_accept_prob: float

    def _adapter(self) -> tuple[Callable, Callable]:
        return hmc_util.warmup_adapter(self.num_warmup, target_accept_prob=self.target_accept_prob)

    def start(self, z: Array) -> tuple:
        """The first `Chain.adapter`."""
        return 0, self._adapter()[0]((z,), _unused_key())._replace(rng_key=None)

    def update(self, chain: Chain, acceptance_rate: Array) -> tuple:
        """The next one."""
        i, state = chain.adapter

        def adapt() -> Any:
            keyed = state._replace(rng_key=_unused_key())
            return self._adapter()[1](i, acceptance_rate, (chain.z,), keyed)._replace(rng_key=None)

        return i + 1, jax.lax.cond(i < self.num_warmup, adapt, lambda: state)


@jax.custom_jvp
def with_gradient(w: Array, value: Array, gradient: Array) -> Array:
    """`value`, as a function of `w` whose `gradient` is known."""
    return value


with_gradient.defjvps(lambda change, _, w, value, gradient: (gradient * change).sum(), None, None)


def draw(
    potential: Callable,
    chain: Chain,
    step_size: Array,
    noise: Array,
    seed: Array,
    depths: tuple[Array, int],
) -> tuple[Chain, Draws]:
    """One draw, from standard normal `noise` and two random words.

    `depths` are this tree's limit, and the greatest that it can ever be.
    """
    inverse_mass, kinetic = jnp.ones_like(noise), hmc_util.euclidean_kinetic_energy
    if chain.adapter is not None:
        adapted = chain.adapter[1]
        inverse_mass, noise = adapted.inverse_mass_matrix, adapted.mass_matrix_sqrt * noise
    tree = hmc_util.build_tree(
        hmc_util.velocity_verlet(potential, kinetic)[1],
        kinetic,
        (chain.z, noise, chain.potential_energy, chain.gradient),
        inverse_mass,
        step_size,
        tree_key(seed),
        max_tree_depth=depths,
    )
    z, height, steps = tree.z_proposal, tree.z_proposal_pe, tree.num_proposals
    accepted, energy = tree.sum_accept_probs / steps, tree.z_proposal_energy
    after = chain._replace(z=z, potential_energy=height, gradient=tree.z_proposal_grad)
    return after, Draws(z, steps, tree.diverging, accepted, energy, -height, step_size)


def follow(
    potential: Callable,
    chain: Chain,
    schedule: Schedule,
    i: Array,
    max_tree_depth: int,
    adaptation: Adaptation | None,
) -> tuple[Chain, Draws]:
    """Draw `i` of a schedule."""
    step_size = jnp.exp(schedule.log_steps[i] + chain.drift)
    step_size = step_size if adaptation is None else chain.adapter[1].step_size
    depths = (schedule.depth, max_tree_depth)
    chain, made = draw(potential, chain, step_size, schedule.noise[i], schedule.seeds[i], depths)
    drift = chain.drift + schedule.gains[i] * (made.acceptance_rate - TARGET_ACCEPTANCE)
    adapter = adaptation and adaptation.update(chain, made.acceptance_rate)
    return chain._replace(drift=drift, adapter=adapter), made
