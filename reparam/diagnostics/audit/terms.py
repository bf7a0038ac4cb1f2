"""What both kinds of audit share: test points, blocks of a Jacobian, and naming a mismatch."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations, product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reparam.model.internals import Message
from reparam.pytree import Array
from reparam.target import Target
from reparam.target.latents import SetLatents
from reparam.transforms import autodiff

# The multiple of the right term that each kind of fault leaves in a model.
MULTIPLES = {"missing": 0, "doubled": 2, "wrong_sign": -1}
Parts = dict[str, Array]
_RADIUS = 1.5
_ALWAYS_DENSE = 64


class Block(NamedTuple):
    """A square block on the diagonal of a Jacobian."""

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]


def diagonal_blocks(
    needs: dict[str, set[str]], sizes: dict[str, int], input_sizes: dict[str, int]
) -> list[Block]:
    """Split outputs that need these inputs into triangular blocks. Some may be left over."""
    blocks, needs = [], {name: set(inputs) for name, inputs in needs.items()}
    while True:
        candidates = list(needs.values())
        candidates += [a | b for a, b in combinations(candidates, 2) if a & b] + [
            set().union(*candidates)
        ]
        for inputs in sorted(filter(None, candidates), key=len):
            outputs = [name for name, own in needs.items() if own and own <= inputs]
            if sum(sizes[name] for name in outputs) == sum(input_sizes[name] for name in inputs):
                blocks.append(Block(tuple(outputs), tuple(sorted(inputs))))
                needs = {name: own - inputs for name, own in needs.items() if name not in outputs}
                break
        else:
            return blocks


def connected(sets: Iterable[set[str]]) -> list[list[str]]:
    """The unions of the sets that overlap."""
    groups: list[set[str]] = []
    for own in sets:
        groups = [g for g in groups if not g & own] + [
            set(own).union(*(g for g in groups if g & own))
        ]
    return sorted(map(sorted, filter(None, groups)))


def site_log_prob(site: Message) -> Array:
    """A sample site's terms in the log density."""
    return site["fn"].log_prob(site["value"]) * (1.0 if site["scale"] is None else site["scale"])


class Probe:
    """Evaluates a model at points of its unconstrained space."""

    def __init__(self, rng: np.random.Generator, target: Target) -> None:
        self.rng, self.target, self.layout = rng, target, target.layout
        self.sizes = {slot.name: slot.size for slot in self.layout.slots}
        # A Jacobian is the same whatever a discrete latent is, so any one value will do.
        self.discrete = {
            n: np.zeros(target.sites[n].shape, target.sites[n].dtype)
            for n in target.names("discrete")
        }
        self.eps = float(jnp.finfo(jnp.result_type(float)).eps)

    def run(self, free: Parts) -> tuple[dict[str, Message], Parts]:
        """The trace at these unconstrained values, and log|det dx/du| of each site."""
        handler = SetLatents(self.layout, free).run(self.target.call, self.discrete)
        trace = self.target.trace(handler.values | self.discrete)
        return trace, {name: site.log_jacobian.sum() for name, site in handler.latents.items()}

    def draw(self, count: int) -> np.ndarray:
        """Random points."""
        return self.rng.uniform(-_RADIUS, _RADIUS, (count, self.layout.dim))

    def log_det(
        self, fn: Callable[[Parts], Parts], block: Block
    ) -> Callable[[Parts], tuple] | None:
        """A function for the log|det| and the signs of a block of `fn`; None if it is too large."""

        def restricted(free: Parts) -> autodiff.Map:
            def run(*inputs: Array) -> list[Array]:
                outputs = fn(free | dict(zip(block.inputs, inputs)))
                return [outputs[name] for name in block.outputs]

            return run

        axes = 0
        if sum(self.sizes[name] for name in block.inputs) > _ALWAYS_DENSE:
            free = self.layout.split(jnp.asarray(self.draw(1)[0]))
            inputs = [free[name] for name in block.inputs]
            axes = int(autodiff.separate_axes(jax.jit(restricted(free)), inputs))
            if autodiff.block_size(inputs, axes) > autodiff.DENSE_LIMIT:
                return None

        def log_det(free: Parts) -> tuple[Array, Array]:
            matrices = autodiff.jacobian(
                restricted(free), [free[name] for name in block.inputs], axes
            )[1]
            sign, value = jnp.linalg.slogdet(matrices)
            return value.sum(), sign

        return log_det

    def compile(self, fn: Callable[[Parts], Any]) -> Callable[[np.ndarray], Any]:
        """`fn` over the rows of an array of points, with float64 results."""
        one = jax.jit(lambda point: fn(self.layout.split(point)))

        def run(points: np.ndarray) -> Any:
            return jax.tree.map(
                lambda *x: np.array(x, float), *jax.device_get([one(p) for p in points])
            )

        return run

    def around(self, base: np.ndarray, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Points that differ from `base` in one of these sites, or in all; and which one."""
        columns = self.layout.split(np.arange(self.layout.dim))
        varied = np.array([name for name in names for _ in range(6)] + [""] * 8)
        points = np.tile(base, (len(varied), 1))
        fresh = self.draw(len(varied))
        # Mirrored pairs reach both signs of every coordinate.
        fresh[1::2] = -fresh[::2] * self.rng.uniform(0.5, 1.0, fresh[::2].shape)
        for point, new, name in zip(points, fresh, varied):
            own = np.concatenate([columns[n].ravel() for n in ([name] if name else names)])
            point[own] = new[own]
        return points, varied

    def tolerance(self, magnitude: np.ndarray) -> np.ndarray:
        """How far rounding may move a sum of terms of this total size."""
        return 30 * self.eps * magnitude + 5 * math.sqrt(self.eps)


def is_level(values: np.ndarray, tolerance: np.ndarray) -> bool:
    """Whether some constant is within `tolerance` of every value."""
    return bool(len(values) == 0 or (values - tolerance).max() <= (values + tolerance).min())


def _assignments(count: int) -> Iterator[dict[int, str]]:
    """Ways to give faults to `count` terms, the simplest first."""
    for size in range(min(count, 3 if count < 12 else 1) + 1):
        for chosen in combinations(range(count), size):
            yield from (dict(zip(chosen, kinds)) for kinds in product(MULTIPLES, repeat=size))
    yield from (dict.fromkeys(range(count), kind) for kind in MULTIPLES)


def name_faults(
    supplied: np.ndarray, needed: np.ndarray, tolerance: np.ndarray
) -> dict[int, str] | None:
    """The faults in the rows of `needed` that explain what the model `supplied`, if any do."""
    kinds = {multiple: kind for kind, multiple in MULTIPLES.items()}
    fit = np.linalg.lstsq(np.vstack([needed, np.ones(len(supplied))]).T, supplied)[0][:-1].round()
    fitted = {i: kinds[multiple] for i, multiple in enumerate(fit) if multiple in kinds}
    for faults in (*_assignments(len(needed)), fitted):
        multiples = np.array(
            [MULTIPLES[faults[i]] if i in faults else 1 for i in range(len(needed))]
        )
        if is_level(supplied - multiples @ needed, tolerance):
            return faults
    return None
