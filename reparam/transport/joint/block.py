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


class _Stretch(NamedTuple):
    """The identity, but for dividing by `root` along a unit vector."""

    direction: Array
    root: Array

    @classmethod
    def of(cls, g: Array, sign: int) -> _Stretch:
        """The inverse square root of `I + sign g g'`."""
        square = g @ g
        return cls(g / jnp.sqrt(square + 1e-30), jnp.sqrt(jnp.abs(1 + sign * square)))

    def __call__(self, x: Array, power: int = 1) -> Array:
        return x + (self.root**-power - 1) * (x @ self.direction)[..., None] * self.direction


def _stretches(rows: Array, totals: int) -> tuple[list[_Stretch], Array]:
    """What whitens the low-rank parts one after another, and the first row after that.

    The last rows are pairs `p, q` for `p q' + q p'`, one for each of `totals`. Others are squared.
    """
    rows, ps, qs = jnp.split(rows, [len(rows) - 2 * totals, len(rows) - totals])
    signs = [1] * (len(rows) - 1 + totals) + [-1] * totals
    if totals:
        balance = ((qs**2).sum(1, keepdims=True) / (ps**2).sum(1, keepdims=True) + 1e-30) ** 0.25
        ps, qs = ps * balance / 2**0.5, qs / balance / 2**0.5
        rows = jnp.vstack([rows, ps + qs, ps - qs])
    first, rows, stretches = rows[0], rows[1:], []
    for sign in signs:
        stretches.append(stretch := _Stretch.of(rows[0], sign))
        first, rows = stretch(first), stretch(rows[1:])
    return stretches, first


class JointGaussian(Block, tag="JointGaussian"):
    """Given the `hyperparameters`, the `members` together are `Q^-1 b + L^-T w`, where `Q = L L'`.

    This is the Laplace transport of Osmundsen, Kleppe and Liesenfeld (2021), with a fitted `Q` and
    `b` in place of Newton steps. `Q` is sparse but for a part of low rank.
    """

    members: tuple[tuple[str, Shape], ...] = static()
    hyperparameters: tuple[str, ...] = static()
    # The number of sites whose totals the model uses.
    totals: int = static()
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
        stretches, mean = _stretches(rows, self.totals)
        if inverse:
            u, y = given, (self.differencing.solve(self.lag_weights, given) - self.loc) / self.scale
            y = factor.times_transposed(_permuted(y, *self.order))
            for stretch in stretches:
                y = stretch(y, -1)
            w = _permuted(y - mean, *self.order[::-1])
        else:
            w, y = given, _permuted(given, *self.order) + mean
            for stretch in reversed(stretches):
                y = stretch(y)
            y = self.loc + self.scale * _permuted(factor.solve_transposed(y), *self.order[::-1])
            # Otherwise XLA repeats this for every observation that indexes a site.
            u = jax.lax.optimization_barrier(self.differencing.times(self.lag_weights, y))
        log_det = jnp.log(self.scale).sum() - factor.log_det
        log_det -= sum(jnp.log(stretch.root) for stretch in stretches)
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
