"""`tune`, and the warm-up that it shares with `nuts` and the `NUTS` kernel."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from reparam.devices import full_precision
from reparam.errors import ReparamError, require_counts
from reparam.keys import generator, require_key
from reparam.model.call import Call
from reparam.model.forward import WholeData
from reparam.progress import Progress
from reparam.pytree import Array
from reparam.sampler.sampler import Sampler
from reparam.target import Target
from reparam.target.starts import Starts
from reparam.tuning.report import summarize
from reparam.tuning.resuming import resume
from reparam.tuning.settings import Settings
from reparam.tuning.stages import STAGES, Stages, add_chains, first_coordinates, warm_up
from reparam.tuning.state import TuningState
from reparam.tuning.tuned import Tuned, Tuning, site_name


def _target_and_tuning(call: Call) -> tuple[Target, Tuning | None]:
    """For a tuned model whose coordinates cover all its latents, the plain model's target."""
    if isinstance(tuned := call.model, Tuned):
        plain = Target.of(tuned.model, call.args, call.kwargs)
        if plain.layout.matches(tuned.coordinates.layout):
            return plain, tuned.tuning
    return Target.of(call.model, call.args, call.kwargs), None


def _whole(given: Target) -> Target:
    try:
        return Target.of(WholeData(given.call.model), given.call.args, given.call.kwargs)
    except (TypeError, ValueError) as error:
        if isinstance(error, ReparamError):
            raise
        raise ReparamError(
            f"Site {next(iter(given.structure.subsampled))!r}: the model fails when this plate is "
            f"not subsampled ({error}). Take its shapes from the plate's indices."
        ) from error


class Tuner:
    """Checks a model and plans its warm-up.

    `saved` is the tuning of a model that has been tuned before, and is not tuned again. If
    `whole_data`, a model that subsamples is `given`, and the `target` is the model without that.
    `site` is the name of the tuned model's one site.
    """

    def __init__(
        self,
        call: Call,
        init_strategy: Callable | None,
        num_chains: int,
        max_tree_depth: int,
        bar: Progress,
        *,
        whole_data: bool = False,
    ) -> None:
        require_counts(num_chains=num_chains, max_tree_depth=max_tree_depth)
        self.target, self.saved = _target_and_tuning(call)
        self.given = self.target
        if whole_data and self.given.structure.subsampled:
            self.target = _whole(self.given)
        self.target.require_exact("tuning")
        self.site = site_name(self.target) if self.saved is None else self.saved.name
        self.num_chains, self.settings = num_chains, Settings()
        self.first = first_coordinates(self.target, self.settings)
        if self.saved is not None:
            # With the shapes of a first tuning, it can use the programs that were compiled then.
            whitening = self.first.transform.holding(self.saved.coordinates.transform)
            self.first = self.saved.coordinates.replace(transform=whitening)
        bar.total += self.settings.planned_draws(tuned=self.saved is not None)
        self._starts = Starts(self.target, init_strategy)
        self.max_tree_depth, self.bar = max_tree_depth, bar
        self._starts.prepare()

    @cached_property
    def sampler(self) -> Sampler:
        """It starts to compile at its first use, so the caller may do other work meanwhile."""
        chains = min(self.num_chains, self.settings.chains)
        return Sampler(self._starts, self.first, chains, self.max_tree_depth, self.bar.advance)

    def run(self, rng_key: Array, stages: Stages = STAGES) -> tuple[Tuned, TuningState]:
        """The tuned model, and the state with every chain in the posterior."""
        rng, sampler, target = generator(rng_key), self.sampler, self.target
        # Early draws may overflow. Every fit is checked before it is used.
        with np.errstate(all="ignore"):
            if self.saved is None:
                state = warm_up(rng, sampler, self.settings, self.first, stages)
            else:
                state = resume(rng, sampler, self.settings, self.first, self.saved.report.step_size)
            state = add_chains(sampler, state, self.num_chains)
        tuning = self.saved or Tuning(
            state.coordinates.replace(transform=state.coordinates.transform.pruned()),
            summarize(state, target.structure, sampler.gradients),
            self.site,
        )
        return Tuned(target.call.model, tuning), state._replace(fit=state.fit._replace(scores=None))


def warn_of_modes(state: TuningState) -> None:
    """For callers that give no verdict on the draws."""
    if not state.modes.is_settled:
        warnings.warn(f"{state.modes.summary} A sampler may miss some of the mass.", stacklevel=4)


@full_precision()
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
        model: A NumPyro model. One that is tuned already is tuned afresh.
        model_args: Its positional arguments.
        model_kwargs: Its keyword arguments.
        init_strategy: Where chains start, as in `nuts`.
        num_chains: The number of chains, of which at most 8 are used.
        max_tree_depth: A path has fewer than `2 ** max_tree_depth` steps.
        progress_bar: Whether to show one.

    Returns:
        An ordinary NumPyro model, with a `report` of what was chosen and a `save` method.

    Raises:
        ReparamError: For any model that `nuts` refuses.

    Example:
        >>> def model():
        ...     numpyro.sample("x", dist.Normal(3, 0.1))
        >>> reparam.tune(key, model).save("tuned.npz")
        >>> reparam.load("tuned.npz", model).report.misfit < 0.01
        True
    """
    require_key(rng_key)
    require_counts(num_chains=num_chains)
    call = Call.of(model.model if isinstance(model, Tuned) else model, model_args, model_kwargs)
    with Progress(total=0, desc="tuning", disable=not progress_bar) as bar:
        tuner = Tuner(call, init_strategy, min(num_chains, Settings().chains), max_tree_depth, bar)
        tuned, state = tuner.run(rng_key)
    warn_of_modes(state)
    return tuned
