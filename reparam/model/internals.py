"""The only file that touches NumPyro's private names: its handler stack, and what sits on it."""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
from numpyro import handlers
from numpyro.contrib.control_flow.cond import cond_wrapper
from numpyro.infer import initialization
from numpyro.infer.gibbs import Gibbs
from numpyro.infer.util import _transforms_from_trace, _unconstrain_reparam
from numpyro.primitives import _PYRO_STACK, Messenger, apply_stack

from reparam.pytree import Array

Message = dict[str, Any]
_NOBODY = "\0a name that no model uses"


@contextmanager
def only(stack: Iterable[Messenger]) -> Iterator[None]:
    """Run with these handlers, outermost first, in place of the active ones."""
    saved = list(_PYRO_STACK)
    _PYRO_STACK[:] = list(stack)
    try:
        yield
    finally:
        _PYRO_STACK[:] = saved


def copy_message(msg: Message, **changes: Any) -> Message:
    """A message that handlers can change without changing `msg`."""
    copied = {k: v.copy() if isinstance(v, dict | list) else v for k, v in msg.items()}
    return {**copied, **changes}


def sample_message(name: str, fn: Any, **fields: Any) -> Message:
    """What `numpyro.sample(name, fn)` would send."""
    return {
        "type": "sample", "name": name, "fn": fn, "args": (), "value": None, "scale": None,
        "kwargs": {"rng_key": None, "sample_shape": ()}, "is_observed": False,
        "intermediates": [], "cond_indep_stack": [], "infer": {}, **fields,
    }  # fmt: skip


def make_deterministic(msg: Message, value: Array) -> None:
    """Turn a sample message, in flight, into a deterministic one."""
    for key in set(msg) - {"name", "cond_indep_stack", "_control_flow_done", "reparam"}:
        del msg[key]
    msg.update(type="deterministic", value=value)
    msg.setdefault("reparam", "original")


def left_control_flow(msg: Message) -> bool:
    """Whether `scan` or `cond` has finished with this site, and is only reporting it."""
    return bool(msg.get("_control_flow_done"))


def step_of(msg: Message) -> Array | None:
    """The iteration of the `scan` that this site is in."""
    return msg["infer"].get("_scan_current_index")


def name_in_scan(msg: Message) -> str:
    """The site's own name. Under enumeration, `scan` runs its first steps apart, and marks them."""
    return re.sub("^(_PREV_)+", "", msg["name"])


def is_reversed_scan(msg: Message) -> bool:
    """Whether a control-flow message is a `scan` that runs backwards."""
    return msg["fn"] is not cond_wrapper and bool(msg["args"][4])


def run_arguments(mcmc: Any) -> tuple[tuple, dict[str, Any]]:
    """The model's arguments in the last `MCMC.run`."""
    return mcmc._args, mcmc._kwargs


def max_tree_depth_of(kernel: Any) -> int | None:
    """The limit on a NUTS kernel's trees after warm-up."""
    # Plain HMC has the attribute too, and no trees.
    depth = (
        getattr(kernel, "_max_tree_depth", None) if getattr(kernel, "_algo", "") != "HMC" else None
    )
    return depth[1] if isinstance(depth, tuple) else depth


def reruns_model(trace: dict[str, Message]) -> bool:
    """Whether `MCMC` gets its draws by running the model, and not by mapping each site."""
    found = _transforms_from_trace(trace, raise_warnings=False)
    return found.has_deterministic or found.dynamic_support


def skips_validation(fn: Any) -> bool:
    """Whether this very distribution was built with `validate_args=False`."""
    return vars(fn).get("_validate_args") is False


def _function_of(handler: Messenger) -> Callable | None:
    return getattr(handler, "substitute_fn", None) or getattr(handler, "condition_fn", None)


def _source_of(handler: Messenger) -> Any:
    """The function or dict that a handler draws on, also from inside `scan` and `cond`."""
    source = _function_of(handler)
    while isinstance(source, partial) and source.func.__name__ == "_subs_wrapper":
        source = source.args[0]
    return source


def _strategy_of(handler: Messenger) -> Callable | None:
    source = _source_of(handler)
    function = source.func if isinstance(source, partial) else source
    modules = (initialization.__name__, "reparam.model.init")
    return function if getattr(function, "__module__", None) in modules else None


def _start_values(handler: Messenger) -> dict[str, Array]:
    keywords = getattr(_source_of(handler), "keywords", {}) if _strategy_of(handler) else {}
    return keywords.get("values", {})


def _ask(handler: Messenger, probe: Message, only_whether: bool) -> Array | None:
    """The value that `condition` or `substitute` has for this very name."""
    function = _function_of(handler)
    if function is None:
        return handler.data.get(probe["name"])
    if _strategy_of(handler):
        return None
    if only_whether and (names := getattr(_source_of(handler), "latent_names", None)) is not None:
        return True if probe["name"] in names else None
    probe = copy_message(probe)
    if not isinstance(_source_of(handler), dict):
        probe["kwargs"]["rng_key"] = jax.random.key(0)
    value = function(probe)
    try:
        # A function with an answer for every name is an init strategy, and pins nothing.
        return value if value is None or function({**probe, "name": _NOBODY}) is None else None
    except KeyError:
        return value


class SuppliedValue(NamedTuple):
    """A value that an outer handler has for a site."""

    value: Array
    substituted: bool
    guide_trace: dict[str, Message] | None = None
    name: str = ""


class OuterHandlers:
    """The handlers that a message meets after one of ours."""

    def __init__(self, stack: list[Messenger]) -> None:
        self.stack = stack

    @classmethod
    def of(cls, handler: Messenger | None = None) -> OuterHandlers:
        """The handlers outside `handler`, or all that are active."""
        end = None if handler is None else _PYRO_STACK.index(handler)
        return cls(_PYRO_STACK[:end])

    def _walk(self, msg: Message) -> Iterator[tuple[Messenger, Message]]:
        """Each handler that `msg` would reach, with the message as scopes and plates leave it."""
        probe = copy_message(msg)
        for handler in reversed(self.stack):
            if isinstance(handler, handlers.block) and handler.hide_fn(probe):
                return
            if isinstance(handler, handlers.scope | handlers.infer_config) or _is_plate(handler):
                handler.process_message(probe)
            yield handler, probe

    def has(self, kind: type) -> bool:
        """Whether a handler of this kind is active."""
        return any(isinstance(handler, kind) for handler in self.stack)

    def supplied(self, msg: Message, *, only_whether: bool = False) -> SuppliedValue | None:
        """What `condition`, `substitute`, `do` or `replay` would set this site to.

        With `only_whether`, `msg` need not have the site's distribution, and the value is no use.
        """
        found = None
        with only([]):
            for handler, probe in self._walk(msg):
                name = probe["name"]
                if isinstance(handler, handlers.do) and name in (handler.data or {}):
                    return SuppliedValue(handler.data[name], False)
                if isinstance(handler, handlers.replay):
                    site = handler.trace.get(name)
                    if site is not None and site["type"] == "sample":
                        found = SuppliedValue(site["value"], False, handler.trace, name)
                elif isinstance(handler, handlers.condition | handlers.substitute) and (
                    (value := _ask(handler, probe, only_whether)) is not None
                ):
                    soft = isinstance(handler, handlers.substitute)
                    found = SuppliedValue(value, soft and (found is None or found.substituted))
        return found

    def start_value(self, msg: Message) -> Array | None:
        """The value that an `init_to_value` strategy has for this site."""
        for handler, probe in self._walk(msg):
            if probe["name"] in _start_values(handler) and (strategy := _function_of(handler)):
                return strategy(probe)
        return None

    def starting_at(self, msg: Message, value: Array) -> OuterHandlers:
        """These handlers, with `init_to_value` told where this site starts."""
        stack = list(self.stack)
        for handler, probe in self._walk(msg):
            if _start_values(handler):
                strategy = initialization.init_to_value(values={probe["name"]: value})
                stack[stack.index(handler)] = handlers.substitute(substitute_fn=strategy)
        return OuterHandlers(stack)

    def unconstrains(self) -> bool:
        """Whether the model runs in unconstrained space, where NumPyro adds its own Jacobian."""
        sources = map(_source_of, self.stack)
        return any(
            getattr(source, "func", None) is _unconstrain_reparam or hasattr(source, "latent_names")
            for source in sources
        )

    def reparameterizer(self, msg: Message, *, listed: bool = False) -> Any:
        """What a `handlers.reparam` has for this site; if `listed`, only in a dict."""
        for handler, probe in self._walk(msg):
            if not isinstance(handler, handlers.reparam):
                continue
            if isinstance(handler.config, dict):
                found = handler.config.get(probe["name"])
            else:
                found = None if listed else handler.config(probe)
            if found is not None:
                return found
        return None

    def in_gibbs_block(self, msg: Message) -> bool:
        """Whether a Gibbs kernel is looking for this site, to give it to one of its blocks."""
        # Its first run conditions on nothing, and no handler holds the names, so find the kernel.
        if not any(isinstance(h, handlers.condition) and h.data == {} for h in self.stack):
            return False
        *_, (_, probe) = (None, msg), *self._walk(msg)
        return any(
            isinstance(sites, tuple) and probe["name"] in sites
            for frame, _ in traceback.walk_stack(None)
            if frame.f_code is Gibbs.init.__code__
            for _, sites in frame.f_locals["self"].blocks
        )

    def enumerated_axes(self, fn: Any) -> int:
        """How many leading batch axes of `fn` list the values of enumerated parents."""
        for handler in reversed(self.stack):
            if (first := getattr(handler, "first_available_dim", None)) is not None:
                return max(len(fn.batch_shape) + first + 1, 0)
        return 0

    def has_traced(self) -> bool:
        """Whether an active trace has met a sample site already."""
        traces = (h.trace for h in self.stack if isinstance(h, handlers.trace))
        return any(site["type"] == "sample" for trace in traces for site in trace.values())

    def has_plate(self) -> bool:
        """Whether a plate is active."""
        return any(map(_is_plate, self.stack))

    def subsamples(self) -> bool:
        """Whether an active plate takes a subsample."""
        return any(_is_plate(h) and h.subsample_size != h.size for h in self.stack)

    def weighs(self) -> bool:
        """Whether `scale`, or a `mask` that is not all or nothing, is active."""
        reached = (handler for handler, _ in self._walk({"type": "inspect"}))
        return any(
            isinstance(h, handlers.scale)
            or (isinstance(h, handlers.mask) and not isinstance(h.mask, bool))
            for h in reached
        )

    def masks_out(self) -> bool:
        """Whether every density is masked out, as under `Predictive`."""
        return any(isinstance(h, handlers.mask) and h.mask is False for h in self.stack)

    def settle(self, msg: Message) -> tuple[OuterHandlers, Message, Message]:
        """Apply outer scales and masks now, since a Jacobian must be kept out of them.

        Returns the other handlers, the message for them, and the message as plates will leave it.
        """
        msg, done = copy_message(msg), []
        for handler, _ in self._walk(msg):
            if isinstance(handler, handlers.scale | handlers.mask):
                handler.process_message(msg)
                done.append(handler)
        rest = OuterHandlers([handler for handler in self.stack if handler not in done])
        *_, (_, final) = (None, msg), *rest._walk(msg)
        msg["fn"], msg["kwargs"]["sample_shape"] = final["fn"], final["kwargs"]["sample_shape"]
        return rest, msg, final

    def send(self, msg: Message) -> Array:
        """Emit a site to these handlers alone, and return its value."""
        stack = self.stack
        if msg["value"] is not None:
            stack = [h for h in stack if not isinstance(h, handlers.substitute)]
        # An empty stack would leave `apply_stack` nothing to iterate over.
        with only(stack or [Messenger()]):
            return apply_stack(msg)["value"]

    def draw(self, msg: Message) -> Array:
        """The value from the prior or the init strategy, with no trace of it left."""
        kinds = handlers.seed | handlers.substitute | handlers.block | handlers.scope
        quiet = [h for h in self.stack if isinstance(h, kinds | handlers.infer_config)]
        return OuterHandlers(quiet).send(copy_message(msg))

    def wrap_bodies(self, msg: Message, wrap: Callable[[Callable], Callable]) -> None:
        """Wrap the functions that a control-flow message is about to run."""
        args = list(msg["args"])
        for i in (1, 2) if msg["fn"] is cond_wrapper else (0,):
            args[i] = wrap(args[i])
        msg["args"] = tuple(args)


def _is_plate(handler: Messenger) -> bool:
    # Under enumeration, plates are of an unrelated class from an optional package.
    return hasattr(handler, "subsample_size")
