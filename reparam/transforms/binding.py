"""Fitting a transform to the support and shape of one site."""

import math
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, Shape, is_constant, is_traced
from reparam.transforms import charts, checks, supports
from reparam.transforms.base import Bound, Site, Transform, as_float
from reparam.transforms.circular import Circular
from reparam.transforms.scalar import Affine, Log
from reparam.transforms.stack import Stack
from reparam.transforms.unconstrain import free_map

# The sites on which each of the users' transforms has passed its checks.
_PASSED: weakref.WeakKeyDictionary[Transform, set] = weakref.WeakKeyDictionary()


class Restricted(Bound):
    """An elementwise transform on a part of its domain, with the image of that part."""

    transform: Transform
    direction: Array

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self.transform.forward_and_log_det(x)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x, log_det = self.transform.inverse_and_log_det(y)
        ends = supports.ends(self.source)
        if ends is None or self.trusted:
            return (x if ends is None else supports.keep_inside(x, *ends)), log_det
        x, penalty = charts.admit(x, self.source)
        return x, log_det + penalty

    @property
    def trusted(self) -> bool:
        return self.transform.trusted

    @property
    def sign(self) -> Array:
        return self.direction

    @property
    def label(self) -> str:
        return self.transform.label

    def between_free(self, support: Constraint) -> list[Transform] | None:
        return self.transform.between_free(support)


def direction(layer: Transform, shape: Shape) -> Array:
    """1 where an elementwise layer rises, and -1 where it falls."""
    try:
        return layer.sign
    except NotImplementedError:
        x = free_map(layer.domain).inv(jnp.full(shape, 0.37))
        return jnp.sign(jax.jvp(layer, (x,), (jnp.ones_like(x),))[1])


def _where(condition: Array, a: Array, b: Array) -> Array:
    """Keeps constants out of JAX, where they would pass for values that a latent can move."""
    return (
        np.where(condition, a, b) if is_constant((condition, a, b)) else jnp.where(condition, a, b)
    )


def _mismatch(layer: Transform, support: Constraint) -> ReparamError:
    remedy = "Use 'unconstrain', which suits any support"
    if supports.is_real(layer.domain):
        remedy = "Put 'unconstrain' before it in a stack"
    return ReparamError(
        f"{layer.label} is defined on {supports.describe(layer.domain)}, which does not suit the "
        f"support {supports.describe(support)}. {remedy}."
    )


def _image_of_end(layer: Transform, end: Array, side: int, sign: Array, shape: Shape) -> Array:
    """Where the lower (0) or upper (1) end of a support goes."""
    edge = (supports.ends(layer.domain) or ())[side]
    limits = supports.ends(layer.codomain) or ()
    limit = _where(sign > 0, limits[side], limits[1 - side])
    if end is edge or supports.equals(end, edge):
        return limit
    if isinstance(layer, Affine) and supports.equals(end, 0):
        return layer.loc
    at_edge = end == edge
    inner = jnp.where(at_edge, free_map(layer.domain).inv(0.0), as_float(end))
    image = jnp.where(at_edge, limit, layer(inner if layer.trusted else inner + jnp.zeros(shape)))
    return np.asarray(image) if layer.trusted and is_constant((end, layer)) else image


def _restrict(layer: Transform, site: Site) -> Transform:
    support, shape = supports.elementwise(site.support), site.shape[site.enumerated :]
    if isinstance(layer, Log) and support is constraints.positive_ordered_vector:
        return Restricted(support, constraints.ordered_vector, layer, 1)
    ends, edges = supports.ends(support), supports.ends(layer.domain)
    if ends is None or edges is None or layer.domain.event_dim:
        raise _mismatch(layer, support)
    for end, edge, beyond in zip(ends, edges, (np.less, np.greater)):
        if not is_traced((end, edge)) and np.any(beyond(np.asarray(end), np.asarray(edge))):
            raise _mismatch(layer, support)
    sign = direction(layer, shape)
    first, second = (_image_of_end(layer, end, side, sign, shape) for side, end in enumerate(ends))
    if is_constant(sign) and np.ndim(sign) == 0:
        low, high = (first, second) if sign > 0 else (second, first)
    else:
        low, high = _where(sign > 0, first, second), _where(sign > 0, second, first)
    low, high = (float(e) if is_constant(e) and np.ndim(e) == 0 else e for e in (low, high))
    return Restricted(support, supports.between(low, high), layer, sign)


def _check_once(original: Transform, bound: Transform, shape: Shape) -> None:
    key = (shape, supports.describe(bound.domain), jnp.result_type(float))
    passed = _PASSED.setdefault(original, set())
    if key not in passed and checks.check_layer(bound, shape):
        passed.add(key)


def _bind_layer(original: Transform, site: Site) -> tuple[Transform, Shape]:
    layer = original.specialize(site)
    shape = site.shape[site.enumerated :]
    if layer.domain.event_dim > len(shape):
        raise ReparamError(
            f"{layer.label} acts on {layer.domain.event_dim}-dimensional arrays, but the value "
            f"has shape {shape}. Use an elementwise transform, or give the site an event shape."
        )
    result = tuple(layer.forward_shape(site.shape))
    if layer.domain.event_dim == 0 and result != site.shape:
        checks.require_square(layer.label, math.prod(site.shape), math.prod(result))
        raise ReparamError(
            f"{layer.label} turns the shape {site.shape} into {result}. Give its parameters the "
            "site's shape."
        )
    suits = layer.takes_site_support or supports.same(site.support, layer.domain)
    return (layer if suits else _restrict(layer, site)), result


def bind(stack: Stack, site: Site, *, check_all: bool = False) -> Stack:
    """`stack` with exact supports at every layer, or a refusal if it does not suit `site`."""
    if site.support.is_discrete:
        raise ReparamError(
            "the distribution is discrete, so it has no density to transform. Leave it as it "
            "is, and enumerate it or use a Gibbs kernel."
        )
    layers = []
    event_dim = site.support.event_dim
    for layer in stack.layers:
        with checks.running(layer.label):
            with jax.ensure_compile_time_eval():
                bound, shape = _bind_layer(layer, site)
            if check_all or not bound.trusted:
                _check_once(layer, bound, site.shape[site.enumerated :])
        site = site._replace(support=bound.codomain, shape=shape, earlier=(*site.earlier, bound))
        layers.append(bound)
    return Stack(layers, event_dim=event_dim, name=stack.name)


def check_transform(
    transform: Any, support: Constraint | None = None, *, shape: Shape | None = None
) -> None:
    """Raise `ReparamError` unless `transform` is a bijection with the right log-determinant.

    Args:
        transform: A name, a transform or a list of them.
        support: Where to test it, at seeded points. By default, on its domain.
        shape: That of the values. By default each axis has 3 elements.

    Raises:
        ReparamError: If a round trip, a support, a dimension or the log-determinant is wrong.

    Example:
        >>> reparam.check_transform(reparam.Bijection(jnp.arcsinh, jnp.sinh))
        >>> reparam.check_transform(reparam.Bijection(jnp.arcsinh, jnp.tanh))
        Traceback (most recent call last):
        reparam.errors.ReparamError: ...
    """
    stack = Stack(transform)
    if any(isinstance(layer, Circular) for layer in stack.layers):
        raise ReparamError(
            "Circular is exact, but no bijection: it has many coordinates for each angle. Check "
            "the other layers by themselves."
        )
    if shape is None:
        size = next((layer.dim for layer in stack.layers if hasattr(layer, "dim")), 3)
        shape = (size,) * max(stack.event_dim, 1)
    bind(stack, Site(support or stack.domain, tuple(shape)), check_all=True)
