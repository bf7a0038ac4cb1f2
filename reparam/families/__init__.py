"""All that the package knows of each distribution family."""

from reparam.families.non_centered import NonCentered
from reparam.families.normal_score import NormalScore
from reparam.families.offset_multiplier import OffsetMultiplier
from reparam.families.shrinkage import Shrinkage
from reparam.families.table import register_density
from reparam.transforms.registry import register_built_in

register_built_in(non_centered=NonCentered, normal_score=NormalScore)

__all__ = ["NonCentered", "NormalScore", "OffsetMultiplier", "Shrinkage", "register_density"]
