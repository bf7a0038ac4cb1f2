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


_BLOCKS = {
    "scalar": "Elementwise", "learned": "PriorFree", "matrix": "Multivariate", "walk": "Sequential"
}  # fmt: skip


def _from_2(node: Stored) -> Stored:
    """A chart held each site's kind of transport, and they all had one class of parameters."""
    if node.tag != "Tuning":
        return node
    fields = dict(node.fields)
    chart, slots, blocks = fields.pop("chart").fields, [], {}
    for slot in (dict(slot.fields) for slot in chart["slots"]):
        kind, block = slot.pop("kind"), {n: slot.pop(n) for n in ("features", "neighbours")}
        # An angle had the coordinate of an interval.
        slots.append(Stored("Slot", slot | {"circular": False}))
        if kind is not None:
            observations = dict(chart["evidence"][slot["name"]].fields)
            active = observations.pop("active")
            block |= {
                "site": slot["name"],
                "observations": Stored("PseudoObservations", observations),
            }
            block |= {"active": active} if kind in ("scalar", "learned") else {}
            blocks[slot["name"]] = Stored(_BLOCKS[kind], block)
    layout = Stored("Layout", {"slots": tuple(slots), "aliases": chart["aliases"]})
    parts = {"layout": layout, "blocks": blocks, "transform": fields.pop("transform")}
    return Stored(node.tag, fields | {"coordinates": Stored("Coordinates", parts)})


def _from_3(node: Stored) -> Stored:
    weights = {"centered": 0.0} if node.tag == "NonCentered" else {}
    return Stored(node.tag, node.fields | weights)


def _from_4(node: Stored) -> Stored:
    """The layout has the latents' shapes, and no others have to match."""
    dropped = "shapes" if node.tag == "Tuning" else None
    return Stored(node.tag, {name: x for name, x in node.fields.items() if name != dropped})


def _from_5(node: Stored) -> Stored:
    return Stored(
        node.tag, node.fields | ({"centerings": {}} if node.tag == "TuningReport" else {})
    )


_STEPS = {1: _from_1, 2: _from_2, 3: _from_3, 4: _from_4, 5: _from_5}


def migrated(node: Stored, version: int) -> Stored:
    """`node` of format `version`, whose own fields have been migrated, in the current format."""
    for source, step in _STEPS.items():
        node = step(node) if version <= source else node
    return node
