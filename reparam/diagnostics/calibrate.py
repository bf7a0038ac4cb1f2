"""Simulation-based calibration (Talts et al. 2018), compiled once and run in batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import HMC, NUTS, SA, BarkerMH
from scipy.special import ndtri
from tqdm.auto import tqdm
lazy from scipy.stats import cramervonmises

from reparam.devices import full_precision, spread
from reparam.diagnostics.envelope import ecdf_band
from reparam.diagnostics.fits import run_svi
from reparam.errors import ReparamError, require_counts, suggest
from reparam.indices import element_names
from reparam.inference.trees import guide_draws
from reparam.keys import from_seed, generator, seeds
from reparam.model.forward import Forget
from reparam.programs import Effort
from reparam.pytree import Array
from reparam.sampler.kernels import run_kernel
from reparam.tables import Report, Table
from reparam.target import Target
from reparam.target.structure import turned
lazy from reparam.plots import reports

_SHOWN = 20
# The test's power against a shift, relative to the best possible: its Pitman efficiency.
_EFFICIENCY = 0.9


@dataclass(repr=False)
class Calibration(Report):
    """The result of simulation-based calibration. Arrays have one entry for each replication.

    Attributes:
        ranks: For each quantity, the rank of its true value among the posterior draws.
        uniforms: The ranks, spread evenly over (0, 1).
        p_values: For each quantity, that of the Cramer-von Mises test of their uniformity.
        failed: Whether the fit was not finite or did not move.
        diverged: Whether it had divergences.
        num_draws: The number of posterior draws in each.
        alpha: The level of the test.
    """

    ranks: dict[str, np.ndarray]
    uniforms: dict[str, np.ndarray]
    p_values: dict[str, float]
    failed: np.ndarray
    diverged: np.ndarray
    num_draws: int
    alpha: float

    @property
    def p_value(self) -> float:
        """The least p-value, corrected for the number of quantities."""
        return min(1.0, min(self.p_values.values()) * len(self.p_values))

    @property
    def num_failed(self) -> int:
        """How many fits were not finite or did not move. Their ranks are kept."""
        return int(self.failed.sum())

    @property
    def ok(self) -> bool:
        """Whether the ranks look uniform and every fit worked."""
        return self.p_value >= self.alpha and not self.num_failed

    @property
    def detectable_shift(self) -> float:
        """The bias, in posterior standard deviations, that would be found four times in five."""
        z = ndtri(1 - self.alpha / len(self.p_values) / 2) + ndtri(0.8)
        return float(z / math.sqrt(_EFFICIENCY * len(self.failed)))

    @property
    def verdict(self) -> str:
        """The finding in plain words."""
        count = len(self.failed)
        if self.p_value < self.alpha:
            text = f"Not calibrated: the ranks of {self._worst_first()[0]} are not uniform"
        else:
            text = "Inconclusive" if self.num_failed else "No miscalibration found"
        text += f" (p = {self.p_value:.2g}, {count} replications)."
        if self.num_failed:
            text += f" {self.num_failed} of the fits failed, and their ranks are included."
        least = f"{self.detectable_shift:.2f} posterior standard deviations"
        return f"{text} A bias below {least} could be missed."

    def _worst_first(self) -> list[str]:
        return sorted(self.p_values, key=self.p_values.__getitem__)

    def table(self) -> Table:
        rows = [
            (n, self.p_values[n], -float(ndtri(self.uniforms[n]).mean()))
            for n in self._worst_first()[:_SHOWN]
        ]
        notes = [f"{self.num_failed} fits failed, and {self.diverged.sum()} had divergences."]
        return Table(self.verdict, ("quantity", "p-value", "bias / sd"), rows, notes)

    def plot(self, most: int = 4) -> Any:
        """Draw the rank ECDF of the least uniform quantities, with its confidence envelope.

        Args:
            most: The largest number of panels.

        Returns:
            A matplotlib figure.
        """
        count, alpha = len(self.failed), self.alpha / len(self.p_values)
        band = ecdf_band(count, alpha)
        gaps = {
            name: np.searchsorted(np.sort(self.uniforms[name]), band.at) / count - band.at
            for name in self._worst_first()[:most]
        }
        label = f"{100 * (1 - self.alpha):g}% envelope for a right model"
        title = f"{count} replications, {self.num_failed} failed"
        return reports.rank_ecdf(gaps, *band, label, title)


def _data_sites(source: Target, observed: Sequence[str] | None) -> list[str]:
    """The sites to simulate, if running the model forward does draw from its prior."""
    names = source.names("observed") if observed is None else list(observed)
    if not names:
        raise ReparamError(
            "the model has no observed site. Pass its data, or name it with observed=."
        )
    for name in set(names) - set(source.names("observed", "latent", "discrete")):
        raise ReparamError(
            f"Site {name!r}: the model has no such sample site. {suggest(name, source.sites)}"
        )
    for name, site in source.sites.items():
        if site.kind == "factor" or (site.kind == "observed" and site.inputs) or site.flat:
            raise ReparamError(
                f"Site {name!r}: a factor, an improper prior or a prior on a derived quantity "
                "cannot be simulated. Pass the natural, proper model as simulator=."
            )
    return names


def _by_svi(key: Array, target: Target, guide: Callable, steps: int, count: int) -> dict:
    first, second = jax.random.split(key)
    fitted, params = run_svi(first, target, guide, steps)
    latents = guide_draws(second, fitted, params, target, count)
    return latents | jax.vmap(lambda _: params)(jnp.arange(count))


@full_precision()
def calibrate(
    rng_key: Array,
    model: Callable,
    *,
    simulator: Callable | None = None,
    observed: Sequence[str] | None = None,
    guide: Callable | None = None,
    kernel: Callable = NUTS,
    num_replications: int = 300,
    batch_size: int = 25,
    num_draws: int = 63,
    num_warmup: int = 200,
    thinning: int = 5,
    num_steps: int = 1500,
    alpha: float = 0.01,
    progress_bar: bool = True,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Calibration:
    """Draw latents and data from the prior, fit `model`, and test the ranks of the true values.

    Args:
        rng_key: A JAX key.
        model: The model to fit. The values of its data are replaced.
        simulator: The model that makes the latents and data. By default it is `model`.
        observed: The sites to simulate as data. By default they are the observed ones.
        guide: An autoguide class, to fit by SVI.
        kernel: Otherwise, a function from a model to any of NumPyro's MCMC kernels.
        num_replications: The number of data sets.
        batch_size: How many are fitted at once on an accelerator. A CPU fits one on each core.
        num_draws: The posterior draws among which each true value is ranked.
        num_warmup: The length of the kernel's warm-up.
        thinning: Its steps for each draw.
        num_steps: The number of SVI's steps.
        alpha: The level of the test.
        progress_bar: Whether to show one.
        model_args: The models' positional arguments.
        model_kwargs: Their keyword arguments.

    Returns:
        A `Calibration`, whose `ok` says whether the ranks look uniform.

    Raises:
        ReparamError: If there is no observed site, or the simulator has a factor or an improper
            prior, or a latent that the model lacks.

    Example:
        >>> def model():
        ...     numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 2))), obs=1)
        >>> wrong = reparam.apply(model, {"rate": "log"}, jacobian=False)
        >>> reparam.calibrate(key, wrong, num_replications=100).ok
        False
    """
    require_counts(
        num_replications=num_replications, batch_size=batch_size, num_draws=num_draws,
        num_warmup=num_warmup, thinning=thinning, num_steps=num_steps,
    )  # fmt: skip
    if num_replications < 2:
        raise ReparamError("one replication cannot test anything. Pass a few hundred.")
    rng, fitted = generator(rng_key), Target.of(model, model_args, model_kwargs, check_data=False)
    source = (
        Target.of(simulator, model_args, model_kwargs, check_data=False) if simulator else fitted
    ).plain
    fitted.require_whole_data("calibrate")
    data = _data_sites(source, observed)
    latents = [name for name in source.names("latent") if name not in data]
    for name in {*latents, *data} - set(fitted.sites):
        raise ReparamError(
            f"Site {name!r}: the simulator has it and the model does not. Add a deterministic site."
        )

    placeholders = {n: jnp.zeros(fitted.sites[n].shape, fitted.sites[n].dtype) for n in data}
    conditioned = handlers.condition(model, placeholders)
    if guide is not None or isinstance(kernel(model), HMC | BarkerMH | SA):
        # These leave the discrete latents to enumeration.
        Target.of(conditioned, model_args, model_kwargs, check_data=False).require_exact(
            "calibrate"
        )
    walkers = 2 * fitted.layout.dim + 6

    def replicate(seed: Array) -> tuple[dict[str, Array], Array, Array]:
        first, second = jax.random.split(from_seed(seed))
        truth = source.call.under(Forget, names=data).trace({}, first)
        simulated = {name: truth[name]["value"] for name in data}
        given = fitted.with_call(fitted.call.under(handlers.condition, data=simulated))
        if guide is None:
            sizes = (num_warmup, num_draws, thinning, walkers)
            draws, diverged = run_kernel(second, kernel(given.call.model), given.call, *sizes)
        else:
            draws, diverged = _by_svi(second, given, guide, num_steps, num_draws), False
        # A true latent may be a deterministic site of the model, or a prior's derived value.
        draws = jax.vmap(
            lambda draw: {
                n: draw[n] if n in draw else given.trace(draw)[n]["value"] for n in latents
            }
        )(draws)
        values = [draws[name] for name in latents] + [
            truth[name]["value"] for name in (*latents, *data)
        ]
        finite = jnp.array([jnp.isfinite(x).all() for x in values]).all()
        moved = jnp.array([(draws[name] != draws[name][0]).any() for name in latents]).any()
        counts = {
            n: ((draws[n] < truth[n]["value"]).sum(0), (draws[n] == truth[n]["value"]).sum(0))
            for n in latents
        }
        return counts, ~(finite & moved), diverged

    jitter_seed = rng.integers(2**32)
    batch_size = min(batch_size, num_replications)
    calls = [(seed,) for seed in seeds(rng, num_replications)]
    run = spread(replicate, *calls[0], count=batch_size, effort=Effort.LESS)
    parts, wave = [], max(batch_size, run.width)
    with tqdm(total=num_replications, desc="calibrating", disable=not progress_bar) as bar:
        for start in range(0, num_replications, wave):
            parts += run(calls[start : start + wave])
            bar.update(len(parts) - bar.n)
    counts, failed, diverged = jax.tree.map(lambda *x: np.stack(x), *parts)

    rng = np.random.default_rng(jitter_seed)
    ranks, uniforms = {}, {}
    for site in latents:
        own = (turned(count, source.sites[site].loop, 1) for count in counts[site])
        below, tied = (count.reshape(num_replications, -1).T for count in own)
        for name, rank, ties in zip(element_names(site, source.sites[site].shape), below, tied):
            # Ties, as at the fixed elements of a Cholesky factor, are broken at random.
            ranks[name] = rank + rng.integers(ties + 1)
            uniforms[name] = (ranks[name] + rng.uniform(size=num_replications)) / (num_draws + 1)
    p_values = {name: float(cramervonmises(u, "uniform").pvalue) for name, u in uniforms.items()}
    return Calibration(ranks, uniforms, p_values, failed, diverged, num_draws, alpha)
