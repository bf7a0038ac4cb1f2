"""`JointGaussian`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reparam.pytree import Array, Shape, static
from reparam.target.latents import Moved
from reparam.target.layout import split
from reparam.target.structure import Structure
from reparam.transport.block import Block, Given, Parts
from reparam.transport.joint.elimination import Elimination
from reparam.transport.joint.precision import Precision
from reparam.transport.joint.substitution import UnitTriangular, gather


@jax.custom_vjp
def _permuted(x: Array, order: Array, inverse: Array) -> Array:
    """`x[order]`. Its gradient is then no scatter, which takes several times as long."""
    return gather(x, order)


_permuted.defvjp(
    lambda x, order, inverse: (gather(x, order), inverse),
    lambda inverse, gradient: (gather(gradient, inverse), None, None),
)


class _Squeeze(NamedTuple):
    """`(I + g g')^(-1/2)`, for a rank-one part of the precision. `root` is `sqrt(1 + g'g)`."""

    g: Array
    root: Array

    def __call__(self, x: Array) -> Array:
        return x - (x @ self.g)[..., None] * self.g / (self.root * (1 + self.root))

    def undo(self, x: Array) -> Array:
        return x + (x @ self.g) * self.g / (1 + self.root)


class JointGaussian(Block, tag="JointGaussian"):
    """Given the `hyperparameters`, the `members` together are `Q^-1 b + L^-T w`, where `Q = L L'`.

    This is the Laplace transport of Osmundsen, Kleppe and Liesenfeld (2021), with a fitted `Q` and
    `b` in place of Newton steps. `Q` is sparse but for a few parts of rank one.
    """

    members: tuple[tuple[str, Shape], ...] = static()
    hyperparameters: tuple[str, ...] = static()
    precision: Precision
    elimination: Elimination
    # The order of elimination and its inverse. `Q` is for the elements less `loc`, over `scale`.
    order: Array
    loc: Array
    scale: Array
    # From the sums of a non-centered series to its increments.
    differencing: UnitTriangular
    lag_weights: Array

    @property
    def sites(self) -> list[str]:
        return [name for name, _ in self.members]

    def begin(self, values: dict[str, Array], *, inverse: bool) -> tuple[Any, Array]:
        h, given = (
            jnp.concatenate([jnp.zeros(0), *(jnp.ravel(values[name]) for name in names)])
            for names in (self.hyperparameters, self.sites)
        )
        factor, rows = self.elimination.factor(self.precision(h))
        squeezes = []
        while len(rows) > 1:
            squeezes.append(_Squeeze(rows[-1], jnp.sqrt(1 + rows[-1] @ rows[-1])))
            rows = squeezes[-1](rows[:-1])
        if inverse:
            u, y = given, (self.differencing.solve(self.lag_weights, given) - self.loc) / self.scale
            y = factor.times_transposed(_permuted(y, *self.order))
            for squeeze in squeezes:
                y = squeeze.undo(y)
            w = _permuted(y - rows[0], *self.order[::-1])
        else:
            w, y = given, _permuted(given, *self.order) + rows[0]
            for squeeze in reversed(squeezes):
                y = squeeze(y)
            y = self.loc + self.scale * _permuted(factor.solve_transposed(y), *self.order[::-1])
            # Otherwise XLA repeats this for every observation that indexes a site.
            u = jax.lax.optimization_barrier(self.differencing.times(self.lag_weights, y))
        log_det = jnp.log(self.scale).sum() - factor.log_det
        log_det -= sum(jnp.log(squeeze.root) for squeeze in squeezes)
        return (split(w, dict(self.members)), split(u, dict(self.members))), log_det

    def follows(self, draws: Parts) -> np.ndarray:
        count = len(draws[self.site])
        h = [draws[name].reshape(count, -1) for name in self.hyperparameters]
        return self.precision.follows(np.hstack([np.zeros((count, 0)), *h]))

    def standardize(self, u: Array, given: Given) -> Array:
        return given.at_step(given.shared[self.site][0][given.site])

    def move(self, w: Array, given: Given) -> Moved:
        return Moved(given.at_step(given.shared[self.site][1][given.site]))

    def describe(self, structure: Structure, variance: np.ndarray) -> tuple[str, str]:
        return "joint Gaussian", "it is nearly normal together with the others in this block"
