"""Checking a model's maps where its priors put the mass, once for each set of data."""

import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import dropwhile, takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_uniform

from reparam.concrete import evaluate_each, holds_tracers
from reparam.densities.law import Pushforward
from reparam.densities.mass import locate
from reparam.densities.mass_checks import MappedPriors, find_loss
from reparam.errors import ReparamError, at_site
from reparam.model.call import Call
from reparam.model.handler import Rewriter, RunRecord
from reparam.model.init import init_at_scores
from reparam.model.internals import Message, OuterHandlers, only
from reparam.pytree import Array, is_array, is_traced
from reparam.transforms.joint import Joint
from reparam.transforms.unconstrain import free_map

Sites = tuple[str, ...]
_ATTEMPTS = 8
# Where parents are put, as normal scores. In their tails, only a plainly wrong map is refused.
_SCORES = (0.0, -2.5, 2.5)


def _name(sites: Sites, rewriter: Rewriter) -> Any:
    return sites if isinstance(rewriter.run.rules[sites[0]].transform, Joint) else sites[0]


def _mapped(run: RunRecord, sites: Sites) -> MappedPriors | None:
    found = run.mapped.get(sites)
    return MappedPriors.of(found) if isinstance(found, Pushforward) else found


def _informed(rewriter: Rewriter) -> set[str]:
    """The sites that come before one that could hold data. For others, the prior is the answer."""
    if rewriter.run.nested:
        return set(rewriter.seen)
    backwards = reversed(list(rewriter.seen.items()))
    return {name for name, _ in dropwhile(lambda item: item[1]["type"] != "sample", backwards)}


def _fingerprint(x: Array) -> Any:
    """What tells one argument's numbers from another's."""
    if isinstance(x, jax.Array) and (
        not x.is_fully_addressable or jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    ):
        return x.shape
    return zlib.crc32(np.asarray(x).tobytes())


def _rerun(call: Call, real: Rewriter, seed: int, *strategies: Callable, strict: bool) -> Rewriter:
    """Run the model by itself, with what outer handlers had observed."""
    rules = {n: rule for n, rule in real.run.rules.items() if rule.sites in real.run.mapped}
    probe = Rewriter(RunRecord(rules, strict=strict))
    observed = {
        name: msg["value"]
        for name, msg in real.seen.items()
        if msg.get("is_observed") and not is_traced(msg["value"])
    }
    model = handlers.seed(handlers.condition(partial(probe.execute, call), observed), seed)
    for strategy in strategies:
        model = handlers.substitute(model, substitute_fn=strategy)
    with only([]), warnings.catch_warnings(action="ignore"):
        try:
            model()
        except ReparamError:
            raise
        except Exception:
            pass  # The model rejects this point, or cannot run without its outer handlers.
    return probe


def _at_scores(call: Call, real: Rewriter, pick: Callable[[Rewriter], dict]) -> Iterator[dict]:
    """What `pick` takes from runs with every latent at each of `_SCORES` of its prior."""

    def run(score: Array) -> dict:
        strategy = partial(init_at_scores, scores=partial(jnp.full, fill_value=score))
        picked = pick(_rerun(call, real, 0, strategy, strict=False))
        return {key: None if holds_tracers(item) else item for key, item in picked.items()}

    return evaluate_each(run, _SCORES)


def _earlier_priors(sites: Sites, probe: Rewriter) -> dict[str, Any]:
    """The prior of each continuous latent before these sites. None where it is out of reach."""
    priors = {}
    for name, msg in takewhile(lambda item: item[0] not in sites, probe.seen.items()):
        if name in probe.run.rules:
            law = None if name in probe.run.in_bodies else probe.run.mapped.get((name,))
            priors[name] = law.base_dist if isinstance(law, Pushforward) else None
        elif msg["type"] == "sample" and not (msg["is_observed"] or msg["fn"].support.is_discrete):
            priors[name] = msg["fn"]
    return priors


def _has_vague_parent(call: Call, real: Rewriter, sites: Sites) -> bool:
    priors = next(_at_scores(call, real, partial(_earlier_priors, sites)))
    masses = (None if prior is None else locate(prior) for prior in priors.values())
    return any(mass is None or mass.vague.any() for mass in masses)


def _check_dependent(call: Call, real: Rewriter, wanted: set[Sites]) -> None:
    """Check maps whose priors may depend on other latents, with those at their medians first."""

    def pick(probe: Rewriter) -> dict:
        return {sites: _mapped(probe.run, sites) for sites in wanted}

    before_data = _informed(real)
    for score, found in zip(_SCORES, _at_scores(call, real, pick)):
        for sites, mapped in found.items():
            if mapped is None or (score and mapped.trusted):
                continue
            informed = not before_data.isdisjoint(sites)
            with at_site(_name(sites, real)):
                loss = find_loss(mapped, informed=informed)
                if loss and not score and not (informed and _has_vague_parent(call, real, sites)):
                    raise loss


def _check_moving_bounds(call: Call, real: Rewriter) -> None:
    """Bounds that depend on latents may suit a map at one point and not at the next."""
    rng = np.random.default_rng(0)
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

    rerun = partial(_rerun, call, real, strict=True)
    with jax.ensure_compile_time_eval():
        for seed in range(_ATTEMPTS):
            rerun(seed, _unset)
            if shapes:
                rerun(seed, partial(set_new_sites, seed=seed), _unset)
                rerun(seed, partial(init_at_scores, scores=rng.standard_normal))


def _unset(site: Message) -> Array:
    return init_to_uniform(site) if site["value"] is None else None


class MapChecks:
    """Remembers which of one model's maps have passed, for the latest data."""

    def __init__(self) -> None:
        self.data: list[Any] = []
        self.passed: dict[tuple[bool, bool], set[Sites]] = {}

    def check(self, call: Call, real: Rewriter) -> None:
        """Check whatever the run of `real` has rewritten, and has not passed before."""
        leaves = [x for x in jax.tree.leaves((call.args, call.kwargs)) if is_array(x)]
        runnable = not is_traced(leaves)
        if runnable:
            data = [jnp.result_type(float), *map(_fingerprint, leaves)]
            if data != self.data:
                self.data, self.passed = data, {}
        # A mask hides the priors from this run, and a larger model excuses more than this alone.
        hidden = OuterHandlers.of().masks_out()
        passed = self.passed.setdefault((hidden, real.run.nested), set())
        fresh = [sites for sites in real.run.mapped if sites not in passed]
        if not fresh:
            return
        dependent, before_data = set(), _informed(real)
        for sites in fresh:
            if (mapped := _mapped(real.run, sites)) and (hidden or not mapped.is_fixed):
                dependent.add(sites)
            elif mapped:
                with at_site(_name(sites, real)):
                    if loss := find_loss(mapped, informed=not before_data.isdisjoint(sites)):
                        raise loss
        if runnable:
            if real.run.moving_bounds:
                _check_moving_bounds(call, real)
            if reachable := {sites for sites in dependent if sites[0] not in real.run.in_bodies}:
                _check_dependent(call, real, reachable)
        passed.update(sites for sites in fresh if runnable or sites not in dependent)
