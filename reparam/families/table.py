"""The table of families. A subclass may have changed the density, so only exact types count."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import transforms

from reparam.errors import ReparamError
from reparam.families import formulas, moments, tails
from reparam.families.formulas import FreeFormulas, LogProb, Sampler, log_gamma, logit_beta
from reparam.families.moments import rough
from reparam.families.scales import Diagonal, Increments, Kronecker, LocationScale, Triangular
from reparam.families.tails import Tails
from reparam.pytree import Array
from reparam.transforms import supports
from reparam.transforms.wrappers import unwrap

Parts = Callable[[Any], LocationScale | None]


class Family(NamedTuple):
    """One row. Each function takes a distribution of the family."""

    # The value's exact location and scale.
    exact: Parts | None = None
    # Those of the unconstrained coordinate, where they are not the same.
    free: Parts | None = None
    # That coordinate's density and sampler, exact in the tails.
    formulas: FreeFormulas | None = None
    # Whether that coordinate's elements are independent normals.
    gaussian: bool = False
    # Whether single points have mass.
    atoms: bool = False
    # The mass on each side of a point, exact in both tails.
    tails: Tails | None = None
    # For a simplex: its additive log-ratios' density from the logs of the parts, and those logs.
    log_parts: FreeFormulas | None = None


def _normal(*event: int) -> dist.Distribution:
    return dist.Normal(0.0, 1.0, validate_args=False).expand(event).to_event(len(event))


def _shifted(*shape_parameters: str) -> Parts:
    def parts(d: Any) -> LocationScale:
        extra = {name: getattr(d, name) for name in shape_parameters}
        standard = type(d)(loc=0.0, scale=1.0, validate_args=False, **extra)
        return LocationScale(d.loc, Diagonal(d.scale), standard)

    return parts


def _scaled(d: Any, scale: Array, *parameters: Array) -> LocationScale:
    return LocationScale(0.0, Diagonal(scale), type(d)(*parameters, validate_args=False))


def _multivariate(d: Any) -> LocationScale:
    return LocationScale(d.loc, Triangular(d.scale_tril), _normal(*d.event_shape))


def _multivariate_t(d: Any) -> LocationScale:
    (size,) = d.event_shape
    standard = dist.MultivariateStudentT(d.df, jnp.zeros(size), jnp.eye(size), validate_args=False)
    return LocationScale(d.loc, Triangular(d.scale_tril), standard)


def _transformed(d: Any) -> LocationScale | None:
    """A location-scale family under affine maps, and perhaps then the site's own constraint."""
    base, layers = free_location_scale(d.base_dist), list(d.transforms)
    if layers and type(layers[-1]) in (transforms.ExpTransform, transforms.SigmoidTransform):
        layers.pop()
    affine = all(type(layer) is transforms.AffineTransform for layer in layers)
    real = supports.is_real(d.base_dist.support)
    if not (affine and real and base and isinstance(base.scale, Diagonal)):
        return None
    loc, scale = base.loc, base.scale.factor
    for layer in layers:
        loc, scale = layer(loc), layer.scale * scale
    return rough(loc, jnp.abs(scale))


_GAMMA = Family(
    free=lambda d: moments.gamma(d.concentration, d.rate),
    formulas=log_gamma(lambda d: (-jnp.log(d.rate), 1.0, d.concentration)),
    tails=tails.GAMMA,
)
_BETA = Family(
    free=moments.beta,
    formulas=logit_beta(lambda d: (0.0, 1.0, d.concentration1, d.concentration0)),
    tails=tails.BETA,
)
_WITH_ATOMS = (
    dist.Delta,
    dist.Unit,
    dist.HurdleProbs,
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
    dist.discrete.ZeroInflatedProbs,
)
_FAMILIES: dict[type, Family] = {
    # On the real line.
    dist.Normal: Family(_shifted(), gaussian=True),
    dist.Cauchy: Family(_shifted(), tails=tails.CAUCHY),
    dist.Gumbel: Family(_shifted(), tails=tails.GUMBEL),
    dist.Laplace: Family(_shifted(), tails=tails.LAPLACE),
    dist.Logistic: Family(_shifted(), tails=tails.LOGISTIC),
    dist.SoftLaplace: Family(_shifted()),
    dist.StudentT: Family(_shifted("df"), tails=tails.STUDENT),
    dist.AsymmetricLaplace: Family(_shifted("asymmetry")),
    dist.AsymmetricLaplaceQuantile: Family(_shifted("quantile")),
    # On a half-line.
    dist.Chi2: _GAMMA,
    dist.Gamma: _GAMMA._replace(exact=lambda d: _scaled(d, 1 / d.rate, d.concentration)),
    dist.Exponential: Family(
        lambda d: _scaled(d, 1 / d.rate),
        lambda d: moments.gamma(1.0, d.rate),
        log_gamma(lambda d: (-jnp.log(d.rate), 1.0, 1.0)),
        tails=tails.EXPONENTIAL,
    ),
    dist.InverseGamma: Family(
        lambda d: _scaled(d, d.rate, d.concentration),
        lambda d: moments.gamma(d.concentration, d.rate, -1),
        log_gamma(lambda d: (jnp.log(d.rate), -1.0, d.concentration)),
        tails=tails.INVERSE_GAMMA,
    ),
    dist.Weibull: Family(
        lambda d: _scaled(d, d.scale, 1.0, d.concentration),
        lambda d: rough(jnp.log(d.scale), 1 / d.concentration),
        log_gamma(lambda d: (jnp.log(d.scale), d.concentration, 1.0)),
        tails=tails.WEIBULL,
    ),
    dist.HalfNormal: Family(
        lambda d: _scaled(d, d.scale),
        lambda d: rough(jnp.log(d.scale), 1.0),
        log_gamma(lambda d: (jnp.log(d.scale) + math.log(2) / 2, 2.0, 0.5)),
        tails=tails.HALF_NORMAL,
    ),
    dist.HalfCauchy: Family(
        lambda d: _scaled(d, d.scale),
        lambda d: rough(jnp.log(d.scale), 1.0),
        logit_beta(lambda d: (jnp.log(d.scale), 2.0, 0.5, 0.5)),
        tails=tails.HALF_CAUCHY,
    ),
    dist.LogNormal: Family(
        lambda d: LocationScale(d.loc, Diagonal(d.scale), _normal(), log=True),
        formulas=formulas.normal(lambda d: (d.loc, 1 / d.scale)),
        gaussian=True,
    ),
    dist.Levy: Family(_shifted(), formulas=log_gamma(lambda d: (jnp.log(d.scale / 2), -1.0, 0.5))),
    dist.Pareto: Family(
        lambda d: _scaled(d, d.scale, 1.0, d.alpha),
        formulas=logit_beta(lambda d: (jnp.log(d.scale), 1.0, 1.0, d.alpha)),
        tails=tails.PARETO,
    ),
    dist.Dagum: Family(
        formulas=logit_beta(lambda d: (jnp.log(d.scale), d.sharpness, d.concentration, 1.0))
    ),
    dist.Gompertz: Family(formulas=formulas.GOMPERTZ),
    # On an interval.
    dist.Beta: _BETA,
    dist.BetaProportion: _BETA,
    dist.Uniform: Family(
        lambda d: LocationScale(d.low, Diagonal(d.high - d.low), dist.Uniform()),
        formulas=logit_beta(lambda d: (0.0, 1.0, 1.0, 1.0)),
        tails=tails.UNIFORM,
    ),
    dist.Kumaraswamy: Family(formulas=formulas.KUMARASWAMY),
    dist.LogUniform: Family(formulas=formulas.LOG_UNIFORM),
    dist.RelaxedBernoulliLogits: Family(formulas=formulas.RELAXED_BERNOULLI),
    # Made from other families.
    dist.LeftTruncatedDistribution: Family(
        free=lambda d: moments.one_sided(d.base_dist.loc - d.low, d)
    ),
    dist.RightTruncatedDistribution: Family(
        free=lambda d: moments.one_sided(d.high - d.base_dist.loc, d)
    ),
    dist.TwoSidedTruncatedDistribution: Family(free=moments.two_sided),
    dist.TransformedDistribution: Family(free=_transformed),
    **dict.fromkeys(_WITH_ATOMS, Family(atoms=True)),
    # Vectors and matrices.
    dist.Dirichlet: Family(
        free=moments.dirichlet, formulas=formulas.DIRICHLET, log_parts=formulas.DIRICHLET_PARTS
    ),
    dist.MultivariateNormal: Family(_multivariate),
    dist.LowRankMultivariateNormal: Family(_multivariate),
    dist.MultivariateStudentT: Family(_multivariate_t),
    dist.GaussianRandomWalk: Family(
        lambda d: LocationScale(0.0, Increments(d.scale), _normal(d.num_steps))
    ),
    dist.CAR: Family(free=moments.conditional_autoregression),
    dist.MatrixNormal: Family(
        lambda d: LocationScale(
            d.loc, Kronecker(d.scale_tril_row, d.scale_tril_column), _normal(*d.event_shape)
        ),
        moments.matrix_normal,
    ),
    # Its unconstrained coordinates are an orthonormal basis of the plane.
    dist.ZeroSumNormal: Family(
        free=lambda d: LocationScale(0.0, Diagonal(d.scale), _normal()), gaussian=True
    ),
}


def family_of(kind: type) -> Family:
    """The row for a class of distributions, which is empty if nothing is known."""
    return _FAMILIES.get(kind, Family())


def has_atoms(core: dist.Distribution) -> bool:
    """Whether single points have mass, which a subclass does not change."""
    return any(family_of(kind).atoms for kind in type(core).__mro__)


def location_scale(core: dist.Distribution) -> LocationScale | None:
    """The exact location and scale of the value, if the family has them."""
    parts = family_of(type(core)).exact
    return parts(core) if parts else None


def free_location_scale(fn: dist.Distribution) -> LocationScale | None:
    """The location and scale of a prior's unconstrained coordinate, exactly or roughly."""
    core = unwrap(fn).core
    if free := family_of(type(core)).free:
        return free(core)
    parts = location_scale(core)
    if parts is None or parts.standard is None or not supports.is_real(parts.standard.support):
        return None
    return parts._replace(log=False)


def register_density(family: type, log_prob: LogProb, sample: Sampler | None = None) -> None:
    """Give a family a density in its unconstrained coordinate `u`, exact in the tails.

    Args:
        family: A subclass of NumPyro's `Distribution`.
        log_prob: `log_prob(distribution, u)` is the log density of `u`, Jacobian included.
        sample: `sample(distribution, key, shape)` draws `u`. `shape` has the sample and batch axes.

    Raises:
        ReparamError: If `family` is no such class.

    Example:
        >>> class LogLogistic(dist.Distribution):
        ...     support = constraints.positive
        ...     def log_prob(self, x):
        ...         return -2 * jnp.log1p(x)
        >>> reparam.register_density(LogLogistic, lambda d, u: dist.Logistic().log_prob(u))
        >>> print(reparam.pushforward(LogLogistic(), "log").log_prob(200.0))
        -200.0
    """
    if not (isinstance(family, type) and issubclass(family, dist.Distribution)):
        raise ReparamError(f"cannot register a density for {family!r}. Pass a Distribution class.")
    _FAMILIES[family] = family_of(family)._replace(formulas=FreeFormulas(log_prob, sample))
