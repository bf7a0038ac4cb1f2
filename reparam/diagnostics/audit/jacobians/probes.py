"""Test points, around where the priors and the data put each latent."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reparam.diagnostics.audit.jacobians.line_search import HUGE, TINY, find_bulk
from reparam.diagnostics.audit.tracing.flatten import flatten
from reparam.diagnostics.audit.tracing.graph import LARGE, Values
from reparam.diagnostics.audit.tracing.statements import Statement
from reparam.diagnostics.audit.tracing.traced import Traced
from reparam.pytree import Array
from reparam.target.latents import SetLatents

_START_SCALES = 10.0 ** np.array([0, 0, 0, 0, -1, 1, -2, -4, -6, -9, 2, 4])
# The fall in log density that bounds the near probes, as two standard deviations would.
_FALL = 2.0
_LARGEST_BY_ELEMENT = 8
_NEAR, _ALONG, _FARTHER, _BOX = 12, 3, (4, 4, 30, 30, 300, 300), 8


class Scores(NamedTuple):
    """One point, or one row for each of several."""

    u: np.ndarray
    x: np.ndarray
    log_density: np.ndarray
    # The smallest and largest entry of each latent and of each stated value.
    sizes: np.ndarray
    # By statement, by latent (that of NumPyro's own map), and by requested variable.
    log_probs: np.ndarray
    log_jacobians: np.ndarray
    watched: np.ndarray


class Probes(NamedTuple):
    """The first point is the centre. `ring` says whether a point is "near", "far" or in the "box".

    `along` is -1, or the position in each group of the one latent that has moved.
    """

    scores: Scores
    ring: np.ndarray
    along: np.ndarray


class Space:
    """The unconstrained vector, followed by a number whose sign sets each discrete latent."""

    def __init__(
        self, traced: Traced, statements: list[Statement], watched: Sequence[int] = ()
    ) -> None:
        self.traced, target, graph = traced, traced.target, traced.graph
        self.indices = target.layout.split(np.arange(target.layout.dim))
        self.dim = target.layout.dim
        for name in target.names("discrete"):
            shape = target.sites[name].shape
            self.indices[name] = self.dim + np.arange(math.prod(shape)).reshape(shape)
            self.dim += math.prod(shape)
        placing = flatten(jax.make_jaxpr(self._constrain)(np.zeros(self.dim)))
        log_probs = [var for s in statements for var in s.log_probs[:1]]
        sized = [s.value for s in statements if traced.latents_of(s.value) and not s.law.discrete]
        outputs = [traced.total, *watched, *log_probs, *sized]

        def score(constants: Values, u: Array) -> tuple[Array, ...]:
            x, log_jacobians = placing.call(True, u)
            latents = traced.split(x)
            found = dict(zip(outputs, graph.run(outputs, {**constants, **latents}, True)))
            values = [*latents.values(), *(found[var] for var in sized)]
            ends = (jnp.nanmin, jnp.nanmax)
            sizes = jnp.array([end(jnp.abs(own)) for own in values if own.size for end in ends])
            total = found[traced.total] + log_jacobians.sum()
            # A latent stops at the largest float, while its constraint's term goes on rising.
            total = jnp.where((total < jnp.inf) & (jnp.abs(x).max() < HUGE), total, jnp.nan)
            sums = jnp.array([jnp.sum(found[var]) for var in (*log_probs, *watched)], float)
            own, others = jnp.split(sums, [len(log_probs)])
            return u, x, total, sizes, own, log_jacobians, others

        self._score = graph.compile(score, outputs)
        self.is_large = graph.cost(outputs) > LARGE

    def _constrain(self, u: Array) -> tuple[Array, Array]:
        target = self.traced.target
        discrete = {
            name: (u[self.indices[name]] > 0).astype(target.sites[name].dtype)
            for name in target.names("discrete")
        }
        handler = SetLatents(target.layout, u[: target.layout.dim]).run(target.call, discrete)
        values, zero = handler.values | discrete, jnp.zeros(())
        own = {name: latent.log_jacobian.sum() for name, latent in handler.latents.items()}
        x = jnp.concatenate([jnp.ravel(values[name]) for name in self.traced.latents])
        return x, jnp.array([own.get(name, zero) for name in self.traced.latents])

    def scores(self, points: np.ndarray) -> Scores:
        """The model at each row of `points`."""
        return Scores(*map(np.array, zip(*map(self._score, points))))

    def _directions(self) -> Iterator[np.ndarray]:
        for name in self.traced.target.names("latent"):
            own = self.indices[name].ravel()
            whole = len(own) > (1 if self.is_large else _LARGEST_BY_ELEMENT)
            yield from [own] if whole else own[:, None]

    def locate(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A point in the posterior's bulk, and how far that extends below and above it."""
        starts = _START_SCALES[:, None] * rng.uniform(-1, 1, (len(_START_SCALES), self.dim))
        starts[0] = np.abs(starts[0])
        scores = self.scores(starts)
        is_held = ((np.abs(scores.x) > TINY) | (scores.x == 0)).all(1)
        heights = np.where(is_held & (scores.log_density > -HUGE), scores.log_density, -HUGE)
        # Of those that are nearly as good as the best, take the first.
        chosen = np.argmax(heights >= heights.max() - 1e6)
        centre, reach = starts[chosen], np.full((2, self.dim), _START_SCALES[chosen])
        centre[self.traced.target.layout.dim :] = 0
        directions = list(self._directions())
        for own in directions * (1 if self.is_large or len(directions) > 50 else 2):

            def score(value: float, own: np.ndarray = own) -> Scores:
                point = centre.copy()
                point[own] = value
                return Scores(*self._score(point))

            if found := find_bulk(score, centre[own[0]], _FALL * min(len(own), 16)):
                mode, below, above = found
                # The very mode could be the tip of a funnel.
                centre[own] = mode + rng.uniform(-0.2 * below, 0.2 * above, len(own))
                reach[:, own] = [[below], [above]]
        return centre, reach

    def probe(self, rng: np.random.Generator, groups: list[list[str]], in_bulk: bool) -> Probes:
        """Points at which all latents move, and points at which one of each group does.

        Unless `in_bulk`, they are around zero.
        """
        centre, reach = (
            self.locate(rng)
            if in_bulk
            else (rng.uniform(0.1, 0.3, self.dim), np.ones((2, self.dim)))
        )
        longest = max(map(len, groups))
        # A large model's pattern is read at the first three points, so two are far from the centre.
        radii = np.array([0, -1, -1, *[1] * (_NEAR + _ALONG * longest), *_FARTHER, *[-1] * _BOX])
        noise = rng.uniform(0.3, 1, (len(radii), self.dim))
        # Each pair of points reaches both sides of every coordinate.
        signs = np.repeat(rng.choice([-1, 1], (len(radii), self.dim)), 2, 0)[1 : 1 + len(radii)]
        noise *= signs * (-1) ** np.arange(len(radii))[:, None]
        points = centre + radii[:, None] * noise * np.where(noise < 0, *reach)
        points[radii < 0] = 2 * noise[radii < 0]
        along = np.full(len(radii), -1)
        for i in range(longest):
            rows = 3 + _NEAR + _ALONG * i + np.arange(_ALONG)
            moved = np.concatenate([self.indices[own[i]].ravel() for own in groups if own[i:]])
            along[rows] = i
            points[rows] = np.where(np.isin(np.arange(self.dim), moved), points[rows], centre)
        ring = np.select([radii > 1, radii < 0], ["far", "box"], "near")
        return Probes(self.scores(points), ring, along)
