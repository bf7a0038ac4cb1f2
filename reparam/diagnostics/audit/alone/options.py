"""For each stated value by itself, the variables that it could be a change of.

The code of a model does not always say. `y - b * x` is a residual of `y`, or else `x` on a
latent scale.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpyro import distributions as dist

from reparam.diagnostics.audit.alone.expressions import Expression
from reparam.diagnostics.audit.jacobians.determinants import Jacobian
from reparam.diagnostics.audit.jacobians.probes import Probes
from reparam.diagnostics.audit.jacobians.slopes import Slopes, Variable, latent_variables
from reparam.diagnostics.audit.tracing.statements import Statement
from reparam.diagnostics.audit.tracing.traced import Traced

# A prior only stands in for a flat one if its log density moves this much less than the stated
# one's does in the bulk, and by less than this around zero.
_VAGUE_SHARE, _VAGUE_RANGE = 0.02, 0.1


class Need(IntEnum):
    """How sure a reading is that a statement needs its term."""

    DUE = 0
    # It may be a soft constraint or a measurement, which needs none.
    OPTIONAL = 1
    # These two count only if the model supplies the term, and the second then leaves a doubt.
    POSSIBLE = 2
    UNLIKELY = 3


class Option(NamedTuple):
    """The data that a statement transforms. With none, it is a prior on a function of latents."""

    data: tuple[Variable, ...]
    need: Need


class Reader:
    """Differentiates the `derived` statements, which are among the model's `statements`."""

    def __init__(
        self,
        traced: Traced,
        statements: list[Statement],
        derived: list[Statement],
        probes: Probes,
        responses: set[int],
    ) -> None:
        self.traced, self.statements, self.probes = traced, statements, probes
        self.expressions = {s: Expression(traced, s) for s in derived}
        self.responses, points = responses, probes.scores.x
        self.data = self._data()
        slopes = self._data_slopes()
        # A value with more entries than its latents have can only be matched with data.
        covered = {s for own in slopes for s in own.covered()}
        large = {s for s in covered if s.size > traced.size_of(traced.latents_of(s.value))}
        own = [s for s in derived if traced.latents_of(s.value) and s not in large]
        self.latents = latent_variables(traced, traced.latents_of(*(s.residual for s in own)))
        self.affine: set[Statement] = set()
        if self.latents:
            slopes.insert(0, Slopes(traced, own, self.latents))
            self.affine = slopes[0].affine(points[:8])
            slopes[0].find_pattern(points, self.affine)
        self.tangled = {s for own in slopes for s in own.tangled} - self.affine
        self.jacobian = jacobian = Jacobian(derived, slopes, probes.ring == "near")
        # The statements for which no derivative was finite.
        unknown = {s for s in own if not len(jacobian.entries(s, jacobian.variables))}
        self.opaque = unknown - self.affine - self.tangled if self.latents else set()
        # Which columns are entries of a latent that have no prior of their own.
        self.flat = np.zeros(len(jacobian.column_owner), bool)
        for i, v in enumerate(self.latents):
            claimed = np.sum([s.weights for s in self.priors(v.name)], 0) > 0
            self.flat[jacobian.column_owner == i] = v.free & ~claimed

    def _data(self) -> dict[Statement, list[Variable]]:
        direct = (s for s in self.statements if s not in self.expressions)
        observed, known, found = {s.value for s in direct if s.weights.all()}, {}, {}
        for s, expression in self.expressions.items():
            own = [var for var in expression.data() if var not in observed]
            own = list(filter(self._is_named, own)) or own
            for var in own:
                if var not in known:
                    known[var] = Variable(expression.name(var), var, self.traced.graph.shapes[var])
            found[s] = [known[var] for var in own]
        return found

    def _is_named(self, var: int) -> bool:
        return bool(({var} | self.traced.arrays_behind(var)) & self.responses)

    def _data_slopes(self) -> list[Slopes]:
        """Arrays are differentiated apart, since one's infinite slope would spoil the others'."""
        variables = list(dict.fromkeys(v for own in self.data.values() for v in own))
        numbers = [v for v in variables if len(v.free) == 1]
        slopes = []
        for group in filter(None, [*([v] for v in variables if len(v.free) > 1), numbers]):
            moved = {v.var for v in group}
            own = [
                s for s, data in self.data.items() if data and self.expressions[s].behind & moved
            ]
            slopes.append(Slopes(self.traced, own, group))
            slopes[-1].find_pattern(self.probes.scores.x, set())
        return slopes

    def priors(self, name: str) -> list[Statement]:
        """The densities that are stated of a latent itself."""
        own = (s for s in self.statements if s.value == self.traced.latents[name])
        return [s for s in own if s.size and s not in self.expressions]

    def has_vague_priors(self, s: Statement) -> bool:
        """Whether the priors of the latents in a value say next to nothing."""
        log_probs = dict(zip(self.statements, self.probes.scores.log_probs.T))

        def spread(own: Statement, ring: str) -> float:
            values = log_probs[own][(self.probes.ring == ring) & np.isfinite(log_probs[own])]
            return np.ptp(values) if len(values) else 0.0

        sites = self.traced.target.sites
        names = (n for n in self.traced.latents_of(s.value) if sites[n].family is not dist.Uniform)
        return all(
            spread(prior, "near") < _VAGUE_SHARE * spread(s, "near")
            and spread(prior, "box") < _VAGUE_RANGE * np.sqrt(prior.size)
            for name in names
            for prior in self.priors(name)
        )

    def _is_covariate(self, s: Statement, v: Variable) -> bool:
        """Whether another density depends on an array without being a density of it."""
        behind = self.traced.arrays_behind
        others = (own for own in self.statements if own is not s)
        used = (behind(own.log_probs[0]) - behind(own.value) for own in others)
        return any(behind(v.var) & own for own in used)

    def _matches(self, s: Statement) -> dict[tuple[Variable, ...], np.ndarray]:
        """The data that reach every row that any data reach, each row with an entry of its own."""
        jacobian, data = self.jacobian, self.data[s]
        count = jacobian.count(jacobian.entries(s, data))
        # The two branches of a Yeo-Johnson transform may each have an array of their own.
        for choices in ([(v,) for v in data], [tuple(data)]):
            tried = {own: jacobian.match(jacobian.entries(s, own)) for own in choices}
            if found := {k: m for k, m in tried.items() if m is not None and len(m) == count > 0}:
                return found
        return {}

    def options(self, s: Statement) -> list[Option]:
        """A statement's options, the most usual first."""
        jacobian, expression, found = self.jacobian, self.expressions[s], self._matches(s)
        is_named = any(self._is_named(v.var) for v in self.data[s])
        if not found or is_named or not self.traced.latents_of(s.value):
            return [Option(own, Need.DUE) for own in found] or [Option((), Need.DUE)]
        entries, count = jacobian.entries(s, self.latents), len(next(iter(found.values())))
        on_flat, on_any = (
            (m := jacobian.match(own)) is not None and len(m) >= count
            for own in (entries[self.flat[jacobian.columns[entries]]], entries)
        )
        # A response is not multiplied by something that passes through zero. A covariate is.
        subtracted = {own for own in found if expression.is_subtracted(own[0])}
        steady = {own for own, m in found.items() if not jacobian.changes_sign(m, near=True)}
        steady = {
            own for own in steady
            if own not in subtracted or not jacobian.changes_sign(found[own], near=False)
        } or steady  # fmt: skip
        options = []
        for own in sorted(found, key=subtracted.__contains__):
            is_residual = expression.is_noise and expression.is_in_difference(own[0])
            if (on_flat and not is_residual) or ((steady or on_any) and own not in steady):
                options.append(Option(own, Need.UNLIKELY))
            else:
                is_sure = own in steady and not self._is_covariate(s, own[0])
                is_sure &= not expression.sets_its_own_error(own[0])
                options.append(Option(own, Need.DUE if is_sure else Need.OPTIONAL))
        if on_any:
            has_data = expression.is_noise and any(own.need < Need.POSSIBLE for own in options)
            lacks_prior = on_flat or (s.size == 1 and self.has_vague_priors(s))
            # Latents times known weights may be a penalty, which needs no term.
            is_penalty = s in self.affine and not expression.differences
            is_likelihood = has_data and not (lacks_prior or is_penalty)
            options.append(Option((), Need.POSSIBLE if is_likelihood else Need.DUE))
        return sorted(options, key=lambda option: option.need >= Need.POSSIBLE)
