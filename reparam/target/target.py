"""`Target`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer.util import compute_log_probs

from reparam.errors import ReparamError
from reparam.model.call import Call
from reparam.model.handler import Plain
from reparam.model.internals import Message, only
from reparam.pytree import Array, is_array, is_traced
from reparam.target.data import Flaws, find_flaws, require_no_flaws, require_valid_constants
from reparam.target.dependencies import Dependencies
from reparam.target.edits import refresh_edited
from reparam.target.enumeration import require_summable, summed_out
from reparam.target.latents import ParameterCheck, SetLatents
from reparam.target.layout import Layout
from reparam.target.structure import SiteInfo, Structure, find_structure, turned

# The key of the terms that only have a value together, once discrete latents are summed out.
ENUMERATED = "(enumerated)"


def _parameters(site: Message) -> list[Array]:
    return list(filter(is_array, jax.tree.leaves(site.get("fn"))))


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Target:
    """A model with its data, and its posterior as a density on one unconstrained vector `u`.

    It is a pytree whose leaves are the arrays among the model's arguments.
    """

    call: Call
    structure: Structure

    @classmethod
    def of(
        cls,
        model: Callable,
        args: tuple = (),
        kwargs: dict[str, Any] | None = None,
        *,
        check_data: bool = True,
    ) -> Target:
        """Trace `model`. Unless its data are placeholders, refuse those that it cannot have."""
        call = Call.of(model, args, kwargs)
        refresh_edited(call)
        try:
            structure = find_structure(call)
        except TypeError:
            call.require_arguments()
            raise
        except ValueError as error:
            if not isinstance(error, ReparamError):
                require_valid_constants(call)
            raise
        return cls(call, structure)._with_dependencies(check_data)

    def _with_dependencies(self, check_data: bool) -> Target:
        observed = self.names("observed") if check_data else []

        def parts(latents: dict[str, Array]) -> tuple[dict, dict[str, Flaws]]:
            trace, flaws = self.trace(latents), {}
            for name in observed:
                found = Flaws(*(turned(x, self.sites[name].loop) for x in find_flaws(trace[name])))
                require_no_flaws(name, self.sites[name].family, found)
                flaws[name] = Flaws(*(x if is_traced(x) else None for x in found))
            return {n: (_parameters(trace[n]), trace[n]["value"]) for n in self.sites}, flaws

        program = Dependencies(parts, self._latent_shapes)
        outputs, flaws = program.outputs
        # Data that were indexed, mapped or scanned are known only once the program runs.
        fixed = jax.tree.map(lambda i: None if program.depends_on(i) else i, flaws)
        for name, found in program.constants(fixed).items():
            require_no_flaws(name, self.sites[name].family, found)
        sites = {}
        for name, site in self.sites.items():
            fn, value = outputs[name]
            inputs = program.depends_on if site.kind == "observed" else program.may_depend_on
            sites[name] = site._replace(
                parents=program.may_depend_on(fn),
                inputs=inputs(value),
                reads_data=site.kind == "factor" and program.reads_data(fn),
            )
        return Target(self.call, self.structure._replace(sites=sites))

    @property
    def _latent_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(self.sites[name].shape, self.sites[name].dtype)
            for name in self.names("latent", "discrete")
        }

    def exact_parents(self) -> dict[str, frozenset[str]]:
        """Each sample site's. In a `scan`, `SiteInfo.parents` has all that enters the loop."""
        names = self.names("latent", "discrete", "observed", "factor")

        def parameters(latents: dict[str, Array]) -> dict[str, list]:
            trace = self.trace(latents)
            return {name: _parameters(trace[name]) for name in names}

        program = Dependencies(parameters, self._latent_shapes)
        return {name: program.depends_on(program.outputs[name]) for name in names}

    def tree_flatten(self) -> tuple[list, tuple]:
        leaves, tree = jax.tree.flatten((self.call.args, self.call.kwargs))
        arrays = [x if isinstance(x, jax.Array | np.ndarray) else None for x in leaves]
        others = tuple(x if array is None else None for x, array in zip(leaves, arrays))
        return arrays, (self.call.model, tree, others, self.structure)

    @classmethod
    def tree_unflatten(cls, fixed: tuple, arrays: list) -> Target:
        model, tree, others, structure = fixed
        leaves = [array if x is None else x for x, array in zip(others, arrays)]
        return cls(Call(model, *jax.tree.unflatten(tree, leaves)), structure)

    @property
    def sites(self) -> dict[str, SiteInfo]:
        """The sample and deterministic sites, in order."""
        return self.structure.sites

    def names(self, *kinds: str) -> list[str]:
        """The sites of these kinds."""
        return self.structure.names(*kinds)

    @cached_property
    def layout(self) -> Layout:
        """Where each continuous latent is in `u`."""
        self.require_latents()
        return Layout.of(self.structure)

    def require_latents(self) -> None:
        """Refuse a model that has nothing continuous to infer."""
        if not any(self.sites[name].size for name in self.names("latent")):
            raise ReparamError(
                "the model has no continuous latent site. Add one with numpyro.sample."
            )

    @cached_property
    def plain(self) -> Target:
        """The same model in its own coordinates, with no registered transform."""
        if not any(site.role for site in self.sites.values()):
            return self
        return Target.of(Plain(self.call.model), self.call.args, self.call.kwargs, check_data=False)

    def with_call(self, call: Call) -> Target:
        """This target for other data of the same shapes, or a model with the same sites."""
        return Target(call, self.structure)

    def require_continuous(self, user: str) -> None:
        """Refuse a model with discrete latents."""
        for name in self.names("discrete"):
            raise ReparamError(
                f"Site {name!r}: {user} needs continuous latents, and this one is discrete. Sum "
                "it out with a mixture distribution, or pass its observed value."
            )

    def require_whole_data(self, user: str) -> None:
        """Refuse a model that subsamples."""
        for name in self.structure.subsampled:
            raise ReparamError(
                f"Site {name!r}: this plate is subsampled, and {user} needs the exact density. "
                "Remove subsample_size, or use SVI."
            )

    def require_exact(self, user: str) -> None:
        """Refuse a model whose posterior `log_density` would not be."""
        self.require_whole_data(user)
        require_summable(self.call, self.structure)

    def trace(self, values: dict[str, Array], rng_key: Array = 0) -> dict[str, Message]:
        """One run, with these latents set and any others drawn."""
        return self.call.trace(values, rng_key)

    def constrain(self, u: Array) -> dict[str, Array]:
        """The value of each continuous latent."""
        return SetLatents(self.layout, u).run(self.call).values

    def unconstrain(self, values: dict[str, Array]) -> Array:
        """The vector for these values of the continuous latents."""
        return self.layout.unconstrain(self.trace(values))

    def _sample_terms(self, model: Callable[[], Any]) -> dict[str, Array]:
        if self.names("discrete"):
            return {ENUMERATED: summed_out(model, self.structure)[0]}
        with only([]):
            return compute_log_probs(handlers.seed(model, 0), (), {}, {})[0]

    def evaluate(self, handler: SetLatents) -> Array:
        """The log density of the vector that `handler` holds. It keeps the run's values."""
        terms = self._sample_terms(lambda: handler.execute(self.call))
        return sum(terms.values(), handler.log_prior)

    def log_density(self, u: Array) -> Array:
        """The log posterior density of `u`, up to a constant. It is periodic in any angle."""
        return self.evaluate(SetLatents(self.layout, u))

    def terms(self, u: Array) -> dict[str, Array]:
        """`log_density` by site, if the parameters are valid. A latent's has its Jacobian."""
        handler = SetLatents(self.layout, u)
        return self._sample_terms(lambda: handler.execute(self.call)) | handler.terms

    def log_joint(self, values: dict[str, Array]) -> Array:
        """The log density of the continuous latents' own values, with no Jacobian."""
        check = ParameterCheck(handlers.substitute(self.call, values))
        return sum(self._sample_terms(check).values()) + check.log_density
