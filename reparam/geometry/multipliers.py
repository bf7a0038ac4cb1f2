"""Funnels that the likelihood or a factor makes, such as that of a needless non-centering.

If `x = c + y exp(p h)`, the score of `h` gains `p ((x - c) . score + size)`. So the power that
frees `h` most is the slope of a regression.
"""

from typing import NamedTuple

import numpy as np

from reparam.geometry.findings import Finding
from reparam.geometry.regressors import Regressor
from reparam.geometry.rewriting import DRAWS_PER_SLOPE, LEAST_GAIN, Rewriting, gain, least_squares
from reparam.geometry.spec import rounded

_MOST_MULTIPLIERS = 3
# Below this standard deviation of its log, a multiplier does little that an offset would not.
_LEAST_VARIATION = 0.2


class _Multiplier(NamedTuple):
    gain: float
    regressor: Regressor
    power: float
    center: np.ndarray
    score: np.ndarray


def _fit(own: Rewriting, columns: np.ndarray, regressors: list[Regressor]) -> _Multiplier | None:
    x, score, found = own.x[:, columns], own.score[:, columns], []
    medians = rounded(np.median(x, 0), 0.2 / (score.std(0) + 1e-300))
    slopes = score if len(columns) <= len(x) / DRAWS_PER_SLOPE else score.sum(1, keepdims=True)
    for center in (np.zeros(len(columns)), medians):
        pull = ((x - center) * score).sum(1) + len(columns)
        for regressor in regressors:
            before, change = own.score[:, regressor.column], regressor.slope * pull
            exact = -least_squares(change[:, None], before)[0]
            best = gain(before, before + exact * change)
            powers = round(2 * exact) / 2, float(rounded(exact, abs(exact) * 0.1 / max(best, 1)))
            power = next((p for p in powers if gain(before, before + p * change) > 0.8 * best), 0)
            undoes = (
                regressor.is_log and len(columns) > 1 and not center.any() and -2 < power < -0.2
            )
            after = before + power * change
            # An array of medians makes a spec longer, and has to earn its place.
            worth = gain(before, after) / (1.2 if center.any() else 1)
            if worth < LEAST_GAIN:
                continue
            design = regressor.slope[:, None] * slopes
            straight = gain(before, before - design @ least_squares(design, before))
            varies = abs(power) * regressor.values.std() > _LEAST_VARIATION
            if undoes or (varies and worth > straight):
                found.append(_Multiplier(worth, regressor, power, center, after))
    return max(found, key=lambda m: m.gain, default=None)


def _power_of(name: str, power: float, regressor: Regressor) -> str:
    if power == 1:
        return name if regressor.is_log else f"exp({name})"
    return f"{name}^{power:g}" if regressor.is_log else f"exp({power:g} {name})"


def _finding(own: Rewriting, name: str, found: _Multiplier, *, in_spec: bool) -> Finding:
    draws, regressor, columns = own.draws, found.regressor, own.draws.columns[name]
    scale, site = draws.name(regressor.column), own.sites[name]
    form = _power_of(scale, found.power, regressor)
    needless = not site.is_hierarchical and not found.center.any() and len(columns) > 1
    evidence = {"scale": regressor.site, "power": found.power}
    if needless and not site.flat and name not in draws.moved:
        evidence["centered"] = np.ones(site.free_shape)
        message = (
            f"{name} is non-centered, but the data pin down its product with the scale. So all of "
            f"it must move in proportion to {form} whenever {scale} moves."
        )
        fix = f"Center {name}: sample the scaled values themselves."
    else:
        message = f"The spread of {name} goes as {form}, so no one step size suits every {scale}."
        verb, by = "Divide" if found.power > 0 else "Multiply", abs(found.power)
        fix = f"{verb} {name} by {_power_of(scale, by, regressor)}, with reparam.OffsetMultiplier."
    if not in_spec:
        fix += f" A spec can do that only if the model samples {regressor.site} before {name}."
    worst = int(columns[np.abs(np.median(own.x[:, columns], 0) - found.center).argmax()])
    pair = (worst, regressor.column)
    return Finding("funnel", (name, regressor.site), message, fix, evidence, found.gain, pair)


def add_multipliers(own: Rewriting, name: str, regressors: list[Regressor]) -> None:
    """Divide a site by powers of some earlier `regressors`."""
    columns = own.draws.columns[name]
    for _ in range(_MOST_MULTIPLIERS):
        if (found := _fit(own, columns, regressors)) is None:
            return
        own.findings.append(_finding(own, name, found, in_spec=True))
        _, regressor, power, center, own.score[:, found.regressor.column] = found
        # A real regressor may be far from zero, where its exponential would overflow.
        level = (
            0.0 if regressor.is_log else float(rounded(np.median(regressor.values), 2 / abs(power)))
        )
        factor = np.exp(power * (regressor.values - level))[:, None]
        own.x[:, columns] = (own.x[:, columns] - center) / factor
        own.score[:, columns] *= factor
        code = (
            f"jnp.exp({power} * ({regressor.code} - {level}))"
            if level
            else regressor.exp_code(power)
        )
        offset = own.literal(name, center, array=True)
        own.add(name, f"reparam.OffsetMultiplier(lambda latents: ({offset}, {code}))")


def report_multiplier(own: Rewriting, name: str, regressors: list[Regressor]) -> None:
    """The same for `regressors` that come later in the model, which a spec cannot use."""
    if found := _fit(own, own.draws.columns[name], regressors):
        own.findings.append(_finding(own, name, found, in_spec=False))
