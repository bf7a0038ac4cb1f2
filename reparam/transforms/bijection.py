"""Users' own maps, given as a pair of functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, Record, Shape, is_constant, is_traced, static
from reparam.transforms import autodiff, supports
from reparam.transforms.base import Site, Transform, as_float
from reparam.transforms.unconstrain import free_map


def _require(owner: str, functions: Sequence[Any], sets: Sequence[Any]) -> None:
    if not all(map(callable, functions)):
        raise ReparamError(f"{owner} takes two functions. Pass the forward map, then its inverse.")
    for item in sets:
        if not isinstance(item, Constraint):
            raise ReparamError(
                f"{owner} was given the support {item!r}. Pass one of "
                "numpyro.distributions.constraints."
            )


class Bijection(Transform):
    """`forward` maps the model's value to the coordinate; autodiff gives the log-determinant.

    With a scalar `domain` the map is elementwise, and costs O(n). With `constraints.real_vector`
    or the like, the functions get one vector at a time. By default the domain is the site's
    support, and the codomain is its image.
    """

    source: Constraint | None
    target: Constraint | None
    forward: Callable = static()
    inverse: Callable = static()
    trusted = False

    def __init__(
        self,
        forward: Callable,
        inverse: Callable,
        *,
        domain: Constraint | None = None,
        codomain: Constraint | None = None,
        name: str | None = None,
    ) -> None:
        _require("Bijection", (forward, inverse), [c for c in (domain, codomain) if c is not None])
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
            shape = site.shape[site.enumerated :]
            images = [self.forward(jnp.broadcast_to(as_float(end), shape)) for end in ends]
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
        x = as_float(x)
        if source.event_dim == 0:
            y, slope = jax.jvp(fn, (x,), (jnp.ones_like(x),))
            return y, jnp.log(jnp.abs(slope))
        # A simplex has fewer dimensions than elements, so differentiate in free coordinates.
        before, after = _chart(source), _chart(target)

        def one(x: Array) -> tuple[Array, Array]:
            y = fn(x)
            (u, into), out_of = before.forward_and_log_det(x), after.forward_and_log_det(y)[1]
            log_det = autodiff.value_and_log_det(lambda u: [after(fn(before.inv(u)))], [u], 0)[1]
            return y, log_det + into.sum() - out_of.sum()

        batched = one
        for _ in range(x.ndim - source.event_dim):
            batched = jax.vmap(batched)
        return batched(x)

    def forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._run(self.forward, x, self.domain, self.codomain)

    def inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._run(self.inverse, y, self.codomain, self.domain)

    @staticmethod
    def _shape(fn: Callable, shape: Shape, event_dim: int) -> Shape:
        cut = len(shape) - event_dim if event_dim else 0
        if event_dim:
            autodiff.require_small(math.prod(shape[cut:]))
        return shape[:cut] + jax.eval_shape(lambda: fn(jnp.zeros(shape[cut:]))).shape

    def forward_shape(self, shape: Shape) -> Shape:
        return self._shape(self.forward, shape, self.domain.event_dim)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._shape(self.inverse, shape, self.codomain.event_dim)


def _compact(end: Array) -> Array:
    """Ends at zero or infinity stay put whatever latents the map closes over."""
    values = np.unique(end)
    return float(values[0]) if values.size == 1 and values[0] in (0, -math.inf, math.inf) else end


def _chart(support: Constraint) -> Transform:
    return free_map(support if supports.ends(support) is None else constraints.real)


class Joint(Record):
    """One map over several sites: `forward(a, b) -> (u, v)`, and `inverse(u, v) -> (a, b)`.

    The new sites are called `names`. They are real, unless `supports` gives one for each.
    """

    supports: tuple[Constraint, ...]
    forward: Callable = static()
    inverse: Callable = static()
    names: tuple[str, ...] = static()

    def __init__(
        self,
        forward: Callable,
        inverse: Callable,
        *,
        names: Sequence[str],
        supports: Sequence[Constraint] | None = None,
    ) -> None:
        if isinstance(names, str) or not names or len(set(names)) < len(names):
            raise ReparamError(f"Joint was given names={names!r}. Pass a tuple of distinct names.")
        sets = (constraints.real,) * len(names) if supports is None else supports
        if not isinstance(sets, Sequence) or len(sets) != len(names):
            raise ReparamError(f"Joint has {len(names)} new sites. Pass one support for each.")
        _require("Joint", (forward, inverse), sets)
        self._set(forward=forward, inverse=inverse, names=tuple(names), supports=tuple(sets))

    def to_coordinates(self, *values: Array) -> list[Array]:
        """`forward`, as a list of arrays."""
        return _as_list(self.forward(*values))

    def to_values(self, *coordinates: Array) -> list[Array]:
        """`inverse`, as a list of arrays."""
        return _as_list(self.inverse(*coordinates))


def _as_list(result: Any) -> list[Array]:
    return [as_float(part) for part in (result if isinstance(result, tuple | list) else [result])]
