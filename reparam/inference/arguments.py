"""A model's numerical arguments, by name, for ArviZ's `constant_data`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from reparam.model.call import Call, signature_of


def _arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        for key in value:
            yield from _arrays(f"{name}.{key}" if name else str(key), value[key])
    elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        yield from _arrays(name, dict(enumerate(value)))
    elif isinstance(value, list | tuple | int | float) or hasattr(value, "__array__"):
        # A random key, for one, has no NumPy form.
        with suppress(TypeError):
            if (array := np.array(value)).dtype.kind in "biuf":
                yield name, array


def numerical_arguments(call: Call) -> dict[str, np.ndarray]:
    """Copies of them. Those inside a dict, a table or a list are named like `data.age`."""
    names: list[str] = []
    # Some callables have no signature.
    with suppress(TypeError, ValueError):
        parameters = signature_of(call.model).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"argument_{i}" for i in range(len(names), len(call.args))]
    return dict(_arrays("", dict(zip(names, call.args)) | call.kwargs))
