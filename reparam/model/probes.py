"""Checking a model's maps where its priors put the mass, once for each set of data."""

import warnings
import zlib
from collections.abc import Callable
from functools import partial
from itertools import dropwhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_uniform
from numpyro.primitives import Messenger

from reparam.densities.law import Pushforward
from reparam.densities.mass import locate
from reparam.densities.mass_checks import MappedPriors, find_loss
from reparam.errors import ReparamError, at_site
from reparam.model.call import Call
from reparam.model.handler import Rewriter, Run
from reparam.model.init import init_at_scores
from reparam.model.internals import Message, only
from reparam.pytree import Array, is_array, is_traced
from reparam.transforms.joint import Joint
from reparam.transforms.unconstrain import free_map

Sites = tuple[str, ...]
_ATTEMPTS = 8
# Where parents are put, as normal scores, to check a user's map away from their medians.
_PARENTS_TAILS = (-2.5, 2.5)


class _EnoughError(Exception):
    """Ends a run early."""


class _StopAfter(Messenger):
    """Spares a probe the rest of the model, which may be costly, once `run` has met these rules."""

    def __init__(self, run: Run, wanted: set[Sites]) -> None:
        super().__init__()
        self.run, self.wanted = run, wanted

    def postprocess_message(self, msg: Message) -> None:
        if self.wanted <= set(self.run.mapped):
            raise _EnoughError


def _name(sites: Sites, rewriter: Rewriter) -> Any:
    return sites if isinstance(rewriter.run.rules[sites[0]].transform, Joint) else sites[0]


def _mapped(run: Run, sites: Sites) -> MappedPriors | None:
    found = run.mapped.get(sites)
    return MappedPriors.of(found) if isinstance(found, Pushforward) else found


def _is_informed(sites: Sites, rewriter: Rewriter) -> bool:
    """Whether any later site could hold data. If not, the prior is the answer."""
    later = dropwhile(lambda item: item[0] not in sites, rewriter.seen.items())
    return any(msg["type"] == "sample" for _, msg in later)


def _rerun(
    call: Call, real: Rewriter, wanted: set[Sites], seed: int, *strategies: Callable
) -> Rewriter:
    """Run the model by itself on numbers, with what outer handlers had observed."""
    rules = {n: rule for n, rule in real.run.rules.items() if rule.sites in real.run.mapped}
    probe = Rewriter(Run(rules, strict=real.run.moving_bounds))
    observed = {
        name: msg["value"]
        for name, msg in real.seen.items()
        if msg.get("is_observed") and not is_traced(msg["value"])
    }
    model = handlers.seed(handlers.condition(partial(probe.execute, call), observed), seed)
    for strategy in strategies:
        model = handlers.substitute(model, substitute_fn=strategy)
    with only([]), jax.ensure_compile_time_eval(), warnings.catch_warnings(action="ignore"):
        try:
            with _StopAfter(probe.run, wanted):
                model()
        except ReparamError:
            raise
        except Exception:
            # The run has ended early, rejects this point, or needs its outer handlers.
            pass
    return probe


def _has_vague_parent(sites: Sites, probe: Rewriter) -> bool:
    for name, msg in probe.seen.items():
        if name in sites:
            break
        law = probe.run.mapped.get((name,))
        prior = law.base_dist if isinstance(law, Pushforward) else msg.get("fn")
        if prior is not None and not msg.get("is_observed") and not prior.support.is_discrete:
            mass = locate(prior)
            if mass is None or mass.vague.any():
                return True
    return False


def _check_dependent(call: Call, real: Rewriter, wanted: set[Sites]) -> None:
    """Check maps whose priors may depend on other latents, with those at their medians."""
    for score in (0.0, *_PARENTS_TAILS):
        if not wanted:
            return
        probe = _rerun(
            call,
            real,
            wanted,
            0,
            partial(init_at_scores, scores=partial(np.full, fill_value=score)),
        )
        found = {sites: mapped for sites in sorted(wanted) if (mapped := _mapped(probe.run, sites))}
        for sites, mapped in found.items():
            informed = _is_informed(sites, real)
            with at_site(_name(sites, real)):
                loss = find_loss(mapped, informed=informed)
                if loss and not score and not (informed and _has_vague_parent(sites, probe)):
                    raise loss
        wanted = {sites for sites, mapped in found.items() if not mapped.trusted}


def _check_moving_bounds(call: Call, real: Rewriter) -> None:
    """Bounds that depend on latents may suit a map at one point and not at the next."""
    wanted, rng = set(real.run.mapped), np.random.default_rng(0)
    shapes = {
        n: s for joint in real.joints.values() for n, s in zip(joint.joint.names, joint.shapes)
    }

    def set_new_sites(site: Message, seed: int) -> Array:
        if site["name"] not in shapes:
            return None
        # Mirrored pairs of points reach both sides of every coordinate.
        own = np.random.default_rng([seed // 2, list(shapes).index(site["name"])])
        free = free_map(site["fn"].support)
        return free.inv(own.uniform(-2, 2, free.forward_shape(shapes[site["name"]])) * (-1) ** seed)

    for seed in range(_ATTEMPTS):
        _rerun(call, real, wanted, seed, _unset)
        if shapes:
            _rerun(call, real, wanted, seed, partial(set_new_sites, seed=seed), _unset)
            _rerun(call, real, wanted, seed, partial(init_at_scores, scores=rng.standard_normal))


def _unset(site: Message) -> Array:
    return init_to_uniform(site) if site["value"] is None else None


class Probes:
    """Remembers which of one model's maps have passed, for the latest data."""

    def __init__(self) -> None:
        self.data: list[Any] = []
        self.passed: set[Sites] = set()

    def check(self, call: Call, real: Rewriter) -> None:
        """Check whatever the run of `real` has rewritten, and has not passed before."""
        leaves = [x for x in jax.tree.leaves((call.args, call.kwargs)) if is_array(x)]
        runnable = not is_traced(leaves)
        if runnable:
            numbers = (x for x in leaves if jnp.issubdtype(jnp.result_type(x), np.number))
            data = [jnp.result_type(float), *(zlib.crc32(np.asarray(x).tobytes()) for x in numbers)]
            if data != self.data:
                self.data, self.passed = data, set()
        dependent = set()
        fresh = [sites for sites in real.run.mapped if sites not in self.passed]
        for sites in fresh:
            if (mapped := _mapped(real.run, sites)) and not mapped.is_fixed:
                dependent.add(sites)
            elif mapped:
                with at_site(_name(sites, real)):
                    if loss := find_loss(mapped, informed=_is_informed(sites, real)):
                        raise loss
        if runnable and fresh:
            if real.run.moving_bounds:
                _check_moving_bounds(call, real)
            _check_dependent(call, real, dependent)
        self.passed.update(sites for sites in fresh if runnable or sites not in dependent)
