"""`diagnose`: why a run failed, and how to rewrite its model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC

from reparam.devices import full_precision
from reparam.diagnostics.audit import audit
from reparam.errors import ReparamError
from reparam.geometry.centering import Blocks, CenteringSearch, switched_off
from reparam.geometry.examination import (
    LEAST_DRAWS,
    Symptoms,
    chosen_rows,
    faults_of,
    ranked,
    rewrite,
)
from reparam.geometry.findings import Finding, ScoredDraws
from reparam.geometry.rewriting import Rewriting
from reparam.geometry.spec import Spec
from reparam.inference.batches import EachDraw
from reparam.inference.causes import draws_of, symptoms_of
from reparam.inference.health import Health, assess
from reparam.inference.kernel import NUTS
from reparam.inference.trees import (
    FROZEN_BOUND,
    FROZEN_BOUND_FIX,
    target_of,
    to_arviz,
    with_frozen_bounds,
)
from reparam.pytree import Array
from reparam.tables import Report, Table
from reparam.target import Target
from reparam.transport.coordinates import Coordinates, Scores
from reparam.transport.transported import Transported
lazy from reparam.plots import reports


@dataclass(repr=False)
class Diagnosis(Report):
    """Why a run went badly, and what to change.

    Attributes:
        verdict: The run's symptoms and their leading cause, in plain words.
        findings: The causes, worst first. A well-behaved run has none.
        spec: Transforms for `reparam.apply` that mend what transforms can. It prints as code.
        unchecked: A sentence for each part that could not be judged.
        panels: For each of the old and the new coordinates, the draws of the worst pair by label.
        diverging: For each of those draws, whether it diverged.
    """

    verdict: str
    findings: list[Finding]
    spec: Spec
    unchecked: list[str]
    panels: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    diverging: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    def table(self) -> Table:
        notes = [f"{f.kind}: {f.message} {f.fix}" for f in self.findings]
        notes += [f"Not checked: {text}" for text in self.unchecked]
        code = f"reparam.apply(model, {self.spec})" if self.spec else ""
        return Table(self.verdict, (), (), notes, code)

    def plot(self) -> Any:
        """Draw the worst pair with its divergences, before and after `spec`.

        Returns:
            A matplotlib figure.

        Raises:
            ReparamError: If no finding lies in a pair of elements.
        """
        if not self.panels:
            raise ReparamError("no finding lies in a pair of elements to draw. Print the report.")
        return reports.worst_pair(self.panels, self.diverging)


class _Scorer:
    """Starts to compile the target's scores, for any blocks that are shaped like `blocks`."""

    def __init__(self, target: Target, blocks: Blocks) -> None:
        def coordinates(blocks: Blocks) -> Coordinates:
            return Coordinates(target.layout, blocks, None)  # type: ignore[arg-type]

        def scores(blocks: Blocks, w: Array) -> dict:
            return {"": coordinates(blocks).scores(target, w)._asdict()}

        def standardize(blocks: Blocks, values: dict[str, Array]) -> dict:
            u = target.unconstrain(target.structure.turned(values))
            return {"": {"w": coordinates(blocks).standardize(target, u)}}

        numbers, sites = target.structure.numbers, target.sites
        values = {name: np.zeros(sites[name].shape) for name in target.names("latent")}
        self._scores = EachDraw(scores, blocks, np.zeros(target.layout.dim), numbers)
        self._standardize = EachDraw(standardize, blocks, values, numbers)

    def at(self, blocks: Blocks, w: np.ndarray) -> Scores:
        """At rows of `w`."""
        return Scores(
            **{n: x[0].astype(float) for n, x in self._scores(blocks, w[None])[""].items()}
        )

    def of(self, values: dict[str, np.ndarray], blocks: Blocks) -> Scores:
        """At rows of the model's own values, as a tree holds them."""
        rows = {name: x[None] for name, x in values.items()}
        return self.at(blocks, self._standardize(blocks, rows)[""]["w"][0])


def _scored(target: Target, tree: Any, scorer: _Scorer, blocks: Blocks) -> ScoredDraws:
    """Some of the tree's draws, in the coordinates in which they were sampled."""
    values = {}
    for name in target.names("latent"):
        if (x := draws_of(tree, name)) is None or x.shape[2:] != target.sites[name].shape:
            raise ReparamError(
                f"Site {name!r}: the tree has no draws of it in the shape "
                f"{target.sites[name].shape}. Pass the model and the arguments that were sampled."
            )
        values[name] = x
    total = np.sum([x.sum(tuple(range(2, x.ndim)), float) for x in values.values()], 0)
    stats = tree["sample_stats"] if "sample_stats" in tree.children else {}
    diverging = stats["diverging"].values if "diverging" in stats else np.zeros_like(total, bool)
    rows = np.unravel_index(chosen_rows(total, diverging, target.layout.dim), np.shape(total))
    values = {name: x[rows] for name, x in values.items()}
    scores, evaluate = scorer.of(values, blocks), partial(scorer.at, blocks)
    draws = ScoredDraws(target, scores, values, rows[0], diverging[rows], evaluate, frozenset())
    return draws.take(np.isfinite(scores.w + scores.score_w).all(1))


def _examine(
    plain: ScoredDraws, scorer: _Scorer, blocks: Blocks, symptoms: Symptoms
) -> tuple[list[Finding], Rewriting]:
    draws, findings, layers = plain, [], {}
    if blocks:
        choice = CenteringSearch(plain, blocks, partial(scorer.of, plain.values))
        findings, layers, evaluate = (
            choice.findings(),
            choice.layers,
            partial(scorer.at, choice.blocks),
        )
        draws = replace(plain, scores=choice.scores, evaluate=evaluate, moved=frozenset(layers))
    faults = faults_of(draws, symptoms)
    if any(finding.severity == np.inf for finding in faults):
        # No spec would help, and regressions across modes or along a drift would mean nothing.
        return faults, Rewriting(draws, {})
    rewriting = rewrite(draws, layers, linear=True)
    return faults + findings + rewriting.findings, rewriting


def _panels(finding: Finding, own: Rewriting) -> dict[str, dict[str, np.ndarray]]:
    draws, pair = own.draws, finding.pair

    def old(column: int) -> str:
        constrained = draws.target.sites[draws.owner(column)[0]].constrained
        return draws.name(column) + ", unconstrained" * constrained

    u = draws.scores.u
    panels = {"As sampled": {old(i): u[:, i] for i in pair}}
    changed = [not np.allclose(own.x[:, i], u[:, i], 1e-4, 0) for i in pair]
    if any(changed) and finding.kind in ("funnel", "ridge", "heavy_tails"):
        labels = [f"{draws.name(i)}, rewritten" if new else old(i) for i, new in zip(pair, changed)]
        panels["With the spec"] = dict(zip(labels, own.x[:, pair].T))
    return panels


def _verdict(health: Health, findings: list[Finding], *, checked: bool) -> str:
    symptoms = "; ".join(health.alarms.values())
    run = f"This run is unhealthy: {symptoms}." if symptoms else "The run passes the usual checks."
    if findings:
        first = findings[0]
        return f"{run} The leading finding is {first.kind!r}, in {', '.join(first.sites[:6])}."
    if health.ok or not checked:
        return run + " Its draws show no fault in the posterior's shape." * checked
    return f"{run} Its draws show no cause. Try a longer warm-up, more draws, or reparam.nuts."


def _misreported(names: list[str]) -> Diagnosis:
    findings = [
        Finding("boundary", (name,), f"{name}: {FROZEN_BOUND}", FROZEN_BOUND_FIX, {})
        for name in names
    ]
    verdict = f"This run's draws of {', '.join(names)} are wrong."
    spec = Spec({name: ['"unconstrain"'] for name in names})
    return Diagnosis(verdict, findings, spec, ["anything else, since that takes the right draws."])


def _diagnose(target: Target, tree: Any, *, tuned: bool) -> Diagnosis:
    """`tuned` says that the run was not in the model's own coordinates."""
    if isinstance(model := target.call.model, Transported):
        target, tuned = Target.of(model.model, target.call.args, target.call.kwargs), True
    target.require_exact("diagnose")
    scorer = _Scorer(target, blocks := switched_off(target.structure))
    call = target.call
    terms = audit(jax.random.key(0), call.model, model_args=call.args, model_kwargs=call.kwargs)
    faults = [
        Finding("jacobian", f.sites, f.message, f.fix, {"fault": f.kind, "location": f.location})
        for f in terms.findings
    ]
    unchecked, findings = [*terms.unchecked], list[Finding]()
    with np.errstate(all="ignore"):
        draws = _scored(target, tree, scorer, blocks)
        health = assess(tree, target.plain.structure)
        rewriting, symptoms = Rewriting(draws, {}), symptoms_of(health)
        if not (checked := len(draws.chain) >= LEAST_DRAWS and bool(draws.columns)):
            unchecked.append(
                f"the posterior's shape, which takes {LEAST_DRAWS} distinct draws with a finite "
                "gradient, of some site that is no angle. Draw more, or use reparam.nuts."
            )
        # Tuned coordinates have dealt with the shape of a posterior that they sample well.
        elif symptoms.unhealthy or not tuned:
            findings, rewriting = _examine(draws, scorer, blocks, symptoms)
            findings = ranked(findings, symptoms)
    panels = _panels(findings[0], rewriting) if findings else {}
    verdict = _verdict(health, faults + findings, checked=checked)
    spec = Spec(rewriting.layers if findings else {})
    return Diagnosis(verdict, faults + findings, spec, unchecked, panels, rewriting.draws.diverging)


@full_precision()
def diagnose(
    run: Any,
    model: Callable | None = None,
    *,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Diagnosis:
    """Say why a run went badly, and how to rewrite its model. No new chain is run.

    Args:
        run: An `MCMC` that has run, or a `DataTree`.
        model: The model that was sampled. An `MCMC` remembers its own.
        model_args: The model's positional arguments, to go with a `DataTree`.
        model_kwargs: Likewise, its keyword arguments.

    Returns:
        A `Diagnosis`, with ranked `findings`, a `spec` for `reparam.apply`, and `plot()`.

    Raises:
        ReparamError: If the draws are not of this model, or the model subsamples its data.

    Example:
        >>> def model():
        ...     scale = numpyro.sample("scale", dist.LogNormal(0, 1.5))
        ...     numpyro.sample("x", dist.Normal(0, scale).expand([8]).to_event())
        >>> mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=500, num_samples=1000)
        >>> mcmc.run(key)
        >>> report = reparam.diagnose(mcmc)
        >>> report.findings[0].kind, report.spec["x"]
        ('funnel', 'non_centered')
    """
    if isinstance(run, MCMC):
        target = target_of(run, model)
        if frozen := with_frozen_bounds(run, target):
            return _misreported(frozen)
        tree = to_arviz(run, model=model, pointwise=False)
        return _diagnose(target, tree, tuned=isinstance(run.sampler, NUTS))
    if "posterior" not in getattr(run, "children", ()) or model is None:
        raise ReparamError(
            "cannot diagnose this. Call diagnose(mcmc), or diagnose(tree, model) with a DataTree "
            "that has a posterior group."
        )
    return _diagnose(Target.of(model, model_args, model_kwargs), run, tuned="tuning" in run.attrs)
