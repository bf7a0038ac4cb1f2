"""Training any NumPyro autoguide, with no step size or number of steps to choose.

The guide sees each latent unconstrained, and in units of its posterior spread. That leaves a normal
guide's family as it is, and makes one schedule right for every model.
"""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO, autoguide
from numpyro.infer.util import log_density
from numpyro.primitives import Messenger

from reparam.devices import map_rows
from reparam.errors import ReparamError
from reparam.indices import spaced
from reparam.inference.variational.importance import Proposals
from reparam.keys import from_seed, seeds
from reparam.model.internals import Message
from reparam.programs import Effort, Program, Replay, run_once
from reparam.pytree import Array
from reparam.sampler.sampler import Sampler
from reparam.target import Target
from reparam.transport.fisher import ScoredPoints
from reparam.tuning.state import TuningState

_PARTICLES, _STEPS_AT_ONCE, _MOST_STEPS = 4, 250, 30_000
# A network's weights add up, so a step that suits a normal guide would wreck a flow at once.
_FIRST_RATE, _TOP_RATE, _LAST_RATE = 0.001, 0.02, 2e-4
_DRAWS_AT_ONCE = _SCALING_DRAWS = 250


class StandardizedModel:
    """A model with the target's posterior and site names, whose latents are (u - loc) / scale.

    Its density is a placeholder until one of the `use` methods is called.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.layout = target, target.layout
        self.loc, self.scale = np.zeros(self.layout.dim), np.ones(self.layout.dim)
        self.log_density: Callable = lambda u, key: -(((u - self.loc) / self.scale) ** 2).sum()

    def use_whole_data(self) -> None:
        """Make the density exact. It is traced once, since a guide runs its model many times."""
        whole = Replay(self.target.log_density, self.loc)
        self.log_density = lambda u, key: whole(u)

    def use_subsamples(self, given: Target) -> None:
        """Estimate the density, with the gradient at `loc` as a control variate."""
        slope = run_once(jax.grad(self.target.log_density), self.loc)
        sizes = {f.name: f.size for site in given.sites.values() for f in site.frames}

        def estimate(u: Array, key: Array) -> Array:
            plates = given.structure.subsampled.items()
            rows = {
                name: jax.random.randint(own, (sizes.get(name, size),), 0, size)
                for (name, size), own in zip(plates, jax.random.split(key, len(plates)))
            }
            batch = given.with_call(given.call.under(handlers.substitute, data=rows)).log_density
            center, rise = jax.jvp(batch, (jnp.asarray(self.loc),), (u - self.loc,))
            return batch(u) - center - rise + slope @ (u - self.loc)

        self.log_density = Replay(estimate, self.loc, jax.random.key(0))

    def unconstrained(self, parts: dict[str, Array]) -> Array:
        """The `u` for these values of its sites."""
        return self.loc + self.scale * self.layout.join(parts)

    def __call__(self) -> None:
        parts = {}
        for slot in self.layout.slots:
            batch = len(self.target.sites[slot.name].batch_shape)
            flat = dist.Normal().expand(slot.free_shape[batch:]).to_event().mask(False)
            with numpyro.plate_stack(f"{slot.name}_axis", slot.free_shape[:batch]):
                parts[slot.name] = numpyro.sample(slot.name, flat)
        key = numpyro.prng_key()
        u = self.unconstrained(parts)
        numpyro.factor("(density)", self.log_density(u, jax.random.key(0) if key is None else key))


class _Widened(Messenger):
    """Puts `posterior` in place of the point mass that a Laplace guide is trained as."""

    def __init__(self, guide: Callable, posterior: dist.Distribution) -> None:
        super().__init__(guide)
        self.posterior = posterior

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["infer"].get("is_auxiliary"):
            msg["fn"] = self.posterior


class Autoguide:
    """Builds a user's guide at once, so that one which cannot work costs no fit."""

    def __init__(self, make: Any, target: Target) -> None:
        if isinstance(make, autoguide.AutoGuide) or not callable(make):
            raise ReparamError(
                f"guide is {make!r}. Pass an autoguide's class, such as AutoNormal, or one with "
                "options, such as functools.partial(AutoIAFNormal, num_flows=2)."
            )
        self._make, self.model = make, StandardizedModel(target)
        try:
            jax.eval_shape(lambda: self._new_svi().init(jax.random.key(0)))
        except (TypeError, ValueError, AssertionError, RuntimeError, IndexError) as error:
            raise ReparamError(
                f"this guide cannot be built for this model ({error}). Pass a function from a "
                "model to its autoguide, or leave guide out."
            ) from error

    def _new_svi(self) -> SVI:
        loss = Trace_ELBO(_PARTICLES)
        return SVI(self.model, self._make(self.model), numpyro.optim.Adam(0.0), loss)

    def train(
        self,
        rng: np.random.Generator,
        sampler: Sampler,
        state: TuningState,
        z: np.ndarray,
        subsampled: Target | None = None,
    ) -> None:
        """Train it in the units of rough posterior draws `z`, and compile its own draws."""
        self._coordinates, model = state.coordinates, self.model
        some = z[None, spaced(len(z), _SCALING_DRAWS)]
        u = sampler.unconstrain(state.coordinates, some, state.positions)[0]
        low, model.loc, high = np.quantile(u, [0.16, 0.5, 0.84], axis=0)
        model.scale = np.maximum((high - low) / 2, 1e-30)
        self._optimize(rng, subsampled, sampler.on_draws)
        if subsampled:
            model.use_whole_data()
        self._draws = self._compile(with_ratios=True)
        self._bare_draws = self._compile(with_ratios=False) if subsampled else self._draws

    def _optimize(
        self, rng: np.random.Generator, subsampled: Target | None, on_steps: Callable
    ) -> None:
        """Double Adam's step until the loss first stalls, and then halve it whenever it does."""
        model = self.model
        # The guide starts up eagerly, which is quick only while the density is still a placeholder.
        svi = self._new_svi()
        best = state = svi.init(from_seed(seeds(rng)))._replace(rng_key=None)
        model.use_subsamples(subsampled) if subsampled else model.use_whole_data()

        def steps(state: Any, rate: Array, seed: Array) -> tuple[Any, Array]:
            own = copy.copy(svi)
            own.optim = numpyro.optim.ClippedAdam(rate, clip_norm=100.0)
            start = state._replace(rng_key=from_seed(seed))
            end, losses = jax.lax.scan(
                lambda s, _: own.stable_update(s), start, length=_STEPS_AT_ONCE
            )
            return end._replace(rng_key=None), losses

        rate, ceiling, lowest = _FIRST_RATE, _TOP_RATE, np.inf
        program = Program(steps, state, rate, seeds(rng), effort=Effort.LESS)
        for _ in range(_MOST_STEPS // _STEPS_AT_ONCE):
            state, losses = program(state, rate, seeds(rng))
            on_steps(_STEPS_AT_ONCE // 10)
            losses = np.nan_to_num(losses.astype(float), nan=1e300, posinf=1e300, neginf=1e300)
            low, loss, high = np.quantile(losses, [0.25, 0.5, 0.75])
            noise = (high - low) / np.sqrt(len(losses)) + 0.002
            noise = min(noise, 0.01 * len(model.loc) + 0.05)
            ceiling = ceiling if loss < lowest - noise else rate / 2
            rate = min(2 * rate, ceiling)
            if loss < lowest + 10 * noise and loss < 1e300:
                best, lowest = state, min(loss, lowest)
            state = best
            if rate < _LAST_RATE:
                break
        self._guide, self._params = svi.guide, svi.get_params(best)

    def _compile(self, *, with_ratios: bool) -> Program:
        def draws(params: dict, rows: Array) -> tuple[Array, Array]:
            guide = self._guide
            if isinstance(guide, autoguide.AutoLaplaceApproximation):
                guide = _Widened(guide, guide.get_posterior(params))

            def one(seed: Array) -> tuple[Array, Array]:
                log_q, trace = log_density(handlers.seed(guide, from_seed(seed)), (), {}, params)
                u = self.model.unconstrained({n: site["value"] for n, site in trace.items()})
                log_ratio = (
                    self.model.log_density(u, None) - log_q if with_ratios else jnp.zeros(())
                )
                return self._coordinates.standardize(self.model.target, u), log_ratio

            return map_rows(one, rows)

        rows = np.zeros((_DRAWS_AT_ONCE, 2), np.uint32)
        return Program(draws, self._params, rows, effort=Effort.LESS)

    def propose(
        self, rng: np.random.Generator, count: int, *, with_ratios: bool = True
    ) -> Proposals:
        """Draws, as the `z` of the tuned coordinates. Without ratios they evaluate no density."""
        program, parts = self._draws if with_ratios else self._bare_draws, []
        for rows in seeds(rng, -(-count // _DRAWS_AT_ONCE), _DRAWS_AT_ONCE):
            w, log_ratios = program(self._params, rows)
            w = w.astype(float)
            z = ScoredPoints(w, np.zeros_like(w)).through(*self._coordinates.transform.layers).x
            parts.append((z, np.where(np.isfinite(z).all(1), log_ratios.astype(float), -np.inf)))
        return Proposals(*(np.concatenate(x)[:count] for x in zip(*parts)))
