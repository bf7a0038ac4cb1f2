"""A spec for `apply` that prints as the code that made it."""

import math
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpy as np

from reparam.families import OffsetMultiplier, Shrinkage
from reparam.transforms import Bijection, Joint, Linear

Key = str | tuple[str, ...]
_USED = (Bijection, Joint, Linear, OffsetMultiplier, Shrinkage)
_NAMES = {"jnp": jnp, "reparam": SimpleNamespace(**{cls.__name__: cls for cls in _USED})}


def rounded(x: Any, error: Any) -> np.ndarray:
    """`x` with no more digits than it takes to stay within `error` of it."""
    x, error = np.broadcast_arrays(np.asarray(x, float), np.maximum(error, 1e-300))
    places = (-math.floor(math.log10(2 * e)) for e in error.ravel())
    return np.reshape([round(a, n) + 0.0 for a, n in zip(x.ravel().tolist(), places)], x.shape)


def literal(x: Any, *, array: bool = False) -> str:
    """One number if all of `x` are equal, and otherwise a list, or an `array` for arithmetic."""
    x = np.asarray(x, float)
    if not np.ptp(x):
        return repr(x.item(0))
    return f"jnp.array({x.tolist()})" if array else str(x.tolist())


class Spec(dict):
    """A dict for `reparam.apply`. Its text can be pasted where `reparam` and `jnp` are imported.

    Each transform is made by running its text, so the two cannot differ. That text is built from
    numbers and quoted names alone.
    """

    def __init__(self, layers: dict[Key, list[str]]) -> None:
        code = {key: f"[{', '.join(own)}]" if own[1:] else own[0] for key, own in layers.items()}
        super().__init__({key: eval(text, dict(_NAMES)) for key, text in code.items()})
        self._code = {id(self[key]): (self[key], text) for key, text in code.items()}

    def __repr__(self) -> str:
        lines = [
            f"    {key!r}: {self._code.get(id(item), (item, repr(item)))[1]},\n"
            for key, item in self.items()
        ]
        return "{\n" + "".join(lines) + "}" if lines else "{}"
