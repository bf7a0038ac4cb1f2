"""Gaussian pseudo-observations, which stand in for everything downstream of a site."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from reparam.pytree import Array, Record, Shape, namespace

FACTORS = 2


class PseudoObservations(Record, tag="PseudoObservations"):
    """The pseudo-observations of one site.

    Their inputs are the features (global latents, from `center`) and the neighbours (the same
    element of earlier sites, from `anchors`). Their mean is linear in each input after its bend.
    A bend of 1 or -1 turns the log of a positive latent into that latent or its reciprocal, as a
    product in the likelihood needs. With a limit it levels off, like the weight of one
    measurement among two. Their precision has `FACTORS` factors
    `(1 - share + share * exp(rates . inputs)) ** power`. A power of -1 adds variances, as the
    next level down does, and 1 adds precisions, as a second measurement does.
    """

    precision: Array
    mean: Array
    slopes: Array
    pulls: Array
    center: Array
    anchors: Array
    bends: Array
    limits: Array
    rates: Array
    shares: Array
    powers: Array

    @classmethod
    def at_zero(
        cls, shape: Shape, features: int, neighbours: int, precision: float, *, full: bool = False
    ) -> PseudoObservations:
        """The same for every element. If `full`, the last axis shares a precision matrix."""
        unit = np.eye(shape[-1]) if full else 1.0
        return cls(
            precision * unit * np.ones(shape + shape[-1:] * full),
            np.zeros(shape),
            np.zeros((*shape, features)),
            np.zeros((*shape, neighbours)),
            np.zeros(features),
            np.zeros((*shape, neighbours)),
            np.zeros(features + neighbours),
            np.zeros(features + neighbours),
            np.zeros((FACTORS, features + neighbours)),
            np.zeros(FACTORS),
            -np.ones(FACTORS),
        )

    @property
    def is_full(self) -> bool:
        """Whether the last axis shares a precision matrix."""
        return self.precision.ndim > self.mean.ndim

    def at_step(self, at_step: Callable[[Array], Array]) -> PseudoObservations:
        """Those of the current step of a `scan`."""
        by_element = ("precision", "mean", "slopes", "pulls", "anchors")
        return self.replace(**{name: at_step(getattr(self, name)) for name in by_element})

    def strength(self, features: Array, neighbours: Array) -> Array:
        """The factor on each precision, for centred inputs on the last axis. NumPy stays NumPy."""
        xp = namespace(features, self)
        count = features.shape[-1]
        exponent = features @ self.rates[:, :count].T
        if neighbours.shape[-1] and not self.is_full:
            exponent = exponent + neighbours @ self.rates[:, count:].T
        sums = 1 - self.shares + self.shares * xp.exp(xp.clip(exponent, -20.0, 20.0))
        factors = xp.where(self.powers > 0, sums, 1 / sums)
        return math.prod(factors[..., i] for i in range(FACTORS))

    def bent(self, features: Array, neighbours: Array) -> tuple[Array, Array]:
        """The regressors of the mean, for inputs as in `strength`."""
        xp = namespace(features, self)

        def bend(x: Array, part: slice) -> Array:
            rate, limit = self.bends[part], self.limits[part]
            growth = xp.expm1(xp.minimum(rate * x, 10.0))
            return xp.where(rate == 0, x, growth / (1 + limit * growth))

        count = features.shape[-1]
        return bend(features, slice(count)), bend(neighbours, slice(count, None))

    def at(self, features: Array, neighbours: list[Array]) -> tuple[Array, Array]:
        """The mean and the precision, given the other latents."""
        features = features - self.center
        beside = jnp.stack(neighbours, -1) - self.anchors if neighbours else self.anchors
        far, near = self.bent(features, beside)
        mean = self.mean + self.slopes @ far + (self.pulls * near).sum(-1)
        return mean, self.precision * self.strength(features, beside)
