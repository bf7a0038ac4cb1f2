"""`Block`: what every structure that a transport can use has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from reparam.families.scales import LocationScale
from reparam.pytree import Array, Record, static
from reparam.target.latents import Moved
from reparam.target.structure import SiteInfo, Structure

Parts = dict[str, np.ndarray]


class Given(NamedTuple):
    """What a block may use when the model reaches its site."""

    site: str
    # What blocks keep from one site to the next, during one run.
    shared: dict[str, Any]
    # The site's prior in its unconstrained coordinate, if that has a location and a scale.
    prior: LocationScale | None
    # The unconstrained value of an earlier site, or of one with no block.
    known: Callable[[str], Array]
    # This step's part of an array that covers a whole `scan`.
    at_step: Callable[[Array], Array]
    # Zeros. The gradient with respect to them is the score of all that comes after the prior.
    perturbation: Array


class Block(Record, ABC):
    """A bijection between some sites' standardized values `w` and their unconstrained values `u`,
    given others. Any parameters give an exact posterior, so a poor fit costs only speed."""

    site: str = static()

    @abstractmethod
    def move(self, w: Array, given: Given) -> Moved:
        """From `w` to `u`."""

    @abstractmethod
    def standardize(self, u: Array, given: Given) -> Array:
        """From `u` to `w`."""

    @abstractmethod
    def describe(self, structure: Structure, variance: np.ndarray) -> tuple[str, str]:
        """The choice and its reason in plain words, given each element's usual prior variance."""

    def begin(self, values: dict[str, Array], *, inverse: bool) -> tuple[Any, Array] | None:
        """What it does before the model runs: its entry in `Given.shared`, and a log|du/dw|.

        `values` has every site's `w`, or its `u` if `inverse`.
        """
        return None

    def weights(self) -> dict[str, Array]:
        """The unconstrained parameters that a guide learns."""
        return {}

    def with_weights(self, weights: dict[str, Array]) -> Self:
        """The unfitted block with these `weights`."""
        return self.replace(**weights)

    @property
    def sites(self) -> list[str]:
        """Those that it moves. `site` is the first."""
        return [self.site]

    def part(self, name: str) -> Block:
        """A block that does the same for one of `sites` alone."""
        return self

    def follows(self, draws: Parts) -> np.ndarray | bool:
        """For each draw of `u`, whether the block still removes any funnel there."""
        return True

    def locate(self, draws: Parts) -> Self:
        """The block with what it can take from a few draws of `u`, and no scores."""
        return self

    def fit(self, draws: Parts, downstream: Parts) -> Self:
        """The block fitted to draws of `u`, and to the scores of `Given.perturbation`."""
        return self

    def alternative(self, latest: Self, site: SiteInfo) -> tuple[Self, float] | None:
        """Another form to try, made from the `latest` fit, and the ratio of misfits to beat."""
        return None


class SiteBlock(Block):
    """A block that is planned from a site's prior alone, before there are any draws."""

    @classmethod
    @abstractmethod
    def suits(cls, site: SiteInfo) -> bool:
        """Whether this structure can be used for `site`."""

    @classmethod
    @abstractmethod
    def start(cls, name: str, structure: Structure, known: Sequence[str], precision: float) -> Self:
        """An unfitted block, which may depend on the sites in `known`.

        `precision` is a first guess at what the data say about each element.
        """
