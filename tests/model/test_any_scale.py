"""Priors at any location and scale, under every elementwise map: exact, or refused by name.

The truth is SciPy's standard density, with the change of variables done in extended precision.
"""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import reparam
from reparam import Bijection
from tests.helpers import logp, one_site, trace

QUANTILES = np.array([0.003, 0.05, 0.3, 0.5, 0.8, 0.97, 0.997])
# The prior at a location and scale, its standard law, and its kind of support.
PRIORS = {
    "normal": (dist.Normal, stats.norm, "real"),
    "student": (lambda m, s: dist.StudentT(5.0, m, s), stats.t(5), "real"),
    "cauchy": (dist.Cauchy, stats.cauchy, "real"),
    "gumbel": (dist.Gumbel, stats.gumbel_r, "real"),
    "logistic": (dist.Logistic, stats.logistic, "real"),
    "uniform": (lambda m, s: dist.Uniform(m, m + s), stats.uniform, "interval"),
    "gamma": (lambda _, s: dist.Gamma(3.0, 1 / s), stats.gamma(3), "positive"),
    "half_normal": (lambda _, s: dist.HalfNormal(s), stats.halfnorm, "positive"),
    "log_normal": (lambda _, s: dist.LogNormal(np.log(s), 0.7), stats.lognorm(0.7), "positive"),
    "inverse_gamma": (lambda _, s: dist.InverseGamma(4.0, s), stats.invgamma(4), "positive"),
    "weibull": (lambda _, s: dist.Weibull(s, 1.5), stats.weibull_min(1.5), "positive"),
}
ASINH, TANH = Bijection(jnp.arcsinh, jnp.sinh), Bijection(jnp.tanh, jnp.arctanh)
SOLVED = Bijection(jnp.arcsinh)


def power(transform, p):
    return (
        transform,
        lambda x: x**p,
        lambda y: (y ** (1 / p), np.log(abs(1 / p) * y ** (1 / p - 1))),
    )


def maps(kind, standard, m, s):
    """By name: the transform, its formula, and the way back with log|dx/dy|."""

    def back_from_score(y):
        z = standard.ppf(special.ndtr(y.astype(float)))
        return m + s * z, stats.norm.logpdf(y.astype(float)) - standard.logpdf(z) + np.log(s)

    def to_score(x):
        return special.ndtri(standard.cdf(((x - m) / s).astype(float)))

    def back_from_softplus(y):
        return np.logaddexp(0, y), -np.logaddexp(0, -y)

    found = {
        "exp": ("exp", np.exp, lambda y: (np.log(y), -np.log(y))),
        "affine": (reparam.Affine(3, -2), lambda x: 3 - 2 * x, lambda y: ((3 - y) / 2, -np.log(2))),
        "asinh": (ASINH, np.arcsinh, lambda y: (np.sinh(y), np.log(np.cosh(y)))),
        "solved": (SOLVED, np.arcsinh, lambda y: (np.sinh(y), np.log(np.cosh(y)))),
        "tanh": (TANH, np.tanh, lambda y: (np.arctanh(y), -np.log((1 - y) * (1 + y)))),
        "normal_score": ("normal_score", to_score, back_from_score),
    }
    if kind == "real":
        found["non_centered"] = (
            "non_centered",
            lambda x: (x - m) / s,
            lambda y: (m + s * y, np.log(s)),
        )
        found["offset"] = (
            reparam.OffsetMultiplier(float(m), float(3 * s)),
            lambda x: (x - m) / (3 * s),
            lambda y: (m + 3 * s * y, np.log(3 * s)),
        )
        found["partly"] = (
            reparam.NonCentered(0.5),
            lambda x: m / 2 + (x - m) / np.sqrt(s),
            lambda y: (m + np.sqrt(s) * (y - m / 2), np.log(s) / 2),
        )
    if kind == "interval":
        found["probit"] = ("probit", to_score, back_from_score)
        found["logit"] = (
            "logit",
            lambda x: np.log((x - m) / (m + s - x)),
            lambda y: (m + s / (1 + np.exp(-y)), np.log(s / (2 + 2 * np.cosh(y)))),
        )
    if kind == "positive":
        found["log"] = ("log", np.log, lambda y: (np.exp(y), y))
        found["softplus"] = ("softplus", lambda x: x + np.log(-np.expm1(-x)), back_from_softplus)
        found["precision"] = power("precision_to_scale", -0.5)
        found["power"] = power(reparam.Power(5), 5)
        found["box_cox"] = (
            reparam.BoxCox(-0.5),
            lambda x: 2 - 2 / np.sqrt(x),
            lambda y: ((1 - y / 2) ** -2, -3 * np.log(1 - y / 2)),
        )
    return found


def outcome(family, choice, loc, scale):
    make, standard, kind = PRIORS[family]
    loc = 0.0 if kind == "positive" else loc
    prior = make(loc, scale)
    # An interval's upper end has been rounded already.
    m, s = np.longdouble(loc), np.longdouble(loc + scale - loc if kind == "interval" else scale)
    options = maps(kind, standard, m, s)
    name = sorted(options)[choice % len(options)]
    transform, forward, back = options[name]
    model = reparam.apply(one_site(prior), {"x": reparam.Stack(transform, name="u")})
    try:
        jax.eval_shape(lambda u: logp(model, u=u), 0.0)
    except reparam.ReparamError as error:
        assert str(error).startswith("Site 'x': ")
        return "refused"
    dtype = jnp.result_type(float)
    with np.errstate(all="ignore"):
        y = np.asarray(forward(m + s * standard.ppf(QUANTILES))).astype(dtype)
        x, log_det = back(y.astype(np.longdouble))
    z = ((x - m) / s).astype(float)
    # The quantiles are still where they were, so the coordinate has lost none of the mass.
    np.testing.assert_allclose(standard.cdf(z), QUANTILES, atol=0.01, err_msg=name)
    ours = jax.jit(jax.vmap(lambda u: (logp(model, u=u), trace(model, u=u)["x"]["value"])))(y)
    expected = (standard.logpdf(z) + log_det - np.log(s)).astype(float)
    np.testing.assert_allclose(ours[0], expected, atol=0.05, err_msg=name)
    rounding = 4 * np.finfo(dtype).eps
    np.testing.assert_allclose(ours[1], x.astype(float), rounding, 0.02 * float(s), err_msg=name)
    return "exact"


@pytest.mark.parametrize("count", [40, pytest.param(400, marks=pytest.mark.slow)])
def test_exact_or_refused(count, tolerance, record_property):
    counts = Counter()
    for seed in range(count):
        rng = np.random.default_rng(seed)
        loc = float(rng.choice([-1, 0, 1]) * 10 ** rng.uniform(0, 6))
        case = rng.choice(list(PRIORS)), rng.integers(1000), loc, float(10 ** rng.uniform(-9, 9))
        counts[outcome(*case)] += 1
    record_property("scales", f"{jnp.result_type(float)}: {dict(sorted(counts.items()))}")
    # Refusing everything must not pass, and neither must checking nothing.
    assert counts["exact"] > 0.5 * counts.total()
    assert counts["refused"] > 0
