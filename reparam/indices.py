"""Choosing and naming the elements of arrays."""

import math

import numpy as np


def spaced(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, max(min(most, count), 1)).round().astype(int)


def element_name(name: str, shape: tuple[int, ...], flat_index: int) -> str:
    """A label for one element of a site, such as "theta[2]"."""
    return f"{name}{list(map(int, np.unravel_index(flat_index, shape)))}" if shape else name


def element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """The label of each element."""
    return [element_name(name, shape, i) for i in range(math.prod(shape))]
