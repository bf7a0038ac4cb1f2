"""A model's structure, found without running it on numbers, so that any prior is safe."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.infer import init_to_feasible
from numpyro.infer.util import log_density
from numpyro.ops.provenance import eval_provenance
from numpyro.primitives import Messenger

from reparam.errors import ReparamError, at_site
from reparam.model.internals import Message, is_reversed_scan, left_control_flow, only
from reparam.model.priors import UNKNOWN, prior_of
from reparam.model.sites import Carrier, Coordinate
from reparam.pytree import Array, Shape
from reparam.transforms.unconstrain import free_map
from reparam.transforms.wrappers import unwrap


@dataclass(frozen=True)
class Call:
    """A model with its arguments."""

    model: Callable
    args: tuple
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, model: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> "Call":
        """Check a user's `model`, `model_args` and `model_kwargs`."""
        if not callable(model):
            raise ReparamError(f"the model is {model!r}. Pass the key first, and then a function.")
        if not isinstance(args, tuple | list):
            raise ReparamError("model_args is not a tuple. For one argument, write (y,).")
        return cls(model, tuple(args), dict(kwargs or {}))

    def __call__(self) -> Any:
        return self.model(*self.args, **self.kwargs)

    def to(self, model: Callable) -> "Call":
        """Another model, with the same arguments."""
        return Call(model, self.args, self.kwargs)

    def under(self, handler: Callable, **options: Any) -> "Call":
        """The same call, with the model wrapped in a handler."""
        return self.to(handler(self.model, **options))

    def trace(self, values: dict[str, Array], rng_key: Array = 0) -> dict[str, Message]:
        """The trace with these sample sites set, hidden from any active handlers."""
        with only([]):
            return handlers.trace(
                handlers.substitute(handlers.seed(self, rng_key), values)
            ).get_trace()


class SiteInfo(NamedTuple):
    """What does not change from one run of a model to the next."""

    # "latent", "discrete", "observed", "factor" or "deterministic".
    kind: str
    # "new" or "original" on the sites that reparam emits.
    role: str | None
    shape: Shape
    dtype: Any
    frames: tuple
    # "cond", "scan" or "reverse" inside control flow.
    loop: str | None
    event_dim: int = 0
    free_shape: Shape = ()
    family: str = ""
    transport: str | None = None
    flat: bool = False
    # The latents that the distribution, and the value, depend on.
    parents: frozenset[str] = frozenset()
    inputs: frozenset[str] = frozenset()

    @property
    def size(self) -> int:
        """A latent's dimension."""
        return math.prod(self.free_shape)

    @property
    def is_hierarchical(self) -> bool:
        """Whether a latent's prior has a known location and scale, and depends on others."""
        return bool(self.parents) and self.transport not in (None, UNKNOWN.kind)


class Survey(NamedTuple):
    """A model's sites in order, the full size of each subsampled plate, and its parameters."""

    sites: dict[str, SiteInfo]
    subsampled: dict[str, int]
    params: list[str]

    def names(self, *kinds: str) -> list[str]:
        """The sites of these kinds."""
        return [name for name, site in self.sites.items() if site.kind in kinds]

    @property
    def plate_nesting(self) -> int:
        """How many batch axes the plates use."""
        return max((-f.dim for site in self.sites.values() for f in site.frames), default=0)

    def require_continuous(self, user: str) -> None:
        """Refuse a model with discrete latents."""
        for name in self.names("discrete"):
            raise ReparamError(
                f"Site {name!r}: {user} needs continuous latents, and this one is discrete. Sum "
                "it out with a mixture distribution, or pass its observed value."
            )

    def require_whole_data(self, user: str) -> None:
        """Refuse a model that subsamples."""
        for name in self.subsampled:
            raise ReparamError(
                f"Site {name!r}: this plate is subsampled, and {user} needs the exact density. "
                "Remove subsample_size, or use SVI."
            )


class _Loops(Messenger):
    """Notes the control flow that each site came out of."""

    current = "scan"

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            scan = "history" in msg["kwargs"]
            self.current = "reverse" if is_reversed_scan(msg) else "scan" if scan else "cond"
        elif left_control_flow(msg):
            msg["loop"] = self.current


def _describe(site: Message) -> SiteInfo:
    value = jnp.asarray(site["value"])
    frames = tuple(site["cond_indep_stack"])
    info = SiteInfo(
        "deterministic", site.get("reparam"), value.shape, value.dtype, frames, site.get("loop")
    )
    if site["type"] == "deterministic":
        return info
    fn = site["fn"]
    core, _, mask = unwrap(fn)
    flat = isinstance(core, dist.ImproperUniform) or mask is False
    info = info._replace(event_dim=fn.event_dim, family=type(core).__name__, flat=flat)
    if site["is_observed"]:
        return info._replace(kind="factor" if isinstance(core, dist.Unit) else "observed")
    if fn.support.is_discrete:
        return info._replace(kind="discrete")
    # A registered `log` or `logit` may be the very coordinate that a transport works in.
    own = (
        fn.law.base_dist
        if isinstance(fn, Coordinate) and fn.is_exact and fn.law.is_free_law
        else fn
    )
    # A carrier's value is read before its site appears, and a weight would need its own formula.
    fixed = isinstance(fn, Carrier) or site["scale"] is not None or unwrap(own).mask is not None
    transport = None if fixed else (prior_of(own) or UNKNOWN).kind
    free_shape = tuple(free_map(fn.support).forward_shape(value.shape))
    return info._replace(kind="latent", free_shape=free_shape, transport=transport)


def survey(call: Call, *, dependencies: bool = True) -> Survey:
    """Trace `call` abstractly. Without `dependencies`, they are found only for discrete latents."""
    found = Survey({}, {}, [])

    def look() -> dict[str, Array]:
        model = handlers.substitute(handlers.seed(call, 0), substitute_fn=init_to_feasible)
        trace = handlers.trace(_Loops(model)).get_trace()
        for name, site in trace.items():
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                found.subsampled[name] = site["args"][0]
            elif site["type"] == "param":
                found.params.append(name)
            elif site["type"] in ("sample", "deterministic") and _is_array(site["value"]):
                with at_site(name):
                    found.sites[name] = _describe(site)
        return {name: trace[name]["value"] for name in found.names("latent", "discrete")}

    def parts(**values: Array) -> dict[str, tuple]:
        trace = call.trace(values)
        return {
            name: (jax.tree.leaves(trace[name].get("fn")), trace[name]["value"])
            for name in found.sites
        }

    with only([]):
        latents = jax.eval_shape(look)
    if not dependencies and not found.names("discrete"):
        return found
    for name, (parents, inputs) in eval_provenance(parts, **latents).items():
        found.sites[name] = found.sites[name]._replace(
            parents=frozenset().union(*parents), inputs=inputs
        )
    return found


def _is_array(value: Any) -> bool:
    return jax.tree_util.all_leaves([value])


def log_joint(model: Callable[[], Any], found: Survey) -> tuple[Array, dict[str, Message]]:
    """The log density with the continuous latents set, and the discrete ones summed out."""
    with only([]):
        model = handlers.seed(model, 0)
        if not found.names("discrete"):
            return log_density(model, (), {}, {})
        from numpyro.contrib import funsor

        model = funsor.enum(funsor.config_enumerate(model), -found.plate_nesting - 1)
        return funsor.log_density(model, (), {}, {})
