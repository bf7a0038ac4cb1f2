"""Bijections, the registry and checks. This layer knows nothing of models."""

from reparam.transforms.autoregression import PartialAutocorrelation
from reparam.transforms.base import Transform
from reparam.transforms.bijection import Bijection
from reparam.transforms.binding import check_transform
from reparam.transforms.box_cox import BoxCox
from reparam.transforms.branches import Abs, Branches, Square
from reparam.transforms.circular import Circular
from reparam.transforms.joint import Joint
from reparam.transforms.log_ratio import AdditiveLogRatio, IsometricLogRatio
from reparam.transforms.matrices import Linear, PrecisionToCovariance
from reparam.transforms.probit import Probit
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
from reparam.transforms.structured import LogCholesky, Ordered, StickBreaking, SumToZero
from reparam.transforms.unconstrain import Unconstrain

register_built_in(
    abs=Abs,
    alr=AdditiveLogRatio,
    circular=Circular,
    exp=Exp,
    ilr=IsometricLogRatio,
    log=Log,
    log_cholesky=LogCholesky,
    logit=Logit,
    ordered=Ordered,
    precision_to_covariance=PrecisionToCovariance,
    precision_to_scale=PrecisionToScale,
    probit=Probit,
    softplus=Softplus,
    square=Square,
    stick_breaking=StickBreaking,
    sum_to_zero=SumToZero,
    unconstrain=Unconstrain,
    variance_to_scale=VarianceToScale,
)

__all__ = [
    "Abs", "AdditiveLogRatio", "Affine", "Bijection", "BoxCox", "Branches", "Circular", "Exp",
    "IsometricLogRatio", "Joint", "Linear", "Log", "LogCholesky", "Logit", "Ordered",
    "PartialAutocorrelation", "Power", "PrecisionToCovariance", "PrecisionToScale", "Probit",
    "Softplus", "Square", "Stack", "StickBreaking", "SumToZero", "Transform", "Unconstrain",
    "VarianceToScale", "check_transform", "register", "registered",
]  # fmt: skip
