"""NumPyro's transforms, behind our interface."""

from typing import Any

import jax.numpy as jnp
from numpyro.distributions import transforms
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, Shape, static
from reparam.transforms import scalar
from reparam.transforms.base import Transform


class Adapter(Transform):
    """Any NumPyro transform."""

    transform: Any
    # Users' subclasses often leave out `tree_flatten`; those travel as structure instead.
    opaque: Any = static(default=None)
    trusted = False

    @property
    def _inner(self) -> transforms.Transform:
        return self.opaque[0] if self.transform is None else self.transform

    def _run(self, value: Array, *, forward: bool) -> tuple[Array, Array]:
        result = self._inner(value) if forward else self._inner.inv(value)
        x, y = (value, result) if forward else (result, value)
        batch = jnp.shape(x)[: jnp.ndim(x) - self.domain.event_dim]
        log_det = self._inner.log_abs_det_jacobian(x, y) + jnp.zeros(batch, jnp.result_type(x))
        return result, log_det if forward else -log_det

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._run(x, forward=True)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._run(y, forward=False)

    @property
    def domain(self) -> Constraint:
        return self._inner.domain

    @property
    def codomain(self) -> Constraint:
        return self._inner.codomain

    @property
    def label(self) -> str:
        inner = self._inner
        return f"{type(inner.inv).__name__}.inv" if _is_inverse(inner) else type(inner).__name__

    def forward_shape(self, shape: Shape) -> Shape:
        return tuple(self._inner.forward_shape(shape))

    def inverse_shape(self, shape: Shape) -> Shape:
        return tuple(self._inner.inverse_shape(shape))


def _is_inverse(transform: transforms.Transform) -> bool:
    return type(transform) is type(transforms.IdentityTransform().inv)


def adapt(transform: transforms.Transform) -> list[Transform]:
    """The layers of `transform`, as built-ins where we have them, since those are tail-exact."""
    if isinstance(transform, Transform):
        return [transform]
    backwards = _is_inverse(transform)
    inner = transform.inv if backwards else transform
    kind = type(inner)
    if kind is transforms.ComposeTransform:
        parts = [part.inv for part in reversed(inner.parts)] if backwards else inner.parts
        return [layer for part in parts for layer in adapt(part)]
    if kind is transforms.IndependentTransform:
        return adapt(inner.base_transform.inv if backwards else inner.base_transform)
    if kind is transforms.AbsTransform:
        raise ReparamError("AbsTransform is not one-to-one. For a density, use reparam.Abs().")
    if kind is transforms.ExpTransform:
        return [scalar.Log() if backwards else scalar.Exp()]
    if kind is transforms.PowerTransform:
        return [scalar.Power(1 / inner.exponent if backwards else inner.exponent)]
    if kind is transforms.AffineTransform:
        affine = scalar.Affine(inner.loc, inner.scale)
        return [affine.inv if backwards else affine]
    if kind is transforms.SigmoidTransform:
        return [scalar.Logit(0.0, 1.0) if backwards else scalar.Logit(0.0, 1.0).inv]
    if kind is transforms.SoftplusTransform:
        return [scalar.Softplus() if backwards else scalar.Softplus().inv]
    if kind.tree_flatten is transforms.Transform.tree_flatten:
        return [Adapter(None, (transform,))]
    return [Adapter(transform)]
