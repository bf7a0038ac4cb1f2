"""Looking for infinite mass: in a target's tails, and in where its chains end up."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from reparam.indices import spaced
from reparam.pytree import Array
from reparam.target import Target
from reparam.target.layout import Layout
from reparam.transforms.stack import Stack
from reparam.transport.coordinates import Coordinates
from reparam.transport.plan import plan_blocks

_DISTANCES = np.arange(0.0, 30.5, 0.5)
_JITTER = np.array([0.0, -0.01, 0.01])
_MOST_ELEMENTS = 4
# A log density that falls more slowly than this, per unit of the coordinate, counts as level.
_LEVEL = 2e-3
_MARGIN = 1e6


def _directions(layout: Layout, names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    indices = layout.split(np.arange(layout.dim))
    for name in names:
        own = indices[name].ravel()
        chosen = spaced(len(own), _MOST_ELEMENTS)
        for elements in [*own[chosen], *([own] if len(own) > 1 else [])]:
            axis = np.isin(np.arange(layout.dim), elements).astype(float)
            yield from ((name, axis), (name, -axis))


def _fails_to_decay(log_density: np.ndarray, values: np.ndarray) -> bool:
    """Judge one ray, as far along as the arithmetic can be trusted."""
    f, roughness = log_density[:, 0], np.abs(log_density @ [-2, 1, 1])
    # Once the model's values stop changing, a level density is only an artefact of rounding.
    moving = np.append(True, np.diff(values, axis=0).any(1))
    trusted = int(np.cumprod(moving & (roughness < 0.01 + 1e-5 * np.abs(f))).sum())
    if trusted < 10:
        return False
    span = trusted // 6
    ends = f[trusted - 1 - span * np.arange(3, -1, -1)]
    slopes = np.diff(ends) / _DISTANCES[span]
    first, second = np.diff(slopes)
    noise = 1e-4 + 4 * roughness[trusted - 1 - 3 * span : trusted].max() / _DISTANCES[span]
    if abs(second) <= noise:
        return bool(slopes[-1] > -_LEVEL - noise)
    if abs(second) > 0.8 * abs(first):
        return bool(second > 0 and slopes[-1] > 0)
    # The slope is converging geometrically, so extrapolate to its limit.
    return bool(slopes[-1] + second**2 / (first - second) > -_LEVEL - noise)


def improper_sites(target: Target, names: list[str], starts: list[dict[str, Array]]) -> list[str]:
    """Those of the latent `names` along which the density does not decay, from most `starts`.

    Rays are followed with the other sites held still, and again with them non-centered, since a
    hierarchy's infinite mass can lie down the neck of a funnel.
    """
    layout, blocks = target.layout, plan_blocks(target.structure, precision=0.0)
    improper = []
    for own in [{}, blocks] if blocks else [{}]:
        coordinates = Coordinates(layout, own, Stack(event_dim=1))

        @jax.jit
        def locate(values: dict[str, Array], coordinates: Coordinates = coordinates) -> Array:
            return coordinates.standardize(target, target.unconstrain(values))

        def at(w: Array, coordinates: Coordinates = coordinates) -> tuple[Array, Array]:
            handler = coordinates.at(w)
            log_density = target.evaluate(handler)
            trace = target.trace(handler.values)
            return log_density, jnp.concatenate(
                [jnp.ravel(trace[n]["value"]) for n in layout.aliases]
            )

        follow = jax.jit(lambda points, at=at: jax.lax.map(at, points))
        origins = [np.asarray(locate(start)) for start in starts]
        steps = (_DISTANCES[:, None] + _JITTER).reshape(-1, 1)
        for name, direction in _directions(layout, names):
            verdicts = []
            for origin in origins if name not in improper else ():
                log_density, values = map(np.asarray, follow(origin + steps * direction))
                with np.errstate(all="ignore"):
                    verdicts.append(
                        _fails_to_decay(log_density.reshape(-1, 3).astype(float), values[::3])
                    )
            if sum(verdicts) > len(origins) / 2:
                improper.append(name)
    return improper


def drifts_to_edge(right: np.ndarray, wrong: np.ndarray) -> bool:
    """Whether a chain of only the wrong run spends most of its time where the floats end.

    Both hold a site's draws, by element, chain and draw.
    """

    def at_edge(draws: np.ndarray) -> np.ndarray:
        sizes, limits = np.median(np.abs(draws), -1), np.finfo(draws.dtype)
        return ((sizes < _MARGIN * limits.tiny) | ~(sizes < limits.max / _MARGIN)).any(-1)

    return bool((at_edge(wrong) & ~at_edge(right)).any())
