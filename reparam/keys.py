"""Random keys."""

import jax
import numpy as np

from reparam.errors import ReparamError
from reparam.pytree import Array


def require_key(key: Array) -> None:
    """Refuse anything but one JAX key, typed or raw."""
    if isinstance(key, jax.Array | np.ndarray):
        typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.ndim == 0 if typed else key.dtype == np.uint32 and key.shape in ((2,), (4,)):
            return
    seed = key if isinstance(key, int | np.integer) else 0
    raise ReparamError(
        f"the first argument is {key!r}, which is not one random key. "
        f"Pass jax.random.key({seed}) there."
    )


def generator(key: Array) -> np.random.Generator:
    """A NumPy generator that `key` determines."""
    require_key(key)
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def seeds(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Plain arrays that `from_seed` turns into keys. Unlike keys, NumPy can stack and send them."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def from_seed(seed: Array) -> Array:
    """The key for one of `seeds`."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")
