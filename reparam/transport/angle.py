"""An angle, unwrapped around its mean direction. `transforms.circular` says why that is exact."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from reparam.pytree import Array
from reparam.target.latents import Moved
from reparam.target.structure import SiteInfo, Structure
from reparam.transforms.circular import log_window, wrap
from reparam.transport.block import Given, Parts, SiteBlock

# The width of the window's edges. A turn away from the center, its height is exp(-pi / 0.4).
_EDGE = 0.4


class Angle(SiteBlock, tag="Angle"):
    """One turn is enough for the window, since it is centred on the draws."""

    center: Array

    @classmethod
    def suits(cls, site: SiteInfo) -> bool:
        return site.circular

    @classmethod
    def start(cls, name: str, structure: Structure, known: Sequence[str], precision: float) -> Self:
        return cls(name, np.zeros(structure.sites[name].free_shape))

    def move(self, w: Array, given: Given) -> Moved:
        return Moved(given.at_step(self.center) + w, log_window(w, 1, _EDGE))

    def standardize(self, u: Array, given: Given) -> Array:
        return wrap(u - given.at_step(self.center))

    def locate(self, draws: Parts) -> Self:
        return self.replace(center=np.angle(np.exp(1j * draws[self.site]).mean(0)))

    def weights(self) -> dict[str, Array]:
        return {"center": self.center}

    def describe(self, structure: Structure, variance: np.ndarray) -> tuple[str, str]:
        return "unwrapped", "it is an angle, so it is sampled around its mean direction with no cut"
