"""A model's sites, found without running it on numbers, so that any prior is safe."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer import init_to_feasible
from numpyro.primitives import Messenger

from reparam.densities.law import site_of
from reparam.errors import at_site
from reparam.families.table import free_location_scale
from reparam.model.call import Call
from reparam.model.internals import Message, is_reversed_scan, left_control_flow, only
from reparam.model.sites import CombinedSite, Coordinate
from reparam.pytree import Array, Shape, is_array, namespace
from reparam.transforms import supports
from reparam.transforms.circular import Circular
from reparam.transforms.scanned import Scanned
from reparam.transforms.unconstrain import free_map
from reparam.transforms.wrappers import unwrap

# What `CircularReparam` adds to an angle's name.
_UNWRAPPED = "_unwrapped"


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
    # The shape of the site's log density, and the names that the user gave its event axes.
    batch_shape: Shape = ()
    event_names: tuple[str, ...] = ()
    family: type = object
    flat: bool = False
    enumerable: bool = False
    free_shape: Shape = ()
    constrained: bool = False
    circular: bool = False
    # The kind of `Scale` that a latent's prior has in its unconstrained coordinate, if it is known.
    scale: type | None = None
    # Whether that prior is the family's own, with no mask or weight on it.
    plain_prior: bool = False
    # The latents that the distribution, and the value, depend on.
    parents: frozenset[str] = frozenset()
    inputs: frozenset[str] = frozenset()
    # Whether a factor uses a fixed array of real numbers.
    reads_data: bool = False

    @property
    def size(self) -> int:
        """A latent's dimension."""
        return math.prod(self.free_shape)

    @property
    def is_hierarchical(self) -> bool:
        """Whether a latent's prior has a known location and scale, and depends on others."""
        return bool(self.parents) and self.plain_prior and self.scale is not None

    @property
    def step_axes(self) -> int:
        """1 if the first axis lists the steps of a `scan`, and otherwise 0."""
        return int(self.loop in ("scan", "reverse"))


class Structure(NamedTuple):
    """A model's sites in order, the full size of each subsampled plate, and its parameters."""

    sites: dict[str, SiteInfo]
    subsampled: dict[str, int]
    params: list[str]

    def names(self, *kinds: str) -> list[str]:
        """The sites of these kinds."""
        return [name for name, site in self.sites.items() if site.kind in kinds]

    @property
    def numbers(self) -> int:
        """How many the sites' values hold in all."""
        return sum(math.prod(site.shape) for site in self.sites.values())

    def with_draws(self, summed_out: set[str]) -> list[str]:
        """The sites that have one value for each draw, once these discrete ones are summed out."""
        return [
            name
            for name in self.names("latent", "discrete", "deterministic")
            if self.sites[name].kind == "latent" or not summed_out & self.sites[name].inputs
        ]

    def turned(self, values: dict[str, Array], axis: int = 0) -> dict[str, Array]:
        """`values`, with each that belongs to a site `turned`."""
        loops = {name: site.loop for name, site in self.sites.items()}
        return {name: turned(x, loops.get(name), axis) for name, x in values.items()}


def turned(x: Array, loop: str | None, axis: int = 0) -> Array:
    """A reverse `scan`'s site, from the order of its steps to that of its data, or back.

    Traces and dicts of values follow NumPyro, and list the steps. Trees, row numbers and the vector
    `u`, which saved coordinates refer to, follow the data.
    """
    return namespace(x).flip(x, axis) if loop == "reverse" and np.ndim(x) > axis else x


def _is_unwrapped(fn: dist.Distribution) -> bool:
    """Whether a registered `Circular` has made the site, whose window is then level on one turn."""
    fn = fn.stacked if isinstance(fn, Scanned) else fn
    return isinstance(fn, Coordinate) and isinstance(fn.law.transform.layers[-1], Circular)


def may_be_angle(site: Message) -> bool:
    """Whether a site's support is a circle, or a line onto which one has been unwrapped."""
    support = supports.elementwise(site["fn"].support)
    unwrapped = support is constraints.real and site["name"].endswith(_UNWRAPPED)
    flat = isinstance(unwrap(site["fn"]).core, dist.ImproperUniform)
    return support is constraints.circular or (unwrapped and flat) or _is_unwrapped(site["fn"])


def own_prior(fn: dist.Distribution) -> dist.Distribution:
    """A registered `log` or `logit` may be the very coordinate that the family is described in."""
    return fn.law.base_dist if isinstance(fn, Coordinate) and fn.law.is_free_law else fn


def has_plain_prior(site: Message) -> bool:
    """Whether a latent's term is just `own_prior`'s density, known where the site appears."""
    fn = site["fn"]
    altered = isinstance(fn, CombinedSite) or (own_prior(fn) is not fn and not fn.is_exact)
    return not altered and unwrap(own_prior(fn)).mask is None and site["scale"] is None


class _Loops(Messenger):
    """Notes the control flow that each site came out of."""

    current = "scan"

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            scan = "history" in msg["kwargs"]
            self.current = "reverse" if is_reversed_scan(msg) else "scan" if scan else "cond"
        elif left_control_flow(msg):
            msg["loop"] = self.current


def _describe(site: Message, trace: dict[str, Message]) -> SiteInfo:
    shape, dtype = jnp.shape(site["value"]), jnp.result_type(site["value"])
    frames = tuple(site["cond_indep_stack"])
    info = SiteInfo("deterministic", site.get("reparam"), shape, dtype, frames, site.get("loop"))
    if site["type"] == "deterministic":
        return info
    fn = site["fn"]
    core, _, mask = unwrap(fn)
    info = info._replace(
        event_dim=fn.event_dim,
        batch_shape=jnp.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim]),
        event_names=tuple(site["infer"].get("event_dims", ())),
        family=type(core),
        flat=isinstance(core, dist.ImproperUniform) or mask is False,
    )
    if site["is_observed"]:
        return info._replace(kind="factor" if isinstance(core, dist.Unit) else "observed")
    if fn.support.is_discrete:
        return info._replace(kind="discrete", enumerable=bool(fn.has_enumerate_support))
    wrapped = f"{site['name'].removesuffix(_UNWRAPPED)}_factor" in trace or _is_unwrapped(fn)
    parts = free_location_scale(own_prior(fn))
    return info._replace(
        kind="latent",
        free_shape=tuple(free_map(fn.support).forward_shape(shape)),
        constrained=not supports.is_real(site_of(fn)[1].support),
        circular=may_be_angle(site) and (wrapped or not supports.is_real(fn.support)),
        scale=None if parts is None else type(parts.scale),
        plain_prior=has_plain_prior(site),
    )


def find_structure(call: Call) -> Structure:
    """Trace `call` abstractly. The sites' dependencies are left empty."""
    found = Structure({}, {}, [])

    def look() -> None:
        model = handlers.substitute(handlers.seed(call, 0), substitute_fn=init_to_feasible)
        trace = handlers.trace(_Loops(model)).get_trace()
        for name, site in trace.items():
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                found.subsampled[name] = site["args"][0]
            elif site["type"] == "param":
                found.params.append(name)
            elif site["type"] in ("sample", "deterministic") and is_array(site["value"]):
                with at_site(name):
                    found.sites[name] = _describe(site, trace)

    with only([]):
        jax.eval_shape(look)
    return found
