"""The one exception type, and helpers that word its messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class ReparamError(ValueError):
    """A refusal. The message names the site, what was found, and what to do.

    Args:
        args: The message, as for any `ValueError`.
        tree: The draws of a run that was refused only once it had finished.

    Example:
        >>> try:
        ...     reparam.pushforward(dist.Normal(), "log")
        ... except reparam.ReparamError as error:
        ...     print(isinstance(error, ValueError), error.tree)
        True None
    """

    def __init__(self, *args: object, tree: Any = None) -> None:
        super().__init__(*args)
        self.tree = tree


@contextmanager
def at_site(name: object) -> Iterator[None]:
    """Put the site's name on refusals from layers that know nothing of models."""
    try:
        yield
    except ReparamError as error:
        if str(error).startswith("Site "):
            raise
        raise ReparamError(f"Site {name!r}: {error}") from error.__cause__


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else lists them."""
    names = sorted(known)
    if near := difflib.get_close_matches(name, names, cutoff=0.5):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    shown = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    return f"Choose from: {shown or '(none)'}."


def require_counts(**counts: int) -> None:
    """Refuse any argument that is not a positive whole number."""
    for name, value in counts.items():
        if not hasattr(value, "__index__") or value < 1:
            raise ReparamError(f"{name} is {value!r}. Pass a whole number of at least 1.")
