"""NumPyro's own coordinates for structured supports, under the names that people look for."""

from dataclasses import field
from typing import ClassVar

from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.transforms import supports
from reparam.transforms.base import Site, Transform
from reparam.transforms.unconstrain import Unconstrain


class _Structured(Unconstrain):
    """`Unconstrain`, for some kinds of support alone."""

    # The other kinds beside the default, and how to declare one in a model.
    also: ClassVar[tuple[Constraint, ...]] = ()
    declaration: ClassVar[str]

    def specialize(self, site: Site) -> Transform:
        kinds = (type(self)().support, *self.also)
        if not any(supports.same(site.support, kind) for kind in kinds):
            raise ReparamError(
                f"{self.label} does not suit the support {supports.describe(site.support)}: a "
                "change of coordinates cannot add a constraint. Declare it in the model, as with "
                f"{self.declaration}."
            )
        return super().specialize(site)


class StickBreaking(_Structured, tag="StickBreaking"):
    """The logit of each part's share of what the earlier parts of a simplex leave.

    They are shifted so that equal parts are at zero.

    Args:
        support: The set to map from. A site's own takes its place.
        name: That of the new site.

    Raises:
        ReparamError: If it is applied to a site that is no simplex.

    Example:
        >>> print(reparam.StickBreaking().inv(jnp.zeros(3)).round(2))
        [0.25 0.25 0.25 0.25]
    """

    support: Constraint = field(default_factory=lambda: constraints.simplex)
    suffix = "sticks"
    declaration = "Dirichlet"


class Ordered(_Structured, tag="Ordered"):
    """An ordered vector's first element and the log of each gap; if positive, of its logarithm.

    Args:
        support: Ordered vectors, or positive ones. A site's own takes its place.
        name: That of the new site.

    Raises:
        ReparamError: If the site is not declared to be ordered. This transform imposes no order.

    Example:
        >>> print(reparam.Ordered()(jnp.array([5.0, 6.0, 7.0])))
        [5. 0. 0.]
    """

    support: Constraint = field(default_factory=lambda: constraints.ordered_vector)
    suffix = "gaps"
    also = (constraints.positive_ordered_vector,)
    declaration = "ImproperUniform(constraints.ordered_vector, ...) and a factor for the prior"


class SumToZero(_Structured, tag="SumToZero"):
    """A zero-sum array in an orthonormal basis, with one element fewer along each such axis.

    Args:
        support: The set to map from, which says how many axes sum to zero. A site's own takes its
            place.
        name: That of the new site.

    Raises:
        ReparamError: If the site is not declared to sum to zero. This transform imposes no
            constraint.

    Example:
        >>> x = reparam.SumToZero().inv(jnp.array([3.0, 4.0]))
        >>> print(x.shape, f"{abs(x.sum()):.3f} {jnp.linalg.norm(x):.3f}")
        (3,) 0.000 5.000
    """

    support: Constraint = field(default_factory=lambda: constraints.zero_sum(1))
    suffix = "contrasts"
    declaration = "ZeroSumNormal"


class LogCholesky(_Structured, tag="LogCholesky"):
    """A Cholesky factor's entries below the diagonal, by row, and then its diagonal's logarithms.

    The site is a positive definite matrix, or the factor itself.

    Args:
        support: Positive definite matrices, or their factors. A site's own takes its place.
        name: That of the new site.

    Raises:
        ReparamError: If the site is neither of these, as with a correlation matrix.

    Example:
        >>> print(reparam.LogCholesky()(jnp.array([[1.0, 2.0], [2.0, 5.0]])))
        [2. 0. 0.]
    """

    support: Constraint = field(default_factory=lambda: constraints.positive_definite)
    suffix = "log_cholesky"
    also = (constraints.positive_semidefinite, constraints.lower_cholesky)
    declaration = "Wishart, or use 'unconstrain' for a correlation matrix"
