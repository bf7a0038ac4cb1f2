"""Which latents keep their posterior draws in a prediction, and which are drawn afresh."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reparam.errors import ReparamError, suggest
from reparam.inference.dimensions import label
from reparam.target import Target


def _require_latents(target: Target, resample: Sequence[str]) -> None:
    if isinstance(resample, str):
        raise ReparamError(f"resample is a string. Pass a list, such as [{resample!r}].")
    latents = target.names("latent", "discrete")
    for name in resample:
        site = target.sites.get(name)
        if site is not None and site.kind == "deterministic":
            raise ReparamError(
                f"Site {name!r}: it is deterministic, so it cannot be drawn afresh. Name the "
                f"latent that it varies with, among {sorted(site.inputs)}."
            )
        if site is None or site.kind == "factor":
            raise ReparamError(
                f"Site {name!r}: it is in resample, but is no latent of the model. Use the "
                f"original name of a registered site. {suggest(name, latents)}"
            )


class Redraws(NamedTuple):
    """The latents that are not simply drawn given their parents."""

    # Taken from the posterior.
    kept: list[str]
    # Discrete ones that were summed out, and that have to be drawn given the data.
    recovered: list[str]
    # Likewise, but no prediction needs them.
    ignored: set[str]


def _is_local(target: Target, name: str, children: list[str]) -> bool:
    """Whether a latent has a value for each row that it affects, as a mixture's label has."""
    own = math.prod(target.sites[name].batch_shape)
    return all(own >= math.prod(target.sites[child].batch_shape) for child in children)


def choose(
    target: Target,
    posterior: Mapping[str, Any],
    observed: Mapping[str, Any],
    resample: Sequence[str],
    *,
    has_fitted_data: bool,
) -> Redraws:
    """For a fit with this `posterior`, in which the `observed` sites were data."""
    _require_latents(target, resample)
    latents, parents = target.names("latent", "discrete"), target.exact_parents()
    fresh = set(resample)
    # In a `scan`, a site may depend on one that comes after it.
    while more := {name for name in latents if parents[name] & fresh} - fresh:
        fresh |= more
    rest = [name for name in latents if name not in fresh and label(name) not in observed]
    choice = Redraws([name for name in rest if label(name) in posterior], [], set())
    for name in rest:
        site = target.sites[name]
        if label(name) in posterior:
            if (shape := posterior[label(name)].shape[2:]) != site.shape:
                raise ReparamError(
                    f"Site {name!r}: its draws have shape {shape}, and it has shape {site.shape} "
                    f"for these arguments. For new groups, pass resample=[{name!r}]."
                )
            continue
        children = [child for child in parents if child != name and name in parents[child]]
        drawn = [child for child in children if child not in choice.kept]
        discrete = site.kind == "discrete"
        if not children or (discrete and drawn == children and _is_local(target, name, drawn)):
            continue
        if discrete and has_fitted_data:
            choice.recovered.append(name)
        elif discrete and not drawn:
            choice.ignored.add(name)
        else:
            remedy = (
                "the fitted data, from which it is recovered" if discrete else "the fitted model"
            )
            raise ReparamError(
                f"Site {name!r}: the posterior has no draws of it, and {children[0]!r} depends on "
                f"it. Pass {remedy}, or name it in resample to draw it from its prior."
            )
    return choice
