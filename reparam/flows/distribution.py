"""Flows as NumPyro distributions, parameters and files."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro.distributions.constraints import Constraint

from reparam import storage
from reparam.errors import ReparamError
from reparam.pytree import Array, Shape
from reparam.transforms import supports
from reparam.transforms.base import Transform, as_float
from reparam.transforms.scanned import Scannable
from reparam.transforms.stack import Stack


def dimension(flow: Transform) -> int:
    """The length of the vectors that `flow` takes."""
    for layer in Stack(flow).layers:
        if hasattr(layer, "dim"):
            return layer.dim
    raise ReparamError(f"{flow!r} has no flow layer. Use reparam.pushforward for its density.")


class FlowDistribution(Scannable):
    """The law of the data that `flow` maps to standard normal noise.

    Args:
        flow: A flow layer, or a stack with at least one.

    Raises:
        ReparamError: If there is no flow layer to give the dimension.

    Example:
        >>> law = flows.FlowDistribution(flows.ElementwiseAffine(2))
        >>> print(f"{law.log_prob(jnp.zeros(2)):.3f}")  # -log(2 pi)
        -1.838
    """

    pytree_data_fields = ("flow",)
    has_rsample = True

    def __init__(self, flow: Transform) -> None:
        self.flow = Stack(flow)
        super().__init__((), (dimension(flow),))

    @property
    def support(self) -> Constraint:
        return self.flow.domain

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self.flow.inv(jax.random.normal(key, sample_shape + self.event_shape))

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        value = as_float(value)
        self.flow.forward_shape(value.shape)
        noise, log_det = self.flow.forward_and_log_det(value)
        log_prob = dist.Normal(validate_args=False).log_prob(noise).sum(-1) + log_det
        if supports.is_real(self.support):
            return log_prob
        return jnp.where(self.support(value), log_prob, -jnp.inf)


def is_trainable(node: Any) -> bool:
    """Whether `node` is a flow layer. Other transforms in a stack keep their parameters."""
    return isinstance(node, Transform) and hasattr(node, "dim")


def weights_of(flow: Transform) -> list[Array]:
    """The arrays that training changes."""
    return jax.tree.leaves([n for n in jax.tree.leaves(flow, is_trainable) if is_trainable(n)])


def with_weights(flow: Transform, weights: list[Array]) -> Any:
    """Put trained weights into a flow.

    Args:
        flow: The flow that was given to `param`.
        weights: That parameter's value.

    Returns:
        A copy of `flow` with these weights.

    Raises:
        ReparamError: If their number or their shapes are not the flow's.

    Example:
        >>> flow = flows.with_weights(flows.ElementwiseAffine(1), [jnp.ones(1), jnp.zeros(1)])
        >>> print(flow(jnp.array([3.0])))
        [2.]
    """
    if (own := list(map(np.shape, weights_of(flow)))) != list(map(np.shape, weights)):
        raise ReparamError(
            f"these weights do not have the flow's shapes, {own}. Pass the flow that was trained."
        )
    remaining = iter(weights)

    def fill(node: Any) -> Any:
        return jax.tree.map(lambda _: next(remaining), node) if is_trainable(node) else node

    return jax.tree.map(fill, flow, is_leaf=is_trainable)


def param(name: str, flow: Transform) -> Transform:
    """Inside a model or a guide, make a flow's weights a NumPyro parameter.

    Args:
        name: That of the parameter.
        flow: The flow, with its first weights.

    Returns:
        The flow with the parameter's weights. After SVI, `with_weights(flow, params[name])` gives
        it too.

    Example:
        >>> with numpyro.handlers.trace() as sites:
        ...     flow = flows.param("weights", flows.ElementwiseAffine(2))
        >>> [w.shape for w in sites["weights"]["value"]]
        [(2,), (2,)]
    """
    return with_weights(flow, numpyro.param(name, weights_of(flow)))


def save(path: storage.PathLike, flow: Transform | str) -> None:
    """Write a flow, or any built-in transform, to a file that holds data and no code.

    Args:
        path: Where to write.
        flow: A transform or its registered name. It must hold no function.

    Raises:
        ReparamError: If it is no transform, or holds a function.

    Example:
        >>> flows.save("swap.npz", flows.Permutation([1, 0]))
        >>> flows.load("swap.npz") == flows.Permutation([1, 0])
        True
    """
    flow = Stack(flow) if isinstance(flow, str) else flow
    if not isinstance(flow, Transform):
        raise ReparamError(f"cannot save {flow!r} as a flow. Call save(path, flow).")
    storage.write(path, flow)


def load(path: storage.PathLike) -> Transform:
    """Read a flow that `save` wrote.

    Args:
        path: The file.

    Returns:
        The flow or the transform.

    Raises:
        ReparamError: If the file is damaged, is of a newer format, or holds a tuned model.

    Example:
        >>> flows.save("swap.npz", flows.Permutation([1, 0]))
        >>> print(flows.load("swap.npz")(jnp.array([1.0, 2.0])))
        [2. 1.]
    """
    if not isinstance(content := storage.read(path), Transform):
        raise ReparamError(f"{path} holds a tuned model. Use reparam.load(path, model).")
    return content
