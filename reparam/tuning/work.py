"""A model of what sampling costs, so that no choice depends on the clock.

The figures are microseconds on one core of a 2026 server. Only their ratios matter.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import jaxprs_in_params

from reparam.sampler.driver import Draws

# For each operation, for each element that it writes, and for each product in a matrix product.
_OPERATION, _ELEMENT, _PRODUCT = 0.0005, 0.0001, 0.0002
_DEAR_ELEMENT = 0.002
_DEAR = {"exp", "expm1", "log", "log1p", "logistic", "lgamma", "digamma", "gather", "scatter-add"}
# NUTS and the whitening, for each step and for each element in it.
_STEP, _STEP_ELEMENT = 6.0, 0.012
# Tracing and compiling a sampler, and for each operation of its gradient, over all cores.
_COMPILATION, _COMPILED_OPERATION = 3e6, 3e3
_SLOWEST = 3


def _operations(jaxpr: Any) -> tuple[int, float]:
    """Their number, and what they cost to run."""
    count, cost = 0, 0.0
    for eqn in jaxpr.eqns:
        name, inner = eqn.primitive.name, [*map(_operations, jaxprs_in_params(eqn.params))]
        if inner and name != "scatter-add":
            count += sum(own for own, _ in inner)
            cost += sum(own for _, own in inner) * eqn.params.get("length", 1)
            continue
        shapes = [getattr(v.aval, "shape", ()) for v in (*eqn.invars, *eqn.outvars)]
        size = math.prod(shapes[2 if name == "scatter-add" else -1]) if shapes else 0
        each = _DEAR_ELEMENT if name in _DEAR else _ELEMENT
        if name == "dot_general":
            summed = eqn.params["dimension_numbers"][0][0]
            each = _PRODUCT * math.prod(shapes[0][axis] for axis in summed)
        count, cost = count + 1, cost + _OPERATION + size * each
    return count, cost


class Work(NamedTuple):
    """The cost of compiling a sampler, and of one of its steps."""

    compilation: float
    step: float

    @classmethod
    def of(cls, gradient: Any, dim: int) -> Work:
        """From the jaxpr of a `gradient`."""
        count, cost = _operations(gradient)
        return cls(_COMPILATION + _COMPILED_OPERATION * count, cost + _STEP + _STEP_ELEMENT * dim)


def _share(x: np.ndarray) -> float:
    """The ESS per draw of one element's ranks, by Geyer's initial positive sequence."""
    ranks = x.ravel().argsort().argsort().reshape(x.shape) - (x.size - 1) / 2
    lags = np.arange(1, x.shape[1] // 6 * 2)
    products = np.array([np.mean(ranks[:, lag:] * ranks[:, :-lag]) for lag in lags])
    pairs = np.append([1], products / np.mean(ranks**2)).reshape(-1, 2).sum(1)
    return 1 / max(2 * pairs[np.minimum.accumulate(pairs) > 0.05].sum() - 1, 0.5)


class Mixing(NamedTuple):
    """Steps for each draw, and effective draws for each in the slowest elements."""

    steps: float
    share: float

    @classmethod
    def of(cls, draws: Draws) -> Mixing:
        """From the part of a window in which the step size has settled."""
        late = slice(min(draws.z.shape[1] // 5, 10), None)
        z = draws.z[:, late]
        moves = np.einsum("cnd,cnd->d", *[np.diff(z, axis=1)] * 2) / (z.var((0, 1)) + 1e-30)
        share = min(_share(z[..., i]) for i in np.argsort(moves)[:_SLOWEST])
        return cls(float(draws.n_steps[:, late].mean()), float(share))
