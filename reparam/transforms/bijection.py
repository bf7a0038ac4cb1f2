"""Users' own maps of one site, given as functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, Shape, is_constant, is_traced, static
from reparam.transforms import autodiff, charts, roots, supports
from reparam.transforms.base import Site, Transform, as_float
from reparam.transforms.unconstrain import free_map


def require_parts(owner: str, functions: Sequence[Any], sets: Sequence[Any]) -> None:
    """Refuse what is not a function, or not a constraint."""
    if not all(map(callable, functions)):
        raise ReparamError(f"{owner} takes functions. Pass the forward map, then its inverse.")
    for item in sets:
        if not isinstance(item, Constraint):
            raise ReparamError(
                f"{owner} was given the support {item!r}. Pass one of "
                "numpyro.distributions.constraints."
            )


class Bijection(Transform):
    """Your own map, with its log-determinant from autodiff.

    Args:
        forward: From the model's value to the coordinate, written with `jax.numpy`.
        inverse: The way back. Leave it out of a monotone elementwise map, and it is solved for.
        domain: With a scalar constraint the map is elementwise, and costs O(n). With
            `constraints.real_vector`, `simplex` or the like, the functions get one event at a time.
            By default it is the site's support.
        codomain: The image of `domain`. That of an elementwise map is found if it is left out.
        name: That of the new site.

    Raises:
        ReparamError: If a map of vectors has no inverse. At first use, also if the two functions do
            not undo each other, or the supports are not each other's image.

    Example:
        >>> cube = reparam.Bijection(lambda x: x + x**3)
        >>> print(f"{cube.inv(10.0):.3f} {jnp.exp(cube.forward_and_log_det(2.0)[1]):.1f}")
        2.000 13.0
    """

    source: Constraint | None
    target: Constraint | None
    forward: Callable = static()
    inverse: Callable | None = static()
    trusted = False

    def __init__(
        self,
        forward: Callable,
        inverse: Callable | None = None,
        *,
        domain: Constraint | None = None,
        codomain: Constraint | None = None,
        name: str | None = None,
    ) -> None:
        sets = [c for c in (domain, codomain) if c is not None]
        require_parts("Bijection", (forward, forward if inverse is None else inverse), sets)
        if inverse is None and any(c.event_dim for c in sets):
            raise ReparamError(
                "a Bijection of vectors or matrices cannot be solved for. Pass its inverse too."
            )
        self._set(forward=forward, inverse=inverse, source=domain, target=codomain, name=name)

    @property
    def domain(self) -> Constraint:
        return self._declared(self.source, self.target)

    @property
    def codomain(self) -> Constraint:
        return self._declared(self.target, self.source)

    @staticmethod
    def _declared(own: Constraint | None, other: Constraint | None) -> Constraint:
        if own is not None:
            return own
        return supports.with_event_dim(constraints.real, 0 if other is None else other.event_dim)

    def specialize(self, site: Site) -> Transform:
        event_dim = self.domain.event_dim
        if self.source is None and event_dim and supports.ends(site.support) is None:
            return self.replace(source=supports.elementwise(site.support))
        source = self.source or supports.with_event_dim(site.support, event_dim)
        ends = supports.ends(source)
        if self.source is None and source.event_dim > event_dim:
            raise ReparamError(
                f"an elementwise Bijection does not suit the support {supports.describe(source)}. "
                "Put 'unconstrain' before it, or give it a domain and a codomain."
            )
        if self.target is not None or event_dim or ends is None:
            return self.replace(source=source)
        with jax.ensure_compile_time_eval():
            images = [limit_at(self.forward, end, site.shape[site.enumerated :]) for end in ends]
            if not is_traced(images) and np.isnan(images).any():
                raise ReparamError(
                    f"Bijection's forward map gives NaN at an end of {supports.describe(source)}, "
                    "so its image is unknown. Check that it suits this support, and pass codomain=."
                )
            low, high = jnp.minimum(*images), jnp.maximum(*images)
            if not is_traced((low, high)) and is_constant(ends):
                low, high = (_compact(end) for end in (low, high))
        return self.replace(source=source, target=supports.between(low, high))

    @staticmethod
    def _run(fn: Callable, x: Array, source: Constraint, target: Constraint) -> tuple[Array, Array]:
        if source.event_dim == 0:
            y, slope = jax.jvp(fn, (x,), (jnp.ones_like(x),))
            return y, jnp.log(jnp.abs(slope))

        def one(x: Array) -> tuple[Array, Array]:
            charted = charts.Charted(lambda x: [fn(x)], [x], [source], [target])
            return charted.outputs[0], charted.log_det(0)

        batched = one
        for _ in range(x.ndim - source.event_dim):
            batched = jax.vmap(batched)
        return batched(x)

    def solve(self, y: Array) -> Array:
        """The value at which an elementwise `forward` gives `y`."""
        ends = supports.ends(self.domain) or (-math.inf, math.inf)
        free = free_map(self.domain)
        near = [free.inv(free.sign * side) + jnp.zeros_like(y) for side in (-1.0, 1.0)]
        far = [limit_at(self.forward, end, y.shape) for end in ends]
        rises = jnp.where(jnp.isnan(far[1] - far[0]), 0.0, far[1] - far[0])
        sign = jnp.sign(jnp.where(rises == 0, self.forward(near[1]) - self.forward(near[0]), rises))
        sign = jax.lax.stop_gradient(sign)
        return roots.solve(
            lambda x: sign * self.forward(x), sign * y, free.inv(0.0), ends, hopeful=True
        )

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        y, log_det = self._run(self.forward, as_float(x), self.domain, self.codomain)
        return charts.project(y, self.codomain), log_det

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        if self.inverse is None:
            x = self.solve(as_float(y))
            return x, -self.forward_and_log_det(x)[1]
        x, log_det = self._run(self.inverse, as_float(y), self.codomain, self.domain)
        if self.domain.event_dim == 0 and not supports.is_real(self.domain):
            # Cheaper than `admit`: what rounds onto a bound has no density either.
            low, high = supports.ends(self.domain) or (-math.inf, math.inf)
            return x, log_det + jnp.where((x > low) & (x < high), 0.0, -jnp.inf)
        x, penalty = charts.admit(x, self.domain)
        return x, log_det + penalty

    @staticmethod
    def _shape(fn: Callable, shape: Shape, support: Constraint) -> Shape:
        cut = len(shape) - support.event_dim if support.event_dim else 0
        if support.event_dim:
            autodiff.require_small(charts.dimension([support], [shape[cut:]]))
        return shape[:cut] + jax.eval_shape(lambda: fn(jnp.zeros(shape[cut:]))).shape

    def forward_shape(self, shape: Shape) -> Shape:
        return self._shape(self.forward, shape, self.domain)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._shape(self.inverse or self.forward, shape, self.codomain)


def limit_at(fn: Callable, end: Array, shape: Shape) -> Array:
    """Where an elementwise `fn` takes an end of its domain. `x / (1 + x)` is NaN at infinity."""
    end = jnp.broadcast_to(as_float(end), shape)
    image = fn(end)
    if not is_traced(image) and not np.isnan(image).any():
        return image
    far, farther = (
        jax.lax.stop_gradient(fn(jnp.where(jnp.isinf(end), jnp.sign(end) * size, end)))
        for size in (1e10, 1e12)
    )
    settled = jnp.abs(farther - far) <= 1e-6 * jnp.abs(far)
    limit = jnp.where(settled, farther, jnp.sign(farther - far) * jnp.inf)
    return jnp.where(jnp.isnan(image), limit, image)


def _compact(end: Array) -> Array:
    """Ends at zero or infinity stay put whatever latents the map closes over."""
    values = np.unique(end)
    if values.size > 1:
        return end
    return float(values[0]) if values[0] in (0, -math.inf, math.inf) else jnp.asarray(values[0])
