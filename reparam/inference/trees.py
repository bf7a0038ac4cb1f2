"""`to_arviz`: NumPyro's own results, as an ArviZ `DataTree`."""

import math
from collections.abc import Callable
from typing import Any

import jax
from numpyro import handlers
from numpyro.distributions import ImproperUniform
from numpyro.infer import MCMC, Predictive, init_to_feasible
from numpyro.infer.autoguide import AutoLaplaceApproximation

from reparam.devices import full_precision
from reparam.errors import ReparamError, require_counts
from reparam.inference.converter import TRAINED_PARAMS, Converter
from reparam.inference.kernel import NUTS
from reparam.inference.round_trips import RoundTripCheck
from reparam.inference.stats import stats_of_mcmc
from reparam.keys import require_key
from reparam.model.call import Call
from reparam.model.forward import WholeData
from reparam.model.internals import reruns_model, run_arguments
from reparam.pytree import Array
from reparam.target import Target

FROZEN_BOUND = (
    "its bound depends on another latent, and NumPyro has reported every draw with that bound's "
    "first value, so the draws are wrong."
)
FROZEN_BOUND_FIX = "Register 'unconstrain' for it with reparam.apply, and sample again."


def guide_draws(
    key: Array, guide: Callable, params: dict[str, Any], target: Target, count: int
) -> dict[str, Array]:
    """Draws of a guide's sites."""
    if isinstance(guide, AutoLaplaceApproximation):
        # Called as a function, this guide gives only the mode.
        return guide.sample_posterior(key, params, sample_shape=(count,))
    predictive = Predictive(WholeData(guide), params=params, num_samples=count)
    return predictive(key, *target.call.args, **target.call.kwargs)


def _is_rerun(target: Target) -> bool:
    rerun: list[bool] = []
    jax.eval_shape(lambda: rerun.append(reruns_model(target.call.initial_trace(init_to_feasible))))
    return rerun[0]


def with_frozen_bounds(mcmc: MCMC, target: Target) -> list[str]:
    """The flat latents whose bounds move, unless NumPyro reran the model to report their draws."""
    sites = target.sites
    names = [n for n in target.names("latent") if sites[n].family is ImproperUniform]
    names = [name for name in names if sites[name].parents]
    return [] if not names or isinstance(mcmc.sampler, NUTS) or _is_rerun(target) else names


def target_of(mcmc: MCMC, model: Callable | None) -> Target:
    """That of a finished run. `model` stands in for the kernel's own."""
    if mcmc.last_state is None:
        raise ReparamError("this MCMC has no draws. Call its run method first.")
    if (model := model or getattr(mcmc.sampler, "model", None)) is None:
        raise ReparamError("this MCMC's kernel holds no model. Pass it as model=.")
    return Target.of(model, *run_arguments(mcmc), check_data=False)


@full_precision()
def to_arviz(
    result: Any,
    guide: Any = None,
    *,
    model: Callable | None = None,
    rng_key: Array | None = None,
    num_chains: int = 1,
    num_samples: int = 1000,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
    coords: dict[str, Any] | None = None,
    dims: dict[str, list[str]] | None = None,
    pointwise: bool | None = None,
) -> Any:
    """An ArviZ `DataTree` from `to_arviz(mcmc)` or `to_arviz(svi_result, guide, model_args=...)`.

    `posterior` has the original names. New sites are in `coordinates`, with their terms in
    `log_jacobian`.

    Args:
        result: An `MCMC` that has run, or SVI's result or its `params`.
        guide: The guide that SVI trained.
        model: The model, if the kernel or the guide does not hold it.
        rng_key: For a guide's draws.
        num_chains: A guide's draws are independent. This only shapes them like those of MCMC.
        num_samples: A guide's draws for each chain.
        model_args: The model's positional arguments under SVI. An `MCMC` remembers its own.
        model_kwargs: Likewise, its keyword arguments.
        coords: Labels for each dimension, as in ArviZ. A plate is a dimension.
        dims: Names for the axes of a site or of an argument, as in ArviZ.
        pointwise: Whether to store `log_likelihood` and `log_prior`. By default each is stored
            unless it would hold over 2^25 numbers.

    Returns:
        A `DataTree`, with `log_likelihood`, `log_prior`, the data and the sampler's statistics as
        well.

    Raises:
        ReparamError: If a registered map fails at the draws, which are then in its `.tree`. Or if
            NumPyro has reported a site's draws with a bound that it left frozen.

    Example:
        >>> model = reparam.apply(lambda: numpyro.sample("x", dist.Gamma(3, 2)), {"x": "log"})
        >>> mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=200, num_samples=200)
        >>> mcmc.run(key)
        >>> tree = reparam.to_arviz(mcmc)
        >>> list(tree["posterior"]), list(tree["coordinates"])
        (['x'], ['x_log'])
    """
    if isinstance(result, MCMC):
        target = target_of(result, model)
        for name in with_frozen_bounds(result, target):
            raise ReparamError(f"Site {name!r}: {FROZEN_BOUND} {FROZEN_BOUND_FIX}")
        draws, stats, params = result.get_samples(group_by_chain=True), stats_of_mcmc(result), {}
    else:
        params = getattr(result, "params", result)
        if not isinstance(params, dict) or guide is None or not (model or hasattr(guide, "model")):
            raise ReparamError(
                "cannot convert this result. Call to_arviz(mcmc) or to_arviz(svi_result, guide), "
                "with model= if the guide is hand-written."
            )
        require_counts(num_chains=num_chains, num_samples=num_samples)
        require_key(key := jax.random.key(0) if rng_key is None else rng_key)
        call = Call.of(model or guide.model, model_args, model_kwargs)
        whole = handlers.substitute(WholeData(call.model), params)
        target = Target.of(whole, call.args, call.kwargs, check_data=False)
        flat = guide_draws(key, guide, params, target, num_chains * num_samples)
        draws = {
            n: v.reshape(num_chains, num_samples, *v.shape[1:])
            for n, v in flat.items()
            if hasattr(v, "shape")
        }
        stats = {}
    latents = {
        name: draws[name]
        for name in target.names("latent", "discrete")
        if name in draws and draws[name].shape[2:] == target.sites[name].shape
    }
    for name in set(target.names("latent")) - set(latents):
        raise ReparamError(
            f"Site {name!r}: the result has no draws of it. Pass the model that was fitted."
        )
    count = math.prod(next(iter(draws.values())).shape[:2])
    converter = Converter(target, count, coords, dims, pointwise, discrete=latents)
    convert, maps = converter.compile(), RoundTripCheck(target)
    tree = convert(latents, stats)
    if own := [name for name in target.structure.params if name in params]:
        tree[TRAINED_PARAMS] = converter.dataset({n: params[n] for n in own}, TRAINED_PARAMS)
    maps.require(tree)
    return tree
