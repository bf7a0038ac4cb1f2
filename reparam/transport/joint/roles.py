"""Which latents are hyperparameters, and which are nearly Gaussian given those."""

from typing import NamedTuple

import numpy as np

from reparam.target.structure import Structure
from reparam.transport.joint.curvature import Curvature

# The most elements in a site of hyperparameters, if it is constrained and if it is real.
MOST_CONSTRAINED, _MOST_REAL = 16, 4


class Roles(NamedTuple):
    """Sites by name. An angle is in neither, nor is a child of a discrete latent."""

    hyperparameters: list[str]
    members: list[str]


def first_roles(structure: Structure) -> Roles:
    """From the sites alone: a small one that is constrained is taken for a hyperparameter."""
    sites, discrete = structure.sites, set(structure.names("discrete"))
    names = [
        name
        for name in structure.names("latent")
        if sites[name].size and not (sites[name].circular or sites[name].parents & discrete)
    ]
    small = [n for n in names if sites[n].constrained and sites[n].size <= MOST_CONSTRAINED]
    return Roles(small, [name for name in names if name not in small])


def _differ(a: np.ndarray, b: np.ndarray, eps: float) -> bool:
    return bool(np.abs(a - b).max() > 1e3 * eps * np.abs(a).max())


def find_roles(curvature: Curvature, draws: np.ndarray, rng: np.random.Generator) -> Roles:
    """A small real site, such as a log scale, is a hyperparameter too if it changes the curvature
    in larger sites, and either multiplies them or leaves them exactly Gaussian."""
    sites, layout = curvature.target.sites, curvature.target.layout
    hyperparameters, members = first_roles(curvature.target.structure)
    indices = layout.split(np.arange(layout.dim))
    step = draws.std(0) * rng.choice([-1, 1], layout.dim) * rng.uniform(0.5, 1, layout.dim)
    for name in sorted(members, key=lambda name: -sites[name].size):
        larger = [indices[n] for n in members if sites[n].size > sites[name].size]
        if sites[name].size > _MOST_REAL or not larger:
            continue
        own, others = (
            np.isin(range(layout.dim), np.concatenate(x, None)) for x in ([indices[name]], larger)
        )
        terms = [t for t in curvature.terms if t not in sites or name in sites[t].parents]
        u = draws[-1]
        points = np.array(
            [u, u + own * step, u + others * step, u * ~others, u * ~others + own * step]
        )
        gradients, products = curvature(terms, points, others * step)
        here, moved, beside, *_ = (products * step)[:, others]
        multiplies = not gradients[3:, own].any()
        gaussian = not _differ(here, beside, curvature.eps)
        if _differ(here, moved, curvature.eps) and (multiplies or gaussian):
            members.remove(name)
            hyperparameters.append(name)
    return Roles(hyperparameters, members)
