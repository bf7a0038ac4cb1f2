"""The generator behind the choices inside one NUTS tree: which way to grow, and what to keep.

JAX's own adds five loops to a sampler, and a third to the time that it takes to compile. This one
is a hash of a counter, in the manner of SplitMix. It serves for the thousand or so numbers of one
tree, since every draw has a new seed from a stronger generator.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from reparam.pytree import Array, Shape

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def _mix(x: Array) -> Array:
    """A bijection of 32 bits, with the multipliers that Chris Wellons's hash search found."""
    x = (x ^ (x >> 16)) * np.uint32(0x21F0AAAD)
    x = (x ^ (x >> 15)) * np.uint32(0x735A2D97)
    return x ^ (x >> 15)


def _words(key: Array, shape: Shape, stream: int) -> Array:
    steps = (4 * np.arange(math.prod(shape), dtype=np.uint32) + stream) * _GOLDEN_RATIO
    return _mix(_mix(key[0] + steps.reshape(shape)) ^ key[1])


def _bits(key: Array, width: int, shape: Shape) -> Array:
    words = _words(key, shape, 1).astype(f"uint{width}")
    return words << 32 | _words(key, shape, 2) if width == 64 else words


_HASH = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.full(2, seed, np.uint32),
    split=lambda key, shape: _words(key, (*shape, 2), 0),
    random_bits=_bits,
    fold_in=lambda key, data: _words(key ^ data, (2,), 3),
    name="reparam",
)


def tree_key(seed: Array) -> Array:
    """The key of one tree, from two random words."""
    return jax.random.wrap_key_data(seed, impl=_HASH)
