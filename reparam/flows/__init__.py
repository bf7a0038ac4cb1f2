"""Normalizing flows. A flow maps data to noise, and is a transform like any other."""

from reparam.flows.autoregressive import MaskedAutoregressive
from reparam.flows.coupling import AffineCoupling, SplineCoupling
from reparam.flows.direct import ElementwiseAffine, HeavyTails, TriangularLinear
from reparam.flows.distribution import FlowDistribution, load, param, save, with_weights
from reparam.flows.orthogonal import Householder, Permutation, RadialRotation
from reparam.flows.stacks import autoregressive_flow, coupling_flow, spline_flow
from reparam.flows.training import Fit, fit, fit_fisher

__all__ = [
    "AffineCoupling", "ElementwiseAffine", "Fit", "FlowDistribution", "HeavyTails", "Householder",
    "MaskedAutoregressive", "Permutation", "RadialRotation", "SplineCoupling", "TriangularLinear",
    "autoregressive_flow", "coupling_flow", "fit", "fit_fisher", "load", "param", "save",
    "spline_flow", "with_weights",
]  # fmt: skip
