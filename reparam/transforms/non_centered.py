"""Removing a prior's location and scale."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, static
from reparam.transforms import supports
from reparam.transforms.base import Site, Transform
from reparam.transforms.scalar import finite_exp
from reparam.transforms.wrappers import unwrap


class LocationScale(NamedTuple):
    """A family as `loc + scale * standard`.

    `kind` says how the scale acts: "scalar", "log" (scalar, on log x), "matrix" (a lower
    triangular factor), "walk" (on increments) or "kronecker" (row and column factors).
    """

    kind: str
    loc: Array
    scale: Any
    standard: dist.Distribution


def _normal(*event: int) -> dist.Distribution:
    return dist.Normal(0.0, 1.0, validate_args=False).expand(event).to_event(len(event))


def _shifted(d: Any, *shape_parameters: str) -> LocationScale:
    extra = {name: getattr(d, name) for name in shape_parameters}
    standard = type(d)(loc=0.0, scale=1.0, validate_args=False, **extra)
    return LocationScale("scalar", d.loc, d.scale, standard)


def _scaled(scale: Array, family: type, *parameters: Array) -> LocationScale:
    return LocationScale("scalar", 0.0, scale, family(*parameters, validate_args=False))


def _multivariate(d: Any) -> LocationScale:
    return LocationScale("matrix", d.loc, d.scale_tril, _normal(*d.event_shape))


def _multivariate_t(d: Any) -> LocationScale:
    (size,) = d.event_shape
    standard = dist.MultivariateStudentT(d.df, jnp.zeros(size), jnp.eye(size), validate_args=False)
    return LocationScale("matrix", d.loc, d.scale_tril, standard)


_FAMILIES: dict[type, Callable[[Any], LocationScale]] = {
    **dict.fromkeys((dist.Normal, dist.Cauchy, dist.Laplace, dist.Logistic), _shifted),
    **dict.fromkeys((dist.Gumbel, dist.SoftLaplace, dist.Levy), _shifted),
    dist.StudentT: lambda d: _shifted(d, "df"),
    dist.AsymmetricLaplace: lambda d: _shifted(d, "asymmetry"),
    dist.AsymmetricLaplaceQuantile: lambda d: _shifted(d, "quantile"),
    dist.Uniform: lambda d: LocationScale("scalar", d.low, d.high - d.low, dist.Uniform()),
    dist.HalfNormal: lambda d: _scaled(d.scale, dist.HalfNormal),
    dist.HalfCauchy: lambda d: _scaled(d.scale, dist.HalfCauchy),
    dist.Exponential: lambda d: _scaled(1 / d.rate, dist.Exponential),
    dist.Gamma: lambda d: _scaled(1 / d.rate, dist.Gamma, d.concentration),
    dist.InverseGamma: lambda d: _scaled(d.rate, dist.InverseGamma, d.concentration),
    dist.Weibull: lambda d: _scaled(d.scale, dist.Weibull, 1.0, d.concentration),
    dist.Pareto: lambda d: _scaled(d.scale, dist.Pareto, 1.0, d.alpha),
    dist.LogNormal: lambda d: LocationScale("log", d.loc, d.scale, _normal()),
    dist.MultivariateNormal: _multivariate,
    dist.LowRankMultivariateNormal: _multivariate,
    dist.MultivariateStudentT: _multivariate_t,
    dist.GaussianRandomWalk: lambda d: LocationScale("walk", 0.0, d.scale, _normal(d.num_steps)),
    dist.MatrixNormal: lambda d: LocationScale(
        "kronecker", d.loc, (d.scale_tril_row, d.scale_tril_column), _normal(*d.event_shape)
    ),
}
_EVENT_DIMS = {"scalar": 0, "log": 0, "matrix": 1, "walk": 1, "kronecker": 2}


def location_scale(core: dist.Distribution) -> LocationScale | None:
    """The family's parts. A subclass may have changed the density, so only exact types count."""
    return _FAMILIES[type(core)](core) if type(core) in _FAMILIES else None


def log_det_triangular(factor: Array) -> Array:
    """log|det| of triangular matrices."""
    return jnp.log(jnp.abs(jnp.diagonal(factor, axis1=-2, axis2=-1))).sum(-1)


@partial(jnp.vectorize, signature="(n,n),(n,k)->(n,k)")
def _solve(factor: Array, columns: Array) -> Array:
    return solve_triangular(factor, columns, lower=True)


def solve_lower(factor: Array, vector: Array) -> Array:
    """`factor` inverse times `vector`, broadcasting both over leading axes."""
    return _solve(factor, vector[..., None])[..., 0]


class NonCentered(Transform):
    """y = (x - loc) / scale, with the location and scale of the site's own prior."""

    suffix = "standard"

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        raise ReparamError(
            "NonCentered takes its location and scale from a prior. Use it through "
            "reparam.apply or reparam.pushforward."
        )

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self.forward_and_log_det(y)

    def specialize(self, site: Site) -> Transform:
        if site.distribution is None:
            raise ReparamError(
                "NonCentered needs the prior's location and scale, which earlier layers have "
                "changed. Put it first in the stack."
            )
        core = unwrap(site.distribution).core
        if (parts := location_scale(core)) is None:
            raise ReparamError(
                f"NonCentered needs a location-scale family, but the prior is "
                f"{type(core).__name__}. Use 'unconstrain' or Affine, or let reparam.tune choose."
            )
        kind, loc, scale, standard = parts
        # A coordinate cannot depend on a parent that is summed out, so average over its values.
        own = len(site.shape) - site.enumerated
        pooled_loc = _pool(loc, own)
        if kind == "kronecker":
            pooled = tuple(_pool(factor, own) for factor in scale)
        else:
            pooled = _pool(scale, own + {"matrix": 1, "walk": -1}.get(kind, 0))
        known = None if site.enumerated else standard
        return Standardize(pooled_loc, pooled, core.support, standard.support, known, kind)


def _pool(parameter: Array, ndim: int) -> Array:
    extra = jnp.ndim(parameter) - ndim
    return jnp.mean(parameter, tuple(range(extra))) if extra > 0 else parameter


class Standardize(Transform):
    """`NonCentered` for one prior. `standard` is the law of the result, where that is known."""

    loc: Array
    scale: Any
    source: Constraint
    target: Constraint
    standard: dist.Distribution | None
    kind: str = static()
    suffix = NonCentered.suffix
    label = "NonCentered"
    sign = 1

    @property
    def domain(self) -> Constraint:
        return self.source

    @property
    def codomain(self) -> Constraint:
        return self.target

    def _log_scale(self, value: Array) -> Array:
        batch = value.shape[: value.ndim - _EVENT_DIMS[self.kind]]
        if self.kind == "matrix":
            total = log_det_triangular(self.scale)
        elif self.kind == "kronecker":
            row, column = map(log_det_triangular, self.scale)
            total = value.shape[-1] * row + value.shape[-2] * column
        else:
            total = jnp.log(self.scale) * (value.shape[-1] if self.kind == "walk" else 1)
        return total + jnp.zeros(batch, value.dtype)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        if self.kind == "log":
            y = (jnp.log(x) - self.loc) / self.scale
            return y, -self._log_scale(y) - jnp.log(x)
        if self.kind == "matrix":
            y = solve_lower(self.scale, x - self.loc)
        elif self.kind == "kronecker":
            y = _solve(self.scale[1], _solve(self.scale[0], x - self.loc).mT).mT
        elif self.kind == "walk":
            y = jnp.diff(x, prepend=0.0) / jnp.expand_dims(self.scale, -1)
        else:
            y = (x - self.loc) / self.scale
        return y, -self._log_scale(y)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        if self.kind == "matrix":
            x = self.loc + jnp.einsum("...ij,...j->...i", self.scale, y)
        elif self.kind == "kronecker":
            x = self.loc + self.scale[0] @ y @ self.scale[1].mT
        elif self.kind == "walk":
            x = jnp.cumsum(y, -1) * jnp.expand_dims(self.scale, -1)
        else:
            x = self.loc + self.scale * y
        if self.kind == "log":
            return finite_exp(x), self._log_scale(x) + x
        if self.source is not constraints.real and (ends := supports.ends(self.source)):
            x = supports.keep_inside(x, *ends)
        return x, self._log_scale(x)
