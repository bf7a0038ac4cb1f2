"""From the objects in older files to those of the current format."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Stored:
    """An object as a file holds it."""

    tag: str
    fields: dict[str, Any]


def _from_1(node: Stored) -> Stored:
    if node.tag != "Evidence":
        return node
    # Its mean was linear in every input, and its factors all added variances.
    straight = np.zeros_like(node.fields["rates"][0])
    powers = -np.ones_like(node.fields["shares"])
    return Stored(node.tag, node.fields | {"bends": straight, "limits": straight, "powers": powers})


_STEPS = {1: _from_1}


def migrated(node: Stored, version: int) -> Stored:
    """`node` of format `version`, whose own fields have been migrated, in the current format."""
    for source, step in _STEPS.items():
        node = step(node) if version <= source else node
    return node
