"""An angle, sampled on the whole line so that it has no cut.

No bijection takes a line to a circle. Instead `w` has the density `p(center + w) h(w)`, where `p`
is periodic and the shifts of the window `h` by whole turns telescope to 1. Wrapping `center + w`
then gives exactly `p`, for any center. The window makes the density proper.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from jax.nn import log_sigmoid

from reparam.pytree import Array
from reparam.target.latents import Moved, wrap
from reparam.target.structure import SiteInfo, Structure
from reparam.transport.block import Block, Given, Parts

# The width of the window's edges. A turn away from the center, its height is exp(-pi / 0.4).
_EDGE = 0.4


class Angle(Block, tag="Angle"):
    """The window is `sigmoid((w + pi) / edge) - sigmoid((w - pi) / edge)`."""

    center: Array

    @classmethod
    def suits(cls, site: SiteInfo) -> bool:
        return site.circular

    @classmethod
    def start(cls, name: str, structure: Structure, known: Sequence[str], precision: float) -> Self:
        return cls(name, np.zeros(structure.sites[name].free_shape))

    def move(self, w: Array, given: Given) -> Moved:
        edges = log_sigmoid((math.pi + w) / _EDGE) + log_sigmoid((math.pi - w) / _EDGE)
        log_window = edges + math.log1p(-math.exp(-2 * math.pi / _EDGE))
        return Moved(given.at_step(self.center) + w, log_window)

    def standardize(self, u: Array, given: Given) -> Array:
        return wrap(u - given.at_step(self.center))

    def locate(self, draws: Parts) -> Self:
        return self.replace(center=np.angle(np.exp(1j * draws[self.site]).mean(0)))

    def weights(self) -> dict[str, Array]:
        return {"center": self.center}

    def with_weights(self, weights: dict[str, Array]) -> Self:
        return self.replace(**weights)

    def describe(self, structure: Structure, variance: np.ndarray) -> tuple[str, str]:
        return "unwrapped", "it is an angle, so it is sampled around its mean direction with no cut"
