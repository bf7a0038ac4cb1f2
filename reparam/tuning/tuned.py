"""`tune`, and the model that it returns."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from reparam import storage
from reparam.errors import ReparamError, require_counts
from reparam.model.chart import Chart
from reparam.model.survey import Call, Survey, survey
from reparam.model.transported import Transported
from reparam.pytree import Array, Record, Shape, static
from reparam.transforms.base import Transform
from reparam.tuning.refit import Fitted
from reparam.tuning.report import TuningReport, summarize
from reparam.tuning.warmup import ITERATIONS, Warmup


class Tuning(Record, tag="Tuning"):
    """All that a tuned model holds besides the model itself."""

    chart: Chart
    transform: Transform
    report: TuningReport
    name: str = static()
    shapes: tuple[tuple[str, Shape], ...] = static()


class Tuned(Transported):
    """An ordinary NumPyro model, in coordinates where its posterior is nearly standard normal."""

    def __init__(self, model: Callable, tuning: Tuning) -> None:
        super().__init__(model, tuning.chart, tuning.transform, tuning.name)
        self._tuning, self.report = tuning, tuning.report

    def save(self, path: storage.PathLike) -> None:
        """Write the coordinates to a file that holds data and no code."""
        storage.write(path, self._tuning)

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def _shapes(found: Survey) -> dict[str, Shape]:
    return {name: found.sites[name].shape for name in found.names("latent", "discrete", "observed")}


@contextmanager
def progress(total: int, *, shown: bool) -> Iterator[tuple[tqdm, Callable[[int], None]]]:
    """A progress bar that makes room for windows that were not planned."""
    with tqdm(total=total, desc="tuning", disable=not shown) as bar:

        def advance(count: int) -> None:
            bar.total = max(bar.total, bar.n + count)
            bar.update(count)

        yield bar, advance


def warm_up(
    key: Array, call: Call, num_chains: int, max_tree_depth: int, advance: Callable[[int], None]
) -> tuple[Tuned, Warmup]:
    """The tuned model, and the chains that were run to find it."""
    require_counts(num_chains=num_chains, max_tree_depth=max_tree_depth)
    found = survey(call)
    found.require_whole_data("tuning")
    warmup = Warmup(key, call, found, num_chains, max_tree_depth, advance)
    # Early draws may overflow. Every fit is checked before it is used.
    with np.errstate(all="ignore"):
        warmup.run()
    name, coordinates = "tuned", warmup.fitted.coordinates
    while name in found.sites:
        name += "_"
    shapes, report = tuple(_shapes(found).items()), summarize(warmup)
    warmup.fitted = Fitted(coordinates)  # Frees the stored scores.
    return Tuned(
        call.model, Tuning(coordinates.chart, coordinates.pruned(), report, name, shapes)
    ), warmup


def tune(
    rng_key: Array,
    model: Callable,
    *,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
    num_chains: int = 4,
    max_tree_depth: int = 10,
    progress_bar: bool = True,
) -> Tuned:
    """`model`, in coordinates found from short runs of NUTS. Its `report` says what they are."""
    call = Call.of(model, model_args, model_kwargs)
    with progress(ITERATIONS, shown=progress_bar) as (_, advance):
        return warm_up(rng_key, call, num_chains, max_tree_depth, advance)[0]


def load(
    path: storage.PathLike,
    model: Callable | None = None,
    *,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Read a saved flow, or saved coordinates for `model`, whose sites and shapes must match.

    If the model needs arguments and none are given, its latent sites are checked when it is run.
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
        saved, now = dict(content.shapes), _shapes(survey(call, dependencies=False))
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
