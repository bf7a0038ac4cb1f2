"""The effect handler that applies a spec during one run of a model."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from numpyro.primitives import Messenger

from reparam.densities.law import Pushforward
from reparam.densities.mass_checks import MappedPriors
from reparam.errors import ReparamError, at_site, suggest
from reparam.model.conflicts import require_unclaimed
from reparam.model.internals import Message, OuterHandlers, left_control_flow
from reparam.model.joint import JointRun
from reparam.model.single import rewrite
from reparam.pytree import Array
from reparam.transforms import supports
from reparam.transforms.joint import Joint
from reparam.transforms.stack import Stack


class Rule(NamedTuple):
    """One entry of a spec, resolved."""

    sites: tuple[str, ...]
    transform: Stack | Joint
    names: tuple[str, ...]
    keep: bool


class Plain(Messenger):
    """Runs a model in its own coordinates, whatever has been applied to it."""


class RunRecord:
    """What one run of a model has met, in and out of control flow."""

    def __init__(
        self, rules: dict[str, Rule], *, strict: bool = False, nested: bool = False
    ) -> None:
        self.rules, self.strict = rules, strict
        # Whether the model is only a part of a larger one.
        self.nested = nested
        self.owners = {name: rule.sites for rule in rules.values() for name in rule.names}
        self.kinds: dict[str, str] = {}
        self.moving_bounds = False
        # What each rule that was not left alone has made of its sites.
        self.mapped: dict[tuple[str, ...], Pushforward | MappedPriors | None] = {}
        # The sites whose values exist only inside a `scan` or `cond`.
        self.in_bodies: set[str] = set()

    def require_all_met(self) -> None:
        """Refuse a spec that names something other than a sample site."""
        for name in self.rules:
            kind = self.kinds.get(name)
            if kind is None:
                sites = (other for other, kind in self.kinds.items() if kind == "sample")
                raise ReparamError(f"Site {name!r}: the model has none. {suggest(name, sites)}")
            if kind not in ("sample", "original"):
                raise ReparamError(
                    f"Site {name!r}: it is a {kind} site, which has no density. Name a sample site."
                )
            if kind == "original":
                raise ReparamError(
                    f"Site {name!r}: it already has a transform. Name its new site instead, or "
                    "stack both transforms in a list."
                )


class _Values(Mapping):
    """The values of the sites that have one. Outer handlers fill them in after we see them."""

    def __init__(self, messages: Mapping[str, Message]) -> None:
        self.messages = messages

    def __getitem__(self, name: str) -> Array:
        if (value := self.messages[name]["value"]) is None:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return (name for name, msg in self.messages.items() if msg["value"] is not None)

    def __len__(self) -> int:
        return len(list(iter(self)))


class Rewriter(Messenger):
    """Renames each registered site, and emits the original name as a deterministic one."""

    def __init__(
        self, run: RunRecord, outer: Rewriter | None = None, *, weighted_outside: bool = False
    ) -> None:
        super().__init__()
        self.seen: ChainMap[str, Message] = ChainMap() if outer is None else outer.seen.new_child()
        self.run, self.weighted_outside = run, weighted_outside
        self.joints: dict[tuple[str, ...], JointRun] = {}

    def execute(self, fn: Callable, *args: Any, **kwargs: Any) -> Any:
        """Run a model, or the body of a `scan` or `cond`."""
        with self:
            result = fn(*args, **kwargs)
        for joint in self.joints.values():
            self.run.moving_bounds |= joint.moving
            if joint.unfinished:
                name = next(name for name in joint.sites if name not in joint.members)
                raise ReparamError(
                    f"Site {name!r}: it is missing from the Joint over {joint.sites}. All its "
                    "sites must be in the same model, or in the same scan or cond body. "
                    + suggest(name, self.run.kinds)
                )
        return result

    def process_message(self, msg: Message) -> None:
        run = self.run
        if msg["type"] == "control_flow":
            weighted = self.weighted_outside or OuterHandlers.of().weighs()

            def wrap(body: Callable) -> Callable:
                return lambda *args: Rewriter(run, self, weighted_outside=weighted).execute(
                    body, *args
                )

            OuterHandlers.of(self).wrap_bodies(msg, wrap)
            return
        name = msg.get("name")
        if name is None or (left_control_flow(msg) and name in run.owners):
            return
        if name in run.owners:
            raise ReparamError(
                f"Site {run.owners[name][0]!r}: its new site would be called {name!r}, and the "
                "model already uses that name. Choose another with name= (names= for a Joint)."
            )
        if msg["type"] in ("sample", "deterministic", "param"):
            self.seen[name] = msg
        rule = run.rules.get(name)
        if left_control_flow(msg):
            if rule is not None and name not in run.kinds:
                raise ReparamError(
                    f"Site {name!r}: a scope outside its scan or cond renames it after it is "
                    "drawn. Move the scope into the body."
                )
            return
        if run.kinds.get(name) != "sample":
            run.kinds[name] = (
                "original" if msg["type"] != "sample" and "reparam" in msg else msg["type"]
            )
        if rule is not None and msg["type"] == "sample":
            with at_site(rule.sites if isinstance(rule.transform, Joint) else name):
                self._visit(rule, msg)

    def _visit(self, rule: Rule, msg: Message) -> None:
        outside = OuterHandlers.of(self)
        if len(self.seen.maps) > 1:
            self.run.in_bodies.add(msg["name"])
        if msg["value"] is None:
            require_unclaimed(outside, msg, rule.names)
        if isinstance(rule.transform, Joint):
            if rule.sites not in self.joints:
                self.joints[rule.sites] = JointRun(
                    rule.sites, rule.transform, keep=rule.keep, strict=self.run.strict
                )
            joint = self.joints[rule.sites]
            joint.visit(outside, msg)
            if len(joint.members) == len(rule.sites):
                self.run.mapped[rule.sites] = joint.mapped
        elif msg["value"] is None:
            latents = _Values(self.seen)
            if law := rewrite(outside, msg, rule.transform, rule.names[0], latents, keep=rule.keep):
                self.run.mapped[rule.sites] = law
                self.run.moving_bounds |= not supports.is_fixed(law.base_dist.support)
        if self.weighted_outside and msg["type"] == "deterministic":
            raise ReparamError(
                "a scale or mask outside its scan or cond would also weigh the Jacobian. Move "
                "that handler into the body."
            )
