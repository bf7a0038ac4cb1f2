"""A variational guide made of a flow and of each hierarchical site's conditional transport."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.infer import init_to_feasible
from numpyro.infer.autoguide import AutoGuide

from reparam import flows
from reparam.devices import full_precision
from reparam.errors import ReparamError
from reparam.flows.distribution import weights_of
from reparam.keys import generator, require_key
from reparam.model.call import Call
from reparam.model.jacobian import with_jacobian
from reparam.pytree import Array, Shape, is_traced
from reparam.target import Target
from reparam.target.starts import Starts, checked_strategy
from reparam.transforms.base import Transform
from reparam.transforms.stack import Stack
from reparam.transport.coordinates import Coordinates, Transport
from reparam.transport.plan import plan_blocks
from reparam.transport.transported import Transported
from reparam.tuning.tuned import Tuned

# Above this dimension the default flow has no dense layer.
_DENSE = 256
# Adam moves every weight by about its step size. That is too slow for a location, and too fast
# for a network, whose weights add up. So the params are the weights divided by a pace.
_PACE, _FLOW_PACE = 1.5, 0.5


def default_flow(key: Array, dim: int) -> Transform:
    """Location and scale, tails and skew, correlation, and couplings for curvature."""
    linear = [flows.TriangularLinear(dim)] if 1 < dim <= _DENSE else []
    couplings = flows.coupling_flow(key, dim, layers=4).layers[1:]
    return Stack(*linear, *couplings, flows.HeavyTails(dim))


class AutoFlow(AutoGuide):
    """A NumPyro autoguide that runs the model, so that bounds and scales follow their parents.

    Its params hold all of its weights, and mean the same to any `AutoFlow` with the same `flow`.

    Args:
        model: A NumPyro model with continuous latents.
        flow: `flow(key, dim)` builds the flow. It always gets the same key.
        prefix: For the names of the guide's own sites.
        init_loc_fn: The init strategy that says where the guide starts.
        init_scale: Its first spread, in unconstrained units.
        tuned: This model from `tune` or `load`. The guide then keeps its coordinates, with any
            joint Gaussian block, and starts as a standard normal in them.

    Raises:
        ReparamError: If the model has a discrete latent or a latent in a subsampled plate, or if
            `tuned` or the params are of another model.

    Example:
        >>> def model():
        ...     numpyro.sample("x", dist.Normal(1, 0.1))
        >>> guide = reparam.AutoFlow(model)
        >>> loss = numpyro.infer.Trace_ELBO(8)
        >>> svi = numpyro.infer.SVI(model, guide, numpyro.optim.Adam(0.003), loss)
        >>> print(f"{guide.median(svi.run(key, 1000, progress_bar=False).params)['x']:.1f}")
        1.0
    """

    def __init__(
        self,
        model: Callable,
        *,
        flow: Callable[[Array, int], Transform] = default_flow,
        prefix: str = "auto",
        init_loc_fn: Callable = init_to_feasible,
        init_scale: float = 0.3,
        tuned: Tuned | None = None,
    ) -> None:
        if tuned is not None and not isinstance(tuned, Tuned):
            raise ReparamError(f"tuned is {tuned!r}. Pass a model from reparam.tune or load.")
        if isinstance(flow, Transform):
            raise ReparamError(
                "AutoFlow finds the dimension itself. Pass flow=lambda key, dim: ..."
            )
        super().__init__(model, prefix=prefix, init_loc_fn=init_loc_fn)
        self._make_flow, self._init_scale = flow, init_scale
        self._frozen = None if tuned is None else tuned.coordinates
        self._target: Any = None

    def _set_up(self, *args: Any, **kwargs: Any) -> None:
        target = Target.of(self.model, args, kwargs)
        target.require_continuous("AutoFlow")
        for name in target.names("latent"):
            for frame in target.sites[name].frames:
                if frame.name in target.structure.subsampled:
                    raise ReparamError(
                        f"Site {name!r}: its plate is subsampled, and a flow needs all of a "
                        "site's elements. Use AutoNormal, or remove subsample_size."
                    )
        # The first call may be inside a trace, whose values must not outlive it.
        with jax.ensure_compile_time_eval():
            flow = Stack(self._make_flow(jax.random.key(0), target.layout.dim))
        if self._frozen and not self._frozen.layout.matches(target.layout):
            raise ReparamError(
                "the latents of this model differ from those of the tuned one. Tune this model."
            )
        blocks = {} if self._frozen else plan_blocks(target.structure)
        self._unfitted = Coordinates(target.layout, blocks, flow)
        self._target = target

    def _start(self, key: Array, target: Target) -> Array:
        """The `w` of `init_loc_fn`, or of a prior draw if the model has no density there."""
        strategy = checked_strategy(target, self.init_loc_fn)

        @jax.jit
        def first() -> tuple[Array, Array]:
            u = target.layout.unconstrain(target.call.initial_trace(strategy, key))
            return self._unfitted.standardize(target, u), target.log_density(u)

        w, log_density = first()
        if is_traced(log_density) or np.isfinite(log_density):
            return w
        (u,) = Starts(target).find(generator(key), 1)
        return jax.jit(lambda u: self._unfitted.standardize(target, u))(u)

    def _first_params(self, key: Array, target: Target) -> dict[str, Any]:
        loc = jnp.zeros(target.layout.dim) if self._frozen else self._start(key, target)
        weights = {
            "affine": (loc, jnp.full_like(loc, 0 if self._frozen else np.log(self._init_scale))),
            "blocks": {name: block.weights() for name, block in self._unfitted.blocks.items()},
        }
        params = jax.tree.map(lambda weight: jnp.asarray(weight) / _PACE, weights)
        return params | {"flow": [w / _FLOW_PACE for w in weights_of(self._unfitted.transform)]}

    def _coordinates(self, params: dict[str, Any]) -> Coordinates:
        unfitted = self._unfitted
        if (
            params.keys() != {"affine", "blocks", "flow"}
            or params["blocks"].keys() != unfitted.blocks.keys()
            or jnp.shape(params["affine"][0]) != (unfitted.layout.dim,)
            or [*map(jnp.shape, params["flow"])]
            != [*map(jnp.shape, weights_of(unfitted.transform))]
        ):
            raise ReparamError(
                "these params belong to another model, flow or release. Train this guide again."
            )
        affine, blocks = jax.tree.map(lambda p: _PACE * p, (params["affine"], params["blocks"]))
        flow = flows.with_weights(unfitted.transform, [_FLOW_PACE * p for p in params["flow"]])
        transform = Stack(flows.ElementwiseAffine.of(*affine), flow)
        if self._frozen:
            return self._frozen.replace(transform=Stack(self._frozen.transform, transform))
        blocks = {name: b.with_weights(blocks[name]) for name, b in unfitted.blocks.items()}
        return unfitted.replace(blocks=blocks, transform=transform)

    def _with_arguments(self, args: tuple, kwargs: dict[str, Any], *, keep: bool) -> Target:
        """The target for these arguments. If there are none and `keep`, the first ones stay."""
        if self._target is None:
            self._set_up(*args, **kwargs)
        call = Call(self.model, args, kwargs)
        return self._target if keep and not (args or kwargs) else self._target.with_call(call)

    @full_precision()
    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        target = self._with_arguments(args, kwargs, keep=False)
        params = numpyro.param(
            f"{self.prefix}_weights", lambda key: self._first_params(key, target)
        )
        coordinates = self._coordinates(params)
        w = flows.FlowDistribution(coordinates.transform).sample(numpyro.prng_key())
        handler = Transport(coordinates, w)
        # The model's own parameters must take the values that SVI has reached.
        with handlers.block(expose_types=["param"]):
            handler.execute(target.call)
        # Holding the weights still here removes a term of mean zero from the gradient, whose
        # noise would otherwise remain at the optimum (Roeder et al. 2017).
        log_q = flows.FlowDistribution(jax.lax.stop_gradient(coordinates.transform)).log_prob(w)
        auxiliary = dist.Delta(w, with_jacobian(log_q, -handler.log_jacobian), 1)
        numpyro.sample(f"_{self.prefix}_flow", auxiliary, infer={"is_auxiliary": True})
        return {
            name: numpyro.sample(name, dist.Delta(x, event_dim=target.sites[name].event_dim))
            for name, x in handler.values.items()
        }

    def reparameterize(self, params: dict[str, Any], *args: Any, **kwargs: Any) -> Transported:
        """The model in the guide's coordinates, where NUTS sees nearly a standard normal.

        Args:
            params: From the result of SVI.
            args: The model's positional arguments, if this guide object has not yet been run.
            kwargs: Likewise, its keyword arguments.

        Returns:
            An ordinary NumPyro model, which is exact however good the guide is.

        Raises:
            ReparamError: If the params are not from training this guide.
        """
        if f"{self.prefix}_weights" not in params:
            raise ReparamError(
                "this guide is not trained. Run SVI with it, and pass the result's params."
            )
        names = self._with_arguments(args, kwargs, keep=True).structure.params
        own = {name: params[name] for name in names if name in params}
        model = handlers.substitute(self.model, own) if own else self.model
        coordinates = self._coordinates(params[f"{self.prefix}_weights"])
        return Transported(model, coordinates, f"{self.prefix}_noise")

    @full_precision()
    def sample_posterior(
        self,
        rng_key: Array,
        params: dict[str, Any],
        *args: Any,
        sample_shape: Shape = (),
        **kwargs: Any,
    ) -> dict[str, Array]:
        """Draws of every latent and deterministic site.

        Args:
            rng_key: A JAX key.
            params: From the result of SVI.
            args: The model's positional arguments, if they are not those of the guide's first run.
            sample_shape: The shape of the draws.
            kwargs: Likewise, the model's keyword arguments.

        Returns:
            A dict of draws by site.
        """
        require_key(rng_key)
        model = self.reparameterize(params, *args, **kwargs)
        target = self._with_arguments(args, kwargs, keep=True)

        def one(noise: Array) -> dict[str, Array]:
            trace = target.call.to(model).trace({model.name: noise})
            return {name: trace[name]["value"] for name in target.names("latent", "deterministic")}

        noise = jax.random.normal(rng_key, (int(np.prod(sample_shape)), target.layout.dim))
        draws = jax.jit(lambda noise: jax.lax.map(one, noise))(noise)
        return {
            name: value.reshape(sample_shape + value.shape[1:]) for name, value in draws.items()
        }

    def quantiles(self, params: dict[str, Any], quantiles: Array) -> dict[str, Array]:
        """Each element's quantiles, estimated from 4,000 draws.

        Args:
            params: From the result of SVI.
            quantiles: Probabilities.

        Returns:
            A dict by site, with the quantiles along the first axis.
        """
        draws = self.sample_posterior(jax.random.key(0), params, sample_shape=(4000,))
        return {
            name: jnp.quantile(value, jnp.asarray(quantiles), axis=0)
            for name, value in draws.items()
        }

    def median(self, params: dict[str, Any]) -> dict[str, Array]:
        """Each element's median, estimated from 4,000 draws.

        Args:
            params: From the result of SVI.

        Returns:
            A dict by site.
        """
        return self.quantiles(params, 0.5)
