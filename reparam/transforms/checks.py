"""Numerical checks of users' maps. Each failure is a refusal that gives the reason."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, Shape, is_traced
from reparam.transforms import autodiff, supports
from reparam.transforms.base import Transform
from reparam.transforms.unconstrain import free_map

_SPREADS = (0.3, 0.7, 1.0, 1.5, 2.0, 2.5)


@contextmanager
def running(label: str) -> Iterator[None]:
    """Turn whatever a user's function raises into a refusal."""
    try:
        yield
    except ReparamError:
        raise
    except Exception as error:
        raise ReparamError(
            f"{label} raised {type(error).__name__}: {str(error).partition(chr(10))[0]} Write it "
            "with jax.numpy, for values of this site's shape."
        ) from error


def points(support: Constraint, shape: Shape, spread: float, rng: np.random.Generator) -> Array:
    """A random value inside `support`, within `spread` of its centre in free coordinates."""
    free = free_map(support)
    return free.inv(jnp.asarray(rng.uniform(-spread, spread, free.forward_shape(shape))))


def needs_run_time(fn: autodiff.Map, sets: Sequence[Constraint], shapes: Sequence[Shape]) -> bool:
    """Whether a map closes over traced latents. It is then checked when a sampler starts."""
    rng = np.random.default_rng(0)
    return is_traced(sets) or is_traced(
        fn(*(points(*pair, 1.0, rng) for pair in zip(sets, shapes)))
    )


def _spreads(size: int) -> list[float]:
    return list(_SPREADS) * (4 if size < 4 else 1) if size < 1000 else [0.7, 2.5]


def _flat(arrays: Sequence[Array], axes: int) -> np.ndarray:
    parts = [np.asarray(a, float).reshape((*np.shape(a)[:axes], -1)) for a in arrays]
    return np.concatenate(parts, -1)


def round_trip(label: str, there: autodiff.Map, back: autodiff.Map, x: Sequence[Array]) -> None:
    """Refuse a pair of functions unless `back` undoes `there` at `x`."""
    y = there(*x)
    again = back(*y)
    if [np.shape(a) for a in again] != [np.shape(a) for a in x]:
        raise ReparamError(
            f"a round trip through {label} turns the shapes {[np.shape(a) for a in x]} into "
            f"{[np.shape(a) for a in again]}. Return one array for each site, in its shape."
        )
    start, middle, end = _flat(x, 0), _flat(y, 0), _flat(again, 0)
    eps = max(jnp.finfo(a.dtype).eps for a in y)
    error = np.abs(end - start)
    allowed = 10 * math.sqrt(eps) * (np.abs(start) + 0.01)
    if np.all(error <= allowed):
        return
    # A map that flattens out loses digits honestly: see how far rounding alone moves the result.
    for seed in range(3):
        rng = np.random.default_rng(seed)
        nudged = [a * (1 + 8 * eps * rng.choice([-1.0, 1.0], a.shape)).astype(a.dtype) for a in y]
        with np.errstate(invalid="ignore"):
            allowed = allowed + np.nan_to_num(np.abs(_flat(back(*nudged), 0) - end), nan=np.inf)
    with np.errstate(invalid="ignore"):
        wrong = ~(error <= allowed) & ~np.isinf(end) & ~np.isinf(middle).any()
    if wrong.any():
        i = int(np.argmax(wrong))
        raise ReparamError(
            f"the round trip through {label} takes {start[i]:.4g} to {end[i]:.4g}. The map is not "
            "one-to-one on this support, the inverse is wrong, or the declared supports do not "
            "fit. Correct the inverse, or declare supports that it maps onto each other."
        )


def _require_full_rank(label: str, blocks: np.ndarray) -> None:
    eps = np.finfo(blocks.dtype).eps
    blocks = blocks[np.isfinite(blocks).all((-2, -1))].astype(float)[:256]
    for axis in (-1, -2):
        blocks = blocks / np.maximum(np.abs(blocks).max(axis, keepdims=True), 1e-300)
    singular = np.linalg.svd(blocks, compute_uv=False)
    if len(blocks) and np.mean(singular[:, -1] <= 4 * eps * singular[:, 0]) > 0.5:
        raise ReparamError(
            f"{label} collapses a dimension: its Jacobian has deficient rank, so it is not "
            "one-to-one and the result has no density. Add an output that keeps what is lost."
        )


def require_square(label: str, inputs: int, outputs: int) -> None:
    """Refuse a map between spaces of different dimension."""
    if inputs != outputs:
        raise ReparamError(
            f"{label} maps {inputs} dimensions to {outputs}. A map that collapses or adds a "
            "dimension has deficient rank and no density. Return as many numbers as it takes."
        )


def require_inside(label: str, values: Sequence[Array], sets: Sequence[Constraint]) -> None:
    """Refuse values outside the supports that they were declared to have."""
    for value, support in zip(values, sets):
        if (ends := supports.ends(support)) is None:
            outside = ~np.asarray(support(value))
        else:
            slack = 1e-5 * np.abs(np.nan_to_num(np.asarray(value, float)))
            outside = ~np.asarray((value + slack >= ends[0]) & (value - slack <= ends[1]))
        if outside.any():
            raise ReparamError(
                f"{label} gives {np.asarray(value)[outside].flat[0]:.4g}, outside the support "
                f"{supports.describe(support)}. Declare supports that it maps onto each other "
                "(domain= and codomain=, or a Joint's supports=), or change the map."
            )


def check_pair(
    label: str,
    maps: tuple[autodiff.Map, autodiff.Map],
    sets: tuple[Sequence[Constraint] | None, Sequence[Constraint]],
    shapes: tuple[Sequence[Shape], Sequence[Shape]],
) -> int:
    """Check that two functions map two supports onto each other; count their separate axes.

    The first supports are None where they move with the values, and cannot be tested here.
    """
    rng = np.random.default_rng(0)
    size = sum(map(math.prod, shapes[0]))
    axes = None
    for side in (0, 1):
        own, other = sets[side], sets[1 - side]
        if own is None:
            continue
        there, back = maps[side], maps[1 - side]
        for spread in _spreads(size):
            x = [points(s, shape, spread, rng) for s, shape in zip(own, shapes[side])]
            if axes is None:
                axes = autodiff.separate_axes(there, x)
                full = all(supports.ends(s) is not None for s in (*own, *(other or ())))
                if full and autodiff.block_size(x, axes) <= autodiff.DENSE_LIMIT:
                    _require_full_rank(label, np.asarray(autodiff.jacobian(there, x, axes)[1]))
            if other is not None:
                require_inside(f"the inverse of {label}" if side else label, there(*x), other)
            round_trip(label, there, back, x)
    return axes or 0


def check_layer(layer: Transform, shape: Shape) -> bool:
    """Check one layer between its own domain and codomain. Says if that was possible yet."""
    label, event_dim = layer.label, layer.domain.event_dim
    shape = shape[len(shape) - event_dim :] if event_dim else shape
    before, after = free_map(layer.domain), free_map(layer.codomain)
    result = layer.forward_shape(shape)
    size = math.prod(before.forward_shape(shape))
    require_square(label, size, math.prod(after.forward_shape(result)))
    if needs_run_time(lambda x: [layer(x)], [layer.domain], [shape]) or is_traced(layer.codomain):
        return False
    maps = (lambda x: [layer(x)], lambda y: [layer.inv(y)])
    if event_dim == 0:
        _require_monotone(layer, shape)
    check_pair(label, maps, ([layer.domain], [layer.codomain]), ([shape], [result]))
    if event_dim and size > autodiff.DENSE_LIMIT:
        return True
    rng = np.random.default_rng(1)
    for spread in _spreads(size)[:6]:
        x = points(layer.domain, shape, spread, rng)
        y, claimed = layer.forward_and_log_det(x)
        if event_dim == 0:
            true = autodiff.value_and_log_det(maps[0], [x], len(shape))[1]
        else:
            u, into = before.forward_and_log_det(x)
            true = autodiff.value_and_log_det(lambda u: [after(layer(before.inv(u)))], [u], 0)[1]
            true = true + into.sum() - after.forward_and_log_det(y)[1].sum()
        for given in (claimed, -layer.inverse_and_log_det(y)[1]):
            _require_log_det(label, np.asarray(given), np.asarray(true))
    return True


def _require_monotone(layer: Transform, shape: Shape) -> None:
    rng = np.random.default_rng(2)
    x = points(layer.domain, shape, 1.0, rng)
    if autodiff.separate_axes(lambda x: [layer(x)], [x]) < len(shape):
        raise ReparamError(
            f"{layer.label} is declared elementwise, but it mixes elements. Give it a vector "
            "domain and codomain, such as constraints.real_vector."
        )
    signs: set[float] = set()
    far = (10.0, 100.0, 1000.0) if supports.is_real(layer.domain) else (4.0, 8.0)
    reference = np.sign(jax.jvp(layer, (x,), (jnp.ones_like(x),))[1])
    for spread in (1.0, 3.0, *far) * (8 if x.size < 16 else 1):
        x = points(layer.domain, shape, spread, rng)
        slope = np.nan_to_num(jax.jvp(layer, (x,), (jnp.ones_like(x),))[1])
        signs.update(np.unique(np.sign(slope) * (np.abs(slope) > 1e-6) * reference))
    if {-1, 1} <= signs:
        raise ReparamError(
            f"{layer.label} is not one-to-one on {supports.describe(layer.domain)}: it both "
            "rises and falls. For a density, declare its branches with reparam.Branches."
        )


def _require_log_det(label: str, given: np.ndarray, true: np.ndarray) -> None:
    if given.shape != true.shape:
        raise ReparamError(
            f"the log-determinant of {label} has shape {given.shape} and should have "
            f"{true.shape}. Sum it over the domain's event dimensions, and no others."
        )
    tolerance = 10 * math.sqrt(np.finfo(true.dtype).eps)
    # Where the map is nearly flat, rounding swamps the comparison.
    wrong = ~np.isclose(given, true, rtol=tolerance, atol=tolerance) & (true > math.log(tolerance))
    if wrong.any() or (true.ndim == 0 and not np.isclose(given, true, rtol=0.05, atol=0.05)):
        i = int(np.argmax(wrong))
        got, right = given.flat[i], true.flat[i]
        fix = "Its sign is wrong: flip it" if np.isclose(got, -right, 0.01) else "Correct it"
        raise ReparamError(
            f"the log-determinant of {label} is {got:.4g} where autodiff gives {right:.4g}. "
            f"{fix}, or use reparam.Bijection, which computes it."
        )
