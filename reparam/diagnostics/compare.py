"""The same model with and without the Jacobian."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
lazy from arviz_stats.base import array_stats

from reparam.devices import full_precision
from reparam.diagnostics.fits import fit_by_nuts, fit_by_svi
from reparam.diagnostics.propriety import drifts_to_edge, improper_sites
from reparam.errors import ReparamError, require_counts
from reparam.indices import element_names, spaced
from reparam.inference.dimensions import label
from reparam.inference.health import assess
from reparam.keys import require_key
from reparam.model.apply import Spec, apply
from reparam.pytree import Array
from reparam.sampler.driver import Adaptation
from reparam.tables import Report, Table
from reparam.target import Target
lazy from reparam.plots import reports

# A shift of this many Monte Carlo errors is real, and a Pareto k above this is unreliable.
_SIGNIFICANT, _HIGH_K = 4.0, 0.7
_SHOWN = 20


class Shift(NamedTuple):
    """One quantity's posterior mean, both ways. An improper target has none, so those are None."""

    site: str
    element: int
    quantity: str
    correct: float
    dropped: float | None
    in_sd: float | None
    in_mcse: float | None


@dataclass(repr=False)
class Comparison(Report):
    """What dropping the Jacobian does, and which of the usual diagnostics notice.

    Attributes:
        correct: The `DataTree` with the Jacobian.
        dropped: The one without it.
        shifts: Each quantity's `correct` and `dropped` mean, and the gap `in_sd` and `in_mcse`. The
            largest is first.
        diagnostics: For each diagnostic, its value in the correct run and in the other.
        noticed: Those that object only to the wrong run.
        improper: The sites along which the wrong density does not decay.
        pareto_k: That of the importance weights, if the wrong posterior was estimated by
            reweighting.
        notes: Any caveats, in plain words.
    """

    correct: Any
    dropped: Any
    shifts: list[Shift]
    diagnostics: dict[str, tuple[float, float]]
    noticed: list[str]
    improper: list[str]
    pareto_k: float | None
    notes: list[str]

    @property
    def verdict(self) -> str:
        """The finding in plain words."""
        top = self.shifts[0]
        if self.improper:
            text = (
                f"Without the Jacobian the target is improper: its density does not decay along "
                f"{', '.join(self.improper)}. It has no mean, whatever a sampler returns."
            )
        elif abs(top.in_mcse or 0) > _SIGNIFICANT:
            text = (
                f"Dropping the Jacobian moves the mean of {top.quantity} by {top.in_sd:+.2f} "
                f"posterior standard deviations, or {abs(top.in_mcse or 0):.0f} Monte Carlo errors."
            )
        else:
            return f"No mean moves by more than {_SIGNIFICANT:.0f} Monte Carlo errors in this run."
        if self.noticed:
            return f"{text} Noticed by: {', '.join(self.noticed)}."
        return f"{text} None of the usual diagnostics noticed." if self.diagnostics else text

    def table(self) -> Table:
        rows = [
            ["none" if cell is None else cell for cell in shift[2:]]
            for shift in self.shifts[:_SHOWN]
        ]
        notes = [
            f"{name}: {a:.4g} correct, {b:.4g} dropped."
            for name, (a, b) in self.diagnostics.items()
        ]
        if len(self.shifts) > _SHOWN:
            notes.append(f"{len(self.shifts) - _SHOWN} smaller shifts are in .shifts.")
        columns = ("quantity", "correct mean", "dropped mean", "shift / sd", "shift / MCSE")
        return Table(self.verdict, columns, rows, notes + self.notes)

    def plot(self, most: int = 4) -> Any:
        """Draw both posteriors of the quantities that move most.

        Args:
            most: The largest number of panels.

        Returns:
            A matplotlib figure.
        """
        runs = {"with the Jacobian": self.correct, "without it": self.dropped}
        if self.improper:
            del runs["without it"]
        return reports.overlay(
            {
                run: {s.quantity: _elements(tree, s.site)[s.element] for s in self.shifts[:most]}
                for run, tree in runs.items()
            },
            "Without the Jacobian there is no posterior to draw" if self.improper else "",
        )


def _elements(tree: Any, site: str, dtype: type | None = float) -> np.ndarray:
    """A site's draws, by element, chain and draw."""
    x = np.asarray(tree["posterior"][label(site)].values, dtype)
    return np.moveaxis(x.reshape(*x.shape[:2], -1), -1, 0)


def _smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Normalized Pareto-smoothed weights, and k."""
    flat = np.nan_to_num(log_weights.ravel().astype(float), nan=-1e30)
    # ArviZ raises if the largest weights are all equal, and negates its input.
    if np.ptp(np.sort(flat)[-max(len(flat) // 50, 5) :]) < 1e-4:
        smoothed, k = flat, 0.0
    else:
        smoothed, k = array_stats.psislw(-flat)
    weights = np.exp(smoothed - smoothed.max())
    return (weights / weights.sum()).reshape(log_weights.shape), float(k)


def _loo_k(tree: Any) -> float:
    arrays = tree["log_likelihood"].values() if "log_likelihood" in tree.children else ()
    columns = [c for a in arrays for c in a.values.reshape(a.shape[0] * a.shape[1], -1).T]
    worst = sorted(columns, key=np.std)[-200:]
    return max((_smoothed(-column)[1] for column in worst), default=np.nan)


def _usual(
    trees: tuple[Any, Any], plain: Target, *, chains: bool
) -> tuple[dict, list[str], list[str]]:
    """The diagnostics of both runs, those that only the wrong run trips, and notes."""
    values: dict[str, Any] = {}
    noticed, notes = [], []
    if chains:
        right, wrong = (assess(tree, plain.structure) for tree in trees)
        both = [(h.r_hat.value, h.ess.value, h.divergences, h.bfmi) for h in (right, wrong)]
        values = dict(zip(("R-hat", "ESS", "divergences", "BFMI"), zip(*both)))
        noticed = [name for name in wrong.alarms if name not in right.alarms]
        notes = [] if right.ok else [f"With the Jacobian: {right.verdict}"]
    ks = values["LOO Pareto k"] = tuple(map(_loo_k, trees))
    noticed += ["LOO Pareto k"] if ks[0] <= _HIGH_K < ks[1] else []
    return {name: pair for name, pair in values.items() if not np.isnan(pair[0])}, noticed, notes


def _shifts(correct: Any, dropped: Any, weights: np.ndarray | None, plain: Target) -> list[Shift]:
    shifts = []
    for site in plain.names("latent", "deterministic"):
        if label(site) not in correct["posterior"]:
            continue
        right, names = _elements(correct, site), element_names(site, plain.sites[site].shape)
        wrong = _elements(dropped, site) if dropped is not None else right
        for i in np.flatnonzero(right.std((1, 2)) > 0):
            x = right[i]
            if dropped is None:
                shifts.append(Shift(site, int(i), names[i], x.mean(), None, None, None))
                continue
            if weights is None:
                y = wrong[i]
                mean, error = y.mean(), np.hypot(array_stats.mcse(x), array_stats.mcse(y))
            else:
                # Both means come from the same draws, so take the error of their difference.
                mean = (weights * x).sum()
                error = array_stats.mcse(weights * x.size * (x - mean) - x) + 1e-9 * x.std()
            move = mean - x.mean()
            shifts.append(
                Shift(
                    site,
                    int(i),
                    names[i],
                    *map(float, (x.mean(), mean, move / x.std(), move / error)),
                )
            )
    return sorted(shifts, key=lambda shift: -abs(shift.in_mcse or 0))


def _improper(
    right: Target, wrong: Target, names: list[str], draws: dict[str, np.ndarray]
) -> list[str]:
    """The sites along which only the wrong density has infinite mass."""
    rows = spaced(len(next(iter(draws.values()))), 5)
    starts = [{name: x[row] for name, x in draws.items()} for row in rows]
    # The term of a non-centered site is a function of its prior's scale, and not of the site.
    parents = set().union(*(right.sites[name].parents for name in names)) - set(names)
    found = improper_sites(wrong, [*names, *(name for name in draws if name in parents)], starts)
    vague = [name for name in found if name in parents]
    vague = improper_sites(right, vague, starts) if vague else []
    return [name for name in found if name not in vague]


def _resampled(key: Array, tree: Any, weights: np.ndarray) -> Any:
    rows = np.asarray(jax.random.choice(key, weights.size, (weights.size,), p=weights.ravel()))
    posterior = tree["posterior"].to_dataset()
    data = {
        n: a.values.reshape(-1, *a.shape[2:])[rows].reshape(a.shape) for n, a in posterior.items()
    }
    return type(tree).from_dict({"posterior": posterior.copy(data=data)})


@full_precision()
def compare(
    rng_key: Array,
    model: Callable,
    spec: Spec,
    *,
    jacobian: bool | Spec = False,
    guide: Callable | None = None,
    reweight: bool = False,
    num_chains: int = 4,
    num_warmup: int = 500,
    num_samples: int = 1000,
    num_steps: int = 3000,
    target_accept_prob: float = 0.9,
    progress_bar: bool = True,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Comparison:
    """Fit `apply(model, spec)` with the Jacobian, and again with the given `jacobian`.

    Args:
        rng_key: A JAX key.
        model: The plain model.
        spec: As in `apply`.
        jacobian: Which terms the wrong fit has, as in `apply`.
        guide: An autoguide class, to fit by SVI and not by NUTS.
        reweight: Whether to estimate the wrong posterior from the correct run, by Pareto-smoothed
            importance sampling.
        num_chains: The number of chains.
        num_warmup: The length of NumPyro's usual warm-up, in each.
        num_samples: The draws to keep from each.
        num_steps: The number of SVI's steps.
        target_accept_prob: The acceptance rate that warm-up aims at.
        progress_bar: Whether to show one.
        model_args: The model's positional arguments.
        model_kwargs: Its keyword arguments.

    Returns:
        A `Comparison`, with both fits, each mean's shift, and the diagnostics that notice.

    Raises:
        ReparamError: If no Jacobian is dropped, or for any spec that `apply` refuses or model that
            `nuts` does.

    Example:
        >>> def model():
        ...     numpyro.sample("tau", dist.Gamma(6, 1))
        >>> shift = reparam.compare(key, model, {"tau": "log"}, reweight=True).shifts[0]
        >>> print(f"{shift.correct:.0f} {shift.dropped:.0f}")  # the shape falls by 1
        6 5
    """
    require_key(rng_key)
    require_counts(
        num_chains=num_chains, num_warmup=num_warmup, num_samples=num_samples, num_steps=num_steps
    )
    faulty = apply(model, spec, jacobian=jacobian)
    right = Target.of(apply(model, spec), model_args, model_kwargs)
    wrong, plain = right.with_call(right.call.to(faulty)), right.plain
    rules = {name: rule for rule in faulty.rules.values() for name in rule.names}
    dropped_sites = [name for name in right.sites if name in rules and not rules[name].keep]
    if not dropped_sites:
        raise ReparamError(
            "no Jacobian is dropped, so there is nothing to compare. Register a latent site."
        )

    if guide is None:
        right.require_exact("NUTS")
    else:
        right.require_continuous("compare with a guide")

    def fit(key: Array, target: Target) -> Any:
        if guide is None:
            adaptation = Adaptation(num_warmup, target_accept_prob)
            return fit_by_nuts(key, target, adaptation, num_chains, num_samples, progress_bar)
        return fit_by_svi(key, target, guide, num_steps, num_chains * num_samples, progress_bar)

    first, second = jax.random.split(rng_key)
    correct = fit(first, right)
    draws = {}
    for name in right.names("latent"):
        group = "coordinates" if right.sites[name].role == "new" else "posterior"
        draws[name] = correct[group][label(name)].values.reshape(-1, *right.sites[name].shape)
    draws = right.structure.turned(draws, 1)
    found = _improper(right, wrong, dropped_sites, draws)
    improper = list(dict.fromkeys(", ".join(rules[n].sites) if n in rules else n for n in found))

    weights = k = None
    diagnostics: dict[str, tuple[float, float]] = {}
    noticed: list[str] = []
    if reweight:

        def log_ratio(values: dict[str, Array]) -> Array:
            return wrong.log_joint(values) - right.log_joint(values)

        sizes = correct["posterior"].sizes
        weights, k = _smoothed(
            np.asarray(jax.jit(lambda d: jax.lax.map(log_ratio, d))(draws)).reshape(
                sizes["chain"], -1
            )
        )
        dropped = _resampled(second, correct, weights)
        notes = [f"The wrong posterior is estimated by reweighting, with Pareto k {k:.2f}."]
        if k > _HIGH_K:
            notes.append("That k is too high to trust the shifts. Run again with reweight=False.")
    else:
        dropped = fit(second, wrong)
        diagnostics, noticed, notes = _usual((correct, dropped), plain, chains=guide is None)
        for name in plain.names("latent"):
            runs = (_elements(tree, name, None) for tree in (correct, dropped))
            if drifts_to_edge(*runs):
                improper = improper or [name]
                notes.append(f"Without the Jacobian, {name} drifts to the edge of the floats.")
    if guide is not None:
        notes.append(
            "Monte Carlo errors cover the guide's draws, and not its approximation or fit."
        )
    shifts = _shifts(correct, None if improper else dropped, weights, plain)
    return Comparison(correct, dropped, shifts, diagnostics, noticed, improper, k, notes)
