"""Log-determinants by automatic differentiation, one block per independent element."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from reparam.errors import ReparamError
from reparam.pytree import Array

DENSE_LIMIT = 1024
Map = Callable[..., Sequence[Array]]


def block_size(arrays: Sequence[Array], axes: int) -> int:
    """How many numbers each element holds, when the first `axes` axes list the elements."""
    return sum(math.prod(np.shape(a)[axes:]) for a in arrays)


def require_small(size: int) -> None:
    """Refuse a dense Jacobian that would cost more than the rest of a model."""
    if size > DENSE_LIMIT:
        raise ReparamError(
            f"this map mixes {size:,} dimensions, and a dense autodiff Jacobian is limited to "
            f"{DENSE_LIMIT:,}. Make it elementwise, use a flow, or subclass reparam.Transform "
            "and write the log-determinant."
        )


def _join(arrays: Sequence[Array], axes: int) -> Array:
    return jnp.concatenate([a.reshape((*a.shape[:axes], -1)) for a in arrays], -1)


def _split(flat: Array, like: Sequence[Array], axes: int) -> list[Array]:
    cuts = np.cumsum([block_size([a], axes) for a in like])[:-1]
    return [part.reshape(a.shape) for part, a in zip(jnp.split(flat, cuts, -1), like)]


def jacobian(fn: Map, inputs: Sequence[Array], axes: int) -> tuple[Sequence[Array], Array]:
    """`fn(*inputs)` and one Jacobian per element, if `fn` treats the elements separately."""
    size = block_size(inputs, axes)
    require_small(size)
    flat = _join(inputs, axes)

    def column(direction: Array) -> tuple[Sequence[Array], Array]:
        tangents = _split(jnp.broadcast_to(direction, flat.shape), inputs, axes)
        tangents = [t.astype(x.dtype) for t, x in zip(tangents, inputs)]
        outputs, change = jax.jvp(fn, tuple(inputs), tuple(tangents))
        return outputs, _join(change, axes)

    return jax.vmap(column, out_axes=(None, -1))(jnp.eye(size, dtype=flat.dtype))


def log_abs_det(matrix: Array) -> Array:
    """log|det|, in closed form for the tiny blocks that a large plate has many of."""
    if matrix.shape[-1] == 1:
        return jnp.log(jnp.abs(matrix[..., 0, 0]))
    if matrix.shape[-1] == 2:
        # Scaling the rows first keeps the products from overflowing.
        scale = jax.lax.stop_gradient(jnp.abs(matrix).max(-1))
        m = matrix / scale[..., None]
        det = m[..., 0, 0] * m[..., 1, 1] - m[..., 0, 1] * m[..., 1, 0]
        return jnp.log(jnp.abs(det)) + jnp.log(scale).sum(-1)
    return jnp.linalg.slogdet(matrix)[1]


def value_and_log_det(fn: Map, inputs: Sequence[Array], axes: int) -> tuple[Sequence[Array], Array]:
    """`fn(*inputs)` and each element's log-determinant."""
    outputs, blocks = jacobian(fn, inputs, axes)
    return outputs, log_abs_det(blocks)


def separate_axes(fn: Map, inputs: Sequence[Array]) -> Array:
    """How many leading axes list elements that `fn` treats separately, judged at `inputs`."""
    rng = np.random.default_rng(0)
    outputs, linear = jax.linearize(fn, *inputs)
    shapes = [np.shape(a) for a in (*inputs, *outputs)]
    common = 0
    while all(len(s) > common and s[common] == shapes[0][common] for s in shapes):
        common += 1
    tangents = [rng.normal(size=x.shape).astype(x.dtype) for x in inputs]
    plain = linear(*tangents)

    def weigh(weights: Array, arrays: Sequence[Array]) -> list[Array]:
        return [(jnp.asarray(a).T * weights.T).T.astype(a.dtype) for a in arrays]

    def commutes(weights: Array) -> Array:
        pairs = zip(linear(*weigh(weights, tangents)), weigh(weights, plain))
        same = [jnp.isclose(a, b, 1e-6, 1e-30) | ~jnp.isfinite(b) for a, b in pairs]
        return jnp.stack([part.all() for part in same]).all()

    count = jnp.array(0)
    for axes in range(1, common + 1):
        # A block-diagonal Jacobian commutes with weights on the blocks. Powers of two are exact,
        # and a NaN reaches the other blocks even where the map happens to be flat.
        weights = 2.0 ** rng.integers(-8, 8, (6, *shapes[0][:axes]))
        weights[3:] = np.where(rng.random(weights[3:].shape) < 0.5, np.nan, 1.0)
        count = jnp.where(jax.vmap(commutes)(weights).all(), axes, count)
    return count
