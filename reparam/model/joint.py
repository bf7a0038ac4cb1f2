"""Rewriting several sites with one map.

If the new sites' values are supplied, they are looked up at the first member and mapped back.
If not, each member is drawn from its prior, in its place. Either way the new sites are emitted
at the last member, when every prior is known.
"""

import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reparam.densities.law import site_of
from reparam.densities.mass_checks import MappedPriors
from reparam.errors import ReparamError
from reparam.families.parameters import log_validity
from reparam.model.conflicts import require_no_family
from reparam.model.internals import (
    Message,
    OuterHandlers,
    SuppliedValue,
    make_deterministic,
    sample_message,
)
from reparam.model.jacobian import Weights, with_jacobian
from reparam.model.sites import CombinedSite, NewSite, RoundTrips, send_enumerated_prior
from reparam.pytree import Array, Shape, is_traced
from reparam.transforms import charts, checks, supports
from reparam.transforms.base import as_float
from reparam.transforms.joint import Joint
from reparam.transforms.round_trips import Pair

# For each map, the count of separate axes on every set of shapes that passed the checks.
_AXES: weakref.WeakKeyDictionary[Joint, dict] = weakref.WeakKeyDictionary()
# And the new sites' shapes in the last run, by the name and shape of the first member.
_SHAPES: weakref.WeakKeyDictionary[Joint, dict] = weakref.WeakKeyDictionary()


class _Member(NamedTuple):
    site: Message
    final: Message
    value: Array
    weights: Weights
    enumerated: int
    subsampled: bool
    # 0, or -inf where the value is outside its support.
    penalty: Array


class JointRun:
    """One `Joint` during one run of a model."""

    def __init__(self, sites: tuple[str, ...], joint: Joint, *, keep: bool, strict: bool) -> None:
        self.sites, self.joint, self.keep, self.strict = sites, joint, keep, strict
        self.members: dict[str, _Member] = {}
        self.started = self.left_alone = self.moving = False
        self.supplied: SuppliedValue | None = None
        self.coordinates: list[Array] | None = None
        self.values: dict[str, Array] = {}
        self.pins: dict[str, Array] = {}
        self.first: tuple[str, Shape] = ("", ())
        self.shapes: list[Shape] = []
        # None where the supports move with the values.
        self.mapped: MappedPriors | None = None

    @property
    def unfinished(self) -> bool:
        """Whether some members have been rewritten and others not yet met."""
        return 0 < len(self.members) < len(self.sites)

    def visit(self, outside: OuterHandlers, msg: Message) -> None:
        """Handle one member's message."""
        if not self.started:
            self._start(outside, msg)
        if self.left_alone:
            return
        name = msg["name"]
        if msg["value"] is not None or isinstance(msg["fn"], NewSite):
            raise ReparamError(
                f"{name!r} is observed, pinned or already transformed inside the model, and the "
                "Joint has begun without it. Leave it out of the Joint."
            )
        rest, site, final = outside.settle(msg)
        enumerated = outside.enumerated_axes(site["fn"])
        site["fn"], described = site_of(site["fn"])
        if described.support.is_discrete:
            raise ReparamError(f"{name!r} is discrete. Leave it out of the Joint.")
        value = self.values[name] if self.values else as_float(rest.draw(site))
        shape = site["fn"].shape(site["kwargs"]["sample_shape"])
        if not enumerated and value.shape != shape:
            raise ReparamError(
                f"the Joint's inverse gives {name!r} the shape {value.shape}, and the site has "
                f"{shape}. Return one array for each site, in its shape."
            )
        self.moving |= not supports.is_fixed(described.support)
        if self.strict and not is_traced((value, described.support)):
            checks.require_inside("the inverse of the Joint", [value], [described.support])
        penalty = 0.0
        if self.values:
            value, penalty = charts.admit(value, described.support)
        weights = Weights.of(outside, final, self.supplied)
        self.members[name] = _Member(
            site, final, value, weights, enumerated, OuterHandlers.of().subsamples(), penalty
        )
        if len(self.members) == len(self.sites):
            self._finish(rest)
        make_deterministic(msg, self.pins.get(name, value))

    def _start(self, outside: OuterHandlers, msg: Message) -> None:
        self.started = True
        if msg["value"] is not None:
            self.left_alone = True
            return
        shape = msg["fn"].shape()[outside.enumerated_axes(msg["fn"]) :]
        pins = {name: outside.supplied({**msg, "name": name}) for name in self.sites}
        values_supplied = []
        self.first = (msg["name"], shape)
        guesses = [(1,) * (s.event_dim - len(shape)) + shape for s in self.joint.supports]
        shapes = _SHAPES.setdefault(self.joint, {}).get(self.first, guesses)
        for name, support, own in zip(self.joint.names, self.joint.supports, shapes):
            stand_in = CombinedSite(support, own)
            probe = sample_message(name, stand_in)
            start = outside.start_value(probe)
            values_supplied.append(
                outside.supplied(probe) or (start is not None and SuppliedValue(start, True))
            )
        given = [supplied for supplied in values_supplied if supplied]
        complete = len(given) == len(values_supplied)
        if pinned := [pin for pin in pins.values() if pin is not None]:
            self.left_alone = not (complete and all(s.substituted for s in pinned + given))
            self.pins = {name: pin.value for name, pin in pins.items() if pin is not None}
        if self.left_alone or not given:
            return
        if not complete:
            raise ReparamError(
                f"only some of the new sites {self.joint.names} have a value. Give values for "
                "all of them, or use the original names."
            )
        self.supplied, self.coordinates = given[0], [as_float(supplied.value) for supplied in given]
        with checks.running("the Joint's inverse"):
            values = self.joint.to_values(*self.coordinates)
        _require_count("inverse", values, self.sites)
        self.values = dict(zip(self.sites, values))

    def _separate_axes(self, pair: Pair, shapes: list[Shape]) -> int:
        """Check the map on these shapes, once, and count the axes that it keeps separate."""
        described = self.moving or str(list(map(supports.describe, pair.sources)))
        key = (str((shapes, self.shapes)), described, jnp.result_type(float))
        known = _AXES.setdefault(self.joint, {})
        if key not in known:
            with checks.running(pair.label):
                axes = checks.check_joint(pair, shapes, self.shapes, moving=self.moving)
            if axes is None:
                return 0
            known[key] = axes
        return known[key]

    def _finish(self, outside: OuterHandlers) -> None:
        joint, members = self.joint, [self.members[name] for name in self.sites]
        values, priors = [m.value for m in members], [m.site["fn"] for m in members]
        own = tuple(supports.elementwise(fn.support) for fn in priors)
        pair, shapes = Pair(joint, own, joint.supports, "the Joint"), [x.shape for x in values]
        coordinates = self.coordinates
        if coordinates is None:
            with checks.running("the Joint's forward map"):
                coordinates = joint.to_coordinates(*values)
            _require_count("forward map", coordinates, joint.names)
            if self.strict and not is_traced((values, own)):
                checks.check_point(pair, values)
        self.shapes = _SHAPES[joint][self.first] = [y.shape for y in coordinates]
        axes = self._separate_axes(pair, shapes)
        if self.coordinates is None:
            coordinates = list(map(charts.project, coordinates, joint.supports))
        if not self.moving and not any(m.enumerated for m in members):
            self.mapped = MappedPriors(pair, priors, shapes)

        last = members[-1]
        batch_ndims = {m.value.ndim - m.site["fn"].event_dim for m in members}
        plated = len(batch_ndims) == 1 and min(batch_ndims) <= axes
        plated &= all(m.site["cond_indep_stack"] == last.site["cond_indep_stack"] for m in members)
        outer_plate = len(last.final["cond_indep_stack"]) > len(last.site["cond_indep_stack"])
        if not plated and (
            outer_plate or any(m.subsampled or np.ndim(m.site["scale"]) for m in members)
        ):
            raise ReparamError(
                "the Joint mixes the elements of a plate that is subsampled, scaled by element, "
                "or outside reparam.apply. Map each element by itself, within that plate."
            )
        batch_ndim = min(batch_ndims) if plated else 0

        def per_element(term: Array) -> Array:
            return jnp.sum(term, tuple(range(batch_ndim, jnp.ndim(term))))

        charted = charts.Charted(joint.to_values, coordinates, joint.supports, own)
        log_jacobian = per_element(charted.log_det(axes))
        total = with_jacobian(0.0, log_jacobian, keep=self.keep, weight=last.weights.jacobian)
        for member in members:
            fn = member.site["fn"]
            prior = fn.log_prob(member.value) + log_validity(fn) + member.penalty
            if member.weights.default is not None:
                prior = with_jacobian(prior, member.weights.default_term(fn, member.value))
            if member.enumerated:
                send_enumerated_prior(outside, member.site, prior)
            else:
                total = total + per_element(prior * _scale(member) / _scale(last))

        shared = {key: last.site[key] for key in ("scale", "plate_to_scale") if key in last.site}
        for i, (name, support, y) in enumerate(zip(joint.names, joint.supports, coordinates)):
            fn = CombinedSite(
                support, y.shape, batch_ndim, *((total, log_jacobian) if i == 0 else ())
            )
            frames = list(last.site["cond_indep_stack"]) if plated else []
            value = y if self.coordinates is None else None
            new = sample_message(
                name, fn, value=value, cond_indep_stack=frames, reparam="new", **shared
            )
            require_no_family(outside, new)
            outside.send(new)
        if outside.has(RoundTrips):
            returned = joint.to_coordinates(*jax.lax.optimization_barrier(values))
            valid = jnp.isfinite(log_jacobian + sum(per_element(m.penalty) for m in members))
            for name, y in zip(joint.names, returned):
                back = jnp.where(valid.T, y.T, jnp.nan).T
                RoundTrips.send(outside, name, back, original=self.sites, kept=self.keep)


def _scale(member: _Member) -> Array:
    return 1.0 if member.final["scale"] is None else member.final["scale"]


def _require_count(which: str, results: list[Array], names: tuple[str, ...]) -> None:
    if len(results) != len(names):
        raise ReparamError(
            f"the Joint's {which} returns {len(results)} arrays for the sites {names}. Return a "
            "tuple with one for each."
        )
