"""ArviZ's usual diagnostics of a run, and a verdict."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpyro.diagnostics import split_gelman_rubin

from reparam.inference.trees import label

# Rank statistics are slow, so a large site is screened by the plain R-hat first.
_MOST_ELEMENTS = 40


class Health(NamedTuple):
    """The worst value of each diagnostic. Those that a run does not have are NaN."""

    r_hat: float
    ess: float
    divergences: float
    bfmi: float
    chains: int
    draws: int
    worst_site: str

    @property
    def alarms(self) -> dict[str, str]:
        """The diagnostics that are outside their usual limits, with what they found."""
        checks = {
            "R-hat": (self.r_hat > 1.01, f"R-hat is {self.r_hat:.3f} at {self.worst_site!r}"),
            "ESS": (
                self.ess < min(100 * self.chains, self.draws / 5),
                f"the bulk ESS is {self.ess:.0f}",
            ),
            "divergences": (
                self.divergences > self.draws / 1000,
                f"{self.divergences:.0f} draws diverged",
            ),
            "BFMI": (self.bfmi < 0.3, f"BFMI is {self.bfmi:.2f}"),
        }
        return {name: text for name, (failed, text) in checks.items() if failed}

    @property
    def ok(self) -> bool:
        """Whether no diagnostic objects."""
        return not self.alarms

    @property
    def verdict(self) -> str:
        """The finding, in a sentence or two."""
        if self.ok:
            return "The run passes the checks of R-hat, ESS, divergences and BFMI."
        advice = "Draw more samples, or check that the posterior is proper and identified."
        if self.r_hat > 1.2:
            advice = (
                "The chains disagree: the posterior may have several modes. Look at each chain."
            )
        return f"This run is unhealthy: {'; '.join(self.alarms.values())}. {advice}"


def assess(tree: Any, names: Sequence[str]) -> Health:
    """The health of a run, judged on these sites."""
    from arviz_stats.base import array_stats

    posterior = tree["posterior"]
    chains, length = posterior.sizes["chain"], posterior.sizes["draw"]
    worst, ess, site = 0.0, np.inf, ""
    for name in names if length >= 8 else ():
        x = posterior[label(name)].values.reshape(chains, length, -1)
        with np.errstate(all="ignore"):
            if x.shape[-1] > _MOST_ELEMENTS:
                blocks = np.array_split(x, -(-x.shape[-1] // 500), -1)
                rough = np.concatenate([split_gelman_rubin(block) for block in blocks])
                x = x[..., np.argsort(-np.nan_to_num(rough))[:_MOST_ELEMENTS]]
            # A Cholesky factor has constant elements. A site with nothing else has not moved.
            varies = np.ptp(x, (0, 1)) > 1e-6 * np.abs(x).max((0, 1))
            x = np.moveaxis(
                x[..., varies if varies.any() else np.ptp(x, (0, 1)) > 0], -1, 0
            ).astype(float)
            halves = x if chains > 1 else x[..., : length // 2 * 2].reshape(len(x), 2, length // 2)
            r_hat = np.nan_to_num(array_stats.rhat(halves), nan=np.inf).max() if len(x) else np.inf
            ess = min(ess, np.nan_to_num(array_stats.ess(x)).min() if len(x) else 0.0)
        worst, site = max((worst, site), (r_hat, name))
    stats = tree["sample_stats"] if "sample_stats" in tree.children else {}
    divergences = stats["diverging"].values.sum() if "diverging" in stats else np.nan
    bfmi = np.nan
    if "energy" in stats and length >= 8:
        with np.errstate(all="ignore"):
            bfmi = np.min(array_stats.bfmi(stats["energy"].values))
    return Health(
        float(worst),
        float(ess) if length >= 8 else 0.0,
        float(divergences),
        float(bfmi),
        chains,
        chains * length,
        site,
    )
