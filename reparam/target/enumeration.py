"""Summing discrete latents out, and refusing a model where that would be wrong."""

import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
lazy from numpyro.contrib import funsor

from reparam.errors import ReparamError
from reparam.model.call import Call
from reparam.model.init import init_anywhere
from reparam.model.internals import Message, only
from reparam.programs import run_once
from reparam.pytree import Array
from reparam.target.structure import Structure

_GIBBS = "sample the model with NumPyro's DiscreteHMCGibbs"
_ATTEMPTS = 4


def _free_axis(structure: Structure) -> int:
    """The first axis to the left of every plate."""
    return min((f.dim for site in structure.sites.values() for f in site.frames), default=0) - 1


def draw_discrete(key: Array, model: Callable[[], Any], structure: Structure) -> dict[str, Array]:
    """The discrete latents, from their posterior given the data and the latents that are set."""
    listed = funsor.config_enumerate(handlers.seed(model, 0))
    drawn = funsor.infer_discrete(listed, _free_axis(structure), temperature=1, rng_key=key)
    with only([]), warnings.catch_warnings():
        # funsor asks for this whatever JAX's precision is.
        warnings.filterwarnings("ignore", "Explicitly requested dtype float64")
        trace = handlers.trace(drawn).get_trace()
    return {
        n: trace[n]["value"].reshape(structure.sites[n].shape) for n in structure.names("discrete")
    }


def summed_out(model: Callable[[], Any], structure: Structure) -> tuple[Array, dict[str, Message]]:
    """The log density with the discrete latents summed out, and the trace that lists them."""
    model = funsor.enum(funsor.config_enumerate(handlers.seed(model, 0)), _free_axis(structure))
    with only([]):
        return funsor.log_density(model, (), {}, {})


def _require_plates(structure: Structure) -> None:
    for name, site in structure.sites.items():
        plated = {frame.dim for frame in site.frames}
        for dim in range(site.step_axes - len(site.batch_shape), 0):
            if site.batch_shape[dim] > 1 and dim not in plated:
                raise ReparamError(
                    f"Site {name!r}: its axis {dim}, of size {site.batch_shape[dim]}, is in no "
                    f"plate, so the discrete {structure.names('discrete')[0]!r} cannot be summed "
                    f"out. Put the site in numpyro.plate(..., {site.batch_shape[dim]}, dim={dim}), "
                    "or call .to_event() on its distribution."
                )


def _agrees(name: str, drawn: dict[str, Message], listed: dict[str, Message]) -> Array:
    """Whether a site's terms in a plain run are among its terms for all discrete values."""
    plain, terms = (trace[name]["fn"].log_prob(trace[name]["value"]) for trace in (drawn, listed))
    for dim, parent in listed[name]["infer"]["dim_to_name"].items():
        if drawn.get(parent, {}).get("type") == "sample":
            values = listed[parent]["value"].reshape(-1, *[1] * (-dim - 1))
            terms = jnp.where(values == drawn[parent]["value"], terms, 0.0).sum(dim, keepdims=True)
    if terms.size != plain.size:
        return False
    close = jnp.isclose(terms.ravel(), plain.ravel(), 1e-3, 1e-3)
    return (close | ~jnp.isfinite(plain.ravel())).all()


def _require_broadcasting(call: Call, structure: Structure) -> None:
    """Enumeration runs the model once on every value, which needs code that broadcasts."""
    sites, discrete = structure.sites, set(structure.names("discrete"))
    # In a `scan`, NumPyro renames the first steps and reuses axes.
    looped = {name for name in discrete if sites[name].loop}
    children = [
        name
        for name, site in sites.items()
        if site.kind != "deterministic"
        and (site.parents | site.inputs) & discrete
        and not (site.loop or (site.parents | site.inputs) & looped)
    ]

    def attempt(key: Array) -> dict[str, Array]:
        drawn = call.initial_trace(init_anywhere, key)
        values = {name: drawn[name]["value"] for name in structure.names("latent")}
        listed = summed_out(handlers.substitute(call, values), structure)[1]
        return {name: _agrees(name, drawn, listed) for name in children}

    names = ", ".join(map(repr, structure.names("discrete")))
    try:
        verdicts = run_once(
            lambda: jax.lax.map(attempt, jax.random.split(jax.random.key(0), _ATTEMPTS))
        )
    except ReparamError:
        raise
    except Exception as error:
        # The model has just run with one value for each of them, so enumeration is the cause.
        raise ReparamError(
            f"Site {names}: the model fails when it is run on all of the discrete values at once "
            f"({type(error).__name__}: {error}). Make its code broadcast over axes on the left, "
            f"as numpyro.ops.indexing.Vindex does, or {_GIBBS}."
        ) from error
    for name in children:
        if not np.all(verdicts[name]):
            raise ReparamError(
                f"Site {name!r}: it mixes the elements of a plate that holds a discrete latent, "
                f"or does not broadcast over that latent's values, so {names} cannot be summed "
                f"out. Let each element use only its own value, or {_GIBBS}."
            )


def require_summable(call: Call, structure: Structure) -> None:
    """Refuse a model whose discrete latents enumeration would get wrong."""
    discrete = structure.names("discrete")
    for name in discrete:
        if not structure.sites[name].enumerable:
            raise ReparamError(
                f"Site {name!r}: it is a discrete latent, and a "
                f"{structure.sites[name].family.__name__} has no list of values to sum over. Pass "
                "its data if it is observed. Otherwise sum it out by hand in a factor, or give it "
                f"a finite support, and then either enumerate it here or {_GIBBS}."
            )
    if not discrete:
        return
    if importlib.util.find_spec("funsor") is None:
        raise ReparamError(
            f"Site {discrete[0]!r}: summing out a discrete latent needs funsor. Run "
            f"`pip install funsor`, or {_GIBBS}."
        )
    _require_plates(structure)
    _require_broadcasting(call, structure)
