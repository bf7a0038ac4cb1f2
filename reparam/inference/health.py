"""ArviZ's usual diagnostics of a run, over every element, and a verdict."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri
lazy from arviz_stats.base import array_stats

from reparam.indices import element_name
from reparam.inference.dimensions import label
from reparam.inference.screening import screen
from reparam.tables import show
from reparam.target.structure import Structure

# As shares of the draws.
TOLERATED_DIVERGENCES = 0.001
_TOLERATED_SATURATION = 0.01
_R_HAT, _MOST_R_HAT, _BFMI = 1.01, 1.1, 0.3
_LEAST_DRAWS = 8


class Worst(NamedTuple):
    """A diagnostic's worst value, and the element that has it."""

    value: float
    element: str = ""


class Health(NamedTuple):
    """The diagnostics that a run does not have are NaN."""

    r_hat: Worst
    ess: Worst
    tail_ess: Worst
    divergences: float
    bfmi: float
    # The number of draws whose tree reached the greatest depth.
    saturated: float
    draws: int
    r_hat_limit: float
    ess_limit: float
    # An element whose draws take only a few neighbouring floats.
    unresolved: str | None
    # Where each chain is, in the element with the worst R-hat.
    centers: str = ""
    # What the search for modes objects to.
    modes: str | None = None
    # The ESS that the user asked for, and the least over all elements.
    min_ess: float = 0.0
    least_ess: Worst | None = None

    @property
    def alarms(self) -> dict[str, str]:
        """The diagnostics that are outside their limits, with what they found."""
        least = self.least_ess or self.ess
        checks = {
            "modes": (bool(self.modes), str(self.modes)),
            "R-hat": (
                self.r_hat.value > self.r_hat_limit,
                "R-hat is {:#.4g} at {!r}".format(*self.r_hat),
            ),
            "ESS": (
                self.ess.value < self.ess_limit,
                "the bulk ESS is {:.0f} at {!r}".format(*self.ess),
            ),
            "tail ESS": (
                self.tail_ess.value < self.ess_limit,
                "the tail ESS is {:.0f} at {!r}".format(*self.tail_ess),
            ),
            "min_ess": (
                least.value < self.min_ess,
                "the ESS is {:.0f} at {!r}, short of min_ess".format(*least),
            ),
            "divergences": (
                self.divergences > TOLERATED_DIVERGENCES * self.draws,
                f"{self.divergences:.0f} draws diverged",
            ),
            "BFMI": (self.bfmi < _BFMI, f"BFMI is {self.bfmi:.2f}"),
            "tree depth": (
                self.saturated > _TOLERATED_SATURATION * self.draws,
                f"{self.saturated:.0f} draws reached the maximum tree depth",
            ),
            "resolution": (
                self.unresolved is not None,
                f"the draws of {self.unresolved!r} vary by no more than rounding error",
            ),
        }
        return {name: text for name, (failed, text) in checks.items() if failed}

    @property
    def mixed(self) -> bool:
        """Whether the chains agree, and each has moved about enough."""
        return not {"R-hat", "ESS", "tail ESS"} & set(self.alarms)

    @property
    def ok(self) -> bool:
        """Whether no diagnostic objects."""
        return not self.alarms

    @property
    def verdict(self) -> str:
        """The finding, in a sentence or two."""
        return self.explained(None)

    def explained(self, cause: str | None) -> str:
        """The verdict, with any `cause` in place of general advice."""
        if self.ok:
            return "The run passes the checks of R-hat, ESS, divergences, BFMI and tree depth."
        advice = "Draw more samples, or check that the posterior is proper and identified."
        if cause:
            advice = cause
        elif self.unresolved:
            advice = (
                "Subtract an offset if its spread is tiny beside its size, or give it a proper "
                "prior if it has drifted off."
            )
        elif self.modes:
            advice = (
                "Do not pool these draws. If the modes are symmetric copies, constrain the model "
                "to one. Otherwise check that the posterior is proper, and use firmer priors or a "
                "sampler that moves between modes."
            )
        elif self.r_hat.value > 1.2:
            advice = (
                f"The chains disagree, with medians there of {self.centers}: the posterior may "
                "have several modes. Look at each chain."
            )
        elif list(self.alarms) == ["tree depth"]:
            advice = "Raise max_tree_depth."
        elif list(self.alarms) == ["min_ess"]:
            advice = "Let it draw more, with a larger max_samples."
        return f"This run is unhealthy: {'; '.join(self.alarms.values())}. {advice}"


def _limits(chains: int, length: int, count: int, autocorrelation: float) -> tuple[float, float]:
    """The limits on R-hat and ESS, widened by what chance does to the worst of `count` elements.

    In a sound run with autocorrelation time `t`, the variance between the half chains' means is
    `t / n` times a chi-squared variable over its degrees of freedom, and the log of an estimated
    ESS has a variance of about `10 / ESS`.
    """
    degrees = 2 * chains - 1
    # Indicators understate a rank's autocorrelation, and the worst element is seldom a typical one.
    between = min(2 * autocorrelation, 5) * chdtri(degrees, 0.01 / count) / degrees
    r_hat = math.sqrt(max(1 + (between - 1) / (length // 2), 1))
    ess = max(min(100 * chains, chains * length / 5), 50)
    chance = -ndtri(min(10 / count, 0.5)) * math.sqrt(10 / max(ess, 100))
    return min(max(r_hat, _R_HAT), _MOST_R_HAT), ess * math.exp(-chance)


def _rescaled(x: np.ndarray) -> np.ndarray:
    """Draws by element, chain and draw. ArviZ takes a series with a tiny range for a constant."""
    x = x - np.median(x, (1, 2), keepdims=True)
    return x / np.maximum(np.abs(x).max((1, 2), keepdims=True), 1e-300)


def _bulk_and_tail(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    tail = array_stats.ess(x, method="tail", prob=(0.05, 0.95))
    return np.nan_to_num(array_stats.ess(x)), np.nan_to_num(tail, nan=np.inf)


def least_ess(tree: Any, structure: Structure) -> Worst:
    """The least bulk or tail ESS among all elements of the latents, with no screening."""
    found = []
    for name in structure.names("latent"):
        values, shape = tree["posterior"][label(name)].values, structure.sites[name].shape
        if values.shape[1] < _LEAST_DRAWS:
            return Worst(0.0, name)
        for i, x in enumerate(
            np.moveaxis(values.reshape(*values.shape[:2], math.prod(shape)), -1, 0)
        ):
            with np.errstate(all="ignore"):
                ess = np.min(_bulk_and_tail(_rescaled(x[None].astype(float))))
            found.append(Worst(float(ess), element_name(name, shape, i)))
    return min(found)


def assess(tree: Any, structure: Structure) -> Health:
    """The health of a run, judged on the latents of `structure`."""
    posterior = tree["posterior"]
    chains, length = posterior.sizes["chain"], posterior.sizes["draw"]
    stats = tree["sample_stats"] if "sample_stats" in tree.children else {}
    divergences, saturated = (
        float(stats[name].values.sum()) if name in stats else np.nan
        for name in ("diverging", "reached_max_treedepth")
    )
    if length < _LEAST_DRAWS:
        nothing, none = Worst(np.nan), Worst(0.0, structure.names("latent")[0])
        return Health(
            nothing, none, none, divergences, np.nan, saturated, chains * length, 1, 1, None
        )
    sites = {name: structure.sites[name] for name in structure.names("latent")}
    draws = {name: posterior[label(name)].values for name in sites}
    with np.errstate(all="ignore"):
        found = screen(
            draws, {name for name, site in sites.items() if site.free_shape != site.shape}
        )
        names = [element_name(name, sites[name].shape, i) for name, i in found.suspects]
        x = np.array(
            [draws[n].reshape(chains, length, -1)[..., i] for n, i in found.suspects], float
        )
        medians, x = np.median(x, 2), _rescaled(x)
        halves = x if chains > 1 else x[..., : length // 2 * 2].reshape(len(x), 2, length // 2)
        r_hat = np.nan_to_num(array_stats.rhat(halves), nan=np.inf, posinf=np.inf)
        bulk, tail = _bulk_and_tail(x)
        bfmi = np.min(array_stats.bfmi(stats["energy"].values)) if "energy" in stats else np.nan
    unresolved = [element_name(name, sites[name].shape, i) for name, i in found.unresolved[:1]]
    return Health(
        Worst(float(r_hat.max()), names[r_hat.argmax()]),
        Worst(float(bulk.min()), names[bulk.argmin()]),
        Worst(float(tail.min()), names[tail.argmin()]),
        divergences,
        float(bfmi),
        saturated,
        chains * length,
        *_limits(chains, length, found.varying, found.autocorrelation),
        next(iter(unresolved), None),
        ", ".join(show(m, np.ptp(medians[r_hat.argmax()])) for m in medians[r_hat.argmax(), :8]),
    )
