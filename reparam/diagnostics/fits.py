"""The ordinary fits that the diagnostics make, with no coordinates but the user's own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpyro import optim
from numpyro.infer import SVI, Trace_ELBO

from reparam.errors import ReparamError
from reparam.inference.converter import Converter
from reparam.inference.round_trips import RoundTripCheck
from reparam.inference.stats import stats_of
from reparam.inference.trees import to_arviz
from reparam.keys import generator
from reparam.progress import Progress
from reparam.pytree import Array
from reparam.sampler.driver import Adaptation, Draws
from reparam.sampler.sampler import Plan, Sampler
from reparam.target import Target
from reparam.target.starts import Starts
from reparam.transforms.stack import Stack
from reparam.transport.coordinates import Coordinates

_MAX_TREE_DEPTH = 10


def fit_by_nuts(
    key: Array, target: Target, adaptation: Adaptation, chains: int, count: int, progress_bar: bool
) -> Any:
    """The `DataTree` of `count` draws per chain, after NumPyro's own warm-up."""
    rng, total = generator(key), adaptation.num_warmup + count
    identity = Coordinates(target.layout, {}, Stack(event_dim=1))
    converter = Converter(target, chains * count)
    with Progress(total=total, desc="sampling", disable=not progress_bar) as bar:
        sampler = Sampler(
            Starts(target), identity, chains, _MAX_TREE_DEPTH, bar.advance, adaptation
        )
        positions = sampler.find_starts(rng, identity, chains)
        convert = converter.compile(identity)
        plans = [Plan(identity, np.zeros(total))] * chains
        draws = sampler.run(rng, plans, positions)
    kept = Draws(*(field[:, -count:] for field in draws))
    tree = convert(kept.z, stats_of(kept, _MAX_TREE_DEPTH), identity)
    RoundTripCheck(target).require(tree)
    return tree


def run_svi(
    key: Array, target: Target, guide: Callable, num_steps: int, progress_bar: bool = False
) -> tuple[Any, dict[str, Any]]:
    """`guide(model)` and its params, after steps whose size decays so that the fit settles."""
    if hasattr(guide, "model"):
        raise ReparamError(
            "guide is already tied to one model. Pass its class, such as AutoNormal, or a "
            "function that takes a model and returns a guide."
        )

    def rate(step: Any) -> Any:
        return 0.03 * 0.02 ** (step / num_steps)

    model, args, kwargs = target.call.model, target.call.args, target.call.kwargs
    svi = SVI(model, guide(model), optim.ClippedAdam(rate, clip_norm=100.0), Trace_ELBO(16))
    result = svi.run(key, num_steps, *args, progress_bar=progress_bar, stable_update=True, **kwargs)
    return svi.guide, result.params


def fit_by_svi(
    key: Array, target: Target, guide: Callable, num_steps: int, count: int, progress_bar: bool
) -> Any:
    """The `DataTree` of `count` draws from a fitted guide."""
    fitted, params = run_svi(key, target, guide, num_steps, progress_bar)
    call = target.call
    arguments: dict[str, Any] = {"model_args": call.args, "model_kwargs": call.kwargs}
    return to_arviz(params, fitted, model=call.model, rng_key=key, num_samples=count, **arguments)
