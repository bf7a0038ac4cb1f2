"""`reparam.apply`: from a model and a spec to the reparameterized model."""

import functools
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_uniform

from reparam.errors import ReparamError, at_site, suggest
from reparam.model.handler import Plain, Rewriter, Rule, Run
from reparam.model.internals import Message, Outside, only
from reparam.pytree import Array, is_traced
from reparam.transforms.bijection import Joint
from reparam.transforms.stack import Stack
from reparam.transforms.unconstrain import free_map

Spec = Mapping[Any, Any]
_PROBES = 8


def _rule(key: Any, item: Any, keep: bool) -> Rule:
    sites = (key,) if isinstance(key, str) else key
    if not (isinstance(sites, tuple) and sites and all(isinstance(name, str) for name in sites)):
        raise ReparamError("this is not a site's name. Use a string, or a tuple for a Joint.")
    if isinstance(item, Joint):
        return Rule(sites, item, item.names, keep)
    if len(sites) > 1:
        raise ReparamError("several sites need one map over them all. Use reparam.Joint.")
    stack = Stack(item)
    if not stack.layers:
        raise ReparamError("the list of transforms is empty. Add one, or leave the site out.")
    return Rule(sites, stack, (stack.name or f"{sites[0]}_{stack.suffix}",), keep)


def _rules(spec: Spec | None, jacobian: bool | Spec) -> dict[str, Rule]:
    """Each registered site's rule."""
    if not isinstance(spec, Mapping):
        raise ReparamError(f"the spec is {spec!r}. Pass a dict, such as {{'sigma': 'log'}}.")
    choices = jacobian if isinstance(jacobian, Mapping) else dict.fromkeys(spec, jacobian)
    rules: dict[str, Rule] = {}
    taken: set[str] = set()
    for key, item in spec.items():
        with at_site(key):
            keys = (key, *key) if isinstance(key, tuple) else (key,)
            chosen = [choices[k] for k in keys if k in choices]
            if not all(isinstance(choice, bool | np.bool_) for choice in chosen):
                raise ReparamError(
                    f"jacobian is {chosen[0]!r}. Pass True, False or a dict of them."
                )
            rule = _rule(key, item, all(chosen))
            for name in rule.sites:
                if rules.setdefault(name, rule) is not rule or rule.sites.count(name) > 1:
                    raise ReparamError(f"{name!r} is in the spec twice. Give it one transform.")
            if clash := taken.intersection(rule.names):
                raise ReparamError(
                    f"two new sites would be called {clash.pop()!r}. Choose another with name=."
                )
            taken.update(rule.names)
    for key in choices:
        if key not in spec and key not in rules:
            raise ReparamError(
                f"Site {key!r}: it is in jacobian= but not in the spec. " + suggest(str(key), rules)
            )
    return rules


class Applied:
    """An ordinary NumPyro model: `model`, sampled in the coordinates of a spec."""

    def __init__(self, model: Callable, rules: dict[str, Rule]) -> None:
        functools.update_wrapper(self, model, updated=())
        self.model, self.rules = model, rules
        self._probed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if Outside.of().has(Plain):
            return self.model(*args, **kwargs)
        run = Run(self.rules)
        result = Rewriter(run).execute(self.model, *args, **kwargs)
        run.require_all_met()
        if run.moving_bounds and not self._probed and not is_traced((args, kwargs)):
            self._probe(args, kwargs)
            self._probed = True
        return result

    def _probe(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Bounds that depend on latents may suit a transform at one point and not at the next."""
        joints = [
            rule.transform for rule in self.rules.values() if isinstance(rule.transform, Joint)
        ]
        shapes: dict[str, Any] = {}

        def anywhere(site: Message) -> Array:
            if site["name"] not in shapes:
                return None
            # Mirrored pairs of points reach both sides of every coordinate.
            rng = np.random.default_rng([attempt // 2, list(shapes).index(site["name"])])
            free = rng.uniform(-2, 2, shapes[site["name"]]) * (-1) ** attempt
            return free_map(site["fn"].support).inv(free)

        with only([]), jax.ensure_compile_time_eval(), warnings.catch_warnings(action="ignore"):
            for attempt in range(_PROBES * (1 + bool(joints))):
                model = functools.partial(
                    Rewriter(Run(self.rules, strict=True)).execute, self.model
                )
                if attempt >= _PROBES:
                    model = handlers.substitute(model, substitute_fn=anywhere)
                model = handlers.substitute(handlers.seed(model, attempt), substitute_fn=_unset)
                try:
                    trace = handlers.trace(model).get_trace(*args, **kwargs)
                except ReparamError:
                    raise
                except ValueError:
                    continue  # The model itself rejects this point.
                shapes = {n: trace[n]["fn"].shape() for j in joints for n in j.names if n in trace}

    def __reduce__(self) -> str | tuple:
        # As a decorator we take the function's name, under which pickle then finds us.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Applied, (self.model, self.rules)

    def __repr__(self) -> str:
        return f"reparam.apply({self.model!r}, sites={list(self.rules)})"


def _unset(site: Message) -> Array:
    return init_to_uniform(site) if site["value"] is None else None


def apply(
    model: Callable | None = None, spec: Spec | None = None, *, jacobian: bool | Spec = True
) -> Any:
    """`model`, sampled in other coordinates. Draws keep their original names.

    `spec` maps each site to a registered name, a transform or a list of them, and a tuple of
    sites to a `Joint`. `jacobian=False`, or `{site: False}`, drops the correction, which gives
    a wrong posterior on purpose. Without `model`, this is a decorator.
    """
    if model is not None and not callable(model):
        raise ReparamError(
            f"the model is {model!r}. Call apply(model, spec), or decorate with apply(spec=...)."
        )
    rules = _rules(spec, jacobian)
    return functools.partial(Applied, rules=rules) if model is None else Applied(model, rules)
