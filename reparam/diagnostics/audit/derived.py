"""Auditing a model by itself: does a factor supply the term for each `obs=g(latents)`?"""

import re
from collections.abc import Callable
from functools import partial
from itertools import combinations, product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.ops.provenance import eval_provenance

from reparam.diagnostics.audit.findings import Audit, apply_line, finding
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
from reparam.pytree import Array
from reparam.transforms import supports
from reparam.transforms.unconstrain import free_map

_MEANT_AS_JACOBIAN = re.compile("jac|det|adjust|correct", re.IGNORECASE)
_DATA_FIX = "sample({!r}, reparam.pushforward(law, reparam.Bijection(g_inverse, g)), obs=data)"


class _Need(NamedTuple):
    """A term that a model needs. Where several arrays could be the data, each gives an option."""

    block: Block
    in_data: bool
    options: list[Callable[[Parts], tuple[Array, Array]]]


class _Finder:
    """Decides, for each derived site, what its Jacobian is taken with respect to."""

    def __init__(self, probe: Probe, report: Audit) -> None:
        self.probe, self.report, self.sites = probe, report, probe.target.sites
        self.left = {
            n: set(self.sites[n].inputs) & set(probe.sizes) for n in probe.target.names("observed")
        }
        self.left = {name: inputs for name, inputs in self.left.items() if inputs}
        self.needs: list[_Need] = []
        self.example = jax.eval_shape(probe.layout.split, probe.draw(1)[0])
        outputs = jax.eval_shape(self._outputs, self.example)
        self.sizes = {name: value.size for name, value in outputs[0].items()}

    def _outputs(self, free: Parts) -> tuple[Parts, Parts]:
        """The derived values, a simplex or the like in its free coordinates, and that log-det."""
        trace = self.probe.run(free)[0]
        values, log_dets = {}, {}
        for name in self.probe.target.names("observed"):
            if self.sites[name].inputs:
                support, value = trace[name]["fn"].support, trace[name]["value"]
                plain = support.is_discrete or supports.ends(support) is not None
                values[name], log_dets[name] = (
                    (value, 0.0) if plain else free_map(support).forward_and_log_det(value)
                )
        return values, log_dets

    def _add_latent(self, block: Block) -> None:
        for name in block.outputs:
            del self.left[name]
        log_det = self.probe.log_det(lambda free: self._outputs(free)[0], block)
        if log_det is None:
            self.report.unchecked.append(
                f"{', '.join(block.outputs)} mixes too many elements for a dense Jacobian."
            )
            return

        def term(free: Parts) -> tuple[Array, Array]:
            value, sign = log_det(free)
            before, after = self.probe.run(free)[1], self._outputs(free)[1]
            return value - sum(before[n] for n in block.inputs) - sum(
                jnp.sum(after[n]) for n in block.outputs
            ), sign

        self.needs.append(_Need(block, False, [term]))

    def _match_latents(self, allowed: set[str]) -> None:
        needs = {name: inputs & allowed for name, inputs in self.left.items()}
        for block in diagonal_blocks(needs, self.sizes, self.probe.sizes):
            self._add_latent(block)
        # A vector standardized by scalars is a map of that vector, given the scalars.
        for name in list(self.left):
            alike = [n for n in needs[name] if self.probe.sizes[n] == self.sizes[name] > 1]
            if len(alike) == 1:
                self._add_latent(Block((name,), (alike[0],)))

    def _match_data(self, name: str) -> None:
        """Data enter a trace as constants, so differentiate in those of the right size."""
        closed = jax.make_jaxpr(lambda free: self.probe.run(free)[0][name]["value"])(self.example)

        def given(i: int, data: Array, free: Parts) -> Array:
            constants = [data if j == i else c for j, c in enumerate(closed.consts)]
            return jax.core.eval_jaxpr(closed.jaxpr, constants, *jax.tree.leaves(free))[0]

        def option(i: int) -> Callable[[Parts], tuple[Array, Array]]:
            data = jnp.asarray(closed.consts[i])
            return lambda free: _data_log_det(lambda data: given(i, data, free), data)

        used = [
            i
            for i, constant in enumerate(closed.consts)
            if jnp.issubdtype(constant.dtype, jnp.floating)
            and constant.size == self.sizes[name]
            and "data" in eval_provenance(partial(given, i), data=constant, free=self.example)
        ]
        if used:
            inputs = tuple(sorted(self.left.pop(name)))
            self.needs.append(_Need(Block((name,), inputs), True, [option(i) for i in used]))

    def find(self) -> list[_Need]:
        """The terms. A flat prior marks the latents that a derived prior is meant for."""
        for name in list(self.left):
            if not jnp.issubdtype(self.sites[name].dtype, jnp.floating):
                del self.left[name]
        self._match_latents({name for name in self.probe.sizes if self.sites[name].flat})
        for name in list(self.left):
            self._match_data(name)
        self._match_latents(set(self.probe.sizes))
        for name, inputs in self.left.items():
            many = self.sizes[name] < sum(self.probe.sizes[n] for n in inputs)
            cause = (
                "is many-to-one, so no Jacobian term exists"
                if many
                else "has more elements than they do, and no array of real data"
            )
            self.report.unchecked.append(
                f"{name}, as a function of {', '.join(sorted(inputs))}, {cause}."
            )
        return self.needs


def _data_log_det(fn: Callable[[Array], Array], data: Array) -> tuple[Array, Array]:
    """log|det| and sign of the map of the data: dense if they are few, and else by its diagonal."""
    if data.size <= 256:
        sign, value = jnp.linalg.slogdet(jax.jacfwd(fn)(data).reshape(data.size, data.size))
        return value, sign
    # Random signs single out the diagonal, and give NaN if the map mixes elements.
    signs = jnp.asarray(np.random.default_rng(0).choice([-1.0, 1.0], data.shape), data.dtype)
    plain, signed = (jax.jvp(fn, (data,), (t,))[1].ravel() for t in (jnp.ones_like(data), signs))
    slopes = jnp.where(plain == signed * signs.ravel(), plain, jnp.nan)
    return jnp.log(jnp.abs(slopes)).sum(), jnp.sign(slopes)


def without_reference(probe: Probe) -> Audit:
    """Find each prior on a derived quantity, and each transform of the data by a latent."""
    report, target = Audit(), probe.target
    needs = _Finder(probe, report).find()
    factors = [name for name in target.names("factor") if target.sites[name].parents]

    def measure(free: Parts) -> dict[str, Any]:
        trace = probe.run(free)[0]
        return {
            "factors": {name: site_log_prob(trace[name]).sum() for name in factors},
            "options": [[option(free) for option in need.options] for need in needs],
            "values": {
                name: trace[name]["value"] for need in needs for side in need.block for name in side
            },
        }

    run, base, accounted = probe.compile(measure), probe.draw(1)[0] / 3, set()

    def inputs_of(need: _Need) -> set[str]:
        return {
            n for name in need.block.outputs for n in target.sites[name].inputs if n in probe.sizes
        }

    for names in connected(map(inputs_of, needs)):
        own = {i: need for i, need in enumerate(needs) if inputs_of(need) <= set(names)}
        with np.errstate(all="ignore"):
            accounted |= _judge(report, probe, run(probe.around(base, names)[0]), own, names)
    report.unchecked += [
        f"the factor {name} may hold a density of its own. Pass reference= to check it."
        for name in factors
        if name not in accounted
    ]
    return report


def _usable(report: Audit, probe: Probe, need: _Need, options: list[tuple]) -> list[np.ndarray]:
    """The values that the term could take. None is left if it is constant or does not exist."""
    title = ", ".join(need.block.outputs)
    columns = []
    for values, signs in options:
        finite = np.isfinite(values)
        # Data may be scaled by a latent of either sign. A latent's own map may not fold over.
        if finite.sum() >= 8 and (need.in_data or np.ptp(signs[finite], axis=0).max() < 2):
            columns.append(values)
    if not columns:
        cause = (
            "could not be differentiated in its data"
            if need.in_data
            else "is many-to-one, so no Jacobian term exists"
        )
        report.unchecked.append(
            f"{title}, as a function of {', '.join(need.block.inputs)}, {cause}."
        )
    elif any(
        is_level(c[np.isfinite(c)], probe.tolerance(np.abs(c[np.isfinite(c)]))) for c in columns
    ):
        report.checked.append(f"the Jacobian of {title} is constant, and needs no term.")
        return []
    return columns


def _judge(
    report: Audit, probe: Probe, data: dict[str, Any], needs: dict[int, _Need], names: list[str]
) -> set[str]:
    """Add the verdict on one group of latents, and return the factors that it accounts for."""
    options = {
        i: found
        for i, need in needs.items()
        if (found := _usable(report, probe, need, data["options"][i]))
    }
    if not options:
        return set()
    own = [needs[i] for i in options]
    title = ", ".join(name for need in own for name in need.block.outputs)
    factors = {
        n: f for n, f in data["factors"].items() if probe.target.sites[n].parents & set(names)
    }
    every = [*factors.values(), *(c for columns in options.values() for c in columns)]
    good = np.isfinite(np.array(every)).all(0)
    if good.sum() < 8:
        report.unchecked.append(f"the density is not finite at enough test points of {title}.")
        return set()
    factors = {name: values[good] for name, values in factors.items()}
    choices = [np.array(choice)[:, good] for choice in product(*options.values())]

    def total(subset: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
        terms = np.array([np.zeros(good.sum()), *(factors[name] for name in subset)])
        return terms.sum(0), probe.tolerance(np.abs(terms).sum(0) + np.abs(choices[0]).sum(0))

    def conclude(
        subset: tuple[str, ...], needed: np.ndarray, faults: dict[int, str], remark: str = ""
    ) -> set[str]:
        report.terms[title] = (needed.sum(0), total(subset)[0])
        for j, (block, in_data, _) in enumerate(own):
            sides = ({n: data["values"][n] for n in side} for side in block)
            if j in faults:
                fix = _DATA_FIX.format(block.outputs[0]) if in_data else apply_line(*sides)
                report.findings.append(finding(faults[j], *block, fix, remark))
            else:
                report.checked.append(
                    f"{', '.join(subset)} supplies the Jacobian of {', '.join(block.outputs)}."
                )
        return set(subset)

    sizes = range(len(factors), 0, -1) if len(factors) <= 8 else (len(factors), 2, 1)
    for subset in (subset for size in sizes for subset in combinations(factors, size)):
        supplied, tolerance = total(subset)
        named = [
            (faults, c)
            for c in choices
            if (faults := name_faults(supplied, c, tolerance)) is not None
        ]
        if named and not is_level(supplied, tolerance):
            faults, needed = min(named, key=lambda pair: len(pair[0]))
            return conclude(subset, needed, faults)

    # No factor is the term. Those that are built like it, or named for it, were meant to be.
    values = [
        data["values"][n][good].reshape(good.sum(), -1)
        for need in own
        for side in need.block
        for n in side
    ]
    logs = [np.log(np.abs(x) + 1e-300).sum(1) for x in values]
    basis = np.array([np.ones(good.sum()), *choices[0], *logs]).T

    def is_attempt(name: str) -> bool:
        supplied, tolerance = total((name,))
        residual = supplied - basis @ np.linalg.lstsq(basis, supplied)[0]
        return bool(_MEANT_AS_JACOBIAN.search(name)) or is_level(residual, tolerance)

    attempts = tuple(name for name in factors if is_attempt(name) and not is_level(*total((name,))))
    if attempts:
        remark = f"The factor {', '.join(attempts)} is not that term; part of it may be forgotten."
        return conclude(attempts, choices[0], dict.fromkeys(range(len(own)), "other"), remark)
    others = ", ".join(name for name in factors if not is_level(*total((name,))))
    remark = others and f"If it is folded into {others}, give it a factor of its own."
    return conclude((), choices[0], dict.fromkeys(range(len(own)), "missing"), remark)
