"""The Box-Cox transform."""

import math

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, Shape, is_constant, is_traced, namespace
from reparam.transforms import supports
from reparam.transforms.base import Transform
from reparam.transforms.scalar import Log, as_parameter, finite_exp, show_parameters


class BoxCox(Transform, tag="BoxCox"):
    """y = (x ** power - 1) / power, for positive x. At a power of 0 it is log x.

    Args:
        power: A number or an array, which may depend on latents.
        name: That of the new site.

    Raises:
        ReparamError: If the power is not finite, or the site can be negative.

    Example:
        >>> print(f"{reparam.BoxCox(0.5)(9.0):.2f}")
        4.00
    """

    power: Array
    suffix = "box_cox"
    sign = 1
    domain = constraints.positive

    def __post_init__(self) -> None:
        self._set(power=as_parameter(self.power))
        if not is_traced(self.power) and not np.isfinite(self.power).all():
            raise ReparamError("BoxCox's power is not finite. Use a number, such as 0.5.")

    @property
    def label(self) -> str:
        return f"BoxCox({show_parameters(self.power)})"

    @property
    def _divisor(self) -> Array:
        return namespace(self.power).where(self.power == 0, 1.0, self.power)

    @property
    def codomain(self) -> Constraint:
        xp, edge = namespace(self.power), -1 / self._divisor
        ends = xp.where(self.power > 0, edge, -math.inf), xp.where(self.power < 0, edge, math.inf)
        return supports.between(*(as_parameter(end) for end in ends))

    def _or_limit(self, value: Array, limit: Array) -> Array:
        """`limit` has the right slope in the power too, where that is zero."""
        never = is_constant(self.power) and np.all(self.power)
        return value if never else jnp.where(self.power == 0, limit, value)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        log_x = jnp.log(x)
        y = jnp.expm1(self.power * log_x) / self._divisor
        return self._or_limit(y, log_x + self.power * log_x**2 / 2), (self.power - 1) * log_x

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        log_x = self._or_limit(jnp.log1p(self.power * y) / self._divisor, y - self.power * y**2 / 2)
        return finite_exp(log_x), (1 - self.power) * log_x

    def forward_shape(self, shape: Shape) -> Shape:
        return np.broadcast_shapes(shape, np.shape(self.power))

    def between_free(self, support: Constraint) -> list[Transform] | None:
        return Log().between_free(support) if supports.equals(self.power, 0) else None
