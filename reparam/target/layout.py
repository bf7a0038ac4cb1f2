"""One real vector for all of a model's continuous latents."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reparam.densities.law import site_of
from reparam.errors import ReparamError
from reparam.model.internals import Message
from reparam.pytree import Array, Record, Shape, namespace, static
from reparam.target.structure import Structure, turned
from reparam.transforms.base import as_float
from reparam.transforms.unconstrain import free_map


def split(vector: Array, shapes: dict[Any, Shape]) -> dict[Any, Array]:
    """Consecutive parts of the last axis, in these shapes."""
    # Unlike slices, this has a gradient whose cost does not grow with the number of parts.
    parts = namespace(vector).split(vector, np.cumsum([*map(math.prod, shapes.values())])[:-1], -1)
    return {
        name: part.reshape(vector.shape[:-1] + shape)
        for (name, shape), part in zip(shapes.items(), parts)
    }


class Slot(Record, tag="Slot"):
    """One latent site's place in the vector. An angle is there as it is, to be wrapped."""

    name: str = static()
    shape: Shape = static()
    free_shape: Shape = static()
    loop: str | None = static()
    circular: bool = static()

    @property
    def size(self) -> int:
        """The site's dimension."""
        return math.prod(self.free_shape)

    def require_shape(self, shape: Shape) -> None:
        """Refuse a site whose shape is not the one that the slot was made for."""
        if shape != self.shape:
            raise ReparamError(
                f"Site {self.name!r}: it has shape {shape}, and these coordinates were fitted for "
                f"{self.shape}. Fit them again for this data, or use the plain model."
            )

    def unconstrain(self, site: Message) -> Array:
        """The part of `u` for a site in a trace."""
        x = as_float(site["value"])
        u = x if self.circular else free_map(site_of(site["fn"])[1].support)(x)
        return turned(u, self.loop)


class Layout(Record, tag="Layout"):
    """The slots in order. `aliases` are the sites that registered transforms have renamed."""

    slots: tuple[Slot, ...]
    aliases: tuple[str, ...] = static()

    @classmethod
    def of(cls, structure: Structure) -> Layout:
        """The layout of a model's continuous latents."""
        sites = structure.sites
        slots = tuple(
            Slot(name, site.shape, site.free_shape, site.loop, site.circular)
            for name, site in sites.items()
            if site.kind == "latent"
        )
        return cls(slots, tuple(name for name, site in sites.items() if site.role == "original"))

    @property
    def dim(self) -> int:
        """The length of the vector."""
        return sum(slot.size for slot in self.slots)

    def matches(self, other: Layout) -> bool:
        """Whether the two have the same latents, of the same shapes."""
        return jax.tree.structure(self) == jax.tree.structure(other)  # type: ignore[operator]

    def split(self, vector: Array) -> dict[str, Array]:
        """Each site's part of the last axis, in its unconstrained shape."""
        return split(vector, {slot.name: slot.free_shape for slot in self.slots})

    def join(self, parts: dict[str, Array]) -> Array:
        """The vector with these parts."""
        return jnp.concatenate([jnp.ravel(parts[slot.name]) for slot in self.slots])

    def unconstrain(self, trace: dict[str, Message]) -> Array:
        """The vector for one run of the model."""
        return self.join({slot.name: slot.unconstrain(trace[slot.name]) for slot in self.slots})

    def require_all(self, met: dict[str, Array]) -> None:
        """Refuse a run in which some slot's site was not a latent."""
        for slot in self.slots:
            if slot.name not in met:
                raise ReparamError(
                    f"Site {slot.name!r}: these coordinates include it, but the model now has no "
                    "such latent. Fit them again for this model, or use the plain model."
                )
