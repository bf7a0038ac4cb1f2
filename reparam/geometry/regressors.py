"""The elements of small sites, on which another site's offset or multiplier could depend."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from reparam.geometry.findings import ScoredDraws
from reparam.indices import element_name

_SMALL, _MOST = 16, 48


class Regressor(NamedTuple):
    """A real element, or the log of a positive one, at each draw."""

    site: str
    # As in "[0, 2]", or empty for a scalar.
    subscript: str
    column: int
    is_log: bool
    values: np.ndarray
    # Its derivative in the unconstrained coordinate.
    slope: np.ndarray

    @property
    def code(self) -> str:
        """Its value, in the function of an `OffsetMultiplier`."""
        value = f"latents[{self.site!r}]{self.subscript}"
        return f"jnp.log({value})" if self.is_log else value

    def exp_code(self, rate: float) -> str:
        """Likewise, `exp(rate * value)`."""
        value = f"latents[{self.site!r}]{self.subscript}"
        return f"{value} ** {rate}" if self.is_log else f"jnp.exp({rate} * {value})"


def _is_level(x: np.ndarray) -> bool:
    return bool(np.ptp(x) < 1e-3)


def find_regressors(draws: ScoredDraws) -> list[Regressor]:
    """Those that are real, positive, or between zero and a fixed bound, smallest sites first."""
    sites, found = draws.target.sites, []
    for name in sorted(set(draws.columns) - draws.moved, key=lambda n: (sites[n].size, n)):
        site = sites[name]
        if site.size > _SMALL or site.loop or site.shape != site.free_shape:
            continue
        for i, column in enumerate(draws.columns[name].tolist()):
            u, x = draws.scores.u[:, column], draws.values[name].reshape(len(draws.chain), -1)[:, i]
            index, log = element_name("", site.shape, i), np.log(x, dtype=float)
            if not site.constrained:
                found.append(Regressor(name, index, column, False, u, np.ones_like(u)))
            elif _is_level(log - u):
                found.append(Regressor(name, index, column, True, log, np.ones_like(u)))
            elif _is_level(log + np.logaddexp(0, -u)):
                found.append(Regressor(name, index, column, True, log, expit(-u)))
    return [regressor for regressor in found if np.ptp(regressor.values)][:_MOST]
