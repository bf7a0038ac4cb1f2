"""The draws that a fit is judged by: short chains, which must pass the checks of `nuts`."""

from typing import Any

import numpy as np

from reparam.inference.causes import leading_finding
from reparam.inference.drawing import Drawing
from reparam.inference.health import assess
from reparam.inference.preparation import Preparation
from reparam.progress import Progress
from reparam.tuning.state import TuningState

# In each chain.
_FIRST_DRAWS, _MOST_DRAWS = 250, 2000
_MOST_NUMBERS = 2**26


class Chains:
    """`tree` has their draws, and `ess` is the least among its elements."""

    def __init__(self, run: Preparation, state: TuningState, bar: Progress) -> None:
        self._run, self._state = run, state
        self._drawing = Drawing(run.sampler, state, bar)
        self._drawing.start(_FIRST_DRAWS)
        self._judge()

    def _judge(self) -> None:
        draws = self._drawing.keep()
        assert draws is not None
        names = ("diverging", "energy")
        self._draws, self.z = draws, draws.z.reshape(-1, self._state.dim)
        self.tree: Any = self._run.tree(draws.z, {name: getattr(draws, name) for name in names})
        health = assess(self.tree, self._run.tuner.target.plain.structure)
        modes = self._state.modes.alarm(draws.z, draws.lp, mixed=health.mixed)
        self._health = health._replace(modes=modes)
        self.ess, self.ok = max(min(health.ess.value, health.tail_ess.value), 1.0), self._health.ok

    def extend(self) -> bool:
        """Double their length, unless that cannot help."""
        length, health = self._draws.z.shape[1], self._health
        most = min(_MOST_DRAWS, length * _MOST_NUMBERS // self.z.size)
        if 2 * length > most or health.unresolved or self.ess * most / length < 200:
            return False
        if health.divergences > 0.002 * len(self.z) * most / length:
            return False
        self._drawing.extend(length)
        self._judge()
        return True

    @property
    def evidence(self) -> str:
        """What a fit was compared with."""
        return f"{len(self.z):,} draws of NUTS, which pass the checks of reparam.nuts"

    @property
    def doubt(self) -> str:
        """Why these draws cannot vouch for a fit, as a clause and any sentences after it."""
        health, state = self._health, self._state
        if health.modes and len(state.modes.found) > 1:
            return (
                f"the posterior has several modes ({state.modes.listing}), and the fit cannot be "
                "trusted to weigh them. If they are symmetric copies, constrain the model to one"
            )
        with np.errstate(all="ignore"):
            cause = leading_finding(
                self._run.sampler, state.coordinates, self._draws, self.tree, health
            )
        advice = f". {cause.message} {cause.fix[:-1]}" if cause else ""
        return (
            f"the chains that check it are unhealthy ({'; '.join(health.alarms.values())}){advice}"
        )
