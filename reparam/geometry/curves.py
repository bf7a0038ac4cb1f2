"""Curved ridges, on which one element follows a parabola in another."""

from itertools import permutations

import numpy as np

from reparam.geometry.findings import Finding
from reparam.geometry.regressors import Regressor
from reparam.geometry.rewriting import Rewriting, gain, least_squares, times
from reparam.geometry.spec import rounded

# A parabola must do this many times as well as a line.
_LEAST_GAIN = 1.6
_MOST_SEARCHED = 24


def _joint(straight: Regressor, bent: Regressor, parabola: str) -> str:
    """Code for the map that takes the parabola in `bent`, at `{}`, away from `straight`."""
    sites = {d.site: d.is_log for d in (straight, bent)}
    names = dict(zip(sites, "ab"))

    def function(sign: str, inner: str, outer: str) -> str:
        free = {n: f"{inner}({x})" if sites[n] and inner else x for n, x in names.items()}
        curve, own = parabola.format(free[bent.site] + bent.subscript), free[straight.site]
        free[straight.site] = (
            f"{own}.at{straight.subscript}.add({sign.strip('+')}({curve}))"
            if straight.subscript
            else f"{own} {sign} ({curve})"
        )
        results = [f"{outer}({x})" if sites[n] and outer else x for n, x in free.items()]
        result = f"({', '.join(results)})" if results[1:] else results[0]
        return f"lambda {', '.join(names.values())}: {result}"

    new = tuple(f"{name}_{suffix}" for name, suffix in zip(sites, ("across", "along")))
    both = function("-", "jnp.log", ""), function("+", "", "jnp.exp")
    return f"reparam.Joint({', '.join(both)}, names={new!r})"


def add_curve(own: Rewriting, regressors: list[Regressor]) -> None:
    """Straighten the worst one, among sites that are real or positive throughout."""
    unusable = own.closed | {
        d.site for d in regressors if np.ptp(d.values - own.x[:, d.column]) > 0.01
    }
    regressors = [d for d in regressors if d.site not in unusable][:_MOST_SEARCHED]
    found = []
    for straight, bent in permutations(regressors, 2):
        score, before = own.score[:, straight.column], own.score[:, bent.column]
        center = float(rounded(np.median(bent.values), bent.values.std()))
        design = np.column_stack([score, 2 * (bent.values - center) * score])
        line, both = (-least_squares(x, before) for x in (design[:, :1], design))
        severity = float(gain(before, before + design @ both))
        if severity > _LEAST_GAIN * gain(before, before + score * line):
            slopes = rounded(both, 0.1 * before.std() / severity / design.std(0))
            found.append((severity, straight, bent, center, slopes, design))
    if not found:
        return
    severity, straight, bent, center, slopes, design = max(found, key=lambda x: x[0])
    own.score[:, bent.column] += design @ slopes
    own.x[:, straight.column] -= np.polyval([*slopes[::-1], 0], bent.values - center)
    x = f"({{0}} - {center})".replace("- -", "+ ") if center else "{0}"
    terms = [f"{slope} * {term}" for slope, term in zip(slopes, (x, f"{x} ** 2")) if slope]
    pair = (straight.column, bent.column)
    sites, (a, b) = own.draws.sites_of(pair), map(own.draws.name, pair)
    parabola = " + ".join(terms).replace("+ -", "- ")
    own.layers[sites if sites[1:] else sites[0]] = [_joint(straight, bent, parabola)]
    own.closed.update(sites)
    message = (
        f"{a} and {b} lie on a curved ridge, which no mass matrix can follow. It makes the "
        f"steps of {b} {times(severity)} too short."
    )
    fix = f"Take from {a} a parabola in {b}, with reparam.Joint, or sample what the data measure."
    evidence = {"curved": True, "slope": slopes[0], "curvature": 2 * slopes[1]}
    own.findings.append(Finding("ridge", sites, message, fix, evidence, severity, pair))
