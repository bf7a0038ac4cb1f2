"""Transforms by name."""

from collections.abc import Callable
from typing import Any

from numpyro.distributions import transforms

from reparam.errors import ReparamError, suggest
from reparam.transforms.adapter import adapt
from reparam.transforms.base import Transform

_FACTORIES: dict[str, Callable[[], Any]] = {}
_BUILT_IN: set[str] = set()


def register(name: str, factory: Callable[[], Any]) -> None:
    """Let a name stand for a transform, in any spec.

    Args:
        name: The name. Registering it again replaces it.
        factory: A function of no arguments, which returns a transform or a list of them.

    Raises:
        ReparamError: If the name is empty or built in, or the factory is no such function.

    Example:
        >>> reparam.register("cube_root", lambda: reparam.Power(1 / 3))
        >>> print(f"{reparam.Stack('cube_root')(8.0):.1f}")
        2.0
    """
    if not isinstance(name, str) or not name:
        raise ReparamError(f"cannot register the name {name!r}. Use a string that is not empty.")
    if name in _BUILT_IN:
        raise ReparamError(f"{name!r} is a built-in transform. Register yours under another name.")
    if not callable(factory) or isinstance(factory, transforms.Transform):
        raise ReparamError(
            f"the factory for {name!r} must be a function of no arguments that returns a "
            "transform. Pass `lambda: transform`."
        )
    _FACTORIES[name] = factory


def register_built_in(**factories: Callable[[], Transform]) -> None:
    """Register names that users cannot replace."""
    _FACTORIES.update(factories)
    _BUILT_IN.update(factories)


def registered() -> tuple[str, ...]:
    """List the names that a spec may use.

    Returns:
        The built-in names and your own, sorted.

    Example:
        >>> "logit" in reparam.registered()
        True
    """
    return tuple(sorted(_FACTORIES))


def resolve(item: Any) -> list[Transform]:
    """The transforms that a name, an instance or a list stands for."""
    if isinstance(item, str):
        if item not in _FACTORIES:
            raise ReparamError(f"no transform is called {item!r}. {suggest(item, _FACTORIES)}")
        return resolve(_FACTORIES[item]())
    if isinstance(item, list | tuple):
        return [layer for part in item for layer in resolve(part)]
    if isinstance(item, transforms.Transform):
        return adapt(item)
    if isinstance(item, type) and issubclass(item, transforms.Transform):
        raise ReparamError(f"{item.__name__} is a class. Pass an instance: {item.__name__}(...).")
    raise ReparamError(
        f"{item!r} is not a transform. Pass a registered name, a transform or a list of them, "
        "or wrap a pair of functions in reparam.Bijection."
    )
