"""A prior's location and scale, as the transport takes them."""

from typing import Any, NamedTuple

from reparam.families.scales import Diagonal, Increments, Triangular
from reparam.families.table import free_location_scale
from reparam.pytree import Array


class Prior(NamedTuple):
    kind: str
    loc: Array
    scale: Array
    standard: Any = None


UNKNOWN = Prior("learned", 0.0, 1e4)
_KINDS: dict[type, str] = {Diagonal: "scalar", Triangular: "matrix", Increments: "walk"}


def prior_of(fn: Any) -> Prior | None:
    if (parts := free_location_scale(fn)) is None:
        return None
    return Prior(_KINDS[type(parts.scale)], parts.loc, vars(parts.scale)["factor"], parts.standard)
