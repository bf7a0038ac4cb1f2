"""Choosing a few rows or elements, to bound a cost."""

import numpy as np


def spaced(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, max(min(most, count), 1)).round().astype(int)
