"""A target's two compiled functions: NUTS, and the scores at stored draws.

Both take the coordinates as an argument, so a new fit compiles nothing. Adding a flow compiles
NUTS once more.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reparam import devices
from reparam.keys import seeds
from reparam.model.jacobian import with_jacobian
from reparam.programs import Program, traced
from reparam.pytree import Array
from reparam.sampler.driver import (
    Adaptation,
    Chain,
    Draws,
    Schedule,
    adapter_of,
    advance_nuts,
    iterate,
    start_nuts,
)
from reparam.target import Target
from reparam.target.starts import Points, Starts
from reparam.transport.coordinates import Coordinates, Scores

_CHUNK = 50
_BATCH = 64
_SHALLOW_DEPTH = 6


class Plan(NamedTuple):
    """How a chain is to run: `log_steps` has one entry per draw. See `Schedule` for the rest."""

    coordinates: Coordinates
    log_steps: np.ndarray
    gain: float = 0.0
    shallow: bool = False

    def chunk(self, first: int, rng: np.random.Generator) -> Schedule:
        """The schedule of the chunk that begins at draw `first`."""
        total = len(self.log_steps)
        count, rows = min(_CHUNK, total - first), np.minimum(first + np.arange(_CHUNK), total - 1)
        noise = np.zeros((_CHUNK, self.coordinates.layout.dim))
        rng.standard_normal(out=noise[:count])
        gains = self.gain / np.sqrt(1 + rows / 4)
        return Schedule(count, self.shallow, self.log_steps[rows], gains, noise, seeds(rng, _CHUNK))


class Sampler:
    """Runs about `chains` chains, and scores draws, in any coordinates shaped like `example`.

    It counts the model's `gradients` that both use, and tells `on_draws` of each chunk. Under an
    `adaptation`, NumPyro chooses the step sizes and the plans give only the number of draws.
    """

    def __init__(
        self,
        starts: Starts,
        example: Coordinates,
        chains: int,
        max_tree_depth: int,
        on_draws: Callable[[int], Any],
        adaptation: Adaptation | None = None,
    ) -> None:
        self.starts, self.chains, self.on_draws, self.gradients = starts, chains, on_draws, 0
        self.target: Target = starts.target
        depths = (_SHALLOW_DEPTH if adaptation is None else max_tree_depth, max_tree_depth)
        self._start = partial(
            start_nuts, depths=(min(depths), max_tree_depth), adaptation=adaptation
        )
        zeros, bare = np.zeros(example.layout.dim), example.replace(transform=None)
        self._adapter = None
        if adaptation is not None:
            like = jax.eval_shape(
                lambda chain: adapter_of(self._start(np.sum, chain)[1]), Chain(zeros, 0.0, zeros)
            )
            self._adapter = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
        # The model is traced and differentiated once, for both programs.
        self._scores = traced(lambda c, w: c.scores(self.target, w), bare, zeros)
        self._programs: dict[Any, Callable] = {}
        self.prepare(example)
        self._standardize = traced(lambda c, u: c.standardize(self.target, u), bare, zeros)
        points = np.zeros((_BATCH, len(zeros)))
        self._score = devices.Threads(Program(self._batch, bare, points, 0, False, effort=1))

    def prepare(self, coordinates: Coordinates, crowd: int = 0) -> Callable:
        """NUTS for coordinates with these parts. The first call starts to compile it.

        An accelerator has another program for a `crowd` of chains, which share their coordinates.
        """
        crowd *= devices.on_accelerator()
        if (key := (jax.tree.structure(coordinates), crowd)) not in self._programs:
            zeros = np.zeros(coordinates.layout.dim)
            schedule = Plan(coordinates, np.zeros(1)).chunk(0, np.random.default_rng(0))
            example = (coordinates, Chain(zeros, 0.0, zeros, adapter=self._adapter), schedule)
            self._programs[key] = devices.spread(
                self._chunk, *example, count=crowd or self.chains, shared=min(crowd, 1), effort=1
            )
        return self._programs[key]

    def _batch(self, coordinates: Coordinates, points: Array, count: Array, is_w: Array) -> Array:
        def row(point: Array) -> Array:
            w = jnp.where(is_w, point, self._standardize(coordinates, point))
            return jnp.hstack(self._scores(coordinates, w))

        if devices.on_accelerator():
            return devices.map_rows(row, points)
        empty = jnp.zeros((_BATCH, (len(Scores._fields) - 1) * points.shape[1] + 1))
        return iterate(lambda i, _: (None, row(points[i])), None, count, empty)[1]

    def _chunk(self, coordinates: Coordinates, chain: Chain, schedule: Schedule) -> tuple:
        def potential(z: Array) -> Array:
            w, log_det = coordinates.transform.inverse_and_log_det(z)
            scores = self._scores(coordinates.replace(transform=None), jax.lax.stop_gradient(w))
            return -with_jacobian(_with_gradient(w, scores.log_density_w, scores.score_w), log_det)

        return advance_nuts(*self._start(potential, chain), chain, schedule)

    def score(self, coordinates: Coordinates, points: np.ndarray, is_w: bool = False) -> Scores:
        """The scores at unconstrained `points`, or at standardized ones if `is_w`."""
        self.gradients += len(points)
        bare = coordinates.replace(transform=None)
        batches = np.split(points, range(_BATCH, len(points), _BATCH))
        calls = [(bare, np.resize(b, (_BATCH, points.shape[1])), len(b), is_w) for b in batches]
        rows = np.concatenate(self._score(calls), dtype=float)[: len(points)]
        return Scores._make([*np.split(rows[:, :-1], len(Scores._fields) - 1, 1), rows[:, -1]])

    def unconstrain(self, coordinates: Coordinates, z: np.ndarray) -> np.ndarray:
        """The `u` of draws, which may have any leading axes."""
        w = coordinates.unwhiten(z.reshape(-1, z.shape[-1]))[0]
        if not coordinates.blocks:
            return w.reshape(z.shape)
        parts = np.array_split(w, -(-len(w) // (4 * _BATCH)))
        return np.concatenate([self.score(coordinates, x, True).u.copy() for x in parts]).reshape(
            z.shape
        )

    def find_starts(
        self, rng: np.random.Generator, coordinates: Coordinates, count: int
    ) -> np.ndarray:
        """An unconstrained starting point for each of `count` chains."""

        def evaluate(points: np.ndarray, is_w: bool) -> Points:
            scores = self.score(coordinates, points, is_w)
            return Points(scores.u, scores.log_density_w, scores.score_w)

        return self.starts.find(rng, count, evaluate)

    def stream(
        self, rng: np.random.Generator, plans: list[Plan], positions: np.ndarray
    ) -> Iterator[Draws]:
        """Run a chain from each unconstrained position. Yields all draws so far, chunk by chunk."""
        first_plan = plans[0].coordinates
        shared = all(plan.coordinates is first_plan for plan in plans)
        groups = (
            [(first_plan, positions)]
            if shared
            else zip((p.coordinates for p in plans), positions[:, None])
        )
        with np.errstate(all="ignore"):
            starts = [coordinates.whiten(self.score(coordinates, u)) for coordinates, u in groups]
        chains = [
            Chain(z, -height, -score, adapter=self._adapter)
            for start in starts
            for z, score, height in zip(*start)
        ]
        program = self.prepare(first_plan, len(plans) * (shared and len(plans) > 4 * self.chains))
        total, whole = len(plans[0].log_steps), None
        for first in range(0, total, _CHUNK):
            count = min(_CHUNK, total - first)
            calls = [(p.coordinates, c, p.chunk(first, rng)) for p, c in zip(plans, chains)]
            chains, parts = zip(*program(calls))
            if whole is None:
                whole = np.empty((len(plans), total, parts[0].shape[1]), parts[0].dtype)
            whole[:, first : first + count] = [part[:count] for part in parts]
            draws = Draws.of(whole[:, : first + count])
            self.gradients += int(draws.n_steps[:, first:].sum())
            self.on_draws(count)
            yield draws

    def run(self, rng: np.random.Generator, plans: list[Plan], positions: np.ndarray) -> Draws:
        """The whole of a `stream`."""
        return deque(self.stream(rng, plans, positions), 1)[0]


@jax.custom_jvp
def _with_gradient(w: Array, value: Array, gradient: Array) -> Array:
    """`value`, as a function of `w` whose `gradient` is known."""
    return value


_with_gradient.defjvps(lambda change, _, w, value, gradient: (gradient * change).sum(), None, None)
