"""`vi`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from reparam.devices import full_precision
from reparam.errors import ReparamError, require_counts
from reparam.inference.converter import Converter
from reparam.inference.run import Run
from reparam.inference.variational import fitting, subsampling
from reparam.inference.variational.autoguides import Autoguide
from reparam.inference.variational.comparison import Comparison, compare
from reparam.inference.variational.importance import Corrected
from reparam.inference.variational.reference import ChainCheck
from reparam.inference.variational.subsampling import ScoreCheck
from reparam.keys import require_key
from reparam.model.call import Call
from reparam.progress import Progress
from reparam.pytree import Array
from reparam.target import Target
from reparam.tuning.state import TuningState
from reparam.tuning.tuner import Tuner

Check = ChainCheck | ScoreCheck
_CHAINS, _MAX_TREE_DEPTH = 4, 10
# The draws of the latents hold this many numbers by default, and never more than the second.
_USUAL_NUMBERS, _MOST_NUMBERS = 2**26, 2**29
_DRAWS, _LEAST_DRAWS = 4000, 400


def _length(target: Target, num_chains: int, num_samples: int | None) -> int:
    dim = target.layout.dim
    if num_samples is None:
        num_samples = math.ceil(np.clip(_USUAL_NUMBERS // dim, _LEAST_DRAWS, _DRAWS) / num_chains)
    require_counts(num_chains=num_chains, num_samples=num_samples)
    if num_chains * num_samples * dim > _MOST_NUMBERS:
        name = max(target.names("latent"), key=lambda name: target.sites[name].size)
        raise ReparamError(
            f"Site {name!r}: the draws would hold {num_chains * num_samples * dim:,} numbers, and "
            f"the limit is {_MOST_NUMBERS:,}. Lower num_samples, or use SVI with AutoNormal."
        )
    return num_samples


def _too_large(tuner: Tuner, count: int) -> list[str]:
    """The deterministic sites that were meant for a subsample, and are large without it."""
    sites, given = tuner.target.sites, tuner.given.sites
    return [
        name
        for name in tuner.target.names("deterministic")
        if not sites[name].role
        and sites[name].shape != given[name].shape
        and count * math.prod(sites[name].shape) > _USUAL_NUMBERS
    ]


def _verdict(
    tuner: Tuner, check: Check, comparison: Comparison | None, draws: Corrected, state: TuningState
) -> str:
    faults = comparison.faults(doubtful=check.ok) if comparison else []
    faults += [] if check.ok else [check.doubt]
    if faults:
        parts = [f"This fit is unhealthy: {'; '.join(faults)}."]
        parts += ["Use reparam.nuts, or another guide."] * check.ok
    elif comparison:
        gap = max(comparison.gaps, key=lambda gap: gap.error)
        parts = [
            f"The fit's quantiles are within {gap.error:.2f} posterior standard deviations of "
            f"those of {check.evidence}."
        ]
    else:
        parts = ["The fit's scores match the posterior's in every direction."]
    parts += [state.modes.summary] * (not faults)
    how = f"corrected the draws, with {draws.effective:,.0f} effective proposals"
    how = how if draws.effective else "was not used, so the tails are the guide's own"
    parts.append(f"Pareto k is {draws.pareto_k:.2f}, and importance sampling {how}.")
    parts += check.scope
    if params := tuner.target.structure.params:
        parts.append(f"As in MCMC, the param sites {', '.join(params)} were held fixed.")
    return " ".join(parts)


@full_precision()
def vi(
    rng_key: Array,
    model: Callable,
    guide: Callable | None = None,
    *,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
    init_strategy: Callable | None = None,
    num_chains: int = 4,
    num_samples: int | None = None,
    progress_bar: bool = True,
    coords: dict[str, Any] | None = None,
    dims: dict[str, list[str]] | None = None,
    pointwise: bool | None = None,
) -> Any:
    """Fit an approximation to the posterior, correct its draws, and check them.

    Args:
        rng_key: A JAX key. The same key gives the same draws.
        model: A NumPyro model, which may subsample, or one from `tune` or `load`.
        guide: A NumPyro autoguide class, or any function from a model to an autoguide. The default
            is a normal distribution in transported coordinates, with a flow if that helps.
        model_args: The model's positional arguments.
        model_kwargs: Its keyword arguments.
        init_strategy: Where the fit starts, as in `nuts`.
        num_chains: This only shapes the draws like those of MCMC.
        num_samples: The draws for each chain. By default there are 4,000 in all, or as few as 400
            if the latents have more than about 16,000 elements.
        progress_bar: Whether to show one.
        coords: Labels for each dimension, as in ArviZ. A plate is a dimension.
        dims: Names for the axes of a site or of an argument, as in ArviZ.
        pointwise: Whether to store `log_likelihood` and `log_prior`, as in `nuts`.

    Returns:
        A `DataTree` like that of `nuts`, whose `attrs` hold `healthy`, a `verdict`, `pareto_k`, the
        `tuning` report and the number of `gradients`. An unhealthy fit also warns.

    Raises:
        ReparamError: If the guide cannot be built for the model, or the draws would hold over 2^29
            numbers. Or if a registered map fails at the draws, which are then in its `.tree`.

    Example:
        >>> def model(y):
        ...     numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(3, 2))), obs=y)
        >>> tree = reparam.vi(key, model, model_args=(np.array([4, 5]),))
        >>> print(tree.attrs["healthy"], f"{tree.posterior['rate'].values.mean():.1f}")  # 12 / 4
        1 3.0
    """
    require_key(rng_key)
    require_counts(num_chains=num_chains)
    call = Call.of(model, model_args, model_kwargs)
    with Progress(total=0, desc="fitting", disable=not progress_bar) as bar:
        tuner = Tuner(call, init_strategy, _CHAINS, _MAX_TREE_DEPTH, bar, whole_data=True)
        length = _length(tuner.target, num_chains, num_samples)
        count = num_chains * length
        autoguide = None if guide is None else Autoguide(guide, tuner.target)
        options: Any = {"tuned_site": tuner.site, "left_out": _too_large(tuner, count)}
        run = Run(tuner, Converter(tuner.target, count, coords, dims, pointwise, **options))
        if expensive := subsampling.is_expensive(tuner):
            tuner.settings = subsampling.SETTINGS
        state, rng = run.tune(rng_key, subsampling.STAGES if expensive else fitting.STAGES).split()
        bar.set_description("checking")
        with np.errstate(all="ignore"):
            check = ScoreCheck(run, state, rng) if expensive else ChainCheck(run, state)
            if autoguide is None:
                draws = check.default_draws(rng, count)
            else:
                draws = check.guide_draws(autoguide, rng, count)
            stats = {"proposal": draws.rows.reshape(num_chains, length)}
            tree, comparison = run.tree(draws.z.reshape(num_chains, length, -1), stats), None
            while autoguide or check.compares_default:
                comparison = compare(tree, check.tree, run.structure, check.ess)
                if (check.ok and not comparison.is_undecided) or not check.extend():
                    break
        bar.total = bar.n
    tree.attrs.update(pareto_k=draws.pareto_k, gradients=run.sampler.gradients)
    healthy = check.ok and (comparison is None or comparison.ok)
    run.conclude(tree, _verdict(tuner, check, comparison, draws, state), healthy=healthy)
    return tree
