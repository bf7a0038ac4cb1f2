"""The maps from `w` to the sampler's `z`, as one transform whose shapes a new fit keeps."""

import jax
import numpy as np

from reparam.flows.direct import ElementwiseAffine, HeavyTails, LowRank, SomeTails
from reparam.pytree import Array
from reparam.transforms.base import Transform, VectorTransform
from reparam.transforms.stack import Stack
from reparam.transport.fisher import MOST_MARGINS


class Whitening(VectorTransform):
    """The layers in order. Those that are None are not compiled."""

    diagonal: ElementwiseAffine
    linear: LowRank
    margins: ElementwiseAffine
    tails: HeavyTails | SomeTails | None
    flow: Stack | None = None

    @classmethod
    def identity(cls, dim: int, rank: int, *, skew: bool) -> Whitening:
        """With room for a linear map of this `rank`, and perhaps for a `skew`."""
        zeros = np.zeros(dim)
        return cls(
            ElementwiseAffine.of(zeros, zeros),
            LowRank(dim, np.zeros((dim, rank)), np.zeros(rank)),
            ElementwiseAffine.of(zeros, zeros),
            HeavyTails.of(zeros, zeros) if skew else None,
        )

    def cleared(self) -> Whitening:
        """The identity with the same room, and no flow."""
        identity = self.identity(*self.linear.directions.shape, skew=self.tails is not None)
        return identity.with_some_tails() if isinstance(self.tails, SomeTails) else identity

    def with_some_tails(self) -> Whitening:
        """With room for a skew in as many elements as a fit gives one."""
        dim, zeros = self.linear.dim, np.zeros(MOST_MARGINS)
        places, tails = np.arange(MOST_MARGINS, dtype=np.uint32), HeavyTails.of(zeros, zeros)
        return self.replace(tails=SomeTails(dim, places, tails))

    def with_margins(self, margins: ElementwiseAffine, tails: HeavyTails) -> Whitening:
        """With these, in the room that it has for them."""
        some = self.tails.like(tails) if isinstance(self.tails, SomeTails) else None
        return self.replace(margins=margins, tails=some or tails)

    def holding(self, pruned: Stack) -> Whitening:
        """The map that `pruned` stands for, in the room of this identity."""
        (diagonal, *rest), parts = pruned.layers, {}
        for name, kind in (
            ("linear", LowRank),
            ("margins", ElementwiseAffine),
            ("tails", (HeavyTails, SomeTails)),
        ):
            if rest and isinstance(rest[0], kind):
                parts[name] = rest.pop(0)
        if linear := parts.get("linear"):
            spare = (0, max(len(self.linear.log_stretches) - len(linear.log_stretches), 0))
            parts["linear"] = linear.replace(
                directions=np.pad(linear.directions, ((0, 0), spare)),
                log_stretches=np.pad(linear.log_stretches, spare),
            )
        return self.replace(diagonal=diagonal, flow=Stack(rest) if rest else None, **parts)

    @property
    def layers(self) -> tuple[Transform, ...]:
        """As in a `Stack`."""
        parts = (self.diagonal, self.linear, self.margins, self.tails, self.flow)
        return Stack([part for part in parts if part is not None]).layers

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return Stack(self.layers).forward_and_log_det(x)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return Stack(self.layers).inverse_and_log_det(y)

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
        return Stack(self.diagonal, layers, self.flow or [])
