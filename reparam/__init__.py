"""Exact changes of variables for NumPyro models."""

from reparam import flows
from reparam.densities import pushforward
from reparam.diagnostics.audit import audit
from reparam.diagnostics.calibrate import calibrate
from reparam.diagnostics.compare import compare
from reparam.diagnostics.diagnose import diagnose
from reparam.errors import ReparamError
from reparam.families import NonCentered, NormalScore, OffsetMultiplier, Shrinkage, register_density
from reparam.inference.guide import AutoFlow
from reparam.inference.kernel import NUTS
from reparam.inference.mode import find_map
from reparam.inference.nuts import nuts
from reparam.inference.predict import predict
from reparam.inference.trees import to_arviz
from reparam.inference.variational import vi
from reparam.model.apply import apply
from reparam.model.explain import explain
from reparam.model.init import init_to_value
from reparam.transforms import (
    Abs,
    AdditiveLogRatio,
    Affine,
    Bijection,
    BoxCox,
    Branches,
    Circular,
    Exp,
    IsometricLogRatio,
    Joint,
    Linear,
    Log,
    LogCholesky,
    Logit,
    Ordered,
    PartialAutocorrelation,
    Power,
    PrecisionToCovariance,
    PrecisionToScale,
    Probit,
    Softplus,
    Square,
    Stack,
    StickBreaking,
    SumToZero,
    Transform,
    Unconstrain,
    VarianceToScale,
    check_transform,
    register,
    registered,
)  # fmt: skip
from reparam.tuning.tuned import load
from reparam.tuning.tuner import tune

# Importing matplotlib takes a second, so the figures wait until they are asked for.
lazy import reparam.plots as plots  # noqa: F401

__all__ = [
    "NUTS",
    "Abs", "AdditiveLogRatio", "Affine", "AutoFlow", "Bijection", "BoxCox", "Branches", "Circular",
    "Exp", "IsometricLogRatio", "Joint", "Linear", "Log", "LogCholesky", "Logit", "NonCentered",
    "NormalScore", "OffsetMultiplier", "Ordered", "PartialAutocorrelation", "Power",
    "PrecisionToCovariance", "PrecisionToScale", "Probit", "ReparamError", "Shrinkage", "Softplus",
    "Square", "Stack", "StickBreaking", "SumToZero", "Transform", "Unconstrain", "VarianceToScale",
    "apply", "audit", "calibrate", "check_transform", "compare", "diagnose", "explain", "find_map",
    "flows", "init_to_value", "load", "nuts", "predict", "pushforward", "register",
    "register_density", "registered", "to_arviz", "tune", "vi",
]  # fmt: skip
