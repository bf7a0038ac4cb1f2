"""What the search for modes found, and whether a run's draws cover it."""

from typing import NamedTuple

import numpy as np

# Two sets of draws are apart if their centers differ by this many spreads, or their spreads by
# this ratio, in any column.
_SHIFT, _RATIO = 2.5, 20.0
# A chain has visited a mode if a run of this many draws is not apart from it.
_VISIT = 10
_SHOWN = 4


class Profile(NamedTuple):
    """The center and spread of some draws: in each element of `z`, in |z|, and in log density."""

    center: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, z: np.ndarray, log_density: np.ndarray) -> Profile:
        """By quantiles, which heavy tails do not inflate."""
        columns = np.column_stack([z, np.linalg.norm(z, axis=1), log_density])
        low, center, high = np.quantile(columns, [0.1, 0.5, 0.9], axis=0)
        return cls(center, (high - low) / 2.56)

    def is_apart(self, other: Profile) -> bool:
        """Whether the two cannot be draws from the same region."""
        narrow, wide = np.minimum(self.spread, other.spread), np.maximum(self.spread, other.spread)
        near = (np.abs(self.center - other.center) <= _SHIFT * wide) & (wide <= _RATIO * narrow)
        return not near.all()


class Mode(NamedTuple):
    """A region that NUTS does not soon leave: its draws, its estimated share, and where it is."""

    profile: Profile
    u: np.ndarray
    share: float
    place: str

    def is_visited(self, z: np.ndarray, log_density: np.ndarray) -> bool:
        """Whether any chain among these draws has been here."""
        return any(
            not self.profile.is_apart(Profile.of(x[i : i + _VISIT], lp[i : i + _VISIT]))
            for x, lp in zip(z, log_density)
            for i in range(0, max(len(lp) - _VISIT, 0) + 1, _VISIT)
        )


def _share(share: float) -> str:
    if np.isnan(share):
        return "an unknown share"
    return "nearly all" if share >= 0.995 else f"about {100 * share:.2g}%"


class Modes(NamedTuple):
    """The modes that matter, largest first. None are listed if the chains share the only one."""

    found: tuple[Mode, ...] = ()
    starts: int = 0
    # The number of distinct peaks, if the best was reached too seldom to trust that it is the best.
    unsearched_peaks: int = 0
    # The chains that are in none of `found`.
    misplaced: tuple[int, ...] = ()

    @property
    def listing(self) -> str:
        """Each mode's share and place."""
        parts = [f"{_share(mode.share)} at {mode.place}" for mode in self.found[:_SHOWN]]
        return ", ".join(parts) + (", and more" if len(self.found) > _SHOWN else "")

    @property
    def doubt(self) -> str | None:
        """Why the search cannot vouch for its result."""
        if not self.starts:
            return "no search for other modes could be made"
        if self.unsearched_peaks:
            return (
                f"the density has at least {self.unsearched_peaks} separate peaks, and too few of "
                f"{self.starts} starts reached the best to rule out a better one"
            )
        return None

    @property
    def is_settled(self) -> bool:
        """Whether the chains are in the one mode that matters, as far as the search can tell."""
        return not (self.found or self.doubt)

    @property
    def summary(self) -> str:
        """The finding, in a sentence."""
        if self.found:
            return f"A search from {self.starts} starts put the mass as follows: {self.listing}."
        if self.doubt:
            return f"{self.doubt[0].upper()}{self.doubt[1:]}."
        return f"A search from {self.starts} starts found no other mode that matters."

    def alarm(self, z: np.ndarray, log_density: np.ndarray, *, mixed: bool) -> str | None:
        """What is wrong with a run's draws. `mixed` says that its other diagnostics pass."""
        missed = sum(not mode.is_visited(z, log_density) for mode in self.found)
        if len(self.found) > 1 and (missed or not mixed):
            fault = f"never reached {missed} of them" if missed else "seldom move between them"
            return f"the posterior has several modes ({self.listing}), and the chains {fault}"
        if missed and mixed:
            return f"the chains are not where the mass is ({self.listing})"
        return self.doubt
