"""`NUTS`: tuned coordinates as a kernel for NumPyro's `MCMC`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from reparam.devices import full_precision
from reparam.errors import ReparamError, require_counts
from reparam.inference.chains import SHRINKS
from reparam.keys import require_key
from reparam.model.call import Call
from reparam.model.internals import only
from reparam.programs import Replay, fingerprint, outside_traces
from reparam.progress import Progress
from reparam.pytree import Array, Record, is_traced, static
from reparam.sampler.driver import Chain, draw, with_gradient
from reparam.target import Target
from reparam.target.layout import split
from reparam.transforms.base import as_float
from reparam.transport.coordinates import Coordinates
from reparam.tuning.tuned import Tuned
from reparam.tuning.tuner import Tuner, warn_of_modes

_TUNING_CHAINS = 4
# MCMC does not tell a kernel whether to show a bar, so one appears only after this many seconds.
_SILENCE = 15.0
# Options of NumPyro's NUTS that only guide its own warm-up.
_SUPERSEDED = {"dense_mass", "step_size", "find_heuristic_step_size", "regularize_mass_matrix"}


class Packed(Record):
    """Coordinates as a vector for each dtype, since `MCMC` handles a state's arrays one by one."""

    vectors: dict[str, Array]
    tree: Any = static()
    # Each leaf's dtype and shape.
    types: tuple = static()
    # The model's fingerprint. As part of the state's type, it keeps `MCMC` from reusing code that
    # was compiled before a global or an array changed.
    tuned_for: bytes = static()

    @classmethod
    def of(cls, coordinates: Coordinates, tuned_for: bytes) -> Packed:
        """The vectors of these."""
        leaves, tree = jax.tree.flatten(coordinates)
        types = tuple((np.result_type(x).name, np.shape(x)) for x in leaves)
        vectors = {
            dtype: np.concatenate([x for x, (own, _) in zip(leaves, types) if own == dtype], None)
            for dtype in dict(types)
        }
        return cls(vectors, tree, types, tuned_for)

    def unpacked(self) -> Coordinates:
        """The coordinates again."""
        leaves: dict[int, Array] = {}
        for dtype, vector in self.vectors.items():
            leaves |= split(vector, {i: x for i, (own, x) in enumerate(self.types) if own == dtype})
        return jax.tree.unflatten(self.tree, [leaves[i] for i in sorted(leaves)])


class AdaptState(NamedTuple):
    """The step size, the one that tuning chose, and for how many draws it may still change."""

    step_size: Array
    tuned_step_size: Array
    num_warmup: Array


class NUTSState(NamedTuple):
    """As NumPyro's `HMCState`. `z` has the latents unconstrained. Energies are of `position`."""

    i: Array
    z: dict[str, Array]
    potential_energy: Array
    energy: Array
    num_steps: Array
    accept_prob: Array
    mean_accept_prob: Array
    diverging: Array
    adapt_state: AdaptState
    rng_key: Array
    # The point in the tuned coordinates, and the potential's gradient there.
    position: Array
    z_grad: Array
    coordinates: Packed


class _Tuning(NamedTuple):
    """What all chains share. Each starts at one row of `u` and of `starts`."""

    coordinates: Packed
    step_size: float
    u: dict[str, Array]
    starts: Chain


def _by_site(target: Target, u: Array) -> dict[str, Array]:
    """`u` as NumPyro's samplers hold it."""
    return target.structure.turned(target.layout.split(u), np.ndim(u) - 1)


@full_precision()
def _reported(target: Target, z: dict[str, Array]) -> dict[str, Array]:
    """The model's latent and deterministic sites."""
    trace = target.trace(target.constrain(target.structure.turned(z)))
    names = target.structure.with_draws(set(target.names("discrete")))
    return {name: trace[name]["value"] for name in names}


@jax.jit
def _first_state(tuning: _Tuning, num_warmup: int, key: Array) -> NUTSState:
    row = jax.random.key_data(key)[-1] % len(tuning.starts.z)
    u, (z, height, gradient) = jax.tree.map(lambda x: x[row], (tuning.u, tuning.starts[:3]))
    zero, count = jnp.zeros(()), jnp.zeros((), int)
    step_size = zero + tuning.step_size
    return NUTSState(
        count, u, height, height, count, zero, zero, count > 0,
        AdaptState(step_size, step_size, count + num_warmup), key, z, gradient, tuning.coordinates,
    )  # fmt: skip


class NUTS(MCMCKernel):
    """NumPyro's NUTS in coordinates that are tuned as by `tune`, and then frozen.

    Tuning is the first part of warm-up, and all chains share it. In the `num_warmup` draws that
    follow, a chain only shortens its step if it diverges.

    Args:
        model: A NumPyro model. One from `tune` or `load` is not tuned again.
        target_accept_prob: If given, warm-up also shortens the step until this share is accepted.
        max_tree_depth: A path has fewer than `2 ** max_tree_depth` steps.
        init_strategy: Where tuning starts, as in `nuts`.
        tuning_key: The key for tuning. That of `MCMC.run` sets the chains' starts and their draws.
        options: `dense_mass`, `step_size`, `find_heuristic_step_size` and `regularize_mass_matrix`
            are accepted as by NumPyro's `NUTS`, and tuning supersedes them.

    Attributes:
        tuned: After a run, the tuned model, with its `report` and `save`.

    Raises:
        ReparamError: For an option that it does not have. When a run starts, also for any model
            that `nuts` refuses, or data that `jit` or `vmap` is tracing.

    Example:
        >>> def model():
        ...     numpyro.sample("x", dist.Normal(3, 0.1))
        >>> mcmc = numpyro.infer.MCMC(reparam.NUTS(model), num_warmup=200, num_samples=1000)
        >>> mcmc.run(key)
        >>> print(f"{mcmc.get_samples()['x'].mean():.1f}")
        3.0
    """

    sample_field, default_fields = "z", ("z", "diverging")

    def __init__(
        self,
        model: Callable | None = None,
        *,
        target_accept_prob: float | None = None,
        max_tree_depth: int | tuple[int, int] = 10,
        init_strategy: Callable | None = None,
        tuning_key: Array | None = None,
        **options: Any,
    ) -> None:
        for name in sorted(options.keys() - _SUPERSEDED):
            if not (name in ("adapt_step_size", "adapt_mass_matrix") and options[name]):
                raise ReparamError(
                    f"reparam.NUTS has no option {name!r}. Pass a model without it, or give the "
                    "model from reparam.tune to NumPyro's own NUTS."
                )
        if not callable(model):
            raise ReparamError(f"the model is {model!r}. Pass a NumPyro model.")
        if target_accept_prob is not None and not 0 < target_accept_prob < 1:
            raise ReparamError(f"target_accept_prob is {target_accept_prob}. Pass one in (0, 1).")
        # ArviZ looks for this name.
        self._max_tree_depth = (
            max_tree_depth[1] if isinstance(max_tree_depth, tuple) else max_tree_depth
        )
        require_counts(max_tree_depth=self._max_tree_depth)
        if tuning_key is not None:
            require_key(tuning_key)
        self._given, self._tuning_key = model, tuning_key
        self.target_accept_prob, self.init_strategy = target_accept_prob, init_strategy
        self.model = model.model if isinstance(model, Tuned) else model
        self.tuned: Tuned | None = None
        self._tuned_for = b""

    def _tune(self, call: Call) -> None:
        """Unless that was done for this very model. `MCMC` asks once for each chain and run."""
        self._target = target = Target.of(self.model, call.args, call.kwargs)
        target.require_exact("reparam.NUTS")
        digest = fingerprint(
            lambda u: (target.log_density(u), _reported(target, _by_site(target, u))),
            np.zeros(target.layout.dim),
        )
        if digest == self._tuned_for:
            return
        with Progress(total=0, desc="tuning", delay=_SILENCE) as bar:
            tuner = Tuner(call, self.init_strategy, _TUNING_CHAINS, self._max_tree_depth, bar)
            if tuner.target.call.model is not self.model:
                raise ReparamError(
                    "the latents of this model differ from those that it was tuned for. Pass the "
                    "plain model."
                )
            # Under `pmap`, the run's own key has no value yet.
            key = np.zeros(2, np.uint32) if self._tuning_key is None else self._tuning_key
            self.tuned, state = tuner.run(key)
        warn_of_modes(state)
        scores = tuner.sampler.score(state.coordinates, state.last_draws)
        z, score, height = state.coordinates.whiten(scores)
        packed = Packed.of(self.tuned.coordinates, digest)
        self._tuning = _Tuning(
            packed, state.step_size, _by_site(target, scores.u), Chain(z, -height, -score)
        )
        self._tuned_for = digest

    def _target_for(self, args: tuple, kwargs: dict[str, Any] | None) -> Target:
        return self._target.with_call(Call(self.model, args, kwargs or {}))

    def _start(self, num_warmup: int, key: Array, params: dict[str, Array] | None) -> NUTSState:
        state, target = _first_state(self._tuning, num_warmup, key), self._target
        if params is None:
            return state

        @jax.jit
        def moved(state: NUTSState, params: dict[str, Array]) -> NUTSState:
            coordinates = state.coordinates.unpacked()
            u = as_float(target.layout.join(target.structure.turned(params)))
            z = coordinates.transform(coordinates.standardize(target, u))
            height, gradient = jax.value_and_grad(lambda z: -coordinates.log_density(target, z))(z)
            moving = {"position": z, "potential_energy": height, "z_grad": gradient}
            return state._replace(z=_by_site(target, u), **moving)

        return moved(state, params)

    @full_precision()
    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: dict[str, Array] | None = None,
        model_args: tuple = (),
        model_kwargs: dict[str, Any] | None = None,
    ) -> NUTSState:
        """Tune, and start a chain for each key. `init_params` are unconstrained, by site."""
        call = Call.of(self._given, model_args, model_kwargs)
        if is_traced((call.args, call.kwargs)):
            raise ReparamError(
                "reparam.NUTS cannot tune on data that jit or vmap is tracing. Call reparam.tune "
                "outside, and give its model to NumPyro's own NUTS."
            )
        with outside_traces(), only([]):
            self._tune(call)
        for name in self._target.names("latent"):
            if init_params is not None and name not in init_params:
                raise ReparamError(
                    f"Site {name!r}: init_params lacks it. Give every latent a value."
                )
        start = partial(self._start, num_warmup)
        many = jax.random.key_data(rng_key).ndim > 1
        return (jax.vmap(start) if many else start)(rng_key, init_params)

    def _adapted(self, state: NUTSState, accepted: Array, diverging: Array) -> AdaptState:
        step_size, tuned, num_warmup = state.adapt_state
        new = step_size * jnp.where(diverging, SHRINKS[1], 1.0)
        if self.target_accept_prob is None:
            new = jnp.maximum(new, SHRINKS[-1] * tuned)
        else:
            excess = (accepted - self.target_accept_prob) / (1 - self.target_accept_prob)
            new = jnp.minimum(
                new * jnp.exp(jnp.maximum(excess, -5) / (10 + state.i) ** 0.75), tuned
            )
        return AdaptState(jnp.where(state.i < num_warmup, new, step_size), tuned, num_warmup)

    def _step(self, target: Target, packed: Packed, state: NUTSState) -> NUTSState:
        coordinates = packed.unpacked()

        def both(z: Array) -> tuple[Array, Array]:
            handler = coordinates.at(z)
            return -target.evaluate(handler), handler.vector("u")

        at = Replay(jax.value_and_grad(both, has_aux=True), state.position)

        def potential(z: Array) -> Array:
            (height, _), gradient = at(jax.lax.stop_gradient(z))
            return with_gradient(z, height, gradient)

        height, gradient = state.potential_energy, state.z_grad
        if packed.tuned_for != self._tuned_for:
            # A `post_warmup_state` from other data has energies at which no move would be accepted.
            (height, _), gradient = at(state.position)
        key, for_noise, for_tree = jax.random.split(state.rng_key, 3)
        chain, made = draw(
            potential,
            Chain(state.position, height, gradient),
            state.adapt_state.step_size,
            jax.random.normal(for_noise, state.position.shape),
            jax.random.key_data(for_tree)[-2:],
            (self._max_tree_depth, self._max_tree_depth),
        )
        warming = state.i < state.adapt_state.num_warmup
        count = 1 + jnp.where(warming, state.i, state.i - state.adapt_state.num_warmup)
        mean = state.mean_accept_prob + (made.acceptance_rate - state.mean_accept_prob) / count
        u = _by_site(target, at(chain.z)[0][1])
        return NUTSState(
            state.i + 1, u, chain.potential_energy, made.energy,
            made.n_steps, made.acceptance_rate, mean, made.diverging,
            self._adapted(state, made.acceptance_rate, made.diverging), key, chain.z,
            chain.gradient, state.coordinates,
        )  # fmt: skip

    @full_precision()
    def sample(
        self, state: NUTSState, model_args: tuple, model_kwargs: dict[str, Any]
    ) -> NUTSState:
        """The next state, of one chain or of several along a first axis."""
        target = self._target_for(model_args, model_kwargs)
        if not jnp.ndim(state.i):
            return self._step(target, state.coordinates, state)
        shared = jax.tree.map(lambda x: x[0], state.coordinates)
        return jax.vmap(partial(self._step, target, shared))(state)

    def postprocess_fn(self, model_args: tuple, model_kwargs: dict[str, Any]) -> Callable:
        """The map from a state's `z` to the model's latent and deterministic sites."""
        return jax.jit(partial(_reported, self._target_for(model_args, model_kwargs)))

    def get_diagnostics_str(self, state: NUTSState) -> str:
        """What `MCMC` shows beside its progress bar."""
        size, accepted = state.adapt_state.step_size, state.mean_accept_prob
        return f"{state.num_steps} steps of size {size:.2e}. acc. prob={accepted:.2f}"
