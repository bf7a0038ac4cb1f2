"""What `nuts` and `vi` both do before and after their draws."""

import importlib
import warnings
from typing import Any

import numpy as np

from reparam.errors import ReparamError
from reparam.inference.converter import Converter
from reparam.inference.round_trips import RoundTripCheck
from reparam.memory import release_memory
from reparam.pytree import Array
from reparam.tuning.stages import STAGES, Stages
from reparam.tuning.state import TuningState
from reparam.tuning.tuner import Tuner


class Run:
    """Starts to compile all that a run needs. `structure` is that of the user's own model."""

    def __init__(self, tuner: Tuner, converter: Converter) -> None:
        self.tuner, self._converter = tuner, converter
        self.structure = tuner.target.plain.structure
        self._convert, self._maps = converter.compile(tuner.first), RoundTripCheck(tuner.target)
        # Those compile while the sampler is traced, and the sampler while ArviZ is imported.
        self.sampler = tuner.sampler
        importlib.import_module("arviz_stats.base")

    def tune(self, rng_key: Array, stages: Stages = STAGES) -> TuningState:
        """Find the coordinates."""
        self.tuned, state = self.tuner.run(rng_key, stages)
        if state.joint.is_used:
            self._convert = self._converter.compile(self.tuned.coordinates)
        release_memory()
        return state._replace(windows=())

    def tree(self, z: np.ndarray, stats: dict[str, Array]) -> Any:
        """That of draws in those coordinates."""
        release_memory()
        return self._convert(z, stats, self.tuned.coordinates)

    def conclude(self, tree: Any, verdict: str, *, healthy: bool, warn: bool = False) -> None:
        """Write the verdict, unless a registered map fails at the draws. Warn if unhealthy."""
        tree.attrs.update(healthy=int(healthy), verdict=verdict, tuning=repr(self.tuned))
        try:
            self._maps.require(tree)
        except ReparamError as error:
            tree.attrs.update(healthy=0, verdict=str(error))
            raise
        if warn or not healthy:
            warnings.warn(verdict, stacklevel=4)
