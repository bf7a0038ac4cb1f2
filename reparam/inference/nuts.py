"""`nuts`: tune, sample, and say whether the result can be trusted."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from reparam.errors import ReparamError, require_counts
from reparam.inference.converter import Converter
from reparam.inference.health import TOLERATED_DIVERGENCES, assess
from reparam.inference.round_trips import RoundTripCheck
from reparam.inference.stats import stats_of
from reparam.keys import require_key
from reparam.progress import Progress
from reparam.pytree import Array
from reparam.sampler.driver import Draws
from reparam.sampler.sampler import Plan, Sampler
from reparam.target import Target
from reparam.tuning.state import TuningState
from reparam.tuning.tuned import run_tuning, site_name

# A run with too many divergences counts as warm-up, and is redone with a smaller step.
_SHRINKS = (1.0, 0.8, 0.55, 0.3)


def _sample(sampler: Sampler, state: TuningState, count: int, bar: Progress) -> Draws:
    rng, positions = state.split()[1], state.positions

    def attempt(shrink: float, most: float) -> Draws:
        nonlocal positions
        bar.total = bar.n + count
        plan = Plan(state.coordinates, np.full(count, np.log(shrink * state.step_size)))
        draws, positions = sampler.run(
            rng, [plan] * len(positions), positions, keep_u=False, most_divergences=most
        )
        return draws

    tolerated = TOLERATED_DIVERGENCES * count * len(positions)
    for shrink in _SHRINKS[:-1]:
        if (draws := attempt(shrink, tolerated)).diverging.sum() <= tolerated:
            return draws
        del draws  # Frees this attempt before the next is stored.
    return attempt(_SHRINKS[-1], np.inf)


def nuts(
    rng_key: Array,
    model: Callable,
    *,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
    init_strategy: Callable | None = None,
    num_chains: int = 4,
    num_samples: int = 1000,
    max_tree_depth: int = 10,
    progress_bar: bool = True,
    coords: dict[str, Any] | None = None,
    dims: dict[str, list[str]] | None = None,
    pointwise: bool | None = None,
) -> Any:
    """Find coordinates for `model`, freeze them, sample it, and check the result.

    Args:
        rng_key: A JAX key. The same key gives the same draws.
        model: A NumPyro model.
        model_args: Its positional arguments.
        model_kwargs: Its keyword arguments.
        init_strategy: One of NumPyro's, such as `init_to_value(values=...)`. By default chains
            start at valid points among uniform and prior draws.
        num_chains: The number of chains.
        num_samples: The draws to keep from each.
        max_tree_depth: A path has fewer than `2 ** max_tree_depth` steps.
        progress_bar: Whether to show one.
        coords: Labels for each dimension, as in ArviZ. A plate is a dimension.
        dims: Names for the axes of a site or of an argument, as in ArviZ.
        pointwise: Whether to store `log_likelihood` and `log_prior`. By default each is stored
            unless it would hold over 2^25 numbers.

    Returns:
        A `DataTree`, whose `attrs` hold `healthy`, a `verdict`, the `tuning` report and
        `warmup_gradients`. An unhealthy run also warns.

    Raises:
        ReparamError: If a registered map fails at the draws. They are then in its `.tree`.
    """
    require_key(rng_key)
    require_counts(num_chains=num_chains, num_samples=num_samples)
    target = Target.of(model, model_args, model_kwargs)
    converter = Converter(
        target, num_chains * num_samples, coords, dims, pointwise, tuned_site=site_name(target)
    )
    with Progress(total=num_samples, desc="tuning", disable=not progress_bar) as bar:
        tuned, sampler, state = run_tuning(
            rng_key, target, init_strategy, num_chains, max_tree_depth, bar
        )
        convert = converter.compile(tuned.coordinates)
        maps = RoundTripCheck(target, num_chains * num_samples)
        bar.set_description("sampling")
        draws = _sample(sampler, state, num_samples, bar)
    tree = convert(draws.z, stats_of(draws, max_tree_depth))
    health = assess(tree, target.plain.structure)
    with np.errstate(all="ignore"):
        health = health._replace(modes=state.modes.alarm(draws.z, draws.lp, mixed=health.mixed))
    verdict = health.verdict + (f" {state.modes.summary}" if health.ok else "")
    if not health.ok and (health.unresolved or not health.modes) and draws.z.dtype == np.float32:
        verdict += " If the model needs more digits than float32 has, call numpyro.enable_x64()."
    spent = sampler.gradients - int(draws.n_steps.sum())
    tree.attrs.update(
        healthy=int(health.ok), verdict=verdict, tuning=repr(tuned), warmup_gradients=spent
    )
    tree["sample_stats"].attrs["warmup_gradients"] = spent
    try:
        maps.require(tree)
    except ReparamError as error:
        tree.attrs.update(healthy=0, verdict=str(error))
        raise
    if not health.ok:
        warnings.warn(verdict, stacklevel=2)
    return tree
