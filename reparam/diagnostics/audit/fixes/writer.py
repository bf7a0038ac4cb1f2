"""The line of code that supplies a term. No line is offered until it has been run and compared."""

import json
import keyword
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reparam.diagnostics.audit.fixes.chains import find_chain
from reparam.diagnostics.audit.fixes.source import UnwritableError, tidy, with_abs, write
from reparam.diagnostics.audit.jacobians.determinants import Term
from reparam.diagnostics.audit.jacobians.slopes import DENSE_LIMIT
from reparam.diagnostics.audit.tracing.graph import Values
from reparam.diagnostics.audit.tracing.traced import Traced
from reparam.pytree import Array, Shape


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


class Fix(NamedTuple):
    """A line of code, and the transforms that would make it needless."""

    line: str = "model = report.corrected"
    transforms: str = ""

    def advice(self, action: str) -> str:
        """What to do with it."""
        if self == Fix():
            return "The term has no short formula, but the report's corrected model has it."
        if self == _REGISTERED:
            return "A registered transform has been told to drop it."
        instead = f", or sample the value itself and register {self.transforms} on it"
        return f"{action}{instead if self.transforms else ''}."


_REGISTERED = Fix("# Leave out jacobian= in reparam.apply.")


class Candidate(NamedTuple):
    """An expression for a term. If `by_element`, a plate must sum it."""

    expression: str
    by_element: bool = False
    words: str = ""
    transforms: str = ""


class Writer:
    """Writes the fix for one term, whose values at `points` are `wanted`."""

    def __init__(self, traced: Traced, term: Term, points: np.ndarray, wanted: np.ndarray) -> None:
        self.traced, self.term, self.points, self.wanted = traced, term, points, wanted
        self.graph, self.last = traced.graph, term.statements[-1]
        self.shape, own = self.graph.shapes[self.last.value], self.last.law.place.names
        # A latent that has no name where the fix goes is called after its site.
        sites = ((var, name) for name, var in traced.latents.items() if _is_name(name))
        self.names = {var: name for var, name in sites if name not in own.values()} | own
        site = traced.target.sites.get(self.last.law.site or self.last.name)
        sizes = {frame.dim: frame.size for frame in site.frames} if site else {}
        self.plates = tuple(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))

    def fix(self) -> Fix:
        """The first form that gives the right numbers."""
        sites = self.traced.target.sites
        if any(v.latent and sites[v.name].role == "new" for v in self.term.variables):
            return _REGISTERED
        for form in (self._of_chain, self._of_simplex, self._by_autodiff):
            with suppress(UnwritableError):
                for own in filter(self._is_right, form()):
                    name = json.dumps(f"{self.last.name}_jacobian", ensure_ascii=False)
                    where = "in the same plate" if own.by_element else "outside the plate"
                    remarks = "; ".join(filter(None, [own.words, where * bool(self.plates)]))
                    line = f"numpyro.factor({name}, {tidy(own.expression)})"
                    return Fix(f"{line}  # {remarks}" if remarks else line, own.transforms)
        return Fix()

    def _is_right(self, candidate: Candidate) -> bool:
        expression = tidy(candidate.expression)
        used = {name: var for var, name in self.names.items() if name in expression}

        def run(constants: Values, x: Array) -> Array:
            given = {**constants, **self.traced.split(x)}
            space = dict(zip(used, self.graph.run(list(used.values()), given, True)))
            found = eval(expression, {"jax": jax, "jnp": jnp} | space)
            if candidate.by_element:
                # The handlers that scale the site will scale the factor beside it.
                return self.last.weights.max() * jnp.broadcast_to(found, self.shape).sum()
            return jnp.reshape(found, ())

        program = self.graph.compile(run, list(used.values()))
        try:
            found = np.array([program(x) for x in self.points])
        except TypeError, ValueError, IndexError, NameError:
            return False
        return bool(np.ptp(found - self.wanted) <= 1e-4 * np.ptp(self.wanted))

    def _sums(self, summands: list[tuple[str, Shape]]) -> Iterator[Candidate]:
        """Ways to add these up over the value's entries, with its mask or weights."""
        weights, joined = self.last.weights, " + ".join(text for text, _ in summands)
        in_plate = bool(self.plates) and self.plates == self.shape
        scale = "" if in_plate or weights.max() == 1 else f"{weights.max():.9g} * "
        alike = [
            (var, name) for var, name in self.names.items() if self.graph.shapes[var] == self.shape
        ]
        if np.ptp(weights):
            for var, name in (pair for pair in alike if not self.traced.latents_of(pair[0])):
                masks = [f"{scale}jnp.where({own}{name}, {joined}, 0)" for own in ("", "~")]
                for text in (
                    masks if self.graph.dtypes[var].kind == "b" else [f"{name} * ({joined})"]
                ):
                    yield Candidate(text if in_plate else f"jnp.sum({text})", in_plate)
        elif in_plate or not self.shape:
            yield Candidate(f"{scale}({joined})", in_plate)
        else:
            behind = self.graph.ancestors([self.last.value])
            sizes = (f"jnp.size({name})" for var, name in alike if var in behind)
            count, whole = next(sizes, len(weights)), [text for text, own in summands if own]
            parts = [f"jnp.sum({' + '.join(whole)})"] if whole else []
            for text in (text for text, own in summands if not own):
                parts.append(f"-{count} * {text[1:]}" if text[0] == "-" else f"{count} * {text}")
            yield Candidate(f"{scale}({' + '.join(parts)})")

    def _of_chain(self) -> Iterator[Candidate]:
        if len(self.term.statements) == len(self.term.variables) == 1:
            (variable,) = self.term.variables
            chain = find_chain(self.traced, variable.var, self.last.residual, self.names)
            for own in self._sums(chain.summands) if chain.summands else ():
                own = own._replace(words=chain.words, transforms=chain.transforms * variable.latent)
                yield from (own, own._replace(expression=with_abs(own.expression)))

    def _of_simplex(self) -> Iterator[Candidate]:
        if self.last.law.thin is not None:
            value = write(self.graph, self.last.value, self.names)
            yield Candidate(f"jnp.sum(jnp.log({value}))", words="softmax")

    def _by_autodiff(self) -> Iterator[Candidate]:
        graph, variables = self.graph, [v.var for v in self.term.variables]
        if not set(variables) <= self.names.keys():
            return
        # Inside the lambda, whatever depends on its arguments must be computed again.
        inner = {
            var: name
            for var, name in self.names.items()
            if var in variables or not graph.ancestors([var]) & set(variables)
        }
        names = ", ".join(self.names[var] for var in variables)
        values = [
            write(graph, self._unmasked(s.residual), inner) + "[:-1]" * (s.law.thin is not None)
            for s in self.term.statements
        ]
        if len(values) == len(variables) == 1:
            at = names if self.term.variables[0].latent else f"1.0 * {names}"
            slopes = f"jax.grad(lambda {names}: jnp.sum({values[0]}))({at})"
            yield from self._sums([(f"jnp.log(jnp.abs({slopes}))", self.shape)])
            matrix = f"jax.jacobian(lambda {names}: {values[0]})({at})"
        else:
            function = f"lambda {names}: jnp.hstack([{', '.join(values)}])"
            positions = tuple(range(len(variables)))
            matrix = f"jnp.column_stack(jax.jacobian({function}, {positions})({names}))"
        if sum(map(graph.size, variables)) <= DENSE_LIMIT:
            yield Candidate(f"jnp.linalg.slogdet({matrix})[1]")

    def _unmasked(self, var: int) -> int:
        """NumPyro puts a harmless number in place of each masked entry."""
        if self.graph.op(var) != "select_n":
            return var
        moving = [own for own in self.graph.parents[var] if self.traced.latents_of(own)]
        return moving[0] if len(moving) == 1 else var
