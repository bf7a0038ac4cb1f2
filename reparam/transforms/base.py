"""The interface that every transform shares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints, transforms
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, Frozen, Shape, is_traced, static


class Site(NamedTuple):
    """What a transform may know about the values that it will be given."""

    support: Constraint
    shape: Shape
    distribution: Distribution | None = None
    # Leading axes of `shape` that list the values of enumerated discrete parents.
    enumerated: int = 0
    # The layers that the values have passed through since `distribution`.
    earlier: tuple[Transform, ...] = ()
    # The values of the model's earlier sites, by name.
    latents: Mapping[str, Array] = frozendict()


class Entry(NamedTuple):
    """One line of a ledger: a layer, its output, and log|det| of its forward Jacobian."""

    layer: str
    value: Array
    log_det: Array


class Transform(Frozen, transforms.Transform, ABC):
    """A bijection from a model's value to the sampler's coordinate.

    `t(x)` maps forward and `t.inv(y)` maps back. Transforms are immutable pytrees and NumPyro
    transforms, and are equal if their parameters are.

    A subclass declares its parameters as dataclass fields and writes the two fused methods. Their
    log-determinants are summed over `domain.event_dim` dimensions and no others.

    Args:
        name: That of the new site. By default it is the site's own, with the class's `suffix`.

    Raises:
        ReparamError: At a subclass's first use, if `check_transform` finds a fault in it.

    Example:
        >>> class Halve(reparam.Transform):
        ...     def forward_and_log_det(self, x):
        ...         return x / 2, jnp.full_like(x, -jnp.log(2))
        ...     def inverse_and_log_det(self, y):
        ...         return 2 * y, jnp.full_like(y, jnp.log(2))
        >>> reparam.check_transform(Halve())
        >>> print(Halve().inv(3.0))
        6.0
    """

    name: str | None = static(default=None, kw_only=True)
    suffix: ClassVar[Any] = "coordinate"
    # Whether `specialize` has already made the site's support the domain.
    takes_site_support: ClassVar[bool] = False

    def eq(self, other: object, static: bool = False) -> Array:
        """NumPyro's hook for `==`: the same class, with the same parameters."""
        if type(other) is not type(self):
            return False
        flattened: list[Any] = [jax.tree.flatten(self), jax.tree.flatten(other)]
        (ours, structure), (theirs, other_structure) = flattened
        return structure == other_structure and all(
            a is b or (not is_traced((a, b)) and np.array_equal(a, b)) for a, b in zip(ours, theirs)
        )

    def __hash__(self) -> int:
        fields = (getattr(self, name) for name in self.field_names(static=True))
        return hash((type(self), *(f for f in fields if isinstance(f, str | int | FunctionType))))

    @abstractmethod
    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        """Map a value to its coordinate.

        Args:
            x: The model's value, with any batch axes in front.

        Returns:
            The coordinate `y`, and `log|det dy/dx|`.
        """

    @abstractmethod
    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        """Map a coordinate back to its value.

        Args:
            y: The coordinate, with any batch axes in front.

        Returns:
            The value `x`, and `log|det dx/dy|`.
        """

    def __call__(self, x: Array) -> Array:
        return self.forward_and_log_det(as_float(x))[0]

    def _inverse(self, y: Array) -> Array:
        return self.inverse_and_log_det(as_float(y))[0]

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        return self.forward_and_log_det(as_float(x))[1]

    @property
    def inv(self) -> Transform:
        """The generative direction, from coordinate to value."""
        return Inverse(self)

    @property
    def label(self) -> str:
        """What tables and messages call this transform."""
        return type(self).__name__

    @property
    def trusted(self) -> bool:
        """Whether the package's tests cover this code, so that it needs no check when applied."""
        return type(self).__module__.startswith("reparam.")

    def __repr__(self) -> str:
        return self.label

    def ledger(self, x: Array) -> list[Entry]:
        """The log-determinant, layer by layer.

        Args:
            x: The model's value.

        Returns:
            For each layer, its name as `layer`, its output as `value`, and its `log_det`. Those
            add.
        """
        return [Entry(self.label, *self.forward_and_log_det(as_float(x)))]

    def specialize(self, site: Site) -> Transform:
        """This transform, with whatever it takes from the site filled in."""
        return self

    def between_free(self, support: Constraint) -> list[Transform] | None:
        """The same map between the unconstrained coordinates of `support` and of its image.

        Densities take this path where there is one, since it neither overflows nor rounds onto
        a bound.
        """
        return None


class VectorTransform(Transform):
    """A transform of real vectors, along the last axis."""

    suffix = "flow"
    domain = constraints.real_vector
    codomain = constraints.real_vector


class Template(Transform):
    """A transform that has no formula until `specialize` has seen a site."""

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        raise ReparamError(
            f"{self.label} takes its parameters from a site. Use it through reparam.apply or "
            "reparam.pushforward."
        )

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self.forward_and_log_det(y)


class Bound(Transform):
    """What `specialize` makes for one site: a map between two given sets."""

    source: Constraint
    target: Constraint
    takes_site_support = True

    @property
    def domain(self) -> Constraint:
        return self.source

    @property
    def codomain(self) -> Constraint:
        return self.target


class Inverse(Transform, tag="Inverse"):
    """A transform run backwards."""

    transform: Transform
    suffix = "inverse"

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self.transform.inverse_and_log_det(x)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self.transform.forward_and_log_det(y)

    @property
    def inv(self) -> Transform:
        return self.transform

    @property
    def domain(self) -> Constraint:
        return self.transform.codomain

    @property
    def codomain(self) -> Constraint:
        return self.transform.domain

    @property
    def sign(self) -> Array:
        return self.transform.sign

    @property
    def label(self) -> str:
        return f"{self.transform.label}.inv"

    @property
    def trusted(self) -> bool:
        return self.transform.trusted

    def forward_shape(self, shape: Shape) -> Shape:
        return self.transform.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.transform.forward_shape(shape)


def as_float(x: Array) -> Array:
    """`x` as a floating-point array, keeping the precision that it has."""
    return jnp.asarray(x, jnp.result_type(jnp.asarray(x), float))


def sum_last(x: Array, count: int) -> Array:
    """`x` summed over its last `count` axes."""
    return jnp.sum(x, axis=tuple(range(-count, 0))) if count > 0 else x
