"""`predict`: prior and posterior predictive draws, as groups of a `DataTree`."""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from numpyro import handlers
lazy import xarray

from reparam.devices import full_precision
from reparam.errors import ReparamError, require_counts
from reparam.inference.arguments import numerical_arguments
from reparam.inference.batches import EachDraw
from reparam.inference.converter import TRAINED_PARAMS, Converter
from reparam.inference.dimensions import checked, label
from reparam.inference.likelihood import find_likelihood
from reparam.inference.redrawing import Redraws, choose
from reparam.keys import from_seed, generator, seeds
from reparam.model.call import Call
from reparam.model.forward import Forget, WholeData
from reparam.model.handler import Plain
from reparam.programs import run_once
from reparam.pytree import Array
from reparam.target import Target
from reparam.target.enumeration import draw_discrete


def _group(tree: Any, name: str) -> Any:
    return tree[name].data_vars if tree is not None and name in tree.children else {}


def _require_posterior(tree: Any) -> None:
    if "posterior" not in getattr(tree, "children", ()):
        raise ReparamError(
            f"the third argument is a {type(tree).__name__} with no posterior group. Pass the "
            "DataTree from reparam.nuts or reparam.to_arviz, or None for the prior alone."
        )


def _observations(target: Target) -> list[str]:
    """An observed value that latents determine is a term of the prior, and not data."""
    return [name for name in target.names("observed") if not target.sites[name].inputs]


def _require_simulable(target: Target, drawn: Collection[str]) -> None:
    for name in drawn:
        if target.sites[name].flat:
            raise ReparamError(
                f"Site {name!r}: its prior is improper, so it cannot be drawn. Give it a proper "
                "one, or keep its posterior draws."
            )
    data = {*_observations(target), *find_likelihood(target.structure, set()).sites}
    for name in target.names("factor", "observed"):
        site = target.sites[name]
        if name not in data and (touched := sorted((site.parents | site.inputs) & {*drawn})):
            warnings.warn(
                f"{touched[0]!r} is drawn without the term {name!r}. If that is part of its prior, "
                "the draws are not from the prior: write it as a distribution.",
                stacklevel=5,
            )


def _simulate(
    rng: np.random.Generator, target: Target, choice: Redraws, posterior: Any, lead: tuple[int, ...]
) -> dict[str, Array]:
    """The draws of every site that is not kept."""
    known = {*choice.kept, *choice.recovered, *choice.ignored}
    _require_simulable(target, [n for n in target.names("latent", "discrete") if n not in known])
    unobserved = set(target.structure.with_draws(choice.ignored)) - {*choice.kept, *choice.ignored}
    wanted = [name for name in target.sites if name in unobserved | {*_observations(target)}]
    forward = target.with_call(target.call.under(Forget, names=_observations(target)))

    def one(_: None, draw: tuple[dict[str, Array], Array]) -> dict:
        fitted, key = target.structure.turned(draw[0]), from_seed(draw[1])
        given = {name: fitted[name] for name in choice.kept}
        if choice.recovered:
            key, own = jax.random.split(key)
            at_draw = handlers.substitute(target.call, fitted)
            discrete = draw_discrete(own, at_draw, target.structure)
            given |= {name: discrete[name] for name in choice.recovered}
        trace = forward.trace(given, key)
        return {"draws": target.structure.turned({name: trace[name]["value"] for name in wanted})}

    needed = {*choice.kept, *(target.names("latent") if choice.recovered else ())}
    fitted = {n: posterior[label(n)].transpose("chain", "draw", ...).values for n in needed}
    draws = fitted, seeds(rng, *lead)
    each = EachDraw(one, None, jax.tree.map(lambda x: x[0, 0], draws), target.structure.numbers)
    results = each(None, draws)["draws"]
    return {name: results[name] for name in wanted}


def _observed_values(target: Target) -> dict[str, Array]:
    def values(latents: dict[str, Array]) -> dict[str, Array]:
        trace = target.trace(latents)
        return target.structure.turned({n: trace[n]["value"] for n in _observations(target)})

    sites = {name: target.sites[name] for name in target.names("latent", "discrete")}
    return run_once(values, {name: np.zeros(s.shape, s.dtype) for name, s in sites.items()})


def _is_same(x: np.ndarray, stored: Any) -> bool:
    if stored is None or x.shape != stored.shape:
        return False
    # Two programs may round differently.
    slack = 1e-5 * np.nanmax(np.abs(x.astype(float)), initial=0)
    return np.allclose(x, stored.values, 0, slack, equal_nan=True)


def _inherited(tree: Any, target: Target, kept: list[str], *, same_data: bool) -> tuple[dict, dict]:
    """The tree's `coords` and `dims`. With other data, only the kept latents' labels still hold."""
    coords: dict[str, Any] = {}
    dims, variables = {}, {**_group(tree, "observed_data"), **_group(tree, "posterior")}
    for name, site in target.sites.items():
        if (stored := variables.get(label(name))) is None:
            continue
        own = [dim for dim in stored.dims if dim not in ("chain", "draw")]
        if own and len(own) == len(site.shape) and not (site.kind == "observed" and site.inputs):
            dims[name] = own
            coords |= {
                dim: stored[dim].values
                for dim, size in zip(own, site.shape)
                if size == stored.sizes[dim] and (same_data or name in kept)
            }
    return coords, dims


def _has_same_data(tree: Any, target: Target, observations: dict[str, Array]) -> bool:
    observed = _group(tree, "observed_data")
    stored = [*observed.values(), *_group(tree, "constant_data").values()]
    return all(_is_same(x, observed.get(label(name))) for name, x in observations.items()) and all(
        any(_is_same(x, other) for other in stored)
        for x in numerical_arguments(target.call).values()
    )


def _plain_target(call: Call, tree: Any) -> Target:
    trained = _group(tree, TRAINED_PARAMS)

    def param(site: dict) -> Array:
        is_trained = site["type"] == "param" and label(site["name"]) in trained
        return trained[label(site["name"])].values if is_trained else None

    plain = handlers.substitute(WholeData(Plain(call.model)), substitute_fn=param)
    # The arguments are named by the signature.
    functools.update_wrapper(plain, call.model, assigned=(), updated=())
    return Target.of(plain, call.args, call.kwargs, check_data=False)


@full_precision()
def predict(
    rng_key: Array,
    model: Callable,
    tree: Any = None,
    *,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
    resample: Sequence[str] = (),
    prior: bool = False,
    predictions: bool = False,
    num_samples: int = 1000,
    coords: dict[str, Any] | None = None,
    dims: dict[str, list[str]] | None = None,
) -> Any:
    """Simulate the model's observed sites, for each posterior draw or from the prior.

    Args:
        rng_key: A JAX key.
        model: The model that was fitted: plain, applied or tuned.
        tree: From `nuts` or `to_arviz`. With None, only the prior is drawn.
        model_args: The model's positional arguments: the fitted data, or new ones. Observed values
            give only their shape, and may be None.
        model_kwargs: Its keyword arguments.
        resample: Latents to draw afresh given the others, as for new groups. Latents whose prior
            depends on them are drawn afresh too.
        prior: Whether to add `prior` and `prior_predictive` to a tree as well.
        predictions: Whether to store the draws as `predictions`, with the arguments in
            `predictions_constant_data`, and leave `posterior_predictive` as it is.
        num_samples: The number of draws from the prior.
        coords: Labels for each dimension. By default the tree's are used where they still hold.
        dims: Names for the axes of a site. By default they are the tree's.

    Returns:
        A copy of `tree` with `posterior_predictive`. That holds the observed sites, the latents
        that were drawn afresh, and the deterministic sites that differ from the posterior's.

    Raises:
        ReparamError: If there is nothing to simulate, a latent's shape has changed and it is not in
            `resample`, or an improper prior would have to be drawn.

    Example:
        >>> def model(y):
        ...     numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(3, 2))), obs=y)
        >>> tree = reparam.predict(key, model, model_args=(np.array([4, 5]),))
        >>> tree["prior_predictive"]["y"].shape
        (1, 1000, 2)
    """
    rng, call = generator(rng_key), Call.of(model, model_args, model_kwargs)
    require_counts(num_samples=num_samples)
    if tree is not None:
        _require_posterior(tree)
    target, (coords, dims) = _plain_target(call, tree), checked(coords, dims)
    posterior, observed = _group(tree, "posterior"), _group(tree, "observed_data")
    observations, choice = _observed_values(target), Redraws([], [], set())
    same_data = _has_same_data(tree, target, observations)
    if tree is not None:
        complete = same_data and len(observations) == len(observed)
        choice = choose(target, posterior, observed, resample, has_fitted_data=complete)
    own_coords, own_dims = _inherited(tree, target, choice.kept, same_data=same_data)
    converter = Converter(
        target, 1, own_coords | coords, own_dims | dims, False, discrete=target.names("discrete")
    )
    groups = {}
    if tree is None or prior:
        draws = _simulate(rng, target, Redraws([], [], set()), {}, (1, num_samples))
        data = {name for name in draws if name in observations or label(name) in observed}
        groups["prior"] = converter.dataset({n: x for n, x in draws.items() if n not in data})
        groups["prior_predictive"] = converter.dataset({n: draws[n] for n in draws if n in data})
    if tree is None:
        groups["observed_data"] = converter.dataset(observations, "observed_data")
    else:
        samples = {dim: tree["posterior"][dim].values for dim in ("chain", "draw")}
        draws = _simulate(rng, target, choice, posterior, tuple(map(len, samples.values())))
        new = {
            name: x
            for name, x in draws.items()
            if target.sites[name].kind != "deterministic"
            or not _is_same(x, posterior.get(label(name)))
        }
        if not new:
            raise ReparamError(
                "the model has no observed site to simulate. Write its likelihood with "
                "numpyro.sample(..., obs=), or name latents in resample."
            )
        name = "predictions" if predictions else "posterior_predictive"
        groups[name] = converter.dataset(new).assign_coords(samples)
        if predictions:
            constants = {
                name: converter.arguments[name] for name in converter.plan["constant_data"]
            }
            groups["predictions_constant_data"] = converter.dataset(constants, "constant_data")
    result = xarray.DataTree() if tree is None else tree.copy()
    result.update({name: xarray.DataTree(own) for name, own in groups.items() if own.data_vars})
    return result
