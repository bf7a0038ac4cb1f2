"""One real vector for all of a model's continuous latents, mapped to them site by site."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from reparam.errors import ReparamError
from reparam.model.survey import Survey
from reparam.model.transport import FULL_PRECISION, Evidence
from reparam.pytree import Array, Record, Shape, static

# Bounds on the regressors of a pseudo-observation, which keep the cost linear in the dimension.
_MOST_FEATURES = 32
_MOST_NEIGHBOURS = 3
# A smaller site is cheaper to treat as a global, which the others can depend on.
_LOCAL_SIZE = 8


def movable(found: Survey, *, local: bool = False) -> list[str]:
    """The latents whose location or scale depends on other continuous latents.

    If `local`, also the large sites that can depend on others only through the likelihood, or
    through a prior of unknown form.
    """
    latents, discrete = found.names("latent"), set(found.names("discrete"))
    names: list[str] = []
    for name in latents:
        site = found.sites[name]
        if not site.transport or site.parents & discrete:
            continue
        # Once moved, a site is hidden from earlier ones, so it must be the larger.
        large = site.size >= _LOCAL_SIZE and all(found.sites[n].size < site.size for n in names)
        # A large fixed covariance would have to be factored again for every gradient.
        cheap = site.transport != "matrix" or site.free_shape[-1] <= FULL_PRECISION
        if site.is_hierarchical or (local and large and cheap and len(latents) > 1):
            names.append(name)
    return names


class Slot(Record, tag="Slot"):
    """One latent site's place in a chart. `kind` is that of its transport, if it has one."""

    name: str = static()
    shape: Shape = static()
    free_shape: Shape = static()
    loop: str | None = static()
    kind: str | None = static()
    features: tuple[str, ...] = static()
    neighbours: tuple[str, ...] = static()

    @property
    def size(self) -> int:
        """The site's dimension."""
        return math.prod(self.free_shape)


class Chart(Record, tag="Chart"):
    """The layout of the vector, and the pseudo-observations of the hierarchical sites."""

    slots: tuple[Slot, ...]
    evidence: dict[str, Evidence]
    # Sites that other transforms in the model have made deterministic.
    aliases: tuple[str, ...] = static()

    @classmethod
    def plan(cls, found: Survey, moved: Sequence[str] = (), precision: float = 1.0) -> "Chart":
        """A chart with a transport on each of the `moved` sites, which are in the model's order."""
        sites = {name: found.sites[name] for name in found.names("latent")}
        if not sites:
            raise ReparamError(
                "the model has no continuous latent site. Add one with numpyro.sample."
            )
        size = {name: site.size for name, site in sites.items()}
        slots, evidence = [], {}
        for name, site in sites.items():
            kind = site.transport if name in moved else None
            features: list[str] = []
            neighbours: list[str] = []
            if kind:
                # Sites with no transport are known from the start, and the others once drawn.
                known = [n for n in sites if n not in moved]
                known += [n for n in moved[: moved.index(name)] if not sites[n].loop]
                if site.frames or size[name] > _MOST_FEATURES / 2:
                    alike = [n for n in known if sites[n].free_shape == site.free_shape]
                    neighbours = [n for n in alike if sites[n].frames == site.frames]
                    neighbours = neighbours[-_MOST_NEIGHBOURS:]
                room = _MOST_FEATURES
                for other in sorted(set(known) - set(neighbours), key=lambda n: (size[n], n)):
                    if (room := room - size[other]) >= 0:
                        features.append(other)
                count = sum(size[n] for n in features)
                evidence[name] = Evidence.uniform(
                    kind, site.free_shape, count, len(neighbours), precision
                )
            slots.append(
                Slot(
                    name,
                    site.shape,
                    site.free_shape,
                    site.loop,
                    kind,
                    tuple(features),
                    tuple(neighbours),
                )
            )
        aliases = tuple(name for name, site in found.sites.items() if site.role == "original")
        return cls(tuple(slots), evidence, aliases)

    @property
    def dim(self) -> int:
        """The length of the vector."""
        return sum(slot.size for slot in self.slots)

    def split(self, vector: Array) -> dict[str, Array]:
        """Each site's part of the last axis, in its unconstrained shape."""
        stops = np.cumsum([slot.size for slot in self.slots])
        return {
            slot.name: vector[..., stop - slot.size : stop].reshape(
                vector.shape[:-1] + slot.free_shape
            )
            for slot, stop in zip(self.slots, stops)
        }

    def join(self, parts: dict[str, Array]) -> Array:
        """The vector with these parts."""
        return jnp.concatenate([jnp.ravel(parts[slot.name]) for slot in self.slots])
