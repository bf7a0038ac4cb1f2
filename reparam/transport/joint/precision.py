"""A precision matrix and its linear part, as a function of the hyperparameters."""

import jax.numpy as jnp
import numpy as np

from reparam.pytree import Array, Record
from reparam.transport.joint.features import Features
from reparam.transport.joint.substitution import add_at, gather

# Products of four such scales still fit in float32.
_MOST_LOG_SCALE = 17.0


class Precision(Record, tag="Precision"):
    """Each entry of an `Elimination`'s vector is a sum of constants times pairs of factors.

    A factor is a feature times the exponential of a sum of features.
    """

    features: Features
    # For each factor: its feature, and the weights in its exponent.
    multiplied: Array
    exponents: Array
    # The pairs that many entries share, and a whole vector for each.
    pairs: Array
    vectors: Array
    # The rest, one by one: rows of the two factors and the place, and the constants.
    listed: Array
    constants: Array

    def follows(self, h: np.ndarray) -> np.ndarray:
        """For each row of `h`, whether no scale is held down by its limit."""
        return (self.features(h) @ self.exponents.T).max(-1) < _MOST_LOG_SCALE

    def __call__(self, h: Array) -> Array:
        """The vector at the unconstrained hyperparameters `h`."""
        features = self.features(jnp.asarray(h))
        log_scales = jnp.clip(self.exponents @ features, -_MOST_LOG_SCALE, _MOST_LOG_SCALE)
        factors = gather(features, self.multiplied) * jnp.exp(log_scales)
        vector = gather(factors, self.pairs).prod(0) @ self.vectors
        if not len(self.constants):
            return vector
        values = gather(factors, self.listed[0]) * gather(factors, self.listed[1]) * self.constants
        return add_at(vector, self.listed[2], values)
