"""Users' own maps over several sites."""

from collections.abc import Callable, Sequence
from typing import Any

from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from reparam.errors import ReparamError
from reparam.pytree import Array, Record, static
from reparam.transforms.base import as_float
from reparam.transforms.bijection import require_parts


class Joint(Record):
    """One map over several sites: `forward(a, b) -> (u, v)`, and `inverse(u, v) -> (a, b)`.

    Args:
        forward: From the sites' values, as whole arrays, to a tuple of the new sites' values.
        inverse: The way back.
        names: Those of the new sites.
        supports: One for each new site; together they must be the image of the sites' supports. By
            default all are real.

    Raises:
        ReparamError: If the names repeat or do not match the supports. At first use, also if the
            two functions do not undo each other.

    Example:
        >>> def model():
        ...     numpyro.sample("a", dist.Normal())
        ...     numpyro.sample("b", dist.Normal())
        >>> rotate = reparam.Joint(
        ...     lambda a, b: (a + b, a - b),
        ...     lambda s, d: ((s + d) / 2, (s - d) / 2),
        ...     names=("s", "d"),
        ... )
        >>> print(f"{reparam.explain(model, {('a', 'b'): rotate}).total:.3f}")  # log 1/2
        -0.693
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
        require_parts("Joint", (forward, inverse), sets)
        self._set(forward=forward, inverse=inverse, names=tuple(names), supports=tuple(sets))

    def to_coordinates(self, *values: Array) -> list[Array]:
        """`forward`, as a list of arrays."""
        return _as_list(self.forward(*values))

    def to_values(self, *coordinates: Array) -> list[Array]:
        """`inverse`, as a list of arrays."""
        return _as_list(self.inverse(*coordinates))


def _as_list(result: Any) -> list[Array]:
    return [as_float(part) for part in (result if isinstance(result, tuple | list) else [result])]
