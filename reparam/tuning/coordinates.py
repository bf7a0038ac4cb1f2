"""Everything that tuning fits, as one pytree of fixed shapes."""

from typing import NamedTuple

import jax
import numpy as np

from reparam import flows
from reparam.model.chart import Chart
from reparam.transforms.stack import Stack
from reparam.tuning.layers import LowRank, Switch

# The linear map is dense up to this dimension, and has this rank above it.
RANK = 48
# Above this dimension the step size is limited by the dimension itself, so the maps are kept cheap.
LARGE, LARGE_RANK = 512, 12
# No flow is tried above this dimension, where warm-up has too few draws to train one.
FLOW_LIMIT = 32


def affine(loc: np.ndarray, log_scale: np.ndarray) -> flows.ElementwiseAffine:
    """An `ElementwiseAffine` with these weights."""
    return flows.ElementwiseAffine.from_fields(
        dim=len(loc), name=None, loc=loc, log_scale=log_scale
    )


def tails(log_weight: np.ndarray, skew: np.ndarray) -> flows.HeavyTails:
    """A `HeavyTails` with these weights."""
    return flows.HeavyTails.from_fields(dim=len(skew), name=None, log_weight=log_weight, skew=skew)


class Coordinates(NamedTuple):
    """The chart gives `w`. The other fields, in order, take `w` to the sampler's `z`."""

    chart: Chart
    diagonal: flows.ElementwiseAffine
    linear: LowRank
    margins: flows.ElementwiseAffine
    tails: flows.HeavyTails | None
    switch: Switch | None

    @classmethod
    def identity(cls, chart: Chart, flow: Stack | None) -> "Coordinates":
        """The coordinates in which `z` is `w`."""
        dim, zeros, rank = chart.dim, np.zeros(chart.dim), min(chart.dim, RANK)
        rank, skew = (LARGE_RANK, None) if dim > LARGE else (rank, tails(zeros, zeros))
        linear = LowRank(dim, np.zeros((dim, rank)), np.zeros(rank))
        switch = None if flow is None else Switch(dim, flow, np.zeros(()))
        return cls(chart, affine(zeros, zeros), linear, affine(zeros, zeros), skew, switch)

    @property
    def transform(self) -> Stack:
        """From `w` to `z`."""
        return Stack([layer for layer in self[1:] if layer is not None])

    @property
    def has_flow(self) -> bool:
        """Whether the flow is on."""
        return self.switch is not None and bool(self.switch.on)

    def pruned(self) -> Stack:
        """`transform` without the parts that do nothing."""
        used = self.linear.log_stretches != 0
        linear = LowRank(
            self.chart.dim, self.linear.directions[:, used], self.linear.log_stretches[used]
        )
        layers = [
            layer
            for layer in (linear, self.margins, self.tails)
            if any(map(np.any, jax.tree.leaves(layer)))
        ]
        return Stack(
            self.diagonal, layers, [self.switch.flow] if self.switch and self.has_flow else []
        )
