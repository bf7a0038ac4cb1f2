"""A sampler's statistics, under the names that ArviZ's diagnostics read."""

from typing import Any

import numpy as np

from reparam.model.internals import max_tree_depth_of
from reparam.pytree import Array
from reparam.sampler.driver import Draws

_RENAMED = {
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
}


def _with_depth(stats: dict[str, Array], max_tree_depth: int | None) -> dict[str, Array]:
    if "n_steps" not in stats or max_tree_depth is None:
        return stats
    depth = np.ceil(np.log2(np.asarray(stats["n_steps"]) + 1)).astype(int)
    return stats | {"tree_depth": depth, "reached_max_treedepth": depth >= max_tree_depth}


def stats_of(draws: Draws, max_tree_depth: int) -> dict[str, Array]:
    """Those of our own sampler."""
    stats = {name: value for name, value in draws._asdict().items() if name != "z"}
    return _with_depth(stats, max_tree_depth)


def stats_of_mcmc(mcmc: Any) -> dict[str, Array]:
    """The extra fields that an `MCMC` has collected."""
    fields = mcmc.get_extra_fields(group_by_chain=True).items()
    stats = {name.removeprefix("hmc_state."): x for name, x in fields if hasattr(x, "shape")}
    stats = {_RENAMED.get(name, name): x for name, x in stats.items()}
    if "potential_energy" in stats:
        stats["lp"] = -stats.pop("potential_energy")
    kernel = getattr(mcmc.sampler, "inner_kernel", mcmc.sampler)
    return _with_depth(stats, max_tree_depth_of(kernel))
