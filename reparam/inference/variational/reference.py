"""The draws that a fit is judged by: short chains, which must pass the checks of `nuts`."""

from typing import Any

import numpy as np

from reparam.inference.chains import Chains
from reparam.inference.run import Run
from reparam.inference.variational import subsampling
from reparam.inference.variational.autoguides import Autoguide
from reparam.inference.variational.fitting import NormalGuide
from reparam.inference.variational.importance import Corrected, correct
from reparam.tuning.state import TuningState

# In each chain.
_FIRST_DRAWS, _MOST_DRAWS = 250, 2000
_MOST_NUMBERS = 2**26


class ChainCheck:
    """`z` has their draws in rows, and `ess` is the least among the latents' elements."""

    # The default guide is compared with these draws, as any other is.
    compares_default = True

    def __init__(self, run: Run, state: TuningState) -> None:
        self._run, self._state, self._chains = run, state, Chains(run, state)
        self._chains.start(_FIRST_DRAWS)
        self._judge()

    def _judge(self) -> None:
        self.z, health = self._chains.draws.z.reshape(-1, self._state.dim), self._chains.health()
        self._health, self.ok = health, health.ok
        self.ess = max(min(health.ess.value, health.tail_ess.value), 1.0)

    @property
    def tree(self) -> Any:
        """Their draws."""
        return self._chains.tree

    def default_draws(self, rng: np.random.Generator, count: int) -> Corrected:
        """Those of the default guide, widened to the chains' spread and corrected."""
        guide = NormalGuide(self._run.sampler, self._state.coordinates)
        guide.widen(self.z, self.ess)
        return guide.corrected(rng, count)

    def guide_draws(self, guide: Autoguide, rng: np.random.Generator, count: int) -> Corrected:
        """Those of an autoguide, trained on the whole data and corrected."""
        guide.train(rng, self._run.sampler, self._state, self.z)
        return correct(rng, guide.propose, count)

    def extend(self) -> bool:
        """Double their length, unless that cannot help."""
        length, health = self._chains.draws.z.shape[1], self._health
        most = min(_MOST_DRAWS, length * _MOST_NUMBERS // self.z.size)
        if 2 * length > most or health.unresolved or self.ess * most / length < 200:
            return False
        if health.divergences > 0.002 * len(self.z) * most / length:
            return False
        self._chains.extend(length)
        self._judge()
        return True

    @property
    def evidence(self) -> str:
        """What a fit was compared with."""
        return f"{len(self.z):,} draws of NUTS, which pass the checks of reparam.nuts"

    @property
    def scope(self) -> list[str]:
        """A sentence on the data that were used, if the model subsamples."""
        tuner = self._run.tuner
        if tuner.given is tuner.target:
            return []
        return [f"The fit and its checks used {subsampling.plates(tuner)}."]

    @property
    def doubt(self) -> str:
        """Why these draws cannot vouch for a fit, as a clause and any sentences after it."""
        health, state = self._health, self._state
        if health.modes and len(state.modes.found) > 1:
            return (
                f"the posterior has several modes ({state.modes.listing}), and the fit cannot be "
                "trusted to weigh them. If they are symmetric copies, constrain the model to one"
            )
        cause = self._chains.cause(health)
        advice = f". {cause.message} {cause.fix[:-1]}" if cause else ""
        return (
            f"the chains that check it are unhealthy ({'; '.join(health.alarms.values())}){advice}"
        )
