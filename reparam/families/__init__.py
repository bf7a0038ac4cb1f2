"""All that the package knows of each distribution family."""

from reparam.families.non_centered import NonCentered
from reparam.families.table import register_density
from reparam.transforms.registry import register_built_in

register_built_in(non_centered=NonCentered)

__all__ = ["NonCentered", "register_density"]
