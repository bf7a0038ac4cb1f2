"""The two compiled functions of tuning: NUTS, and the scores at stored draws.

Both take the coordinates as an argument, so neither is compiled again when those change.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from reparam.devices import Spread
from reparam.model.chart import Chart
from reparam.model.placement import Placement, density_of
from reparam.model.survey import Call, Survey, log_joint
from reparam.pytree import Array
from reparam.tuning.coordinates import Coordinates

_CHUNK = 50
_BATCH = 32
_EARLY_DEPTH = 6
_TARGET = 0.8


class Scores(NamedTuple):
    """Points in each of the three coordinate systems, with gradients of the log density."""

    u: Array
    w: Array
    z: Array
    score_w: Array
    score_z: Array
    # The gradient, at each transported element, of all the terms that come after its prior.
    downstream: Array
    # The variance of each transported element's conditional prior.
    variance: Array
    log_density: Array
    log_density_w: Array

    def take(self, rows: Array) -> "Scores":
        """These rows."""
        return Scores(*(field[rows] for field in self))


class Draws(NamedTuple):
    """Draws with NUTS's statistics, by chain and draw."""

    z: Array
    u: Array
    n_steps: Array
    diverging: Array
    acceptance_rate: Array
    energy: Array
    lp: Array
    step_size: Array


class Plan(NamedTuple):
    """How a chain is to run: `log_steps` has one entry per draw.

    A step size moves from there by `gain` times the acceptance rate's distance from 0.8.
    """

    coordinates: Coordinates
    log_steps: np.ndarray
    gain: float = 0.0
    early: bool = False


class Engine:
    """Runs chains, scores draws, and counts the gradients of the model that both use."""

    def __init__(
        self, call: Call, found: Survey, start: Coordinates, seed: np.ndarray, depth: int
    ) -> None:
        self.call, self.found, self.depth = call, found, depth
        self.rng = np.random.default_rng(seed)
        self.gradients = 0
        zeros, chunk = np.zeros(start.chart.dim), np.zeros(_CHUNK)
        state = (zeros, 0.0, zeros, 0.0)
        self._sample = Spread(self._chunk, start, state, self._seed(), 0, chunk, chunk, False)
        self._score = Spread(self._batch, start, np.zeros((_BATCH, len(zeros))), False, local=True)

    def _seed(self) -> np.ndarray:
        return self.rng.integers(2**32, size=2, dtype=np.uint32)

    def _density(
        self, chart: Chart, w: Array, nudges: Array | None = None
    ) -> tuple[Array, Placement]:
        placement = Placement(
            chart, chart.split(w), nudges=None if nudges is None else chart.split(nudges)
        )
        return log_joint(density_of(placement, self.call), self.found)[0], placement

    def _point(self, coordinates: Coordinates, point: Array, is_w: Array) -> Scores:
        chart, transform = coordinates.chart, coordinates.transform
        known = Placement(chart, chart.split(point), "u")
        known.run_hidden(self.call)
        w = jnp.where(is_w, point, known.vector("w"))

        def density(w: Array, nudges: Array) -> tuple[Array, tuple[Array, Array]]:
            value, placement = self._density(chart, w, nudges)
            return value, (placement.vector("u"), placement.vector("variance"))

        (value, (u, variance)), (score_w, downstream) = jax.value_and_grad(
            density, (0, 1), has_aux=True
        )(w, jnp.zeros_like(w))
        z = transform(w)
        (_, log_det), backward = jax.vjp(transform.inverse_and_log_det, z)
        (score_z,) = backward((score_w, jnp.ones_like(log_det)))
        return Scores(u, w, z, score_w, score_z, downstream, variance, value + log_det, value)

    def _batch(self, coordinates: Coordinates, points: Array, is_w: Array) -> Scores:
        return jax.lax.map(lambda point: self._point(coordinates, point, is_w), points)

    def score(self, coordinates: Coordinates, points: np.ndarray, *, is_w: bool = False) -> Scores:
        """The scores at unconstrained `points`, or at standardized ones if `is_w`."""
        rows = np.minimum(np.arange(-(-len(points) // _BATCH) * _BATCH), len(points) - 1)
        self.gradients += len(rows)
        parts = self._score(
            [(coordinates, points[batch], is_w) for batch in rows.reshape(-1, _BATCH)]
        )
        return Scores(*(np.concatenate(field, dtype=float)[: len(points)] for field in zip(*parts)))

    def _chunk(
        self,
        coordinates: Coordinates,
        start: tuple,
        seed: Array,
        count: Array,
        log_steps: Array,
        gains: Array,
        early: Array,
    ) -> tuple[tuple, Draws]:
        chart, transform = coordinates.chart, coordinates.transform

        def potential(z: Array) -> Array:
            w, log_det = transform.inverse_and_log_det(z)
            return -self._density(chart, w)[0] - log_det

        init, sample = hmc(potential)
        state = init(
            ParamInfo(*start[:3]),
            num_warmup=1,
            adapt_step_size=False,
            adapt_mass_matrix=False,
            trajectory_length=None,
            max_tree_depth=(min(_EARLY_DEPTH, self.depth), self.depth),
            rng_key=jax.random.wrap_key_data(seed, impl="threefry2x32"),
        )

        def record(s: Any) -> Draws:
            placement = Placement(chart, chart.split(transform.inv(s.z)))
            placement.run_hidden(self.call)
            return Draws(
                s.z,
                placement.vector("u"),
                s.num_steps,
                s.diverging,
                s.accept_prob,
                s.energy,
                -s.potential_energy,
                s.adapt_state.step_size,
            )

        def step(i: Array, carry: tuple) -> tuple:
            state, drift, draws = carry
            adapt = state.adapt_state._replace(step_size=jnp.exp(log_steps[i] + drift))
            # NumPyro picks the warm-up depth limit by the iteration's number.
            state = sample(
                state._replace(i=jnp.where(early, 0, 1).astype(state.i.dtype), adapt_state=adapt)
            )
            draws = jax.tree.map(
                lambda column, value: column.at[i].set(value), draws, record(state)
            )
            return state, drift + gains[i] * (state.accept_prob - _TARGET), draws

        z, real = state.z, state.energy
        row = Draws(z, z, state.num_steps, state.diverging, real, real, real, real)
        empty = jax.tree.map(lambda x: jnp.zeros((_CHUNK, *x.shape), x.dtype), row)
        state, drift, draws = jax.lax.fori_loop(0, count, step, (state, start[3], empty))
        return (state.z, state.potential_energy, state.z_grad, drift), draws

    def run(
        self,
        plans: list[Plan],
        positions: np.ndarray,
        on_chunk: Callable[[int], Any],
        *,
        keep_u: bool = True,
        most_divergences: float = np.inf,
    ) -> tuple[Draws, np.ndarray]:
        """Run a chain from each unconstrained position. Returns the draws and where they end.

        The run is cut short once more than `most_divergences` draws have diverged.
        """
        if all(plan.coordinates is plans[0].coordinates for plan in plans):
            at = self.score(plans[0].coordinates, positions)
        else:
            each = [self.score(plan.coordinates, u[None]) for plan, u in zip(plans, positions)]
            at = Scores(*map(np.concatenate, zip(*each)))
        states = [
            (z, -value, -score, 0.0) for z, value, score in zip(at.z, at.log_density, at.score_z)
        ]
        total = len(plans[0].log_steps)
        whole: list[np.ndarray] = []
        for first in range(0, total, _CHUNK):
            count = min(_CHUNK, total - first)
            rows = np.minimum(first + np.arange(_CHUNK), total - 1)
            results = self._sample(
                [
                    (
                        p.coordinates,
                        state,
                        self._seed(),
                        count,
                        p.log_steps[rows],
                        p.gain / np.sqrt(1 + rows / 4),
                        p.early,
                    )
                    for p, state in zip(plans, states)
                ]
            )
            states = [state for state, _ in results]
            positions = np.array([draws.u[count - 1] for _, draws in results], float)
            parts = [draws if keep_u else draws._replace(u=draws.u[:, :0]) for _, draws in results]
            whole = whole or [
                np.empty((len(plans), total, *x.shape[1:]), x.dtype) for x in parts[0]
            ]
            for chain, part in enumerate(parts):
                self.gradients += int(part.n_steps[:count].sum())
                for field, piece in zip(whole, part):
                    field[chain, first : first + count] = piece[:count]
            on_chunk(count)
            so_far = Draws(*(field[:, : first + count] for field in whole))
            if so_far.diverging.sum() > most_divergences:
                break
        return so_far, positions
