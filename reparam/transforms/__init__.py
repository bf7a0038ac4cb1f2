"""Bijections, the registry and checks. This layer knows nothing of models."""

from reparam.transforms.base import Transform
from reparam.transforms.bijection import Bijection, Joint
from reparam.transforms.binding import check_transform
from reparam.transforms.branches import Abs, Branches, Square
from reparam.transforms.registry import register, register_built_in, registered
from reparam.transforms.scalar import (
    Affine,
    Exp,
    Log,
    Logit,
    Power,
    PrecisionToScale,
    Softplus,
    VarianceToScale,
)
from reparam.transforms.stack import Stack
from reparam.transforms.unconstrain import Unconstrain

register_built_in(
    abs=Abs,
    exp=Exp,
    log=Log,
    logit=Logit,
    precision_to_scale=PrecisionToScale,
    softplus=Softplus,
    square=Square,
    unconstrain=Unconstrain,
    variance_to_scale=VarianceToScale,
)

__all__ = [
    "Abs", "Affine", "Bijection", "Branches", "Exp", "Joint", "Log", "Logit",
    "Power", "PrecisionToScale", "Softplus", "Square", "Stack", "Transform", "Unconstrain",
    "VarianceToScale", "check_transform", "register", "registered",
]  # fmt: skip
