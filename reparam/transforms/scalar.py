"""The built-in elementwise transforms."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import softplus
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, Shape, is_constant, is_traced
from reparam.transforms import supports
from reparam.transforms.base import Site, Transform, as_float


def _log_range(x: Array) -> tuple[float, float]:
    info = jnp.finfo(jnp.result_type(x, float))
    return math.log(info.tiny) + 0.01, math.log(info.max) - 0.01


def finite_exp(x: Array) -> Array:
    """exp(x), held among the positive floats so that the rest of a model stays finite."""
    low, high = _log_range(x)
    return jnp.exp(jnp.where(x < low, low, jnp.where(x > high, high, x)))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _whole_power(x: Array, n: int) -> Array:
    return x**n


@_whole_power.defjvp
def _relative_change(n: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # x ** (n - 1) leaves the floats long before x ** n does.
    y = _whole_power(primals[0], n)
    return y, n * y * (tangents[0] / primals[0])


def _sign(x: Array) -> Array:
    return np.sign(x) if is_constant(x) else jnp.sign(x)


def require_nonzero(value: Array, what: str) -> None:
    """Refuse a parameter that would make a map constant."""
    if not is_traced(value) and not np.all(np.isfinite(value) & (np.asarray(value) != 0)):
        raise ReparamError(
            f"{what} is zero or not finite, so the map is not one-to-one. Use a nonzero number."
        )


def as_parameter(value: Any) -> Array:
    """`value` as floats. Constants stay out of JAX, where they would pass for latents."""
    if isinstance(value, jax.Array):
        return as_float(value)
    return np.asarray(value, float) if np.ndim(value) else float(value)


def show_parameters(*values: Array) -> str:
    """Parameters, for a label."""
    return ", ".join("..." if is_traced(v) or np.ndim(v) else f"{float(v):.4g}" for v in values)


class Log(Transform, tag="Log"):
    """y = log x.

    Args:
        name: That of the new site.

    Raises:
        ReparamError: If it is applied to a site that can be negative.

    Example:
        >>> print(reparam.Log().inv(0.0))
        1.0
    """

    suffix = "log"
    sign = 1
    domain = constraints.positive
    codomain = constraints.real

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        y = jnp.log(x)
        return y, -y

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return finite_exp(y), y

    def between_free(self, support: Constraint) -> list[Transform] | None:
        if (pair := supports.ends(support)) is None:
            return None
        low, high = pair
        if supports.equals(low, 0):
            return [] if supports.equals(high, math.inf) else [Affine(0.0, -1.0), LogSoftplus()]
        if supports.equals(high, math.inf):
            return [_LogAboveBound(low)]
        return None


class Exp(Transform, tag="Exp"):
    """y = exp x.

    Args:
        name: That of the new site.

    Raises:
        ReparamError: If it is applied to a site with mass where exp x overflows.

    Example:
        >>> print(reparam.Exp()(0.0))
        1.0
    """

    suffix = "exp"
    sign = 1
    codomain = constraints.positive

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return finite_exp(x), x

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return Log().forward_and_log_det(y)

    def between_free(self, support: Constraint) -> list[Transform] | None:
        return [] if supports.is_real(support) else None


class Logit(Transform, tag="Logit"):
    """y = log((x - low) / (high - x)).

    Args:
        low: The lower bound. By default it is the site's, or 0 with no site.
        high: The upper bound. By default it is the site's, or 1 with no site.
        name: That of the new site.

    Raises:
        ReparamError: If the site lacks two bounds, or reaches past the given ones.

    Example:
        >>> print(reparam.Logit(2.0, 6.0).inv(0.0))
        4.0
    """

    low: Array = None
    high: Array = None
    suffix = "logit"
    sign = 1

    @property
    def _ends(self) -> tuple[Array, Array]:
        return 0.0 if self.low is None else self.low, 1.0 if self.high is None else self.high

    @property
    def domain(self) -> Constraint:
        return supports.between(*self._ends)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        low, high = self._ends
        above, below = jnp.log(x - low), jnp.log(high - x)
        return above - below, jnp.log(high - low) - above - below

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        low, high = self._ends
        width = high - low
        # Measuring from the nearer bound keeps every digit of a bound at zero.
        gap = width * jax.nn.sigmoid(jnp.where(y > 0, -y, y))
        x = supports.keep_inside(jnp.where(y > 0, high - gap, low + gap), low, high)
        return x, jnp.log(width) + y - 2 * softplus(y)

    def specialize(self, site: Site) -> Transform:
        low, high = supports.ends(site.support) or (-math.inf, math.inf)
        low, high = low if self.low is None else self.low, high if self.high is None else self.high
        if supports.any_infinite(low, high):
            raise ReparamError(
                f"{self.label} needs a support with two bounds, but found "
                f"{supports.describe(site.support)}. Use 'unconstrain', which suits any support."
            )
        return self.replace(low=low, high=high)

    def between_free(self, support: Constraint) -> list[Transform] | None:
        return [] if supports.same(support, self.domain) else None


class Softplus(Transform, tag="Softplus"):
    """y = log(exp(x) - 1), so that x = softplus(y): like log near zero, and linear above.

    Args:
        name: That of the new site.

    Raises:
        ReparamError: If it is applied to a site that can be negative.

    Example:
        >>> print(f"{reparam.Softplus().inv(0.0):.4f}")  # log 2
        0.6931
    """

    suffix = "softplus"
    sign = 1
    domain = constraints.positive
    codomain = constraints.real

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        excess = jnp.log(-jnp.expm1(-x))
        return x + excess, -excess

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return supports.keep_inside(softplus(y), 0.0, math.inf), -softplus(-y)

    def between_free(self, support: Constraint) -> list[Transform] | None:
        return [LogSoftplus().inv] if supports.same(support, self.domain) else None


class LogSoftplus(Transform, tag="LogSoftplus"):
    """y = log(softplus(x)), which is x itself to working precision far to the left."""

    sign = 1

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        far = x < -40
        y = jnp.where(far, x, jnp.log(softplus(jnp.where(far, 0.0, x))))
        return y, -softplus(-x) - y

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        far = y < -40
        x, log_det = Softplus().forward_and_log_det(jnp.exp(jnp.where(far, 0.0, y)))
        return jnp.where(far, y, x), jnp.where(far, 0.0, log_det + y)


class _LogAboveBound(Transform):
    """From log(x - low) to log(log x - log low), or to log x where `low` turns out to be zero."""

    low: Array

    def _shift(self) -> tuple[Array, Array]:
        return self.low > 0, jnp.log(jnp.where(self.low > 0, self.low, 1.0))

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        bounded, shift = self._shift()
        y, log_det = LogSoftplus().forward_and_log_det(x - shift)
        return jnp.where(bounded, y, x), jnp.where(bounded, log_det, 0.0)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        bounded, shift = self._shift()
        x, log_det = LogSoftplus().inverse_and_log_det(jnp.where(bounded, y, 0.0))
        return jnp.where(bounded, x + shift, y), jnp.where(bounded, log_det, 0.0)


class Affine(Transform, tag="Affine"):
    """y = loc + scale * x.

    Args:
        loc: A number or an array, which may depend on latents.
        scale: Likewise. It may be negative.
        name: That of the new site.

    Raises:
        ReparamError: If a scale is zero or not finite.

    Example:
        >>> print(reparam.Affine(1, -2)(3.0))
        -5.0
    """

    loc: Array = 0.0
    scale: Array = 1.0
    suffix = "affine"

    def __post_init__(self) -> None:
        self._set(loc=as_parameter(self.loc), scale=as_parameter(self.scale))
        require_nonzero(self.scale, "Affine's scale")

    @property
    def sign(self) -> Array:
        return _sign(self.scale)

    @property
    def label(self) -> str:
        return f"Affine({show_parameters(self.loc, self.scale)})"

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        y = self.loc + self.scale * x
        return y, jnp.zeros_like(y) + jnp.log(jnp.abs(self.scale))

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x = (y - self.loc) / self.scale
        return x, jnp.zeros_like(x) - jnp.log(jnp.abs(self.scale))

    def forward_shape(self, shape: Shape) -> Shape:
        return np.broadcast_shapes(shape, np.shape(self.loc), np.shape(self.scale))

    def between_free(self, support: Constraint) -> list[Transform] | None:
        if supports.is_real(support):
            return [self]
        pair = supports.ends(support)
        if pair is None or isinstance(supports.elementwise(support), supports.Span):
            return None
        if supports.equals(pair[0], -math.inf) or supports.equals(pair[1], math.inf):
            return [Affine(jnp.log(jnp.abs(self.scale)), 1.0)]
        return [Affine(0.0, self.sign)]


class Power(Transform, tag="Power"):
    """y = x ** exponent, for positive x.

    Args:
        exponent: A number or an array, which may be negative.
        name: That of the new site.

    Raises:
        ReparamError: If an exponent is zero, or the site can be negative.

    Example:
        >>> print(f"{reparam.Power(3)(2.0):.1f}")
        8.0
    """

    exponent: Array
    suffix = "power"
    domain = constraints.positive
    codomain = constraints.positive

    def __post_init__(self) -> None:
        self._set(exponent=as_parameter(self.exponent))
        require_nonzero(self.exponent, "Power's exponent")

    @property
    def sign(self) -> Array:
        return _sign(self.exponent)

    @property
    def label(self) -> str:
        return f"Power({show_parameters(self.exponent)})" if type(self) is Power else super().label

    @staticmethod
    def _raise(x: Array, exponent: Array) -> tuple[Array, Array]:
        log_x = jnp.log(x)
        log_det = jnp.log(jnp.abs(exponent)) + (exponent - 1) * log_x
        if not (isinstance(exponent, float) and exponent.is_integer()):
            return finite_exp(exponent * log_x), log_det
        # A whole power is a few products, which are quicker and more accurate.
        reach = math.exp(-_log_range(x)[0] / abs(exponent))
        held = jnp.where(x < 1 / reach, 1 / reach, jnp.where(x > reach, reach, x))
        return _whole_power(held, int(exponent)), log_det

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._raise(x, self.exponent)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._raise(y, 1 / self.exponent)

    def forward_shape(self, shape: Shape) -> Shape:
        return np.broadcast_shapes(shape, np.shape(self.exponent))

    def between_free(self, support: Constraint) -> list[Transform] | None:
        return [Affine(0.0, self.exponent)] if supports.same(support, self.domain) else None


class PrecisionToScale(Power, tag="PrecisionToScale"):
    """y = x ** -1/2: a precision, sampled as a standard deviation.

    Args:
        name: That of the new site.

    Raises:
        ReparamError: If it is applied to a site that can be negative.

    Example:
        >>> print(f"{reparam.PrecisionToScale()(4.0):.2f}")
        0.50
    """

    suffix = "scale"

    def __init__(self, *, name: str | None = None) -> None:
        self._set(exponent=-0.5, name=name)


class VarianceToScale(Power, tag="VarianceToScale"):
    """y = x ** 1/2: a variance, sampled as a standard deviation.

    Args:
        name: That of the new site.

    Raises:
        ReparamError: If it is applied to a site that can be negative.

    Example:
        >>> print(f"{reparam.VarianceToScale()(9.0):.2f}")
        3.00
    """

    suffix = "scale"

    def __init__(self, *, name: str | None = None) -> None:
        self._set(exponent=0.5, name=name)
