"""Naming the axes of a tree's variables. ArviZ makes the labels."""

import difflib
from collections.abc import Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from reparam.errors import ReparamError, suggest
from reparam.pytree import Shape
from reparam.target.structure import SiteInfo

_SAMPLE_DIMS = ("chain", "draw")


class Variable(NamedTuple):
    """A variable's shape for one draw, and a name for each axis."""

    shape: Shape
    dims: list[str]

    @classmethod
    def of(cls, name: str, shape: Shape, dims: list[str | None]) -> Variable:
        """With ArviZ's default names where `dims` has none."""
        # To import ArviZ for these would keep the sampler from compiling meanwhile.
        defaults = (f"{label(name)}_dim_{i}" for i in count())
        given = [*dims, *[None] * len(shape)][: len(shape)]
        return cls(shape, [label(dim) if dim else next(defaults) for dim in given])


def label(name: str) -> str:
    """A `DataTree` reads the slash that `scope` adds as a path."""
    return name.replace("/", ".")


def own_dims(site: SiteInfo, shape: Shape, event_dim: int | None) -> list[Any]:
    """The axes that plates and `event_dims` name. A deterministic site has no `event_dim`.

    arviz-base's `infer_dims` puts the plates' names first, which is wrong after the axis of a
    `scan`, for an axis with no plate, and for a value that does not fill its plate.
    """

    def fitting(event_dim: int) -> dict[int, Any]:
        axes = {len(shape) - event_dim + frame.dim: frame for frame in site.frames}
        return {a: f for a, f in axes.items() if a >= site.step_axes and shape[a] in (1, f.size)}

    # Where several readings fit, plates come first, as they do in a sample site.
    readings = range(len(shape), -1, -1) if event_dim is None else [event_dim]
    named = (
        (len(frames), {a: f.name for a, f in frames.items() if shape[a] == f.size})
        for frames in map(fitting, readings)
    )
    names = max(named, key=lambda reading: (reading[0], len(reading[1])))[1]
    names = {axis: name for axis, name in names.items() if name not in _SAMPLE_DIMS}
    if event_dim and shape[-event_dim:] == site.shape[-event_dim:]:
        names |= dict(zip(range(len(shape) - event_dim, len(shape)), site.event_names))
    return [names.get(axis) for axis in range(len(shape))]


def require_usable(groups: dict[str, dict[str, Variable]], coords: Mapping, dims: Mapping) -> None:
    """Refuse names, `coords` and `dims` with which no tree could be built."""
    ranks: dict[str, int] = {}
    sizes: dict[str, tuple[int, str]] = {}
    for group in groups.values():
        axes = {dim for variable in group.values() for dim in variable.dims}
        for name, (shape, own) in group.items():
            twin = label(name) != name and label(name) in group
            if name in _SAMPLE_DIMS or twin or label(name) in axes:
                raise ReparamError(
                    f"Site {name!r}: ArviZ cannot hold this name here, since a dimension or "
                    "another site has it. Rename one of them."
                )
            ranks[name] = max(ranks.get(name, 0), len(shape))
            if len(set(own)) < len(own) or set(own) & set(_SAMPLE_DIMS):
                raise ReparamError(
                    f"Site {name!r}: its dims are {own}. Give each axis a name of its own, and "
                    "leave out 'chain' and 'draw'."
                )
            for dim, size in zip(own, shape):
                if sizes.setdefault(dim, (size, name))[0] != size:
                    raise ReparamError(
                        f"Site {name!r}: its dimension {dim!r} has size {size}, but size "
                        "{} at {!r}. Correct dims.".format(*sizes[dim])
                    )
    for name, given in dims.items():
        if name not in ranks:
            raise ReparamError(
                f"Site {name!r}: it is in dims, but is no site or numerical argument of the "
                f"model. {suggest(str(name), ranks)}"
            )
        if len(given) > ranks[name]:
            raise ReparamError(
                f"Site {name!r}: dims gives it the axes {given}, but it has {ranks[name]}. "
                "Name only its own axes, from the left."
            )
    for dim, values in coords.items():
        if dim in sizes and np.shape(values)[:1] != sizes[dim][:1]:
            raise ReparamError(
                f"Site {sizes[dim][1]!r}: its dimension {dim!r} has size {sizes[dim][0]}, but "
                f"coords has {np.size(values)} labels for it. Give one label for each element."
            )
        # Labels may be shared among models, so an unused name is a fault only if it is a slip.
        near = difflib.get_close_matches(
            dim, {d for d in sizes if "_dim_" not in d} - coords.keys(), cutoff=0.75
        )
        if dim not in sizes and near:
            raise ReparamError(f"coords names {dim!r}, which is no dimension. {suggest(dim, near)}")


def checked(coords: Any, dims: Any) -> tuple[dict, dict]:
    """A user's `coords` and `dims`, as dicts."""
    coords, dims = ({} if given is None else given for given in (coords, dims))
    if not isinstance(coords, Mapping) or not isinstance(dims, Mapping):
        raise ReparamError(
            "coords and dims are dicts, such as {'school': names} and {'x': ['school']}."
        )
    for name, given in dims.items():
        if not isinstance(given, list | tuple) or not all(isinstance(d, str | None) for d in given):
            raise ReparamError(
                f"Site {name!r}: dims gives it {given!r}. Pass a list with a name for each axis."
            )
    return {label(str(dim)): values for dim, values in coords.items()}, dict(dims)
