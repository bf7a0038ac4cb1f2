"""Starting points at which the density and its gradient are finite."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from reparam.devices import Spread
from reparam.errors import ReparamError, suggest
from reparam.keys import from_seed, seeds
from reparam.model.init import init_to_prior, init_to_value
from reparam.pytree import Array
from reparam.target.failure import explain_failure
from reparam.target.target import Target

_BATCH = 32
# Of the boxes that are tried in turn. NumPyro's own has a radius of 2.
_RADII = (2.0, 2.0, 1.0, 0.3, 5.0, 20.0)
_HOPELESS = 1e6


class Points(NamedTuple):
    """Unconstrained points, with the log density and its gradient in any one coordinate."""

    u: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray

    def valid(self) -> "Points":
        """Those where all is finite."""
        rows = np.isfinite(np.column_stack(self)).all(1)
        return Points(*(field[rows] for field in self))


# Takes rows, and whether they are in the caller's own coordinates and not unconstrained ones.
Evaluate = Callable[[np.ndarray, bool], Points]


def row_by_row(value_and_gradient: Callable) -> Evaluate:
    """For a caller whose own coordinates are the unconstrained ones."""

    def evaluate(points: np.ndarray, _: bool) -> Points:
        results = jax.device_get([value_and_gradient(u) for u in points])
        return Points(points, *map(np.array, zip(*results)))

    return evaluate


def checked_strategy(target: Target, strategy: Any) -> Callable:
    """A user's init strategy. Values that it gives must name latents, and get their shapes."""
    if not callable(strategy):
        raise ReparamError(
            f"init_strategy is {strategy!r}. Pass one of NumPyro's, such as init_to_median or "
            "init_to_value(values=...)."
        )
    if "values" not in getattr(strategy, "keywords", {}):
        return strategy
    known = [*target.names("latent", "discrete", "observed"), *target.layout.aliases]
    for name in set(strategy.keywords["values"]) - set(known):
        raise ReparamError(
            f"Site {name!r}: it has an initial value, but the model has no such latent. "
            + suggest(name, known)
        )
    return init_to_value(values=target.structure.in_run_order(strategy.keywords["values"]))


class Starts:
    """Draws starting points: by a user's init strategy, or else uniformly and from the prior."""

    def __init__(self, target: Target, init_strategy: Callable | None = None) -> None:
        self.target = target
        self.strategy = None if init_strategy is None else checked_strategy(target, init_strategy)

    def _compile(self, strategy: Callable) -> Spread:
        def one(seed: Array) -> Array:
            trace = self.target.call.initial_trace(strategy, from_seed(seed))
            return self.target.layout.unconstrain(trace)

        example = np.zeros((_BATCH, 2), np.uint32)
        return Spread(partial(jax.lax.map, one), example, local=True, effort=0)

    @cached_property
    def _prior(self) -> Spread:
        return self._compile(init_to_prior)

    @cached_property
    def _chosen(self) -> Spread | None:
        return None if self.strategy is None else self._compile(self.strategy)

    @staticmethod
    def _draw(program: Spread, rng: np.random.Generator, count: int) -> np.ndarray:
        batches = program([(batch,) for batch in seeds(rng, -(-count // _BATCH), _BATCH)])
        return np.concatenate(batches, dtype=float)[:count]

    def from_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Unconstrained prior draws. A site with an improper prior is drawn uniformly."""
        return self._draw(self._prior, rng, count)

    def _rounds(self, rng: np.random.Generator, size: int, evaluate: Evaluate) -> Iterator[list]:
        for radius in _RADII:
            if self._chosen is not None:
                yield [evaluate(self._draw(self._chosen, rng, size), False)]
            else:
                prior = self.from_prior(rng, size)
                box = rng.uniform(-radius, radius, prior.shape)
                yield [evaluate(box, True), evaluate(prior, False)]

    def find(
        self, rng: np.random.Generator, count: int, evaluate: Evaluate | None = None
    ) -> np.ndarray:
        """`count` valid points, or a refusal that says why there are none."""
        tried = []
        evaluate = evaluate or row_by_row(jax.jit(jax.value_and_grad(self.target.log_density)))
        for kinds in self._rounds(rng, max(_BATCH, 2 * count), evaluate):
            tried.append(kinds)
            valid = [points for points in map(Points.valid, kinds) if len(points.u)]
            if not valid:
                continue
            # Half start at the best points, so that some surely arrive. Half start anywhere in the
            # box, so that the choice favours no mode, unless the box is hopelessly far away.
            levels = [np.median(points.log_density) for points in valid]
            anywhere = valid[-1 if levels[0] < levels[-1] - _HOPELESS else 0].u
            pool = Points(*map(np.concatenate, zip(*valid)))
            best = pool.u[np.argsort(-pool.log_density)[: count // 2 * (self.strategy is None)]]
            return np.resize(np.concatenate([best, anywhere]), (count, pool.u.shape[1]))
        u, _, gradient = map(np.concatenate, zip(*tried[0]))
        raise explain_failure(self.target, u, gradient, chosen=self.strategy is not None)
