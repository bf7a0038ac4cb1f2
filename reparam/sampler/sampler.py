"""A target's two compiled functions: NUTS, and the scores at stored draws.

Both take the coordinates as an argument, so a new fit compiles nothing. Adding a flow compiles
NUTS once more.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from reparam.devices import Spread
from reparam.keys import from_seed, seeds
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
_BATCH = 32
_SHALLOW_DEPTH = 6


class Plan(NamedTuple):
    """How a chain is to run: `log_steps` has one entry per draw. See `Schedule` for the rest."""

    coordinates: Coordinates
    log_steps: np.ndarray
    gain: float = 0.0
    shallow: bool = False

    def chunk(self, first: int) -> Schedule:
        """The schedule of the chunk that begins at draw `first`."""
        total = len(self.log_steps)
        rows = np.minimum(first + np.arange(_CHUNK), total - 1)
        gains = self.gain / np.sqrt(1 + rows / 4)
        return Schedule(min(_CHUNK, total - first), self.log_steps[rows], gains, self.shallow)


class Sampler:
    """Runs chains and scores draws, in any coordinates shaped like `example`.

    It counts the model's `gradients` that both use, and tells `on_draws` of each chunk. Under an
    `adaptation`, NumPyro chooses the step sizes and the plans give only the number of draws.
    """

    def __init__(
        self,
        starts: Starts,
        example: Coordinates,
        max_tree_depth: int,
        on_draws: Callable[[int], Any],
        adaptation: Adaptation | None = None,
    ) -> None:
        self.starts, self.on_draws, self.gradients = starts, on_draws, 0
        self.target: Target = starts.target
        depths = (_SHALLOW_DEPTH if adaptation is None else max_tree_depth, max_tree_depth)
        self._start = partial(
            start_nuts, depths=(min(depths), max_tree_depth), adaptation=adaptation
        )
        zeros, seed = np.zeros(example.layout.dim), np.zeros(2, np.uint32)
        self._adapter = None
        if adaptation is not None:
            like = jax.eval_shape(
                lambda chain: adapter_of(self._start(from_seed(seed), np.sum, chain)[1]),
                Chain(zeros, 0.0, zeros),
            )
            self._adapter = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
        self._programs: dict[Any, Spread] = {}
        self.prepare(example)
        inputs = (example.replace(transform=None), np.zeros((_BATCH, len(zeros))), 0, False)
        self._score = Spread(self._batch, *inputs, local=True, effort=1)

    def prepare(self, coordinates: Coordinates) -> Spread:
        """NUTS for coordinates with these parts. The first call starts to compile it."""
        if (parts := jax.tree.structure(coordinates)) not in self._programs:
            zeros = np.zeros(coordinates.layout.dim)
            chain, seed = Chain(zeros, 0.0, zeros, adapter=self._adapter), np.zeros(2, np.uint32)
            inputs = (coordinates, chain, seed, Plan(coordinates, zeros).chunk(0))
            self._programs[parts] = Spread(self._chunk, *inputs, effort=1)
        return self._programs[parts]

    def _batch(self, coordinates: Coordinates, points: Array, count: Array, is_w: Array) -> Scores:
        def step(i: Array, carry: None) -> tuple[None, Scores]:
            return None, coordinates.scores(self.target, points[i], is_w)

        return iterate(step, None, count, Scores._make([*[points] * 5, points[:, 0]]))[1]

    def _chunk(
        self, coordinates: Coordinates, chain: Chain, seed: Array, schedule: Schedule
    ) -> tuple[Chain, Draws]:
        def potential(z: Array) -> Array:
            return -coordinates.log_density(self.target, z)

        def unconstrain(z: Array) -> Array:
            return coordinates.at(z).run(self.target.call).vector("u")

        kernel, state = self._start(from_seed(seed), potential, chain)
        return advance_nuts(kernel, state, chain, schedule, unconstrain)

    def score(self, coordinates: Coordinates, points: np.ndarray, is_w: bool = False) -> Scores:
        """The scores at unconstrained `points`, or at standardized ones if `is_w`."""
        self.gradients += len(points)
        calls = [
            (
                coordinates.replace(transform=None),
                np.resize(batch, (_BATCH, points.shape[1])),
                len(batch),
                is_w,
            )
            for batch in np.split(points, range(_BATCH, len(points), _BATCH))
        ]
        fields = zip(*self._score(calls))
        return Scores(*(np.concatenate(field, dtype=float)[: len(points)] for field in fields))

    def find_starts(
        self, rng: np.random.Generator, coordinates: Coordinates, count: int
    ) -> np.ndarray:
        """An unconstrained starting point for each of `count` chains."""

        def evaluate(points: np.ndarray, is_w: bool) -> Points:
            scores = self.score(coordinates, points, is_w)
            return Points(scores.u, scores.log_density_w, scores.score_w)

        return self.starts.find(rng, count, evaluate)

    def run(
        self,
        rng: np.random.Generator,
        plans: list[Plan],
        positions: np.ndarray,
        *,
        keep_u: bool = True,
        most_divergences: float = np.inf,
    ) -> tuple[Draws, np.ndarray]:
        """Run a chain from each unconstrained position. Returns the draws and where they end.

        The run is cut short once more than `most_divergences` draws have diverged.
        """
        chains = []
        for plan, u in zip(plans, positions):
            with np.errstate(all="ignore"):
                z, score, height = plan.coordinates.whiten(self.score(plan.coordinates, u[None]))
            chains.append(Chain(z[0], -height[0], -score[0], adapter=self._adapter))
        total = len(plans[0].log_steps)
        whole: list[np.ndarray] = []
        for first in range(0, total, _CHUNK):
            count = min(_CHUNK, total - first)
            results = self.prepare(plans[0].coordinates)(
                [(p.coordinates, c, seeds(rng), p.chunk(first)) for p, c in zip(plans, chains)]
            )
            chains = [chain for chain, _ in results]
            positions = np.array([draws.u[count - 1] for _, draws in results], float)
            parts = [draws if keep_u else draws._replace(u=draws.u[:, :0]) for _, draws in results]
            whole = whole or [
                np.empty((len(plans), total, *x.shape[1:]), x.dtype) for x in parts[0]
            ]
            for chain, part in enumerate(parts):
                self.gradients += int(part.n_steps[:count].sum())
                for field, piece in zip(whole, part):
                    field[chain, first : first + count] = piece[:count]
            self.on_draws(count)
            so_far = Draws(*(field[:, : first + count] for field in whole))
            if so_far.diverging.sum() > most_divergences:
                break
        return so_far, positions
