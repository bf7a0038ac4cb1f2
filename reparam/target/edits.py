"""Making JAX see NumPy arrays that were edited in place.

JAX remembers the 32-bit copy of a 64-bit array by the array's identity, for as long as any cached
program holds that copy.
"""

import gc
import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from reparam.errors import ReparamError
from reparam.model.call import Call

# The search for a model's arrays ends after this many objects, and skips these packages' code.
_MOST_OBJECTS = 20_000
_LIBRARIES = {
    "jax", "jaxlib", "matplotlib", "numpy", "numpyro", "pandas", "reparam", "scipy", "xarray",
    *sys.stdlib_module_names,
}  # fmt: skip


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _is_library(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _LIBRARIES


def _references(item: Any, name: str) -> list[tuple[str, Any]]:
    """What code that holds `item` can reach from it, with a name for each."""
    if isinstance(item, FunctionType):
        used = set() if _is_library(item.__globals__.get("__name__")) else _names_in(item.__code__)
        found = [(n, item.__globals__[n]) for n in used if n in item.__globals__]
        for variable, cell in zip(item.__code__.co_freevars, item.__closure__ or ()):
            found += [(variable, content) for content in gc.get_referents(cell)]
        modules = [m for _, m in found if isinstance(m, ModuleType) and not _is_library(m.__name__)]
        found += [(n, vars(module)[n]) for module in modules for n in used if n in vars(module)]
        return [*found, (name, item.__defaults__), (name, item.__kwdefaults__)]
    if isinstance(item, dict | frozendict | MappingProxyType):
        return [(key if isinstance(key, str) else name, value) for key, value in item.items()]
    if isinstance(item, list | tuple):
        return [(name, value) for value in item if not np.isscalar(value)]
    if isinstance(item, partial):
        return [(name, (item.func, item.args, item.keywords))]
    if isinstance(item, MethodType):
        return [(name, (item.__func__, item.__self__))]
    if isinstance(item, type):
        return [(name, vars(cls)) for cls in item.__mro__ if not _is_library(cls.__module__)]
    if isinstance(item, ModuleType):
        return []
    slots = [] if _is_library(type(item).__module__) else gc.get_referents(item)
    return [(name, getattr(item, "__dict__", None)), (name, type(item)), (name, slots)]


def _arrays(call: Call) -> Iterator[tuple[str, np.ndarray]]:
    queue = [("model_args", call.args), ("model_kwargs", call.kwargs), ("model", call.model)]
    seen = set()
    for name, item in queue:
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) is np.ndarray:
            yield name, item
        elif len(seen) < _MOST_OBJECTS:
            queue += _references(item, name)


def _is_stale(array: np.ndarray) -> bool:
    if array.dtype.kind not in "fiu" or jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return False
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        seen = np.asarray(jax.device_put(array))
        return not np.array_equal(seen, array.astype(seen.dtype), equal_nan=True)


def refresh_edited(call: Call) -> None:
    """Drop JAX's cached programs if they hold an old copy of an array that `call` can reach."""
    stale = [(name, array) for name, array in _arrays(call) if _is_stale(array)]
    if stale:
        jax.clear_caches()
        gc.collect()
    for name, array in stale:
        if _is_stale(array):
            raise ReparamError(
                f"the array in {name!r} was edited in place, and a program that you still hold "
                "makes JAX use its old values. Give the model a copy of the array."
            )
