"""The ledger of a model's transforms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from reparam.errors import ReparamError, suggest
from reparam.model.apply import Applied, Spec, apply
from reparam.model.call import Call
from reparam.model.init import init_to_value
from reparam.model.internals import Message
from reparam.model.sites import Coordinate, OneSiteModel
from reparam.pytree import Array
from reparam.tables import Report, Table
from reparam.transforms import supports
from reparam.transforms.joint import Joint
from reparam.transforms.scanned import Scanned
from reparam.transforms.stack import Stack


class Line(NamedTuple):
    """One layer. `log_det` is its term in the log density: log|det d(input)/d(output)|."""

    site: str
    new_site: str
    transform: str
    support: str
    new_support: str
    log_det: float
    included: bool


@dataclass(repr=False)
class Explanation(Report):
    """Every layer of every transform in a model, at one point.

    Attributes:
        lines: For each layer, its `site`, `new_site`, `transform`, `support`, `new_support`, its
            term `log_det`, which is `log|det dx/dy|`, and whether that is `included`.
        left_alone: The registered sites that are observed or pinned.
    """

    lines: list[Line]
    left_alone: list[str]

    @property
    def total(self) -> float:
        """The correction that the model's log density includes."""
        return sum((line.log_det for line in self.lines if line.included), 0.0)

    def table(self) -> Table:
        verdict = f"At this point the Jacobian adds {self.total:.4g} to the log density."
        if dropped := dict.fromkeys(line.site for line in self.lines if not line.included):
            verdict += f" It is dropped for {', '.join(dropped)}, so the posterior is wrong."
        rows = [(*line[:-1], "added" if line.included else "DROPPED") for line in self.lines]
        columns = ("site", "new site", "transform", "support", "new support", "log|det|", "term")
        notes = [f"{name} is observed or pinned, and is left alone." for name in self.left_alone]
        return Table(verdict, columns, rows, notes)


def _layers(fn: Coordinate | Scanned, value: Array, count: int) -> list[Any]:
    """The label, supports and term of each of the last `count` layers of a new site."""
    if isinstance(fn, Scanned):
        steps = [jax.tree.map(lambda leaf, i=i: leaf[i], fn.stacked) for i in range(len(value))]
        tables = [_layers(step, y, count) for step, y in zip(steps, value)]
        return [(*rows[0][:3], sum(row[3] for row in rows)) for rows in zip(*tables)]
    rows = []
    for layer in reversed(fn.law.transform.layers[-count:]):
        value, log_det = layer.inverse_and_log_det(value)
        sets = supports.describe(layer.domain), supports.describe(layer.codomain)
        parts = [(entry.layer, -entry.log_det) for entry in reversed(layer.ledger(value))]
        # From the coordinate, the term is exact even where the value has rounded onto a bound.
        parts = parts if len(parts) > 1 else [(parts[0][0], log_det)]
        rows += [(label, *sets, float(term.sum())) for label, term in parts]
    return rows[::-1]


def _ledger(call: Call, values: dict[str, Array], report: Explanation) -> dict[str, Message]:
    """Add the lines of `call.model` to `report`, innermost first, and return its trace."""
    model, trace = call.model, call.initial_trace(init_to_value(values=values))
    if not isinstance(model, Applied | OneSiteModel):
        return trace
    same_point = {n: site["value"] for n, site in trace.items() if "reparam" in site}
    inner = _ledger(call.to(model.model), {**values, **same_point}, report)

    def support(names: tuple[str, ...], of: dict[str, Message]) -> str:
        return ", ".join(supports.describe(of[name]["fn"].support) for name in names)

    if isinstance(model, OneSiteModel):
        site = trace[model.name]
        entries = Stack(model.transform).ledger(model.transform.inv(site["value"]))
        terms = [(entry.layer, -float(entry.log_det)) for entry in entries]
        by_site = float(site["fn"].log_jacobian(site["value"])) - sum(term for _, term in terms)
        report.lines.append(Line("all", model.name, "site by site", "own", "real", by_site, True))
        report.lines += [
            Line("all", model.name, name, "real", "real", t, True) for name, t in terms
        ]
        return trace
    for rule in {rule.sites: rule for rule in model.rules.values()}.values():
        names = ", ".join(rule.sites), ", ".join(rule.names)
        site = trace.get(rule.names[0], {})
        if not site:
            report.left_alone.append(names[0])
        elif isinstance(rule.transform, Joint):
            sets = support(rule.sites, inner), support(rule.names, trace)
            term = float(site["fn"].log_jacobian(site["value"]).sum())
            report.lines.append(Line(*names, "Joint", *sets, term, rule.keep))
        else:
            rows = _layers(site["fn"], site["value"], len(rule.transform.layers))
            report.lines += [Line._make((*names, *row, rule.keep)) for row in rows]
    return trace


def explain(
    model: Callable,
    spec: Spec | None = None,
    *,
    values: dict[str, Array] | None = None,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Explanation:
    """Tabulate each site's transform, its supports, and each layer's log-determinant.

    Args:
        model: One from `apply` or `tune`, or a plain one to go with a `spec`.
        spec: As in `apply`.
        values: Where to take the terms, by site. Other sites are at a fixed, safe point.
        model_args: The model's positional arguments.
        model_kwargs: Its keyword arguments.

    Returns:
        An `Explanation`, which prints as a table.

    Raises:
        ReparamError: If the model has no transforms, or `values` names no site of it.

    Example:
        >>> def model():
        ...     numpyro.sample("tau", dist.Gamma(3, 2))
        >>> print(f"{reparam.explain(model, {'tau': 'log'}, values={'tau': 2.0}).total:.3f}")
        0.693
    """
    call = Call.of(model if spec is None else apply(model, spec), model_args, model_kwargs)
    if not isinstance(call.model, Applied | OneSiteModel):
        raise ReparamError(
            "this model has no transforms to explain. Pass what reparam.apply or reparam.tune "
            "returned, with any other handlers inside it, or pass a spec."
        )
    report = Explanation([], [])
    trace = _ledger(call, values or {}, report)
    for name in set(values or {}) - set(trace):
        raise ReparamError(f"Site {name!r}: the model has none. {suggest(name, trace)}")
    return report
