"""Conversion of draws to an ArviZ `DataTree`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import MCMC, Predictive
from numpyro.infer.autoguide import AutoLaplaceApproximation
from numpyro.primitives import Messenger

from reparam.devices import Spread
from reparam.errors import ReparamError, require_counts
from reparam.model.handler import Plain
from reparam.model.internals import Message, run_arguments
from reparam.model.survey import Call, SiteInfo, Survey, survey
from reparam.pytree import Array, is_traced

Groups = dict[str, dict[str, Array]]
# How many numbers are in flight at once, and how many go into a pointwise group unasked.
_BATCH_NUMBERS = 2**21
_MOST_POINTWISE = 2**25
_STATS = {
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
}


class _WholeData(Messenger):
    """Turns subsampling off."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate":
            msg["args"], msg["value"] = (msg["args"][0], None), jnp.arange(msg["args"][0])


def _plate_dims(name: str, site: SiteInfo, ndim: int, event_dim: int) -> list[str]:
    dims = [f"{name}_dim_{i}" for i in range(ndim)]
    for frame in site.frames:
        axis = ndim - event_dim + frame.dim
        if axis >= 0 and site.shape[axis] == frame.size and frame.name not in ("chain", "draw"):
            dims[axis] = frame.name
    return dims


class Converter:
    """Derives every group from draws of a model's latent sites. It compiles in the background."""

    def __init__(
        self,
        call: Call,
        given: set[str],
        draws: int,
        pointwise: bool | None,
        plain: Survey | None = None,
    ) -> None:
        self.call, self.found = call, survey(call, dependencies=False)
        self.plain = plain or survey(call.under(Plain), dependencies=False)
        self.latents = [name for name in self.found.names("latent", "discrete") if name in given]
        for name in set(self.found.names("latent")) - given:
            raise ReparamError(
                f"Site {name!r}: the result has no draws of it. Pass the model that was fitted."
            )
        # Whatever depends on a latent that was summed out has no one value per draw.
        self.unknown = set(self.found.names("discrete")) - given
        sizes = {name: math.prod(site.shape) for name, site in self.found.sites.items()}
        observations = sum(sizes[name] for name in self.found.names("observed"))
        unknowns = sum(math.prod(self.plain.sites[n].shape) for n in self.plain.names("latent"))
        counts = {"log_likelihood": observations, "log_prior": unknowns}
        large = [group for group, count in counts.items() if count * draws > _MOST_POINTWISE]
        self.skipped = large if pointwise is None else [] if pointwise else list(counts)
        self.batch = min(max(_BATCH_NUMBERS // sum(sizes.values()), 1), draws)
        self.observed: dict[str, Array] = {}
        sites = self.found.sites
        example = {n: np.zeros((self.batch, *sites[n].shape), sites[n].dtype) for n in self.latents}
        self._derive = Spread(lambda batch: jax.lax.map(self._groups, batch), example, local=True)

    def _known(self, name: str, found: Survey) -> bool:
        site = found.sites[name]
        return name not in self.unknown and not (site.parents | site.inputs) & self.unknown

    def _groups(self, latents: dict[str, Array]) -> Groups:
        trace, sites = self.call.trace(latents), self.found.sites
        values = {
            name: trace[name]["value"] for name in sites if self._known(name, self.found)
        } | latents
        own = {n: values[n] for n in self.plain.names("latent", "discrete") if n in values}
        plain = self.call.under(Plain).trace(own)
        self.observed = {name: trace[name]["value"] for name in self.found.names("observed")}
        scored = self.found.names("observed")
        groups = {
            "derived": {n: values[n] for n in self.found.names("deterministic") if n in values},
            "log_jacobian": {
                name: trace[name]["fn"].log_jacobian(latents[name])
                for name in latents
                if sites[name].role == "new"
            },
            "log_prior": {
                n: plain[n]["fn"].log_prob(own[n]) for n in own if self._known(n, self.plain)
            },
            "log_likelihood": {
                n: trace[n]["fn"].log_prob(values[n]) for n in scored if n in values
            },
        }
        return {group: arrays for group, arrays in groups.items() if group not in self.skipped}

    def _derive_all(self, draws: dict[str, np.ndarray]) -> Groups:
        lead = draws[self.latents[0]].shape[:2]
        flat = {n: draws[n].reshape(-1, *self.found.sites[n].shape) for n in self.latents}
        total, groups = math.prod(lead), None
        for start in range(0, total, self.batch):
            rows = np.minimum(np.arange(start, start + self.batch), total - 1)
            (part,) = self._derive([({name: array[rows] for name, array in flat.items()},)])
            groups = groups or jax.tree.map(
                lambda x: np.empty((total, *x.shape[1:]), x.dtype), part
            )
            for whole, piece in zip(jax.tree.leaves(groups), jax.tree.leaves(part)):
                whole[rows] = piece
        if is_traced(self.observed):
            first = {name: array[0] for name, array in flat.items()}
            self.observed = jax.jit(
                lambda: {n: self.call.trace(first)[n]["value"] for n in self.observed}
            )()
        return jax.tree.map(lambda x: x.reshape(*lead, *x.shape[1:]), groups)

    def tree(
        self,
        draws: dict[str, Array],
        stats: dict[str, Array],
        coords: dict[str, Any] | None = None,
        dims: dict[str, list[str]] | None = None,
    ) -> Any:
        """The `DataTree` for draws with chain and draw axes."""
        import xarray
        from arviz_base import dict_to_dataset

        sites = self.found.sites
        draws = {
            n: np.asarray(v)
            for n, v in draws.items()
            if n in sites and v.shape[2:] == sites[n].shape
        }
        groups = self._derive_all(draws)
        values = groups.pop("derived") | draws
        groups |= {
            "posterior": {n: values[n] for n in sites if n in values and sites[n].role != "new"},
            "coordinates": {n: values[n] for n in sites if n in values and sites[n].role == "new"},
            "observed_data": {n: v for n, v in self.observed.items() if not sites[n].inputs},
            "sample_stats": stats,
        }
        datasets = {}
        for group, arrays in groups.items():
            lead = [] if group == "observed_data" else ["chain", "draw"]
            named: dict[Any, Any] = {}
            for name, array in arrays.items() if group != "sample_stats" else ():
                site = sites[name] if sites[name].role == "new" else self.plain.sites[name]
                own = (dims or {}).get(name) or _plate_dims(
                    name, site, len(site.shape), site.event_dim
                )
                named[label(name)] = list(map(label, own[: np.ndim(array) - len(lead)]))
            data = {label(name): np.asarray(array) for name, array in arrays.items()}
            for name in arrays:
                if name in ("chain", "draw") or (label(name) != name and label(name) in arrays):
                    raise ReparamError(
                        f"Site {name!r}: ArviZ cannot hold this name here. Rename the site."
                    )
            if data:
                datasets[group] = dict_to_dataset(
                    data, coords=coords, dims=named, sample_dims=lead, check_conventions=False
                )
        tree = xarray.DataTree.from_dict(datasets)
        if self.skipped:
            tree.attrs["note"] = (
                f"{' and '.join(self.skipped)} left out. Pass pointwise=True to keep all."
            )
        return tree


def label(name: str) -> str:
    """A `DataTree` reads the slash that `scope` adds as a path."""
    return name.replace("/", ".")


def guide_draws(
    key: Array, guide: Callable, params: dict[str, Any], call: Call, count: int
) -> dict[str, Array]:
    """Draws of a guide's sites."""
    if isinstance(guide, AutoLaplaceApproximation):
        # Called as a function, this guide gives only the mode.
        return guide.sample_posterior(key, params, sample_shape=(count,))
    return Predictive(_WholeData(guide), params=params, num_samples=count)(
        key, *call.args, **call.kwargs
    )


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
    `log_jacobian`. A hand-written guide also needs `model`. A guide's draws are independent;
    `num_chains` only shapes them like those of an MCMC run. Unless `pointwise` is set,
    `log_likelihood` and `log_prior` are each left out if they would hold over 2^25 numbers.
    """
    if isinstance(result, MCMC):
        if result.last_state is None:
            raise ReparamError("this MCMC has no draws. Call its run method first.")
        kernel = getattr(result.sampler, "inner_kernel", result.sampler)
        call = Call.of(model or kernel.model, *run_arguments(result))
        draws = result.get_samples(group_by_chain=True)
        stats = {
            _STATS.get(k, k): v for k, v in result.get_extra_fields(group_by_chain=True).items()
        }
        if "potential_energy" in stats:
            stats["lp"] = -stats.pop("potential_energy")
        stats = {name: value for name, value in stats.items() if hasattr(value, "shape")}
    else:
        params = getattr(result, "params", result)
        if not isinstance(params, dict) or guide is None or not (model or hasattr(guide, "model")):
            raise ReparamError(
                "cannot convert this result. Call to_arviz(mcmc) or to_arviz(svi_result, guide), "
                "with model= if the guide is hand-written."
            )
        require_counts(num_chains=num_chains, num_samples=num_samples)
        call = Call.of(model or guide.model, model_args, model_kwargs)
        key = jax.random.key(0) if rng_key is None else rng_key
        flat = guide_draws(key, guide, params, call, num_chains * num_samples)
        draws = {
            n: v.reshape(num_chains, num_samples, *v.shape[1:])
            for n, v in flat.items()
            if hasattr(v, "shape")
        }
        call, stats = call.under(_WholeData).under(handlers.substitute, data=params), {}
    count = math.prod(next(iter(draws.values())).shape[:2])
    return Converter(call, set(draws), count, pointwise).tree(draws, stats, coords, dims)
