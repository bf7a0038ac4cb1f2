"""Deriving every group of an ArviZ `DataTree` from draws of a model's latents."""

import math
import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
lazy import xarray
lazy from arviz_base import dict_to_dataset

from reparam.inference.arguments import numerical_arguments
from reparam.inference.batches import EachDraw, Groups
from reparam.inference.dimensions import Variable, checked, label, own_dims, require_usable
from reparam.inference.likelihood import find_likelihood
from reparam.pytree import Array, Shape
from reparam.target import Target
from reparam.target.layout import Layout
from reparam.transforms import supports
from reparam.transport.coordinates import Coordinates, Transport

# These groups are kept unasked if each holds no more numbers than this.
_POINTWISE, _MOST_POINTWISE = ("log_likelihood", "log_prior"), 2**25
# The group of the model's own `param` sites, as SVI left them.
TRAINED_PARAMS = "trained_params"
_DATA_GROUPS = ("observed_data", "constant_data", TRAINED_PARAMS)


class Converter:
    """Plans a tree before any sampling, so that bad `coords` or `dims` cost no run.

    `discrete` names the discrete latents that have draws; the others were summed out. The `z` of
    any coordinates is stored under `tuned_site`, if that is given. The deterministic sites in
    `left_out` are too large to keep.
    """

    def __init__(
        self,
        target: Target,
        count: int,
        coords: dict[str, Any] | None = None,
        dims: dict[str, list[str]] | None = None,
        pointwise: bool | None = None,
        *,
        discrete: Collection[str] = (),
        tuned_site: str | None = None,
        left_out: Collection[str] = (),
    ) -> None:
        self.target, self.pointwise, self.tuned_site = target, pointwise, tuned_site
        self.coords, self.dims = checked(coords, dims)
        self.summed_out = set(target.names("discrete")) - set(discrete)
        self.arguments = numerical_arguments(target.call)
        self.likelihood = find_likelihood(target.plain.structure, self.summed_out)
        self.notes = [self.likelihood.note] if self.likelihood.note else []
        self.plan = self._plan()
        for name in left_out:
            del self.plan["posterior"][name]
            self.notes.append(f"{name} is left out for its size.")
        self._limit_pointwise(count)
        require_usable(self.plan, self.coords, self.dims)
        if self.likelihood.partial and self.plan["log_likelihood"] and pointwise is None:
            advice = "If it is a prior, pass pointwise=True to silence this."
            warnings.warn(f"{self.likelihood.note} {advice}", stacklevel=4)

    def _variable(self, name: str, field: str = "shape") -> Variable:
        """`field` is that of `SiteInfo` which has the variable's shape."""
        site = self.target.plain.sites.get(name) or self.target.sites[name]
        shape: Shape = getattr(site, field)
        event_dim = {"batch_shape": 0}.get(field, site.event_dim + len(shape) - len(site.shape))
        own = own_dims(site, shape, None if site.kind == "deterministic" else event_dim)
        # A change of shape leaves only the batch axes with their meaning.
        kept = len(shape) - (0 if shape == site.shape else event_dim)
        given = self.dims.get(name, [])[:kept]
        names = [a or b for a, b in zip(given, own)] + own[len(given) : kept]
        names += [f"{name}_free_dim_{i}" for i in range(len(shape) - kept)]
        return Variable.of(name, shape, names)

    def _argument(self, name: str, shape: Shape) -> Variable:
        site = self.target.sites.get(name)
        if site is not None and site.shape != shape:
            # As with `obs=y[1:]`. The axes that the name stands for are the site's.
            return Variable(shape, [f"{name}_argument_dim_{i}" for i in range(len(shape))])
        return Variable.of(name, shape, list(self.dims.get(name, []))[: len(shape)])

    def _plan(self) -> dict[str, dict[str, Variable]]:
        target, plain, sites = self.target, self.target.plain, self.target.sites
        values = target.structure.with_draws(self.summed_out)
        new = [name for name in values if sites[name].role == "new"]
        # Whatever depends on a latent that was summed out has no one value per draw.
        priors = [
            name
            for name in plain.names("latent", "discrete")
            if not self.summed_out & {name, *plain.sites[name].parents}
        ]
        names = {
            "posterior": ([name for name in values if name not in new], "shape"),
            "unconstrained_posterior": (
                [n for n in plain.names("latent") if n in values],
                "free_shape",
            ),
            "coordinates": (new, "shape"),
            "log_jacobian": ([n for n in new if sites[n].kind == "latent"], "batch_shape"),
            "log_prior": (priors, "batch_shape"),
            "log_likelihood": (self.likelihood.sites, "batch_shape"),
            "observed_data": (
                [n for n in target.names("observed") if not sites[n].inputs],
                "shape",
            ),
        }
        plan = {g: {n: self._variable(n, field) for n in own} for g, (own, field) in names.items()}
        plan["constant_data"] = {
            name: self._argument(name, array.shape)
            for name, array in self.arguments.items()
            if name in self.dims or name not in ("chain", "draw")
        }
        return plan

    def _limit_pointwise(self, count: int) -> None:
        for group in filter(self.plan.get, _POINTWISE):
            numbers = count * sum(math.prod(v.shape) for v in self.plan[group].values())
            if self.pointwise is False or (self.pointwise is None and numbers > _MOST_POINTWISE):
                self.plan[group] = {}
                self.notes.append(f"{group} is left out. Pass pointwise=True to keep it.")

    def _groups(self, latents: dict[str, Array]) -> Groups:
        """The variables that must be computed for one draw."""
        target, plan = self.target, self.plan
        trace = plain = target.trace(latents)
        if target.plain is not target:
            own = set(target.plain.names("latent", "discrete")) & set(trace) - self.summed_out
            plain = target.plain.trace({name: trace[name]["value"] for name in own})
        slots = {slot.name: slot for slot in Layout.of(target.plain.structure).slots}
        groups = {
            "posterior": {name: trace[name]["value"] for name in plan["posterior"]},
            "coordinates": {name: trace[name]["value"] for name in plan["coordinates"]},
            "log_jacobian": {
                n: trace[n]["fn"].log_jacobian(latents[n]) for n in plan["log_jacobian"]
            },
            **{
                group: {n: plain[n]["fn"].log_prob(plain[n]["value"]) for n in plan[group]}
                for group in _POINTWISE
            },
            "observed_data": {name: trace[name]["value"] for name in plan["observed_data"]},
        }
        free = {
            name: slots[name].unconstrain(plain[name])
            for name in plan["unconstrained_posterior"]
            if not supports.is_real(plain[name]["fn"].support)
        }
        groups = {name: target.structure.turned(group) for name, group in groups.items()}
        return groups | {"unconstrained_posterior": free}

    def compile(self, like: Coordinates | None = None) -> Callable[..., Any]:
        """Start compiling, and return a function from draws and statistics to the tree.

        The draws have chain and draw axes. They are a dict of latents, or else the `z` of its third
        argument: coordinates with blocks shaped `like` these.
        """

        def derive(blocks: Coordinates | None, draw: Any) -> Groups:
            if blocks is None:
                return self._groups(draw)
            handler = Transport(blocks, *draw).run(self.target.call)
            groups = self._groups(handler.values)
            if self.tuned_site:
                groups["log_jacobian"][self.tuned_site] = handler.log_jacobian
            return groups

        sites = self.target.sites
        example: Any = {
            name: np.zeros(sites[name].shape, sites[name].dtype)
            for name in self.target.names("latent", "discrete")
            if name not in self.summed_out
        }
        example = example if like is None else (np.zeros(like.layout.dim), np.zeros(()))
        bare, numbers = like and like.replace(transform=None), self.target.structure.numbers
        each = EachDraw(derive, bare, example, numbers, constant=["observed_data"])

        def convert(draws: Any, stats: dict[str, Array], coordinates: Any = None) -> Any:
            # There may be more draws than were planned for.
            self._limit_pointwise(math.prod(jax.tree.leaves(draws)[0].shape[:2]))
            if coordinates is None:
                groups = each(None, draws)
            else:
                without = [group for group in _POINTWISE if not self.plan[group]]
                groups = each(
                    coordinates.replace(transform=None), draws, coordinates.unwhiten, without
                )
            if self.tuned_site:
                groups["coordinates"][self.tuned_site] = draws
            return self._tree(groups | {"sample_stats": stats})

        return convert

    def dataset(self, arrays: dict[str, Array], group: str | None = None) -> Any:
        """A group of the tree. With no name, its arrays are draws of any sites."""
        plan = self.plan.get(group or "", {})
        if group is None:
            plan = {name: self._variable(name) for name in arrays}
            plan = {name: v for name, v in plan.items() if v.shape == arrays[name].shape[2:]}
        return dict_to_dataset(
            {label(name): np.asarray(arrays[name]) for name in (*plan, *arrays) if name in arrays},
            coords=self.coords,
            dims={label(name): variable.dims for name, variable in plan.items()},
            sample_dims=[] if group in _DATA_GROUPS else ["chain", "draw"],
            check_conventions=False,
        )

    def _tree(self, groups: Groups) -> Any:
        groups["unconstrained_posterior"] = {
            name: groups["unconstrained_posterior"].get(name, groups["posterior"][name])
            for name in self.plan["unconstrained_posterior"]
        }
        observed = groups["observed_data"].values()
        groups["constant_data"] = {
            name: x
            for name, x in self.arguments.items()
            if name in self.plan["constant_data"] and not any(_is_same(x, y) for y in observed)
        }
        names = [group for group in (*self.plan, "sample_stats") if groups[group]]
        tree = xarray.DataTree.from_dict({name: self.dataset(groups[name], name) for name in names})
        if self.notes:
            tree.attrs["note"] = " ".join(self.notes)
        return tree


def _is_same(argument: np.ndarray, observed: np.ndarray) -> bool:
    if not argument.ndim or argument.shape != observed.shape:
        return False
    as_seen = argument.astype(jax.dtypes.canonicalize_dtype(argument.dtype))
    return np.array_equal(as_seen, observed, equal_nan=True)
