"""Choosing which sites get a block, and of which structure."""

import math
from collections import defaultdict
from operator import attrgetter

from reparam.target.structure import Structure
from reparam.transport.alike import Alike
from reparam.transport.angle import Angle
from reparam.transport.block import Block, SiteBlock
from reparam.transport.elementwise import Elementwise, PriorFree
from reparam.transport.multivariate import Multivariate
from reparam.transport.sequential import Sequential

# The first that suits a site is used.
_STRUCTURES: tuple[type[SiteBlock], ...] = (Angle, Elementwise, Multivariate, Sequential, PriorFree)
# A smaller site is cheaper to treat as a global, which the others can depend on.
_LOCAL_SIZE = 8
# This many sites share a block if they have one family and shape, and this many if just the family.
_SAME_SHAPE, _SAME_FAMILY = 6, 12


def _alike(names: list[str], structure: Structure) -> dict[str, list[str]]:
    """Groups of sites, by their first."""
    left = [name for name in names if not structure.sites[name].loop]
    found: dict[str, list[str]] = {}
    for least, traits in ((_SAME_SHAPE, ("family", "free_shape")), (_SAME_FAMILY, ("family",))):
        groups = defaultdict(list)
        for name in left:
            groups[attrgetter(*traits)(structure.sites[name])].append(name)
        found |= {group[0]: group for group in groups.values() if len(group) >= least}
        small = {name for group in groups.values() if len(group) < least for name in group}
        left = [name for name in left if name in small]
    return found


def plan_blocks(
    structure: Structure,
    *,
    local: bool = False,
    precision: float = 1.0,
    longest_scan: float = math.inf,
) -> dict[str, Block]:
    """Unfitted blocks for the angles, and for the latents whose location or scale has parents.

    If `local`, also for the large sites that can depend on others only through the likelihood, or
    through a prior of unknown form. `precision` is as in `SiteBlock.start`. A scan of more steps
    than `longest_scan` gets blocks only for its angles.
    """
    sites, latents = structure.sites, structure.names("latent")
    discrete = set(structure.names("discrete"))
    chosen: dict[str, type[SiteBlock]] = {}
    for name in latents:
        site = sites[name]
        # Once moved, a site is hidden from earlier ones, so it must be the larger.
        large = site.size >= _LOCAL_SIZE and all(sites[n].size < site.size for n in chosen)
        dependent = site.is_hierarchical or (local and large and len(latents) > 1)
        too_long = site.step_axes and site.shape[0] > longest_scan
        wanted = site.circular or (dependent and not too_long and not site.parents & discrete)
        if wanted and site.size and (suited := [s for s in _STRUCTURES if s.suits(site)]):
            chosen[name] = suited[0]
    # Sites with no block are known from the start, and the others once drawn.
    known = [name for name in latents if name not in chosen]
    blocks: dict[str, Block] = {}
    groups = _alike([n for n, kind in chosen.items() if kind is Elementwise], structure)
    grouped = {name for members in groups.values() for name in members}
    for name, kind in chosen.items():
        if name in groups:
            blocks[name] = Alike.of(groups[name], structure, known, precision)
        elif name not in grouped:
            blocks[name] = kind.start(name, structure, known, precision)
            known += [] if sites[name].loop or sites[name].circular else [name]
    return blocks
