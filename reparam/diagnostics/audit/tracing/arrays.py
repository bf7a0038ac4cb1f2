"""The arrays that a model can see, and the same model with others in their place.

NumPy computes `W @ y` before JAX can watch. To follow `y` through it, the model is given a traced
`y`, whether it takes it as an argument, a global or a variable of an enclosing function.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from reparam.model.call import Call, signature_of
from reparam.pytree import Array, is_traced

_LIBRARIES = {"jax", "numpy", "numpyro", "scipy", "reparam", *sys.stdlib_module_names}
_LONGEST_CONTAINER = 100


def is_library(module: str | None) -> bool:
    """Whether code in the module of this name is not the user's own."""
    return (module or "").partition(".")[0] in _LIBRARIES


def is_numeric(value: Any) -> bool:
    """Whether `value` is an array of real numbers, integers or flags."""
    is_array = isinstance(value, jax.Array) or type(value) is np.ndarray
    return is_array and isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf"


def _is_users_object(value: Any) -> bool:
    is_instance = hasattr(value, "__dict__") and not isinstance(value, type)
    return is_instance and not is_library(type(value).__module__)


def global_names(code: CodeType) -> Iterator[str]:
    """The names that a function, or any defined inside it, may look up as globals."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)


class _NumPy:
    """NumPy, except that a call on traced values goes to the function of that name in JAX."""

    def __init__(self, own: Any = np, twin: Any = jnp) -> None:
        self.__pair = own, twin

    def __getattr__(self, name: str) -> Any:
        own, twin = getattr(self.__pair[0], name), getattr(self.__pair[1], name, None)
        return _NumPy(own, twin) if twin is not None and not isinstance(own, type | float) else own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__pair[is_traced((args, kwargs))](*args, **kwargs)


class _Copier:
    """Copies the user's functions and containers, and passes each array through `swap`."""

    def __init__(self, swap: Callable[[str, Array], Array]) -> None:
        self.swap = swap
        self.copies: dict[int, Any] = {}

    def __call__(self, name: str, value: Any) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        if is_numeric(value):
            return self.swap(name, value)
        if value is np:
            return _NumPy()
        if isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__")):
            return self._function(value)
        if type(value) is partial:
            args, kwargs = self.arguments(value.func, value.args, value.keywords)
            return partial(self(name, value.func), *args, **kwargs)
        if isinstance(value, MethodType) and not is_library(value.__module__):
            return MethodType(self(name, value.__func__), self("self", value.__self__))
        self.copies[id(value)] = value
        if type(value) in (dict, frozendict, list) or isinstance(value, tuple):
            self.copies[id(value)] = self._container(name, value)
        elif isinstance(value, ModuleType) and not is_library(value.__name__):
            self.copies[id(value)] = self._module(name, value)
        elif isinstance(value, Messenger | SimpleNamespace) or _is_users_object(value):
            own = {key: self(f"{name}.{key}", x) for key, x in vars(value).items() if key[0] != "_"}
            if any(x is not vars(value)[key] for key, x in own.items()):
                self.copies[id(value)] = copy.copy(value)
                vars(self.copies[id(value)]).update(own)
        return self.copies[id(value)]

    def _module(self, name: str, module: ModuleType) -> ModuleType:
        """A module of data. Its functions are left as they are."""
        arrays = {k: self(f"{name}.{k}", x) for k, x in vars(module).items() if is_numeric(x)}
        new = ModuleType(module.__name__)
        vars(new).update(vars(module) | arrays)
        return new if arrays else module

    def _container(self, name: str, value: Any) -> Any:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        if len(value) > _LONGEST_CONTAINER:
            return value
        own = {key: self(f"{name}[{key!r}]", x) for key, x in items}
        if all(x is value[key] for key, x in own.items()):
            return value
        make = getattr(value, "_make", type(value))
        return make(own if isinstance(value, Mapping) else own.values())

    def arguments(self, fn: Callable, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        names: list[str] = []
        # Many built-in functions have no signature.
        with suppress(ValueError, TypeError):
            parameters = signature_of(getattr(fn, "fn", None) or fn).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"args[{i}]" for i in range(len(names), len(args))]
        return tuple(map(self, names, args)), {key: self(key, x) for key, x in kwargs.items()}

    def _function(self, fn: FunctionType) -> FunctionType:
        code, space = fn.__code__, dict(fn.__globals__)
        cells = tuple(CellType() for _ in code.co_freevars)
        new = self.copies[id(fn)] = FunctionType(code, space, fn.__name__, None, cells)
        vars(new).update(vars(fn))
        for name, cell, old in zip(code.co_freevars, cells, fn.__closure__ or ()):
            if old != CellType():
                cell.cell_contents = self(name, old.cell_contents)
        for name in dict.fromkeys(global_names(code)):
            if name in space:
                space[name] = self(name, space[name])
        defaults = fn.__defaults__ or ()
        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        new.__defaults__ = tuple(map(self, names, defaults))
        new.__kwdefaults__ = {key: self(key, x) for key, x in (fn.__kwdefaults__ or {}).items()}
        return new


def swap_arrays(call: Call, swap: Callable[[str, Array], Array]) -> Call:
    """A copy of `call` that sees `swap(name, array)` for each array. The user's are untouched."""
    copier = _Copier(swap)
    arguments = copier.arguments(call.model, call.args, call.kwargs)
    return Call(copier("model", call.model), *arguments)


def named_arrays(call: Call) -> list[tuple[str, Array]]:
    """Each array under each of its names, the arguments first."""
    found = []

    def note(name: str, array: Array) -> Array:
        found.append((name, array))
        return array

    swap_arrays(call, note)
    return found
