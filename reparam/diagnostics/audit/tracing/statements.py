"""The densities that a model states."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from reparam.diagnostics.audit.tracing.graph import Graph
from reparam.diagnostics.audit.tracing.recording import Law
from reparam.diagnostics.audit.tracing.traced import Traced
from reparam.transforms.charts import free_entries


@dataclass(eq=False)
class Statement:
    """That a value has a density. A mixture's components, on the same value, are one statement."""

    name: str
    law: Law
    value: int
    loc: int | None = None
    log_probs: list[int] = field(default_factory=list)
    # What is differentiated: the value, unless the parameters depend on it too.
    residual: int = -1
    # How often each entry's density counts in the total. It is zero for a masked or fixed entry.
    weights: np.ndarray = field(default_factory=lambda: np.ones(0))
    # Whether the weights change with the latents, as for one component of a mixture.
    mixed: bool = False

    def weigh(self, weights: np.ndarray) -> None:
        """Set the weights, from one for each entry of the value."""
        thin = self.law.thin
        self.weights = (
            weights if thin is None else weights * free_entries(thin, weights.shape)
        ).ravel()

    @property
    def size(self) -> int:
        """The number of entries that count."""
        return int(np.count_nonzero(self.weights))


def _recorded(graph: Graph) -> Iterator[tuple[Law, int, int | None, int]]:
    found: dict[str, int] = {}
    for mark, var in graph.marks:
        found[mark] = var
        if mark == "log_prob":
            yield mark.note, found["value"], found.pop("loc", None), var


def _fits(graph: Graph, law: Law, value: int, log_prob: int) -> bool:
    """Whether `vmap` has left each entry of the value in line with its density."""
    own, shape = graph.shapes[value], graph.shapes[log_prob]
    batch = own[: len(own) - law.event_dim]
    return len(batch) <= len(shape) and all(a in (1, b) for a, b in zip(batch[::-1], shape[::-1]))


def find_statements(traced: Traced) -> list[Statement]:
    """The densities that reach the total and depend on a latent."""
    graph, found = traced.graph, dict[tuple, Statement]()
    owners = {var: name for name, term in traced.terms.items() for var in graph.ancestors([term])
              if graph.op(var) == "log_prob"}  # fmt: skip
    for law, value, loc, log_prob in _recorded(graph):
        if (
            log_prob in owners
            and traced.latents_of(log_prob, value)
            and _fits(graph, law, value, log_prob)
        ):
            new = Statement(owners[log_prob], law, value, loc, residual=value)
            # A masked prior and a second density on the same latent stay apart.
            own = found.setdefault((value, law.discrete, law.event_dim, law.site), new)
            own.log_probs.append(log_prob)
    return list(found.values())
