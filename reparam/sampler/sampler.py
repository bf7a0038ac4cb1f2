"""Running chains and scoring points, from the host.

The program takes the coordinates as an argument, so a new fit compiles nothing. A flow, or blocks
of other shapes, compile it once more.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reparam import devices
from reparam.keys import seeds
from reparam.programs import Effort, run_once
from reparam.rerolling import uses
from reparam.sampler.chunks import Chunk, Task, scores_of
from reparam.sampler.driver import Adaptation, Chain, Draws, Schedule
from reparam.target import Target
from reparam.target.starts import Points, Starts
from reparam.transforms.base import Transform
from reparam.transport.coordinates import Coordinates, Scores

# A chunk has as many rows as hold this many numbers, within these limits.
_CHUNK_NUMBERS, _CHUNK_ROWS = 50_000, (10, 100)
_LONG_VECTOR, _MOST_DOUBLES = 2000, 2**23


class Plan(NamedTuple):
    """How a chain is to run: `log_steps` has one entry per draw. See `Schedule` for the rest."""

    coordinates: Coordinates
    log_steps: np.ndarray
    gain: float = 0.0
    # A limit on the trees, if it is below the sampler's own.
    depth: float = np.inf


class _Compiled(NamedTuple):
    """For blocks of one shape: the first transform met, and a program for each kind."""

    chunk: Chunk
    transform: Transform
    programs: dict[Any, devices.Threads | devices.Stacked]


class Sampler:
    """Runs about `chains` chains, and scores points. It starts to compile for `example`.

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
        self._max_tree_depth, self._adaptation = max_tree_depth, adaptation
        zeros = np.zeros(example.layout.dim)
        self._rows = rows = int(np.clip(_CHUNK_NUMBERS // len(zeros), *_CHUNK_ROWS))
        self._still = Chain(
            zeros, 0.0, zeros, 0.0, adaptation and run_once(adaptation.start, zeros)
        )
        self._blank = Schedule(
            0,
            1,
            np.zeros(rows),
            np.zeros(rows),
            np.zeros((rows, len(zeros))),
            np.zeros((rows, 2), np.uint32),
        )
        self._by_blocks: dict[Any, _Compiled] = {}
        self.prepare(example)

    def _compiled(self, coordinates: Coordinates) -> _Compiled:
        leaves, tree = jax.tree.flatten(coordinates.blocks)
        if (key := (tree, *map(np.shape, leaves))) not in self._by_blocks:
            chunk = Chunk(self.target, coordinates, self._max_tree_depth, self._adaptation)
            self._by_blocks[key] = _Compiled(chunk, coordinates.transform, {})
        return self._by_blocks[key]

    def gradient_program(self, coordinates: Coordinates) -> Any:
        """The jaxpr of one gradient through these blocks."""
        return self._compiled(coordinates).chunk.jaxpr

    def prepare(
        self, coordinates: Coordinates, batch: int = 0
    ) -> devices.Threads | devices.Stacked:
        """The program for coordinates with these parts. The first call starts to compile it.

        An accelerator has another for a `batch` of chains, which share their coordinates.
        """
        batch *= devices.on_accelerator()
        chunk, _, programs = self._compiled(coordinates)
        if (key := (jax.tree.structure(coordinates.transform), batch)) not in programs:
            example = (coordinates, 0, self._still, self._blank)
            layers = coordinates.transform.layers
            loops = uses(chunk.jaxpr, "scan", "while") or not all(x.in_numpy for x in layers)
            effort = Effort.LESS if loops else Effort.UNFUSED_LOOPS
            effort = Effort.NO_LIBRARY if coordinates.layout.dim > _LONG_VECTOR else effort
            programs[key] = devices.spread(
                chunk,
                *example,
                count=batch or self.chains,
                shared=2 * bool(batch),
                effort=effort,
            )
        return programs[key]

    def score(self, coordinates: Coordinates, points: np.ndarray, is_w: bool = False) -> Scores:
        """The scores at unconstrained `points`, or at standardized ones if `is_w`."""
        self.gradients += len(points)
        # Scores do not depend on the transform, so the first program serves for all.
        blocks = coordinates.replace(transform=self._compiled(coordinates).transform)
        program = self.prepare(blocks)
        task, shape = int(Task.SCORE_W if is_w else Task.SCORE_U), self._blank.noise.shape
        count = max(-(-len(points) // self._rows), min(len(points) // 16, program.width), 1)
        parts = np.array_split(np.arange(len(points)), count)
        rows = np.empty((len(points), (len(Scores._fields) - 1) * shape[1] + 1))
        # In waves, since memory that the threads have held is seldom given back.
        for wave in (parts[i : i + 2 * program.width] for i in range(0, count, 2 * program.width)):
            schedules = [
                self._blank._replace(count=len(i), noise=np.resize(points[i], shape)) for i in wave
            ]
            results = program([(blocks, task, self._still, schedule) for schedule in schedules])
            for i, (_, (_, scores)) in zip(wave, results):
                rows[i] = scores[: len(i)]
        return scores_of(rows)

    def _schedule(self, plan: Plan, first: int, rng: np.random.Generator) -> Schedule:
        """For the chunk that begins at draw `first`."""
        total, depth = len(plan.log_steps), int(min(self._max_tree_depth, plan.depth))
        count, rows = (
            min(self._rows, total - first),
            np.minimum(first + np.arange(self._rows), total - 1),
        )
        noise = np.zeros_like(self._blank.noise)
        rng.standard_normal(out=noise[:count])
        gains = plan.gain / np.sqrt(1 + rows / 4)
        return Schedule(count, depth, plan.log_steps[rows], gains, noise, seeds(rng, self._rows))

    def unconstrain(
        self, coordinates: Coordinates, z: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        """The `u` of draws by chain, for chains that began at these unconstrained `starts`."""
        u = coordinates.unwhiten(z.reshape(-1, z.shape[-1]))[0]
        if coordinates.blocks:
            parts = np.array_split(u, -(-len(u) // (4 * self._rows)))
            u = np.concatenate([self.score(coordinates, w, True).u.copy() for w in parts])
        u = u.reshape(z.shape)
        # Rounding can take a draw to where a prior fails, and a chain would never leave a NaN.
        for chain, i in np.argwhere(~np.isfinite(u).all(-1)):
            u[chain, i] = u[chain, i - 1] if i else starts[chain]
        return u

    def ends(self, coordinates: Coordinates, draws: Draws, starts: np.ndarray) -> np.ndarray:
        """The `u` of each chain's last draw."""
        return self.unconstrain(coordinates, draws.z[:, -1:], starts)[:, 0]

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
            Chain(z, -height, -score, adapter=self._still.adapter)
            for start in starts
            for z, score, height in zip(*start)
        ]
        program = self.prepare(first_plan, len(plans) * (shared and len(plans) > 4 * self.chains))
        total, dim, dtype = len(plans[0].log_steps), positions.shape[1], jnp.result_type(float)
        # A whitened `z` has a spread of about 1, which float32 resolves well enough.
        is_large = len(plans) * total * dim > _MOST_DOUBLES and self._adaptation is None
        z = np.empty((len(plans), total, dim), np.float32 if is_large else dtype)
        stats = np.empty((len(plans), total, len(Draws._fields) - 1), dtype)
        for first in range(0, total, self._rows):
            count = min(self._rows, total - first)
            calls = [
                (p.coordinates, int(Task.DRAW), c, self._schedule(p, first, rng))
                for p, c in zip(plans, chains)
            ]
            results = program(calls)
            chains, end = [chain for chain, _ in results], first + count
            for i, (_, (rows, _)) in enumerate(results):
                z[i, first:end], stats[i, first:end] = rows[:count, :dim], rows[:count, dim:]
            draws = Draws.of(z[:, :end], stats[:, :end])
            self.gradients += int(draws.n_steps[:, first:].sum())
            self.on_draws(count)
            yield draws

    def run(self, rng: np.random.Generator, plans: list[Plan], positions: np.ndarray) -> Draws:
        """The whole of a `stream`."""
        return deque(self.stream(rng, plans, positions), 1)[0]
