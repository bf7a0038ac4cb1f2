"""The maps from `w` to the sampler's `z`, as one transform whose shapes never change."""

import jax
import numpy as np

from reparam.flows.direct import ElementwiseAffine, HeavyTails, LowRank
from reparam.flows.stacks import Switch
from reparam.pytree import Array
from reparam.transforms.base import VectorTransform
from reparam.transforms.stack import Stack


class Whitening(VectorTransform):
    """The layers in order. Those that are None are not compiled."""

    diagonal: ElementwiseAffine
    linear: LowRank
    margins: ElementwiseAffine
    tails: HeavyTails | None
    switch: Switch | None

    @classmethod
    def identity(cls, dim: int, rank: int, *, skew: bool, flow: Stack | None) -> "Whitening":
        """With room for a linear map of this `rank`, for a `skew`, and for a `flow`."""
        zeros = np.zeros(dim)
        return cls(
            ElementwiseAffine.of(zeros, zeros),
            LowRank(dim, np.zeros((dim, rank)), np.zeros(rank)),
            ElementwiseAffine.of(zeros, zeros),
            HeavyTails.of(zeros, zeros) if skew else None,
            None if flow is None else Switch(dim, flow, np.zeros(())),
        )

    def cleared(self) -> "Whitening":
        """The identity with the same room."""
        flow = self.switch and self.switch.flow
        return self.identity(*self.linear.directions.shape, skew=self.tails is not None, flow=flow)

    @property
    def _stack(self) -> Stack:
        layers = (self.diagonal, self.linear, self.margins, self.tails, self.switch)
        return Stack([layer for layer in layers if layer is not None])

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._stack.forward_and_log_det(x)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._stack.inverse_and_log_det(y)

    @property
    def has_flow(self) -> bool:
        """Whether the flow is on."""
        return self.switch is not None and bool(self.switch.on)

    @property
    def log_volume(self) -> float:
        """log|det| of the two linear maps, towards `w`."""
        return float(self.diagonal.log_scale.sum() + self.linear.log_stretches.sum())

    def pruned(self) -> Stack:
        """The same map without the parts that do nothing."""
        used = self.linear.log_stretches != 0
        linear = self.linear.replace(
            directions=self.linear.directions[:, used],
            log_stretches=self.linear.log_stretches[used],
        )
        layers = [
            layer
            for layer in (linear, self.margins, self.tails)
            if any(map(np.any, jax.tree.leaves(layer)))
        ]
        flow = [self.switch.flow] if self.switch and self.has_flow else []
        return Stack(self.diagonal, layers, flow)
