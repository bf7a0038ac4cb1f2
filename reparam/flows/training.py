"""Training a flow, by maximum likelihood or by Fisher divergence."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm
lazy import optax

from reparam.errors import ReparamError, require_counts
from reparam.flows.direct import ElementwiseAffine
from reparam.flows.distribution import FlowDistribution, weights_of, with_weights
from reparam.flows.layer import pull_back
from reparam.keys import generator
from reparam.programs import Effort, run_once
from reparam.pytree import Array
from reparam.transforms import supports
from reparam.transforms.base import Transform
from reparam.transforms.stack import Stack


class Fit(NamedTuple):
    """The result of `fit` or `fit_fisher`.

    Attributes:
        flow: The flow with the best held-out loss.
        train_losses: The loss on the training rows, by epoch.
        held_out_losses: That on the other rows. The first is that of the starting weights.

    Example:
        >>> data = np.random.default_rng(0).normal(50, 2, (500, 1))
        >>> flows.fit(key, flows.ElementwiseAffine(1), data, max_epochs=5).distribution.event_shape
        (1,)
    """

    flow: Stack
    train_losses: np.ndarray
    held_out_losses: np.ndarray

    @property
    def distribution(self) -> FlowDistribution:
        """The trained flow as a prior or a likelihood."""
        return FlowDistribution(self.flow)


def negative_log_likelihood(flow: Transform, data: Array) -> Array:
    """The mean over the rows of `data`."""
    return -FlowDistribution(flow).log_prob(data).mean()


def log_fisher_divergence(flow: Transform, draws: Array, scores: Array) -> Array:
    """log mean |z + score(z)|^2, which falls without limit as z becomes standard normal."""
    noise, pulled, _ = pull_back(flow, draws, scores)
    return jnp.log(jnp.mean(jnp.sum((noise + pulled) ** 2, -1)) + 1e-12)


@cache
def _adam() -> Any:
    return optax.chain(optax.clip_by_global_norm(10.0), optax.scale_by_adam())


def _optimizer(learning_rate: float | Callable) -> tuple[Any, float]:
    """Adam, and the factor on its updates. A constant stays outside, so that it can be changed."""
    if callable(learning_rate):
        return optax.chain(_adam(), optax.scale_by_learning_rate(learning_rate)), 1.0
    if np.ndim(learning_rate) or not 0 < learning_rate < math.inf:
        raise ReparamError(
            f"learning_rate is {learning_rate!r}. Pass a positive number or an optax schedule."
        )
    return _adam(), -learning_rate


@partial(jax.jit, static_argnums=(0, 1), compiler_options=dict(Effort.LESS.value))
def _epoch(
    loss: Callable,
    optimizer: Any,
    flow: Stack,
    state: Any,
    rate: Array,
    batches: tuple,
    held_out: tuple,
) -> tuple[Stack, Any, Array, Array]:
    def step(carry: tuple, batch: tuple) -> tuple[tuple, Array]:
        weights, state = carry
        value, gradient = jax.value_and_grad(lambda w: loss(with_weights(flow, w), *batch))(weights)
        updates, state = optimizer.update(gradient, state, weights)
        return ([w + rate * update for w, update in zip(weights, updates)], state), value

    (weights, state), values = jax.lax.scan(step, (weights_of(flow), state), batches)
    flow = with_weights(flow, weights)
    return flow, state, values.mean(), loss(flow, *held_out)


def _checked(flow: Stack, **arrays: Array) -> list[np.ndarray]:
    dim = FlowDistribution(flow).event_shape[0]
    checked: list[np.ndarray] = []
    for name, array in arrays.items():
        array = np.asarray(array, jnp.result_type(float))
        array = array[:, None] if array.ndim == 1 and dim == 1 else array
        if array.ndim != 2 or array.shape[1] != dim or len(array) < 2:
            raise ReparamError(f"{name} has shape {array.shape}. Pass two or more rows of {dim}.")
        good = np.isfinite(array).all(1)
        if not checked:
            good &= np.asarray(flow.domain(array))
        if not good.all():
            raise ReparamError(
                f"row {np.argmin(good)} of {name} is not finite, or is outside the flow's domain, "
                f"{supports.describe(flow.domain)}. Remove or correct it."
            )
        checked.append(array)
    if len({len(array) for array in checked}) > 1:
        raise ReparamError("draws and scores differ in length. Pass one score for each draw.")
    return checked


def _standardized(flow: Stack, data: np.ndarray) -> Stack:
    """Start a first, untrained `ElementwiseAffine` at the data's mean and scale."""
    layers = list(flow.layers)
    for i, layer in enumerate(layers):
        if isinstance(layer, ElementwiseAffine) and not any(map(np.any, weights_of(layer))):
            scale = data.std(0)
            layers[i] = layer.replace(
                loc=data.mean(0), log_scale=np.log(np.where(scale > 0, scale, 1))
            )
        if hasattr(layer, "dim"):
            break
        data = np.asarray(layer(data))
    return flow.replace(layers=tuple(layers))


def _train(
    key: Array,
    flow: Stack,
    loss: Callable,
    arrays: list[np.ndarray],
    *,
    learning_rate: float | Callable = 3e-3,
    optimizer: Any = None,
    batch_size: int = 128,
    max_epochs: int = 300,
    patience: int = 20,
    held_out: float = 0.1,
    progress_bar: bool = True,
) -> Fit:
    require_counts(batch_size=batch_size, max_epochs=max_epochs, patience=patience)
    if not 0 < held_out < 1:
        raise ReparamError(f"held_out is {held_out}. Pass a fraction between 0 and 1.")
    rng = generator(key)
    rows = rng.permutation(len(arrays[0]))
    test, train = np.split(rows, [min(math.ceil(held_out * len(rows)), len(rows) - 1)])
    batch_size = min(batch_size, len(train))
    test_set = tuple(array[test] for array in arrays)
    best = flow = _standardized(flow, arrays[0][train])
    optimizer, rate = _optimizer(learning_rate) if optimizer is None else (optimizer, 1.0)
    state = run_once(optimizer.init, weights_of(flow))

    def run(rate: float) -> tuple[Stack, Any, Array, Array]:
        order = rng.permutation(train)[: len(train) // batch_size * batch_size]
        batches = tuple(array[order.reshape(-1, batch_size)] for array in arrays)
        return _epoch(loss, optimizer, flow, state, rate, batches, test_set)

    train_losses, held_out_losses = [], [float(run(0.0)[3])]
    lowest, stale = np.nan_to_num(held_out_losses[0], nan=np.inf), 0
    with tqdm(range(max_epochs), desc="training", disable=not progress_bar) as epochs:
        for _ in epochs:
            flow, state, train_loss, test_loss = run(rate)
            train_losses.append(float(train_loss))
            held_out_losses.append(float(test_loss))
            epochs.set_postfix(held_out=f"{test_loss:.4f}", refresh=False)
            stale += 1
            if not math.isfinite(test_loss):
                flow, state, rate = best, optimizer.init(weights_of(best)), rate / 4
            elif held_out_losses[-1] < lowest:
                best, lowest, stale = flow, held_out_losses[-1], 0
            elif stale % max(patience // 3, 2) == 0:
                rate /= 2
            if stale >= patience:
                break
    if not math.isfinite(lowest):
        raise ReparamError(
            "the held-out loss was never finite. Rescale the data, or remove outliers."
        )
    return Fit(best, np.array(train_losses), np.array(held_out_losses))


def fit(key: Array, flow: Transform, data: Array, **options: Any) -> Fit:
    """Train `flow` by maximum likelihood.

    Steps shrink when progress stalls, and after a NaN training resumes from the best weights.

    Args:
        key: Shuffles the rows.
        flow: The flow to start from.
        data: One row for each observation.
        options: `learning_rate` (3e-3, or an optax schedule, for Adam) or an optax `optimizer`,
            `batch_size` (128), `max_epochs` (300), `patience` (20), the `held_out` fraction (0.1)
            and `progress_bar`.

    Returns:
        A `Fit`.

    Raises:
        ReparamError: If a row has the wrong length, is not finite or is outside the flow's domain,
            or if the held-out loss is never finite.

    Example:
        >>> data = np.random.default_rng(0).normal(50, 2, (500, 1))
        >>> fit = flows.fit(key, flows.ElementwiseAffine(1), data, max_epochs=5)
        >>> print(f"{fit.flow.inv(jnp.zeros(1))[0]:.0f}")
        50
    """
    stack = Stack(flow)
    return _train(key, stack, negative_log_likelihood, _checked(stack, data=data), **options)


def fit_fisher(key: Array, flow: Transform, draws: Array, scores: Array, **options: Any) -> Fit:
    """Train `flow` to the least Fisher divergence from a standard normal.

    Args:
        key: Shuffles the rows.
        flow: The flow to start from.
        draws: One row for each draw.
        scores: The gradient of the log density at each.
        options: Those of `fit`.

    Returns:
        A `Fit`.

    Raises:
        ReparamError: As `fit` does, and if `draws` and `scores` differ in length.

    Example:
        >>> x = np.random.default_rng(0).normal(50, 2, (500, 1))
        >>> fit = flows.fit_fisher(key, flows.ElementwiseAffine(1), x, (50 - x) / 4, max_epochs=5)
        >>> print(f"{fit.flow.inv(jnp.ones(1))[0]:.0f}")
        52
    """
    stack = Stack(flow)
    arrays = _checked(stack, draws=draws, scores=scores)
    return _train(key, stack, log_fisher_divergence, arrays, **options)
