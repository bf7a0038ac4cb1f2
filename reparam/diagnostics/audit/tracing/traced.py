"""A model as a graph, from its latents and data to its sites' values and terms."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reparam.diagnostics.audit.tracing.arrays import named_arrays, swap_arrays
from reparam.diagnostics.audit.tracing.flatten import flatten
from reparam.diagnostics.audit.tracing.recording import Recorder
from reparam.model.internals import Message
from reparam.pytree import Array
from reparam.target import Target
from reparam.transforms import charts, supports

Parts = dict[str, Array]


def site_term(site: Message, value: Array) -> Array:
    """A sample site's part of the log density."""
    log_prob = site["fn"].log_prob(value)
    return jnp.sum(log_prob if site["scale"] is None else site["scale"] * log_prob)


def thin_support(site: Message) -> Any:
    """A site's support, if some entries of its value are fixed by the others."""
    support = site["fn"].support
    return supports.elementwise(support) if charts.has_fixed_entries(support) else None


class Traced:
    """`latents`, `values` and `terms` give the graph's variables by site.

    Args:
        target: The model.
        data: The arrays to follow through NumPy's operations.
        more: A function of the sites' values, whose outputs become `self.more`.
    """

    def __init__(
        self,
        target: Target,
        data: Iterable[Array] = (),
        more: Callable[[Parts], Any] = lambda _: (),
    ) -> None:
        self.target, recorder, data = target, Recorder(), list(data)
        names, self.thin = target.names("latent", "discrete"), dict[str, Any]()

        def run(latents: list[Array], arrays: list[Array]) -> tuple:
            given, swaps = dict(zip(names, latents)), dict(zip(map(id, data), arrays))
            call = (
                swap_arrays(target.call, lambda _, x: swaps.get(id(x), x)) if data else target.call
            )
            recorder.fn, terms = call.model, {}
            trace = target.with_call(call.to(recorder)).trace(given)
            values = {name: jnp.asarray(trace[name]["value"]) for name in target.sites} | given
            for name in target.names("latent", "discrete", "observed", "factor"):
                recorder.site = name
                terms[name] = site_term(trace[name], values[name])
            self.thin = {name: thin_support(trace[name]) for name in target.names("latent")}
            return values, terms, sum(terms.values()), more(values)

        like = [jax.ShapeDtypeStruct(target.sites[n].shape, target.sites[n].dtype) for n in names]
        arrays = [np.array(x, jnp.result_type(float)) for x in data]
        with recorder.listening():
            closed, shapes = jax.make_jaxpr(run, return_shape=True)(like, arrays)
        self.graph = graph = flatten(closed)
        self.latents = dict(zip(names, graph.inputs))
        self.data = graph.inputs[len(names) :]
        graph.constants |= zip(self.data, arrays)
        outputs = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
        self.values, self.terms, self.total, self.more = outputs
        self.places, self.arrays = recorder.places, named_arrays(target.call)
        for mark, var in graph.marks:
            if mark == "name":
                place, name = mark.note
                place.names.setdefault(var, name)
        stops = np.cumsum([graph.size(var) for var in self.latents.values()])
        self.columns = {
            name: slice(stop - graph.size(var), stop)
            for (name, var), stop in zip(self.latents.items(), stops)
        }
        self._names = {var: name for name, var in self.latents.items()}

    @classmethod
    def with_data(cls, target: Target) -> Traced:
        """Follow as many of the model's arrays as it can do without knowing their values."""
        arrays = list({id(x): x for _, x in named_arrays(target.call) if x.size > 1}.values())
        groups = [[x for x in arrays if x.dtype.kind in kinds] for kinds in ("iu", "f")]
        followed: list[Array] = []
        traced = None
        while groups:
            if group := groups.pop():
                try:
                    traced = cls(target, followed + group)
                    followed += group
                # The model runs as it is, so any failure comes from what was swapped.
                except Exception:
                    half = len(group) // 2
                    groups += [group[half:], group[:half]] if half else []
        return traced or cls(target)

    def latents_of(self, *variables: int) -> set[str]:
        """The latents behind these variables."""
        sources = (self.graph.sources[var] for var in variables)
        return {self._names[var] for own in sources for var in own if var in self._names}

    def size_of(self, names: Iterable[str]) -> int:
        """How many entries these latents have."""
        return sum(self.graph.size(self.latents[name]) for name in names)

    def split(self, x: Array) -> dict[int, Array]:
        """The graph's inputs, from one vector of every latent's entries."""
        return {
            var: x[self.columns[name]].reshape(self.graph.shapes[var])
            for name, var in self.latents.items()
        }

    def is_summary(self, var: int) -> bool:
        """Whether a variable is a statistic of the data, such as a mean, and so a constant."""
        if self.graph.size(var) > 1 or self.latents_of(var):
            return False
        operations = map(self.graph.op, self.graph.ancestors([var]))
        return any(op.startswith(("reduce_", "arg", "sort", "dot_")) for op in operations)

    def arrays_behind(self, var: int) -> set[int]:
        """The fixed arrays that reach a variable, other than through a summary."""
        graph = self.graph
        behind = graph.ancestors([var], self.is_summary)
        return {own for own in behind if own in graph.constants and graph.size(own) > 1}

    def holds(self, var: int, array: Array) -> bool:
        """Whether a variable is a constant equal to `array`."""
        own = self.graph.constants.get(var)
        if not isinstance(own, np.ndarray) or own.shape != np.shape(array):
            return False
        same = np.asarray(array, own.dtype if own.dtype.kind == "f" else None)
        return np.array_equal(own, same, equal_nan=True)

    def array_name(self, var: int) -> str | None:
        """What the user calls a constant."""
        return next((name for name, array in self.arrays if self.holds(var, array)), None)
