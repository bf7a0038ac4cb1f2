"""Marking, in a model's traced program, each density that the model evaluates."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.scipy import stats
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint
from numpyro.primitives import Messenger

from reparam.diagnostics.audit.tracing.arrays import global_names, is_library, is_numeric
from reparam.diagnostics.audit.tracing.graph import Mark
from reparam.model.internals import Message
from reparam.pytree import Array, is_constant, is_traced
from reparam.transforms import charts, supports

# These state no density of their own. Whatever they add is judged as a factor's term is.
_TRANSPARENT = (
    dist.Unit,
    dist.Delta,
    dist.MaskedDistribution,
    dist.ExpandedDistribution,
    dist.Independent,
)
_PROBABILITIES = ("cdf", "log_cdf", "logcdf", "sf", "logsf")
_REAL = {"norm", "t", "cauchy", "laplace", "logistic", "multivariate_normal", "gennorm"}
# Part of JAX's cache key, so that a user's jitted function is traced again with its marks.
_AUDITING = jax.make_user_context(default_value=False)
_LOCK = threading.RLock()


@dataclass(eq=False)
class SourceLine:
    """A line of the user's code, and the names there of the graph's variables."""

    file: str = ""
    line: int = 0
    names: dict[int, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


@dataclass(eq=False)
class Law:
    """What is known of a density where it is evaluated."""

    discrete: bool = False
    real: bool = False
    event_dim: int = 0
    # The support, if it has fewer dimensions than entries.
    thin: Constraint | None = None
    # Its scale, if that is one fixed number.
    scale: float | None = None
    place: SourceLine = field(default_factory=SourceLine)
    # The sample site whose own distribution this is.
    site: str | None = None


def _here(with_names: bool) -> SourceLine:
    frame = inspect.currentframe()
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    if frame is None:
        return SourceLine()
    place = SourceLine(frame.f_code.co_filename, frame.f_lineno)
    if with_names:
        used = {name: frame.f_globals.get(name) for name in global_names(frame.f_code)}
        for name, value in (used | dict(frame.f_locals)).items():
            if is_numeric(value):
                checkpoint_name(value, Mark("name", (place, name)))
    return place


def _is_own_work(fn: dist.Distribution, method: Callable) -> bool:
    """Whether the user wrote this density, or one of its transforms, and so may have erred."""
    maps = list(getattr(fn, "transforms", ()))
    for own in maps:
        maps += [*getattr(own, "parts", ()), *filter(None, [getattr(own, "base_transform", None)])]
    modules = [method.__module__, *(type(t).__module__ for t in maps)]
    modules += [type(t.inv).__module__ for t in maps]
    return not all(map(is_library, modules))


class Recorder(Messenger):
    """Notes where each site is, and while it is `listening`, marks each density."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, SourceLine] = {}
        # The sample site that is being scored, after the model has run.
        self.site: str | None = None
        self._latents: set[str] = set()
        self._thread, self._inside = threading.get_ident(), False

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] in ("sample", "deterministic"):
            if is_latent := msg["type"] == "sample" and not msg["is_observed"]:
                self._latents.add(msg["name"])
            self.places[msg["name"]] = _here(not is_latent)

    def _record(self, law: Law, value: Array, loc: Array, evaluate: Callable[[], Array]) -> Array:
        self._inside = True
        try:
            log_prob = evaluate()
        finally:
            self._inside = False
        if not is_traced((log_prob, value)):
            return log_prob
        law.site = self.site
        law.place = _here(is_traced(value)) if self.site is None else self.places[self.site]
        checkpoint_name(jnp.asarray(value), Mark("value", law))
        if law.real and loc is not None:
            checkpoint_name(jnp.asarray(loc, float), Mark("loc", law))
        return checkpoint_name(log_prob, Mark("log_prob", law))

    def _log_prob(
        self, method: Callable, fn: Any, value: Array, *args: Any, **kwargs: Any
    ) -> Array:
        evaluate = functools.partial(method, fn, value, *args, **kwargs)
        support = fn.support or constraints.real
        if isinstance(fn, _TRANSPARENT) or (_is_own_work(fn, method) and not support.is_discrete):
            return evaluate()
        # A flat prior leaves a latent free, but is a density like any other of a derived value.
        if isinstance(fn, dist.ImproperUniform) and self.site in self._latents:
            return evaluate()
        thin = supports.elementwise(support) if charts.has_fixed_entries(support) else None
        real = supports.is_real(support)
        law = Law(bool(support.is_discrete), real, fn.event_dim, thin)
        scale = vars(fn).get("scale", ())
        if is_constant(scale) and np.size(scale) == 1:
            law.scale = float(np.ravel(scale)[0])
        return self._record(law, value, vars(fn).get("loc"), evaluate)

    def _logpdf(self, family: str, function: Callable, *args: Any, **kwargs: Any) -> Array:
        given = inspect.signature(function).bind(*args, **kwargs)
        given.apply_defaults()
        value, loc = given.args[0], given.arguments.get("loc", given.arguments.get("mean"))
        law = Law(function.__name__ == "logpmf", family in _REAL)
        law.event_dim = int(family in ("multivariate_normal", "dirichlet", "multinomial"))
        law.thin = constraints.simplex if family == "dirichlet" else None
        return self._record(law, value, loc, functools.partial(function, *args, **kwargs))

    def _probability(self, function: Callable, *args: Any, **kwargs: Any) -> Array:
        return checkpoint_name(function(*args, **kwargs), Mark("probability"))

    def _wrap(self, original: Callable, record: Callable) -> Callable:
        @functools.wraps(original)
        def recording(*args: Any, **kwargs: Any) -> Array:
            if self._inside or threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            return record(original, *args, **kwargs)

        return recording

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Wrap the densities of NumPyro and `jax.scipy.stats`, and put them back afterwards."""
        owners: list[Any] = [dist.Distribution]
        for own in owners:
            owners += own.__subclasses__()
        owners += [module for module in vars(stats).values() if isinstance(module, ModuleType)]
        with _LOCK, _AUDITING(True), ExitStack() as patches:
            for owner in set(owners):
                logpdf = functools.partial(self._logpdf, owner.__name__.rpartition(".")[2])
                records: dict[str, Callable] = {
                    "log_prob": self._log_prob,
                    "logpdf": logpdf,
                    "logpmf": logpdf,
                }
                records |= dict.fromkeys(_PROBABILITIES, self._probability)
                for name, record in records.items():
                    if inspect.isfunction(original := vars(owner).get(name)):
                        patches.callback(setattr, owner, name, original)
                        setattr(owner, name, self._wrap(original, record))
            yield
