"""A target's density in transported coordinates.

The sampler's `z` is a `transform` of `w`, the blocks take `w` to the unconstrained `u`, and each
site's support takes `u` to the model's value.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reparam.errors import ReparamError
from reparam.families.table import free_location_scale
from reparam.model.internals import Message, OuterHandlers
from reparam.model.jacobian import with_jacobian
from reparam.pytree import Array, Record
from reparam.target import Target
from reparam.target.latents import Moved, SetLatents
from reparam.target.layout import Layout, Slot
from reparam.target.structure import has_plain_prior, own_prior
from reparam.transforms.base import Transform
from reparam.transport.block import Block, Given


class Transport(SetLatents):
    """Sets the latents through blocks. `vector` is `w`, or `u` if `inverse`."""

    def __init__(
        self,
        coordinates: Coordinates,
        vector: Array,
        log_det: Array = 0.0,
        *,
        inverse: bool = False,
        perturbation: Array | None = None,
    ) -> None:
        super().__init__(coordinates.layout, vector, log_det)
        self.blocks, self.inverse = coordinates.by_site, inverse
        self.shared: dict[str, Any] = {}
        for name, block in coordinates.blocks.items():
            if begun := block.begin(self.given, inverse=inverse):
                self.shared[name], self.log_det = begun[0], self.log_det + begun[1]
        self.perturbations = None if perturbation is None else self.layout.split(perturbation)

    def _known(self, name: str) -> Array:
        if name in self.blocks and name not in self.latents:
            raise ReparamError(
                f"its coordinates depend on {name!r}, which the model no longer samples before "
                "it. Fit them again for this model, or use the plain model."
            )
        return self.latents[name].u if name in self.blocks else self.given[name]

    def move(self, slot: Slot, site: Message, at_step: Callable) -> tuple[Array, Moved]:
        w, unmoved = super().move(slot, site, at_step)
        if (block := self.blocks.get(slot.name)) is None:
            return w, unmoved
        if OuterHandlers.of().enumerated_axes(site["fn"]) and not slot.circular:
            raise ReparamError(
                "its prior now depends on a discrete latent, which these coordinates cannot "
                "follow. Fit them again for this model, or use the plain model."
            )
        # A mask changes the density and never the map, since `Predictive` masks every site.
        prior = free_location_scale(own_prior(site["fn"]))
        if prior is not None and not has_plain_prior(site):
            prior = prior._replace(standard=None)
        zeros = 0.0 if self.perturbations is None else at_step(self.perturbations[slot.name])
        given = Given(slot.name, self.shared, prior, self._known, at_step, zeros)
        w = block.standardize(w, given) if self.inverse else w
        return w, block.move(w, given)


class Scores(NamedTuple):
    """Points as `u` and as `w`, with the log density of `w` and its gradients."""

    u: Array
    w: Array
    score_w: Array
    # The gradient, at each transported element, of all the terms that come after its prior.
    downstream: Array
    # The variance of each transported element's conditional prior.
    variance: Array
    log_density_w: Array

    def take(self, rows: Array) -> Scores:
        """These rows."""
        return Scores(*(field[rows] for field in self))


class Whitened(NamedTuple):
    """Points as `z`, with its score and its log density."""

    z: Array
    score: Array
    log_density: Array


class Coordinates(Record, tag="Coordinates"):
    """Blocks by their first site, and the `transform` from `w` to `z`."""

    layout: Layout
    blocks: dict[str, Block]
    transform: Transform

    @property
    def by_site(self) -> dict[str, Block]:
        """The block of each site that has one."""
        return {name: block for block in self.blocks.values() for name in block.sites}

    def at(self, z: Array) -> Transport:
        """The handler that sets a model's latents for `z`."""
        return Transport(self, *self.transform.inverse_and_log_det(z))

    def log_density(self, target: Target, z: Array) -> Array:
        """The log posterior density of `z`, up to a constant."""
        return target.evaluate(self.at(z))

    def standardize(self, target: Target, u: Array) -> Array:
        """From `u` to `w`."""
        return Transport(self, u, inverse=True).run(target.call).vector("w") if self.blocks else u

    def scores(self, target: Target, w: Array) -> Scores:
        """The scores at `w`."""

        def density(w: Array, perturbation: Array) -> tuple[Array, tuple[Array, Array]]:
            handler = Transport(self, w, perturbation=perturbation)
            return target.evaluate(handler), (handler.vector("u"), handler.vector("variance"))

        (value, (u, variance)), (score_w, downstream) = jax.value_and_grad(
            density, (0, 1), has_aux=True
        )(w, jnp.zeros_like(w))
        return Scores(u, w, score_w, downstream, variance, value)

    def whiten(self, scores: Scores) -> Whitened:
        """Carry rows of `scores` through the transform's flow layers, on the host."""
        z, score, log_density = scores.w, scores.score_w, scores.log_density_w
        for layer in self.transform.layers:
            z, score, log_det = layer.pull_back(z, score)
            log_density = with_jacobian(log_density, -log_det)
        return Whitened(z, score, log_density)

    def unwhiten(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `w` of each row of `z`, and log|dw/dz|, on the host."""
        w, log_dets = np.asarray(z, float), [np.zeros(len(z))]
        for layer in reversed(self.transform.layers):
            w, log_det = layer.invert(w)
            log_dets.append(log_det)
        return w, np.sum(log_dets, 0)
