"""Starting points at which the density and its gradient are finite."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from reparam.devices import map_rows
from reparam.errors import ReparamError, suggest
from reparam.keys import from_seed, seeds
from reparam.model.call import signature_of
from reparam.model.init import init_to_prior, init_to_value
from reparam.programs import Effort, Program, Replay
from reparam.pytree import Array
from reparam.target.failure import explain_failure
from reparam.target.target import Target

_BATCH = 32
# Of the boxes that are tried in turn. NumPyro's own has a radius of 2.
_RADII = (2.0, 2.0, 1.0, 0.3, 5.0, 20.0)
_HOPELESS = 1e9
_DEGREES = 5


class Points(NamedTuple):
    """Unconstrained points, with the log density and its gradient in any one coordinate."""

    u: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray

    def valid(self) -> Points:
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
    if not signature_of(strategy).parameters:
        # As in NumPyro, a function that takes no site makes the strategy.
        return checked_strategy(target, strategy())
    if "values" not in getattr(strategy, "keywords", {}):
        return strategy
    known = [*target.names("latent", "discrete", "observed"), *target.layout.aliases]
    for name in set(strategy.keywords["values"]) - set(known):
        raise ReparamError(
            f"Site {name!r}: it has an initial value, but the model has no such latent. "
            + suggest(name, known)
        )
    return init_to_value(values=strategy.keywords["values"])


class Starts:
    """Draws starting points: by a user's init strategy, or else uniformly and from the prior."""

    def __init__(self, target: Target, init_strategy: Callable | None = None) -> None:
        self.target = target
        self.strategy = None if init_strategy is None else checked_strategy(target, init_strategy)

    def _compile(self, strategy: Callable[[Array], Callable]) -> Program:
        """`strategy(noise)` is the init strategy for one point."""
        call, layout = self.target.call, self.target.layout

        def one(inputs: tuple[Array, Array]) -> Array:
            seed, noise = inputs
            return layout.unconstrain(call.initial_trace(strategy(noise), from_seed(seed)))

        example = np.zeros((_BATCH, 2), np.uint32), np.zeros((_BATCH, layout.dim))
        row = Replay(one, tuple(rows[0] for rows in example))
        return Program(partial(map_rows, row), example, effort=Effort.NONE)

    @cached_property
    def _prior(self) -> Program:
        split = self.target.layout.split
        return self._compile(lambda noise: partial(init_to_prior, noise=split(noise)))

    @cached_property
    def _chosen(self) -> Program | None:
        strategy = self.strategy
        return None if strategy is None else self._compile(lambda _: strategy)

    def prepare(self) -> Program:
        """Start to compile the program that draws from the prior."""
        return self._prior

    def _draw(self, program: Program, rng: np.random.Generator, count: int) -> np.ndarray:
        shape = (-(-count // _BATCH), _BATCH)
        # Some points are wider than normal ones, as many priors are.
        widths = np.sqrt(_DEGREES / rng.chisquare(_DEGREES, (*shape, 1)))
        noise = widths * rng.normal(size=(*shape, self.target.layout.dim))
        batches = list(map(program, zip(seeds(rng, *shape), noise)))
        return np.concatenate(batches, dtype=float)[:count]

    def from_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Unconstrained draws from roughly the prior."""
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
            box, prior = valid[0], valid[-1]
            lead = np.median(prior.log_density) - box.log_density.max()
            pool, anywhere = (prior if lead > margin else box for margin in (0, _HOPELESS))
            best = pool.u[np.argsort(-pool.log_density)[: count // 2 * (self.strategy is None)]]
            return np.resize(np.concatenate([best, anywhere.u]), (count, pool.u.shape[1]))
        u, _, gradient = map(np.concatenate, zip(*tried[0]))
        raise explain_failure(self.target, u, gradient, chosen=self.strategy is not None)
