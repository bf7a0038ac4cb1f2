"""Frozen dataclasses that are JAX pytrees."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

# Arrays, tracers, NumPy arrays and Python scalars all pass through the same code.
Array = Any
Shape = tuple[int, ...]
TAGGED: dict[str, Any] = {}


def static(**options: Any) -> Any:
    """A field that belongs to the pytree's structure and not to its leaves."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Frozen:
    """Makes each subclass a frozen dataclass that flattens by its fields.

    A class with a `tag` can be saved. Files hold the tag, so it must never change.
    """

    def __init_subclass__(cls, tag: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if tag is not None:
            TAGGED[tag] = cls
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)

    @classmethod
    def field_names(cls, *, static: bool) -> list[str]:
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        return [f.name for f in fields if f.metadata.get("static", False) == static]

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (
            tuple(getattr(self, name) for name in self.field_names(static=False)),
            tuple(getattr(self, name) for name in self.field_names(static=True)),
        )

    @classmethod
    def tree_unflatten(cls, structure: tuple, children: tuple) -> Self:
        names = cls.field_names(static=False) + cls.field_names(static=True)
        return cls.from_fields(**dict(zip(names, (*children, *structure))))

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        """An instance with these fields, whatever the constructor takes."""
        self = object.__new__(cls)
        self._set(**fields)
        return self

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return self.from_fields(**{**vars(self), **changes})

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)


class Record(Frozen):
    """A frozen pytree. Transforms are registered by NumPyro's base class instead."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_node_class(cls)


def is_array(value: Any) -> bool:
    """Whether JAX takes `value` as one array."""
    return isinstance(value, (jax.Array, np.ndarray, np.generic, int, float, complex))


def is_traced(tree: Any) -> bool:
    """Whether any leaf is unknown until run time."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_constant(tree: Any) -> bool:
    """Whether no leaf can depend on a latent, which always arrives as a JAX array."""
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def namespace(*trees: Any) -> Any:
    """NumPy if there is no JAX array among `trees`, so that work on the host compiles nothing."""
    return np if is_constant(trees) else jnp
