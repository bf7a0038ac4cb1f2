"""Choosing which sites get a block, and of which structure."""

from reparam.target.structure import Structure
from reparam.transport.angle import Angle
from reparam.transport.block import Block
from reparam.transport.elementwise import Elementwise, PriorFree
from reparam.transport.multivariate import Multivariate
from reparam.transport.sequential import Sequential

# The first that suits a site is used.
_STRUCTURES: tuple[type[Block], ...] = (Angle, Elementwise, Multivariate, Sequential, PriorFree)
# A smaller site is cheaper to treat as a global, which the others can depend on.
_LOCAL_SIZE = 8


def plan_blocks(
    structure: Structure, *, local: bool = False, precision: float = 1.0
) -> dict[str, Block]:
    """Unfitted blocks for the angles, and for the latents whose location or scale has parents.

    If `local`, also for the large sites that can depend on others only through the likelihood, or
    through a prior of unknown form. `precision` is as in `Block.start`.
    """
    sites, latents = structure.sites, structure.names("latent")
    discrete = set(structure.names("discrete"))
    chosen: dict[str, type[Block]] = {}
    for name in latents:
        site = sites[name]
        # Once moved, a site is hidden from earlier ones, so it must be the larger.
        large = site.size >= _LOCAL_SIZE and all(sites[n].size < site.size for n in chosen)
        dependent = site.is_hierarchical or (local and large and len(latents) > 1)
        wanted = site.circular or (dependent and not site.parents & discrete)
        if wanted and site.size and (suited := [s for s in _STRUCTURES if s.suits(site)]):
            chosen[name] = suited[0]
    # Sites with no block are known from the start, and the others once drawn.
    known, blocks = [name for name in latents if name not in chosen], {}
    for name, kind in chosen.items():
        blocks[name] = kind.start(name, structure, known, precision)
        known += [] if sites[name].loop or sites[name].circular else [name]
    return blocks
