"""Densities whose parameters depend on the very value that they are of."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from reparam.diagnostics.audit.tracing.statements import Statement
from reparam.diagnostics.audit.tracing.traced import Traced

_MIXING = {"dot_general", "gather", "concatenate", "conv_general_dilated", "scatter-add", "rev"}


def subtract_locations(traced: Traced, statements: list[Statement]) -> None:
    """`Normal(rho * W @ y, s)` at `y` is a density of `y - rho * W @ y`, and so needs a term."""
    graph, latents = traced.graph, set(traced.latents.values())
    located = {
        s: s.loc
        for s in statements
        if s.loc is not None and s.law.site not in traced.latents
        if graph.size(s.loc) <= graph.size(s.value)
    }

    def reads(var: int) -> set[int]:
        # A loop sees only earlier steps, which leaves the Jacobian triangular.
        seen = graph.ancestors([var], lambda own: graph.op(own) == "scan")
        return (traced.arrays_behind(var) | latents) & seen

    values, locs = [reads(s.value) for s in located], [reads(loc) for loc in located.values()]
    # One of several arrays in a value may be a covariate too, as the baseline of a change is.
    pairs = [
        bool(a & b & latents) or bool(b - latents and b - latents <= a)
        for a in locs
        for b in values
    ]
    links = np.array(pairs).reshape(len(locs), len(locs))
    cycles = connected_components(links, connection="strong")[1] if located else []
    for i, (s, loc) in enumerate(located.items()):
        names = traced.latents_of(s.value, loc)
        in_cycle = links[i, i] or np.count_nonzero(cycles == cycles[i]) > 1
        # A measurement may be written with the data as the location, unless it is a latent's prior.
        flat = traced.size_of(name for name in names if traced.target.sites[name].flat)
        is_data = locs[i] and not traced.latents_of(loc) and graph.size(loc) == graph.size(s.value)
        is_swapped = is_data and flat < graph.size(s.value) and s.value not in latents
        if names and (in_cycle or is_swapped):
            s.residual = graph.difference(s.value, loc)


def watch_parameters(traced: Traced, statements: list[Statement]) -> None:
    """Where other rows of an observed array may reach a row's density, differentiate that density.

    This gives no term, but shows whether the rows depend on each other in a cycle.
    """
    graph = traced.graph
    for s in statements:
        log_prob, is_array = s.log_probs[0], s.value in graph.constants
        if is_array and s.residual == s.value and graph.shapes[log_prob] == graph.shapes[s.value]:
            seen = graph.ancestors([log_prob], lambda var: graph.op(var) == "scan")
            mixed = (var for var in seen if graph.op(var) in _MIXING)
            if any(s.value in traced.arrays_behind(var) for var in mixed):
                s.residual = log_prob
