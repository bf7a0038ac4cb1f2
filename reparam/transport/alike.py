"""One transport for many sites that are alike, as a Python loop makes them."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from reparam.pytree import Array, static
from reparam.target.layout import split
from reparam.target.structure import Structure
from reparam.transport.block import Block, Given, Parts
from reparam.transport.elementwise import Elementwise


class Alike(Elementwise, tag="Alike"):
    """Its pseudo-observations are those of one vector, which has the `members` end to end.

    So it is fitted once, and adds little to each site's share of the compiled program.
    """

    members: tuple[tuple[str, tuple[int, ...]], ...] = static(default=())

    @classmethod
    def of(
        cls, names: Sequence[str], structure: Structure, known: Sequence[str], precision: float
    ) -> Self:
        """As `start`, for these sites."""
        members = tuple((name, structure.sites[name].free_shape) for name in names)
        size = sum(math.prod(shape) for _, shape in members)
        joined = structure.sites[names[0]]._replace(free_shape=(size,), frames=())
        as_one = structure._replace(sites=structure.sites | {names[0]: joined})
        return cls.start(names[0], as_one, known, precision).replace(members=members)

    @property
    def sites(self) -> list[str]:
        return [name for name, _ in self.members]

    def part(self, name: str) -> Block:
        rows = split(np.arange(len(self.observations.mean)), dict(self.members))[name]
        own = self.observations.at_step(lambda x: x[rows])
        return Elementwise(name, own, self.features, self.neighbours, self.active)

    def observed(self, given: Given) -> tuple[Array, Array]:
        if self.site not in given.shared:
            given.shared[self.site] = [
                split(x, dict(self.members)) for x in super().observed(given)
            ]
        mean, precision = given.shared[self.site]
        return mean[given.site], precision[given.site]

    def fit(self, draws: Parts, downstream: Parts) -> Self:
        def joined(parts: Parts) -> Parts:
            rows = [parts[name].reshape(len(parts[name]), -1) for name in self.sites]
            return parts | {self.site: np.hstack(rows)}

        return super().fit(joined(draws), joined(downstream))
