"""Auditing a hand-written model against the natural one."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.ops.provenance import eval_provenance

from reparam.diagnostics.audit.findings import Audit, Finding, apply_line, finding
from reparam.diagnostics.audit.terms import (
    Block,
    Parts,
    Probe,
    connected,
    diagonal_blocks,
    is_level,
    name_faults,
    site_log_prob,
)  # fmt: skip
from reparam.errors import ReparamError, suggest
from reparam.target import Target
from reparam.transforms.unconstrain import free_map


class _Pair:
    """A model and its reference, at the same point."""

    def __init__(self, probe: Probe, reference: Target, to_reference: Callable | None) -> None:
        self.probe, self.reference, self.to_reference = probe, reference, to_reference
        self.names = self.reference.names("latent")

    def traces(self, free: Parts) -> tuple[dict, dict, Parts]:
        trace, log_dets = self.probe.run(free)
        values = {name: trace[name]["value"] for name in self.probe.target.sites}
        values |= self.to_reference(dict(values)) if self.to_reference else {}
        for name in self.reference.names("latent", "discrete"):
            shape = self.reference.sites[name].shape
            if name not in values or jnp.shape(values[name]) != shape:
                raise ReparamError(
                    f"Site {name!r}: the model has no value of shape {shape} for "
                    f"this latent of the reference. Add a deterministic site of that name, or pass "
                    f"to_reference=. {'' if name in values else suggest(name, values)}"
                )
        return (
            trace,
            self.reference.trace(
                {n: values[n] for n in self.reference.names("latent", "discrete")}
            ),
            log_dets,
        )

    def mapped(self, free: Parts) -> Parts:
        """The reference's unconstrained values."""
        other = self.traces(free)[1]
        return {n: free_map(other[n]["fn"].support)(other[n]["value"]) for n in self.names}

    def measure(self, free: Parts, log_dets: dict[Block, Callable]) -> dict[str, Any]:
        own, other, before = self.traces(free)
        after = {
            n: free_map(other[n]["fn"].support).forward_and_log_det(other[n]["value"])[1].sum()
            for n in self.names
        }
        needed, signs = [], []
        for block, log_det in log_dets.items():
            value, sign = log_det(free)
            needed.append(
                value - sum(after[n] for n in block.outputs) - sum(before[n] for n in block.inputs)
            )
            signs.append(sign)
        sides = ((own, self.probe.sizes), (other, self.names))
        return {
            "terms": [
                {n: site_log_prob(s) for n, s in t.items() if s["type"] == "sample"}
                for t, _ in sides
            ],
            "values": [{n: t[n]["value"] for n in names} for t, names in sides],
            "needed": needed,
            "signs": signs,
        }


def _difference(own: Parts, other: Parts, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """The difference of the log densities, and the size of the terms in it.

    A site that both models have is left out, so that a large likelihood cannot drown the term.
    """
    shared = {
        n
        for n in own.keys() & other.keys()
        if own[n].shape == other[n].shape
        and np.allclose(own[n], other[n], 200 * eps, 200 * eps, True)
    }
    count = len(next(iter(own.values())))
    terms = [
        sign * t.reshape(count, -1)
        for sign, side in ((1, own), (-1, other))
        for n, t in side.items()
        if n not in shared
    ]
    joined = np.concatenate([np.zeros((count, 1)), *terms], 1)
    return joined.sum(1), np.abs(joined).sum(1)


def against_reference(probe: Probe, reference: Target, to_reference: Callable | None) -> Audit:
    """The log densities must differ by the log-determinant of the map, and a constant."""
    pair, report = _Pair(probe, reference, to_reference), Audit()
    shapes = jax.eval_shape(probe.layout.split, probe.draw(1)[0])
    needs = {
        n: set(inputs)
        for n, inputs in eval_provenance(lambda **free: pair.mapped(free), **shapes).items()
    }
    sizes = {name: math.prod(reference.sites[name].free_shape) for name in pair.names}
    blocks = diagonal_blocks(needs, sizes, probe.sizes)
    left = [n for n in pair.names if not any(n in b.outputs for b in blocks)]
    left += [n for n in probe.sizes if not any(n in b.inputs for b in blocks)]
    if left:
        message = (
            f"The map to the reference is not one-to-one at {', '.join(left)} (it takes "
            f"{probe.layout.dim} dimensions to {sum(sizes.values())}), so no Jacobian term exists."
        )
        return Audit(
            [
                Finding(
                    "other",
                    tuple(dict.fromkeys(left)),
                    message,
                    "reparam.apply(natural_model, spec)",
                )
            ]
        )
    log_dets = {block: fn for block in blocks if (fn := probe.log_det(pair.mapped, block))}
    measure = probe.compile(lambda free: pair.measure(free, log_dets))

    # Rounding is least where the density is highest.
    pool = probe.draw(32)
    heights = sum(t.reshape(len(pool), -1).sum(1) for t in measure(pool)["terms"][0].values())
    base = pool[np.argmax(np.nan_to_num(heights, nan=-np.inf))]
    for names in connected([*needs.values(), *(set(block.inputs) for block in blocks)]):
        own = [block for block in blocks if block.inputs[0] in names]
        if any(block not in log_dets for block in own):
            report.unchecked.append(
                f"the map from {', '.join(names)} mixes too many elements for a dense Jacobian."
            )
            continue
        points, varied = probe.around(base, names)
        with np.errstate(all="ignore"):
            _judge(
                report, probe, measure(points), varied, {list(log_dets).index(b): b for b in own}
            )
    return report


def _judge(
    report: Audit, probe: Probe, data: dict[str, Any], varied: np.ndarray, blocks: dict[int, Block]
) -> None:
    def fault(kind: str, block: Block, remark: str = "") -> None:
        inputs, outputs = (
            {n: values[n] for n in names} for values, names in zip(data["values"], block[::-1])
        )
        fix = (
            "give both models the same density here"
            if block.outputs == block.inputs
            else apply_line(outputs, inputs)
        )
        report.findings.append(finding(kind, block.outputs, block.inputs, fix, remark))

    supplied, magnitude = _difference(data["terms"][0], data["terms"][1], probe.eps)
    possible = np.isfinite(
        sum(t.reshape(len(varied), -1).sum(1) for t in data["terms"][0].values())
    )
    needed = np.array([data["needed"][i] for i in blocks])
    good = possible & np.isfinite(supplied) & np.isfinite(needed).all(0)
    title = ", ".join(name for block in blocks.values() for name in block.outputs)
    for i, block in blocks.items():
        signs = data["signs"][i][possible]
        if len(signs) and (
            np.ptp(np.nan_to_num(signs), axis=0).max() > 1
            or not np.isfinite(data["needed"][i][possible]).all()
        ):
            return fault(
                "other",
                block,
                "The map is not one-to-one onto the reference's support, so no term exists.",
            )
    if good.sum() < 8:
        return report.unchecked.append(
            f"the density is not finite at enough test points of {title}."
        )
    tolerance = probe.tolerance(magnitude + np.abs(needed).sum(0))[good]
    supplied, needed, varied = supplied[good], needed[:, good], varied[good]
    floor = probe.tolerance(np.abs(needed).sum(0))
    varying = [j for j, row in enumerate(needed) if not is_level(row, floor)]
    if any(is_level(needed[j], tolerance) for j in varying):
        return report.unchecked.append(
            f"rounding in the likelihood hides the term for {title}. Use float64."
        )
    own = list(blocks.values())
    if varying:
        report.terms[title] = (needed.sum(0), supplied)
    faults = name_faults(supplied, needed[varying], tolerance)
    if faults is None:
        error = supplied - needed.sum(0)
        blamed = [
            b
            for b in own
            if any(not is_level(error[varied == n], tolerance[varied == n]) for n in b.inputs)
        ]
        for block in blamed or own:
            fault("other", block, "Part of the term may be forgotten, or the two models differ.")
    elif faults:
        for j, kind in faults.items():
            fault(kind, own[varying[j]])
    else:
        report.checked.append(f"the density of {title} matches the reference.")
    return None
