"""`nuts`: tune, sample, and say whether the result can be trusted."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from reparam.devices import full_precision
from reparam.errors import ReparamError, require_counts
from reparam.geometry.findings import Finding
from reparam.inference.causes import symptoms_of
from reparam.inference.chains import Chains
from reparam.inference.converter import Converter
from reparam.inference.health import Health, Worst, least_ess
from reparam.inference.run import Run
from reparam.keys import require_key
from reparam.model.call import Call
from reparam.progress import Progress
from reparam.pytree import Array
from reparam.sampler.driver import Draws
from reparam.tuning.state import TuningState
from reparam.tuning.tuner import Tuner

# Under `min_ess`, the default limit on a chain's length, as a multiple of `num_samples`.
_MOST_GROWTH = 20
# Saved coordinates that leave this Fisher divergence per dimension are for another posterior.
_STALE_MISFIT = 3.0


def _length_limit(num_samples: int, min_ess: Any, max_samples: int | None) -> int:
    require_counts(num_samples=num_samples)
    if min_ess is not None and not (isinstance(min_ess, Real) and 0 < float(min_ess) < math.inf):
        raise ReparamError(f"min_ess is {min_ess!r}. Pass a positive number, such as 2000.")
    limit = _MOST_GROWTH * num_samples if max_samples is None else max_samples
    require_counts(max_samples=limit)
    if limit < num_samples:
        raise ReparamError(
            f"max_samples is {limit}, below num_samples. Pass {num_samples} or more."
        )
    return limit


def _sample(
    run: Run, chains: Chains, num_samples: int, min_ess: float | None, limit: int
) -> tuple[Worst | None, bool]:
    """The least ESS, if one is asked for, and whether the user interrupted."""
    try:
        chains.start(num_samples)
        while min_ess:
            ess, length = least_ess(chains.tree, run.structure), chains.draws.z.shape[1]
            if ess.value >= min_ess or length >= limit:
                return ess, False
            # An estimate from few effective draws is too rough to plan far ahead with.
            growth = np.clip(1.1 * min_ess / max(ess.value, 1), 1.2, 4)
            chains.extend(min(math.ceil(growth * length), limit) - length)
    except KeyboardInterrupt:
        if not chains.collect():
            raise
        return least_ess(chains.tree, run.structure) if min_ess else None, True
    return None, False


def _verdict(
    health: Health, cause: Finding | None, state: TuningState, draws: Draws, *, resumed: bool
) -> str:
    if health.ok:
        return f"{health.verdict} {state.modes.summary}"
    verdict = health.explained(cause and f"{cause.message} {cause.fix}")
    if resumed and (state.fit.misfit > _STALE_MISFIT * state.dim or state.modes.misplaced):
        verdict += " The saved coordinates do not suit this posterior, so pass the plain model."
    if state.joint.note and not (state.joint.is_used or health.mixed):
        verdict += f" {state.joint.note}"
    if (health.unresolved or not health.modes) and draws.lp.dtype == np.float32:
        verdict += " If the model needs more digits than float32 has, call numpyro.enable_x64()."
    return verdict


@full_precision()
def nuts(
    rng_key: Array,
    model: Callable,
    *,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
    init_strategy: Callable | None = None,
    num_chains: int = 4,
    num_samples: int = 1000,
    min_ess: float | None = None,
    max_samples: int | None = None,
    max_tree_depth: int = 10,
    progress_bar: bool = True,
    coords: dict[str, Any] | None = None,
    dims: dict[str, list[str]] | None = None,
    pointwise: bool | None = None,
) -> Any:
    """Find coordinates for `model`, freeze them, sample it, and check the result.

    Ctrl-C during sampling returns the draws so far.

    Args:
        rng_key: A JAX key. The same key gives the same draws.
        model: A NumPyro model. One from `tune` or `load` is not tuned again.
        model_args: Its positional arguments.
        model_kwargs: Its keyword arguments.
        init_strategy: One of NumPyro's, such as `init_to_value(values=...)`. By default chains
            start at valid points among uniform and prior draws.
        num_chains: The number of chains.
        num_samples: The draws to keep from each.
        min_ess: If given, the chains go on until every element of every latent has this bulk and
            tail ESS. A run that falls short is unhealthy.
        max_samples: The most draws per chain that `min_ess` may take. By default it is 20 times
            `num_samples`.
        max_tree_depth: A path has fewer than `2 ** max_tree_depth` steps.
        progress_bar: Whether to show one.
        coords: Labels for each dimension, as in ArviZ. A plate is a dimension.
        dims: Names for the axes of a site or of an argument, as in ArviZ.
        pointwise: Whether to store `log_likelihood` and `log_prior`. By default each is stored
            unless it would hold over 2^25 numbers.

    Returns:
        A `DataTree`, whose `attrs` hold `healthy`, a `verdict`, the `tuning` report,
        `warmup_gradients` and `interrupted`. An unhealthy or interrupted run also warns.

    Raises:
        ReparamError: Before any sampling, for invalid data, `coords` or `dims`, a subsampled plate,
            a discrete latent that cannot be summed out, or no valid start. Afterwards, if a
            registered map fails at the draws, which are then in its `tree`.

    Example:
        >>> def model(y):
        ...     numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(3, 2))), obs=y)
        >>> tree = reparam.nuts(key, model, model_args=(np.array([4, 5]),))
        >>> print(tree.attrs["healthy"], f"{tree.posterior['rate'].values.mean():.1f}")  # 12 / 4
        1 3.0
    """
    require_key(rng_key)
    limit = _length_limit(num_samples, min_ess, max_samples)
    call = Call.of(model, model_args, model_kwargs)
    with Progress(total=num_samples, desc="tuning", disable=not progress_bar) as bar:
        tuner = Tuner(call, init_strategy, num_chains, max_tree_depth, bar)
        count = num_chains * num_samples
        converter = Converter(tuner.target, count, coords, dims, pointwise, tuned_site=tuner.site)
        run = Run(tuner, converter)
        state = run.tune(rng_key)
        bar.set_description("sampling")
        chains = Chains(run, state)
        ess, interrupted = _sample(run, chains, num_samples, min_ess, limit)
    draws, tree = chains.draws, chains.tree
    spent = run.sampler.gradients - int(draws.n_steps.sum())
    health = chains.health()._replace(least_ess=ess, min_ess=min_ess or 0)
    cause = chains.cause(health) if symptoms_of(health).unhealthy and not interrupted else None
    verdict = _verdict(health, cause, state, draws, resumed=tuner.saved is not None)
    if interrupted:
        verdict = f"Sampling was interrupted after {draws.z.shape[1]} draws per chain. {verdict}"
    tree.attrs.update(interrupted=int(interrupted), warmup_gradients=spent)
    tree["sample_stats"].attrs["warmup_gradients"] = spent
    run.conclude(tree, verdict, healthy=health.ok, warn=interrupted)
    return tree
