"""The sampler's one program: a chunk of draws, or the scores at as many points.

A model's gradient can take seconds to compile, so the program holds it only once. A point is scored
by a tree of one step, whose gradient is taken there.
"""

from enum import IntEnum

import jax
import jax.numpy as jnp
import numpy as np

from reparam.model.jacobian import with_jacobian
from reparam.programs import Replay, iterate
from reparam.pytree import Array
from reparam.sampler.driver import (
    Adaptation,
    Chain,
    Draws,
    Schedule,
    follow,
    with_gradient,
)
from reparam.target import Target
from reparam.transport.coordinates import Coordinates, Scores


class Task(IntEnum):
    """To score, a schedule has a depth of 1, and the points in place of its noise."""

    DRAW = 0
    SCORE_W = 1
    SCORE_U = 2


def scores_of(rows: np.ndarray) -> Scores:
    """From the rows that `Chunk` writes."""
    return Scores._make([*np.split(rows[:, :-1], len(Scores._fields) - 1, 1), rows[:, -1]])


class Chunk:
    """The program, for any coordinates whose blocks are shaped like those of `example`."""

    def __init__(
        self,
        target: Target,
        example: Coordinates,
        max_tree_depth: int,
        adaptation: Adaptation | None,
    ) -> None:
        self.max_tree_depth, self.adaptation = max_tree_depth, adaptation
        inputs = example.replace(transform=None), np.zeros(example.layout.dim)
        self._scores = Replay(lambda blocks, w: blocks.scores(target, w), *inputs)
        self._standardize = Replay(lambda blocks, u: blocks.standardize(target, u), *inputs)
        self.jaxpr = self._scores.jaxpr

    def __call__(
        self, coordinates: Coordinates, task: Array, chain: Chain, schedule: Schedule
    ) -> tuple[Chain, tuple[Array, Array]]:
        """The chain's end, and the rows of draws and of scores. Only the task's are of use."""
        blocks, (length, dim) = coordinates.replace(transform=None), schedule.noise.shape
        widths = dim + len(Draws._fields) - 1, (len(Scores._fields) - 1) * dim + 1

        def step(i: Array, chain: Chain) -> tuple[Chain, tuple[Array, Array]]:
            point = schedule.noise[i]
            if blocks.blocks:
                point = jax.lax.cond(
                    task == Task.SCORE_U, self._standardize, lambda _, w: w, blocks, point
                )
            latest = jax.new_ref(jnp.zeros(widths[1]))

            def potential(z: Array) -> Array:
                w, log_det = coordinates.transform.inverse_and_log_det(z)
                scores = self._scores(
                    blocks, jnp.where(task == Task.DRAW, jax.lax.stop_gradient(w), point)
                )
                latest[...] = jnp.hstack(scores)
                density = with_gradient(w, scores.log_density_w, scores.score_w)
                return -with_jacobian(density, log_det)

            chain, made = follow(
                potential, chain, schedule, i, self.max_tree_depth, self.adaptation
            )
            return chain, (made.row(), latest[...])

        return iterate(step, chain, schedule.count, tuple(jnp.zeros((length, n)) for n in widths))
