"""`nuts`: tune, sample, and say whether the result can be trusted."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from reparam.errors import require_counts
from reparam.inference.health import assess
from reparam.inference.trees import Converter
from reparam.model.survey import Call
from reparam.pytree import Array
from reparam.tuning.engine import Draws, Plan
from reparam.tuning.tuned import progress, warm_up
from reparam.tuning.warmup import ITERATIONS, Warmup

# A run with more divergences than this counts as warm-up, and is redone with a smaller step.
_TOLERATED = 0.001
_SHRINKS = (1.0, 0.8, 0.55, 0.3)


def _sample(warmup: Warmup, count: int, bar: tqdm, advance: Callable[[int], None]) -> Draws:
    positions, tolerated = warmup.positions, _TOLERATED * count * warmup.chains
    for shrink in _SHRINKS:
        bar.total = bar.n + count
        plan = Plan(warmup.fitted.coordinates, np.full(count, np.log(shrink * warmup.step_size)))
        most = np.inf if shrink == _SHRINKS[-1] else tolerated
        draws, positions = warmup.engine.run(
            [plan] * warmup.chains, positions, advance, keep_u=False, most_divergences=most
        )
        if draws.diverging.sum() <= most:
            return draws
        del draws  # Frees this attempt before the next is stored.
    raise AssertionError("the last attempt has no limit")


def nuts(
    rng_key: Array,
    model: Callable,
    *,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
    num_chains: int = 4,
    num_samples: int = 1000,
    max_tree_depth: int = 10,
    progress_bar: bool = True,
    coords: dict[str, Any] | None = None,
    dims: dict[str, list[str]] | None = None,
    pointwise: bool | None = None,
) -> Any:
    """Find coordinates for `model`, freeze them, and sample it into a `DataTree`.

    Its `attrs` hold `healthy`, a `verdict`, the `tuning` report and `warmup_gradients`. An
    unhealthy run also warns.
    """
    require_counts(num_samples=num_samples)
    call = Call.of(model, model_args, model_kwargs)
    with progress(ITERATIONS + num_samples, shown=progress_bar) as (bar, advance):
        tuned, warmup = warm_up(rng_key, call, num_chains, max_tree_depth, advance)
        converter = Converter(call.to(tuned), {tuned.name}, num_chains * num_samples, pointwise)
        bar.set_description("sampling")
        draws = _sample(warmup, num_samples, bar, advance)
    stats = {name: value for name, value in draws._asdict().items() if name not in ("z", "u")}
    stats["tree_depth"] = np.ceil(np.log2(draws.n_steps + 1)).astype(int)
    tree = converter.tree({tuned.name: draws.z}, stats, coords, dims)
    health = assess(tree, converter.plain.names("latent"))
    verdict = health.verdict
    if not health.ok and draws.z.dtype == np.float32:
        verdict += " If the model needs more digits than float32 has, call numpyro.enable_x64()."
    spent = warmup.engine.gradients - int(draws.n_steps.sum())
    tree.attrs.update(
        healthy=int(health.ok), verdict=verdict, tuning=repr(tuned), warmup_gradients=spent
    )
    tree["sample_stats"].attrs["warmup_gradients"] = spent
    if not health.ok:
        warnings.warn(verdict, stacklevel=2)
    return tree
