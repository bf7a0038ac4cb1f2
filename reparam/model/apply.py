"""`reparam.apply`: from a model and a spec to the reparameterized model."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from reparam.errors import ReparamError, at_site, suggest
from reparam.model.call import Call
from reparam.model.handler import Plain, Rewriter, Rule, RunRecord
from reparam.model.internals import OuterHandlers
from reparam.model.map_checks import MapChecks
from reparam.transforms.joint import Joint
from reparam.transforms.stack import Stack

Spec = Mapping[Any, Any]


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
        self._probes = MapChecks()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if OuterHandlers.of().has(Plain):
            return self.model(*args, **kwargs)
        rewriter = Rewriter(RunRecord(self.rules, nested=OuterHandlers.of().has_traced()))
        result = rewriter.execute(self.model, *args, **kwargs)
        rewriter.run.require_all_met()
        self._probes.check(Call(self.model, args, kwargs), rewriter)
        return result

    def __reduce__(self) -> str | tuple:
        # As a decorator we take the function's name, under which pickle then finds us.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Applied, (self.model, self.rules)

    def __repr__(self) -> str:
        return f"reparam.apply({self.model!r}, sites={list(self.rules)})"


def apply(
    model: Callable | None = None, spec: Spec | None = None, *, jacobian: bool | Spec = True
) -> Any:
    """`model`, sampled in other coordinates. Draws keep their original names.

    Args:
        model: A NumPyro model. Without it, this is a decorator.
        spec: Maps each site to a registered name, a transform or a list of them, and a tuple of
            sites to a `Joint`.
        jacobian: `False`, or `{site: False}`, drops the correction, which gives a wrong posterior
            on purpose.

    Returns:
        An ordinary NumPyro model. Each registered site is deterministic in it, and a new site is
        sampled in its place.

    Raises:
        ReparamError: If the spec has an unknown transform. When the model runs, also if the spec
            names no site of it, or a transform does not suit a support or cannot be exact.

    Example:
        >>> def model():
        ...     numpyro.sample("tau", dist.Gamma(3, 2))
        >>> sampled = reparam.apply(model, {"tau": "precision_to_scale"})
        >>> sorted(numpyro.infer.Predictive(sampled, num_samples=1)(key))
        ['tau', 'tau_scale']
    """
    if model is not None and not callable(model):
        raise ReparamError(
            f"the model is {model!r}. Call apply(model, spec), or decorate with apply(spec=...)."
        )
    rules = _rules(spec, jacobian)
    return functools.partial(Applied, rules=rules) if model is None else Applied(model, rules)
