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
from reparam.errors import ReparamError
from reparam.flows.distribution import weights_of
from reparam.model.chart import Chart, movable
from reparam.model.placement import Placement
from reparam.model.survey import Call, survey
from reparam.model.transported import Transported, locate_in
from reparam.pytree import Array, Shape
from reparam.transforms.base import Transform
from reparam.transforms.stack import Stack

# Above this dimension the default flow has no dense layer.
_DENSE = 256
# Adam moves every weight by about its step size. That is too slow for a location, and too fast
# for a network, whose weights add up. Each kind is multiplied by a pace of its own.
_PACE, _FLOW_PACE = 1.5, 0.5


def default_flow(key: Array, dim: int) -> Transform:
    """Location and scale, tails and skew, correlation, and couplings for curvature."""
    linear = [flows.TriangularLinear(dim)] if 1 < dim <= _DENSE else []
    couplings = flows.coupling_flow(key, dim, layers=4).layers[1:]
    return Stack(*linear, *couplings, flows.HeavyTails(dim))


class AutoFlow(AutoGuide):
    """A NumPyro autoguide that runs the model, so that bounds and scales follow their parents.

    `flow(key, dim)` builds the flow. The guide starts at `init_loc_fn`, with spread `init_scale`.
    """

    def __init__(
        self,
        model: Callable,
        *,
        flow: Callable[[Array, int], Transform] = default_flow,
        prefix: str = "auto",
        init_loc_fn: Callable = init_to_feasible,
        init_scale: float = 0.3,
    ) -> None:
        if isinstance(flow, Transform):
            raise ReparamError(
                "AutoFlow finds the dimension itself. Pass flow=lambda key, dim: ..."
            )
        super().__init__(model, prefix=prefix, init_loc_fn=init_loc_fn)
        self._make_flow, self._init_scale = flow, init_scale
        self._call: Any = None

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        call = Call(self.model, args, kwargs)
        found = survey(call)
        found.require_continuous("AutoFlow")
        for name in found.names("latent"):
            for frame in found.sites[name].frames:
                if frame.name in found.subsampled:
                    raise ReparamError(
                        f"Site {name!r}: its plate is subsampled, and a flow needs all of a "
                        "site's elements. Use AutoNormal, or remove subsample_size."
                    )
        flow_key, init_key = jax.random.split(numpyro.prng_key())
        self._chart = chart = Chart.plan(found, movable(found))
        self._flow = self._make_flow(flow_key, chart.dim)

        def start() -> Array:
            model = handlers.substitute(
                handlers.seed(call, init_key), substitute_fn=self.init_loc_fn
            )
            return locate_in(chart, call, model)

        self._loc, self._found, self._call = jax.jit(start)(), found, call

    def _initial_weights(self) -> dict[str, Any]:
        zeros = {
            name: jnp.zeros(evidence.mean.shape) for name, evidence in self._chart.evidence.items()
        }
        return {
            "loc": jnp.zeros(self._chart.dim),
            "log_scale": jnp.zeros(self._chart.dim),
            "flow": [jnp.zeros_like(w) for w in weights_of(self._flow)],
            "means": zeros,
            "precisions": zeros,
        }

    def _coordinates(self, weights: dict[str, Any]) -> tuple[Chart, Stack]:
        chart, evidence = self._chart, {}
        for name, start in chart.evidence.items():
            # A square can reach zero, which is exact non-centering, in a few steps.
            strength = (1 + _PACE * weights["precisions"][name]) ** 2
            strength = strength[..., None] if start.precision.ndim > strength.ndim else strength
            evidence[name] = start.replace(
                mean=_PACE * weights["means"][name], precision=start.precision * strength
            )
        affine = flows.ElementwiseAffine.from_fields(
            dim=chart.dim,
            name=None,
            loc=self._loc + _PACE * weights["loc"],
            log_scale=np.log(self._init_scale) + _PACE * weights["log_scale"],
        )
        moved = [
            w + _FLOW_PACE * change for w, change in zip(weights_of(self._flow), weights["flow"])
        ]
        return chart.replace(evidence=evidence), Stack(
            affine, flows.with_weights(self._flow, moved)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        if self._call is None:
            self._setup_prototype(*args, **kwargs)
        weights = numpyro.param(f"{self.prefix}_weights", self._initial_weights())
        chart, flow = self._coordinates(weights)
        w = flows.FlowDistribution(flow).sample(numpyro.prng_key())
        placement = Placement(chart, chart.split(w))
        # The model's own parameters must take the values that SVI has reached.
        with handlers.block(expose_types=["param"]):
            placement.execute(Call(self.model, args, kwargs))
        # Holding the weights still here removes a term of mean zero from the gradient, whose
        # noise would otherwise remain at the optimum (Roeder et al. 2017).
        log_q = (
            flows.FlowDistribution(jax.lax.stop_gradient(flow)).log_prob(w) - placement.log_jacobian
        )
        numpyro.sample(
            f"_{self.prefix}_flow", dist.Delta(w, log_q, 1), infer={"is_auxiliary": True}
        )
        return {
            name: numpyro.sample(
                name, dist.Delta(placed.x, event_dim=self._found.sites[name].event_dim)
            )
            for name, placed in placement.placed.items()
        }

    def reparameterize(self, params: dict[str, Any]) -> Transported:
        """The model in the guide's coordinates, where NUTS sees nearly a standard normal."""
        if self._call is None or f"{self.prefix}_weights" not in params:
            raise ReparamError(
                "this guide is not trained. Run SVI with it, and pass the result's params."
            )
        own = {name: params[name] for name in self._found.params if name in params}
        model = handlers.substitute(self.model, own) if own else self.model
        return Transported(
            model, *self._coordinates(params[f"{self.prefix}_weights"]), f"{self.prefix}_noise"
        )

    def sample_posterior(
        self,
        rng_key: Array,
        params: dict[str, Any],
        *args: Any,
        sample_shape: Shape = (),
        **kwargs: Any,
    ) -> dict[str, Array]:
        """Draws of every latent and deterministic site."""
        model = self.reparameterize(params)
        call = Call(model, args, kwargs) if args or kwargs else self._call.to(model)

        def one(noise: Array) -> dict[str, Array]:
            trace = call.trace({model.name: noise})
            return {
                name: trace[name]["value"] for name in self._found.names("latent", "deterministic")
            }

        noise = jax.random.normal(rng_key, (int(np.prod(sample_shape)), self._chart.dim))
        draws = jax.jit(lambda noise: jax.lax.map(one, noise))(noise)
        return {
            name: value.reshape(sample_shape + value.shape[1:]) for name, value in draws.items()
        }

    def quantiles(self, params: dict[str, Any], quantiles: Array) -> dict[str, Array]:
        """Each element's quantiles, estimated from 4,000 draws."""
        draws = self.sample_posterior(jax.random.key(0), params, sample_shape=(4000,))
        return {
            name: jnp.quantile(value, jnp.asarray(quantiles), axis=0)
            for name, value in draws.items()
        }

    def median(self, params: dict[str, Any]) -> dict[str, Array]:
        """Each element's median, estimated from 4,000 draws."""
        return self.quantiles(params, 0.5)
