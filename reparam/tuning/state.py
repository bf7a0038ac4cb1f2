"""The record that the stages of warm-up pass on."""

from typing import NamedTuple

import numpy as np

from reparam.sampler.driver import Draws
from reparam.transport.coordinates import Coordinates, Scores
from reparam.tuning.modes import Modes
from reparam.tuning.settings import Settings


class Fit(NamedTuple):
    """Coordinates, the held-out Fisher divergence that they leave, and the draws behind them."""

    coordinates: Coordinates
    misfit: float = np.inf
    scores: Scores | None = None


class Window(NamedTuple):
    """Some draws of warm-up, and by chain the `u` of all or of evenly spaced ones."""

    draws: Draws
    u: np.ndarray


class JointTrial(NamedTuple):
    """What became of the joint Gaussian block. Until it has been considered, there is no `note`."""

    is_used: bool = False
    note: str = ""
    # Whether it could not be fitted, which better draws may change.
    has_failed: bool = False


class TuningState(NamedTuple):
    """A stage is a function from a `Sampler` and a state to the next state."""

    settings: Settings
    seed: int
    fit: Fit
    # For each chain: where it is, in `u`, and its log step size.
    positions: np.ndarray
    log_steps: np.ndarray
    # The latest two windows of draws.
    windows: tuple[Window, ...] = ()
    step_size: float = np.nan
    # Points where chains once were, which the search for modes must not forget.
    abandoned: tuple[np.ndarray, ...] = ()
    modes: Modes = Modes()
    joint: JointTrial = JointTrial()
    notes: tuple[str, ...] = ()

    @property
    def coordinates(self) -> Coordinates:
        """The shared coordinates."""
        return self.fit.coordinates

    @property
    def dim(self) -> int:
        """The number of unconstrained elements."""
        return self.positions.shape[1]

    @property
    def last_draws(self) -> np.ndarray:
        """Rows of `u` from the later half of the last window: latest first, chains in turn."""
        u = self.windows[-1].u
        return u[:, u.shape[1] // 2 :][:, ::-1].swapaxes(0, 1).reshape(-1, self.dim)

    def split(self) -> tuple[TuningState, np.random.Generator]:
        """The state with a new seed, and a generator to use now."""
        rng = np.random.default_rng(self.seed)
        return self._replace(seed=int(rng.integers(2**63))), rng

    def noting(self, note: str) -> TuningState:
        """The state with `note` for the report."""
        return self._replace(notes=tuple(dict.fromkeys((*self.notes, note))))
