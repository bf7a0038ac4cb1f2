"""Checking a model's maps at the draws, where a vague or improper prior could not."""

from functools import partial
from typing import Any

import jax
import numpy as np

from reparam.densities.mass_checks import remedy, share_lost
from reparam.devices import map_rows
from reparam.errors import ReparamError
from reparam.indices import element_name, spaced
from reparam.inference.dimensions import label
from reparam.model.sites import OneSiteModel, RoundTrips
from reparam.programs import Effort, Program, Replay
from reparam.pytree import Array
from reparam.target import Target

_MOST_DRAWS, _MOST_NUMBERS = 500, 2**22
# A wall keeps draws on its good side, so look a little past them.
_STRETCH = 1.25
_TOLERATED_LOSS = 0.01


class RoundTripCheck:
    """Compiles in the background, so make it before sampling."""

    def __init__(self, target: Target) -> None:
        while isinstance(model := target.call.model, OneSiteModel):
            # A tuned model's draws include those of the sites that it has replaced.
            target = Target.of(model.model, target.call.args, target.call.kwargs, check_data=False)
        self.target = target
        self.owners: dict[str, Any] = {}
        if not any(target.sites[name].role == "new" for name in target.names("latent")):
            return
        layout = target.layout
        self._size = max(min(_MOST_DRAWS, _MOST_NUMBERS // layout.dim), 20)
        u = np.zeros((self._size, layout.dim))
        returned = Replay(self._returned, u[0])
        if self.owners:
            latents = {s.name: np.zeros((len(u), *s.shape)) for s in layout.slots}
            unconstrain = Replay(target.unconstrain, {n: x[0] for n, x in latents.items()})
            self._unconstrain = Program(partial(map_rows, unconstrain), latents, effort=Effort.NONE)
            self._return = Program(partial(map_rows, returned), u, effort=Effort.NONE)

    def _returned(self, u: Array) -> dict[str, Array]:
        """Where each new site's part of `u` comes back."""
        values = jax.lax.optimization_barrier(self.target.constrain(u))
        trace = self.target.with_call(self.target.call.under(RoundTrips)).trace(values)
        returned = {}
        # Without a Jacobian the posterior is wrong on purpose, and may run off to anywhere.
        if not all(site.get("kept", True) for site in trace.values()):
            return {}
        for slot in self.target.layout.slots:
            if report := trace.get(slot.name + RoundTrips.SUFFIX):
                site = trace[slot.name]
                self.owners[slot.name] = report["original"]
                value = jax.lax.optimization_barrier(report["value"]).reshape(slot.shape)
                returned[slot.name] = slot.unconstrain({**site, "value": value})
        return returned

    def require(self, tree: Any) -> None:
        """Refuse draws at which a map fails. The error holds them, as `.tree`."""
        if not self.owners:
            return
        layout, draws = self.target.layout, {}
        for slot in layout.slots:
            group = "coordinates" if self.target.sites[slot.name].role == "new" else "posterior"
            values = tree[group][label(slot.name)].values
            count = values.shape[0] * values.shape[1]
            rows = np.resize(spaced(count, self._size), self._size)
            draws[slot.name] = values.reshape(count, *slot.shape)[rows]
        u = self._unconstrain(self.target.structure.turned(draws, 1))
        with np.errstate(all="ignore"):
            stretched, spread = _stretch(u)
            checked = np.concatenate([np.full(s.size, s.name in self.owners) for s in layout.slots])
            probes = np.where(checked, stretched, u).astype(u.dtype)
            returned = self._return(probes)
            asked, spreads = layout.split(probes), layout.split(spread)
            for name, back in returned.items():
                error = np.maximum(np.abs(back - asked[name]), np.spacing(np.abs(asked[name])))
                lost = share_lost(error, spreads[name]).reshape(len(u), -1)
                if lost.mean(0).max() > _TOLERATED_LOSS:
                    raise self._refusal(name, lost, draws[name], tree)

    def _refusal(self, name: str, lost: np.ndarray, draws: np.ndarray, tree: Any) -> ReparamError:
        column = int(lost.mean(0).argmax())
        where = repr(name)
        if lost.shape[1] == draws[0].size:
            value = draws.reshape(len(draws), -1)[lost[:, column].argmax(), column]
            where = f"{element_name(name, draws.shape[1:], column)} = {value:.6g}"
        return ReparamError(
            f"Site {self.owners[name]!r}: the round trip through its map fails at the draws, near "
            f"{where}, so the posterior is wrong. Either {draws.dtype.name} cannot carry the map "
            "there, or your own inverse, log-determinant or declared support needs correcting. "
            f"{remedy()} The draws are in this error's .tree.",
            tree=tree,
        )


def _stretch(u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The draws moved away from their median, and the local spread at each."""
    low, median, high = np.quantile(u, [0.16, 0.5, 0.84], axis=0)
    width, offset = (high - low) / 2, u - median
    # Draws that are all the same come from a point estimate, or are all at a wall.
    step = 0.01 * (1 + np.abs(median))
    stretched = median + np.where(width > 0, _STRETCH * offset, offset + np.sign(median) * step)
    return stretched, np.where(width > 0, width, step) + 0.1 * np.abs(offset)
