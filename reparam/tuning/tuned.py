"""`tune`, and the model that it returns."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from reparam import storage
from reparam.errors import ReparamError, require_counts
from reparam.keys import generator, require_key
from reparam.model.call import Call
from reparam.progress import Progress
from reparam.pytree import Array, Record, Shape, static
from reparam.sampler.sampler import Sampler
from reparam.target import Target
from reparam.target.starts import Starts
from reparam.transport.coordinates import Coordinates
from reparam.transport.transported import Transported
from reparam.tuning.report import TuningReport, summarize
from reparam.tuning.settings import Settings
from reparam.tuning.stages import first_coordinates, warm_up
from reparam.tuning.state import TuningState


class Tuning(Record, tag="Tuning"):
    """All that a tuned model holds besides the model itself."""

    coordinates: Coordinates
    report: TuningReport
    name: str = static()
    shapes: tuple[tuple[str, Shape], ...] = static()


class Tuned(Transported):
    """An ordinary NumPyro model, in coordinates where its posterior is nearly standard normal."""

    def __init__(self, model: Callable, tuning: Tuning) -> None:
        super().__init__(model, tuning.coordinates, tuning.name)
        self._tuning, self.report = tuning, tuning.report

    def save(self, path: storage.PathLike) -> None:
        """Write the coordinates to a file that holds data and no code."""
        storage.write(path, self._tuning)

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def _shapes(target: Target) -> dict[str, Shape]:
    return {n: target.sites[n].shape for n in target.names("latent", "discrete", "observed")}


def site_name(target: Target) -> str:
    """A name for a tuned model's one site, which the model does not use."""
    name = "tuned"
    while name in target.sites:
        name += "_"
    return name


def run_tuning(
    rng_key: Array,
    target: Target,
    init_strategy: Callable | None,
    num_chains: int,
    max_tree_depth: int,
    bar: Progress,
) -> tuple[Tuned, Sampler, TuningState]:
    """The tuned model, and the sampler and chains that found it."""
    require_counts(num_chains=num_chains, max_tree_depth=max_tree_depth)
    rng, settings = generator(rng_key), Settings()
    target.require_exact("tuning")
    starts, coordinates = Starts(target, init_strategy), first_coordinates(target, settings)
    bar.total += settings.planned_draws
    sampler = Sampler(starts, coordinates, max_tree_depth, bar.advance)
    state = warm_up(rng, sampler, settings, coordinates, num_chains)
    tuning = Tuning(
        state.coordinates.replace(transform=state.coordinates.transform.pruned()),
        summarize(state, target.structure, sampler.gradients),
        site_name(target),
        tuple(_shapes(target).items()),
    )
    # The stored draws are no longer needed.
    state = state._replace(fit=state.fit._replace(scores=None), windows=())
    return Tuned(target.call.model, tuning), sampler, state


def tune(
    rng_key: Array,
    model: Callable,
    *,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
    init_strategy: Callable | None = None,
    num_chains: int = 4,
    max_tree_depth: int = 10,
    progress_bar: bool = True,
) -> Tuned:
    """`model`, in coordinates found from short runs of NUTS. It warns if there are several modes.

    Args:
        rng_key: A JAX key. The same key gives the same result.
        model: A NumPyro model.
        model_args: Its positional arguments.
        model_kwargs: Its keyword arguments.
        init_strategy: Where chains start, as in `nuts`.
        num_chains: The number of chains.
        max_tree_depth: A path has fewer than `2 ** max_tree_depth` steps.
        progress_bar: Whether to show one.

    Returns:
        An ordinary NumPyro model, with a `report` of what was chosen and a `save` method.
    """
    require_key(rng_key)
    target = Target.of(model, model_args, model_kwargs)
    with Progress(total=0, desc="tuning", disable=not progress_bar) as bar:
        tuned, _, state = run_tuning(
            rng_key, target, init_strategy, num_chains, max_tree_depth, bar
        )
    if not state.modes.is_settled:
        warnings.warn(f"{state.modes.summary} A sampler may miss some of the mass.", stacklevel=2)
    return tuned


def load(
    path: storage.PathLike,
    model: Callable | None = None,
    *,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Read a saved flow, or saved coordinates for `model`, whose sites and shapes must match.

    Args:
        path: A file from a tuned model's `save`, or from `flows.save`.
        model: The plain model that was tuned, or None for a flow.
        model_args: Its positional arguments. If it needs some and has none, its latent sites are
            checked when it is run.
        model_kwargs: Its keyword arguments.
    """
    content = storage.read(path)
    if not isinstance(content, Tuning):
        if model is not None:
            raise ReparamError(f"{path} holds a flow, which needs no model. Call load(path).")
        return content
    if model is None:
        raise ReparamError(f"{path} holds coordinates and no code. Call load(path, model).")
    call = Call.of(model, model_args, model_kwargs)
    parameters = inspect.signature(model).parameters.values()
    needs_arguments = any(
        p.default is p.empty and p.kind < p.VAR_KEYWORD and p.kind != p.VAR_POSITIONAL
        for p in parameters
    )
    if call.args or call.kwargs or not needs_arguments:
        saved, now = dict(content.shapes), _shapes(Target.of(model, call.args, call.kwargs))
        for name in saved | now:
            if saved.get(name) != now.get(name):
                then, here = (
                    f"has shape {s[name]}" if name in s else "is absent" for s in (saved, now)
                )
                raise ReparamError(
                    f"Site {name!r}: it {then} in {path}, and {here} in this model. Pass the model "
                    "and arguments that were tuned, or tune again."
                )
    return Tuned(model, content)
