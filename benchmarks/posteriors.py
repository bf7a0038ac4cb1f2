"""Benchmark posteriors, written the natural (centered) way in plain NumPyro.

`POSTERIORS[name](database)` returns a `Posterior`. Data and reference moments come from a clone
of posteriordb (github.com/stan-dev/posteriordb, BSD-3); the others are simulated. Run in float64.
"""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints


class Posterior(NamedTuple):
    model: Callable
    kwargs: dict
    reference: str | None = None  # posteriordb's name, where it has reference moments


def _root(database):
    if database is None:
        raise SystemExit("This model needs data. Pass --posteriordb with a clone of posteriordb.")
    return Path(database) / "posterior_database"


def load(database, name):
    with zipfile.ZipFile(_root(database) / "data" / "data" / f"{name}.json.zip") as archive:
        raw = json.loads(archive.read(archive.namelist()[0]))
    return {key: np.asarray(value) for key, value in raw.items()}


def reference_moments(database, name, statistic="mean_value"):
    """{"theta[1]": (value, mcse), ...}; indices count from 1."""
    folder = _root(database) / "reference_posteriors" / "summary_statistics" / statistic / statistic
    raw = json.loads((folder / f"{name}.json").read_text())
    return dict(zip(raw["names"], zip(raw[statistic], raw["mcse_mean"])))


def exact_moments(name, posterior, database):
    """{(site, index, power): (value, its Monte Carlo error)}, where they are known."""
    if name == "funnel":
        return {("v", 0, 1): (0.0, 0.0), ("v", 0, 2): (9.0, 0.0)}
    if name == "ridge":
        x = np.stack(np.meshgrid(*[np.linspace(-8, 8, 3201)] * 2, indexing="ij"))
        y = posterior.kwargs["y"]
        weights = np.exp(-((x**2).sum(0) + len(y) * (x[0] + x[1] ** 2 - y.mean()) ** 2) / 2)
        return {
            ("x", i, p): (np.average(x[i] ** p, weights=weights), 0.0)
            for i in (0, 1)
            for p in (1, 2)
        }
    moments = {}
    for power, statistic in enumerate(
        ("mean_value", "mean_squared_value") if posterior.reference else (), 1
    ):
        for label, moment in reference_moments(database, posterior.reference, statistic).items():
            site, _, index = label.rstrip("]").partition("[")
            moments[site, int(index or 1) - 1, power] = moment
    return moments


def largest_error(draws, moments):
    """The largest distance from a known moment, in Monte Carlo errors."""
    # Only here, so that a cold run that needs ArviZ has to import it.
    from arviz_stats.base import array_stats

    errors = []
    for (site, index, power), (value, error) in moments.items():
        x = np.asarray(draws[site], float).reshape(*draws[site].shape[:2], -1)[..., index] ** power
        errors.append(float(abs(x.mean() - value) / np.hypot(array_stats.mcse(x), error)))
    return max(errors, default=None)


def flat(support=constraints.real, shape=()):
    return dist.ImproperUniform(support, (), shape)


def funnel(database):
    def model():
        v = numpyro.sample("v", dist.Normal(0, 3))
        with numpyro.plate("i", 9):
            numpyro.sample("x", dist.Normal(0, jnp.exp(v / 2)))

    return Posterior(model, {})


def eight_schools(database):
    def model(y, sigma):
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        tau = numpyro.sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("school", len(sigma)):
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
            numpyro.sample("y", dist.Normal(theta, sigma), obs=y)

    d = load(database, "eight_schools")
    kwargs = {"y": d["y"].astype(float), "sigma": d["sigma"].astype(float)}
    return Posterior(model, kwargs, "eight_schools-eight_schools_noncentered")


def radon(database, data="radon_mn"):
    d = load(database, data)

    def model(county, floor, y):
        mu = numpyro.sample("mu", dist.Normal(0, 10).expand([2]).to_event())
        scale = numpyro.sample("scale", dist.HalfNormal(1).expand([3]).to_event())
        with numpyro.plate("county", int(d["J"])):
            alpha = numpyro.sample("alpha", dist.Normal(mu[0], scale[0]))
            beta = numpyro.sample("beta", dist.Normal(mu[1], scale[1]))
        numpyro.sample("y", dist.Normal(alpha[county] + beta[county] * floor, scale[2]), obs=y)

    return Posterior(
        model, {"county": d["county_idx"] - 1, "floor": d["floor_measure"], "y": d["log_radon"]}
    )


def rats(database):
    def model(rat, age, y):
        vague = dist.Gamma(1e-3, 1e-3)
        mu = numpyro.sample("mu", dist.Normal(0, 1000).expand([2]).to_event())
        scale = numpyro.sample("tau", vague.expand([3]).to_event()) ** -0.5
        with numpyro.plate("rat", 30):
            alpha = numpyro.sample("alpha", dist.Normal(mu[0], scale[0]))
            beta = numpyro.sample("beta", dist.Normal(mu[1], scale[1]))
        numpyro.sample("y", dist.Normal(alpha[rat] + beta[rat] * age, scale[2]), obs=y)

    d = load(database, "rats_data")
    return Posterior(model, {"rat": d["rat"] - 1, "age": d["x"] - 22.0, "y": d["y"].astype(float)})


def seeds(database):
    def model(design, sown, grown):
        alpha = numpyro.sample("alpha", dist.Normal(0, 1000).expand([4]).to_event())
        tau = numpyro.sample("tau", dist.Gamma(1e-3, 1e-3))
        with numpyro.plate("dish", len(sown)):
            b = numpyro.sample("b", dist.Normal(0, tau**-0.5))
            numpyro.sample("grown", dist.Binomial(sown, logits=design @ alpha + b), obs=grown)

    d = load(database, "seeds_data")
    design = np.stack([np.ones(21), d["x1"], d["x2"], d["x1"] * d["x2"]], axis=1)
    return Posterior(model, {"design": design, "sown": d["N"], "grown": d["n"]})


def irt(database):
    def model(y):
        scale = numpyro.sample("scale", dist.HalfCauchy(2).expand([3]).to_event())
        mu_b = numpyro.sample("mu_b", dist.Normal(0, 5))
        with numpyro.plate("person", y.shape[1]):
            theta = numpyro.sample("theta", dist.Normal(0, scale[0]))
        with numpyro.plate("item", y.shape[0]):
            a = numpyro.sample("a", dist.LogNormal(0, scale[1]))
            b = numpyro.sample("b", dist.Normal(mu_b, scale[2]))
        numpyro.sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=y)

    return Posterior(model, {"y": load(database, "irt_2pl")["y"]})


def horseshoe(database):
    def model(x, y):
        tau = numpyro.sample("tau", dist.HalfCauchy(0.1))
        sigma = numpyro.sample("sigma", dist.HalfNormal(2))
        with numpyro.plate("feature", x.shape[1]):
            local = numpyro.sample("local", dist.HalfCauchy(1))
            beta = numpyro.sample("beta", dist.Normal(0, tau * local))
        numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 30))
    return Posterior(model, {"x": x, "y": x[:, :3] @ [3.0, -2.0, 1.0] + rng.normal(size=200)})


def kilpisjarvi(database):
    d = load(database, "kilpisjarvi_mod")

    def model(x, y):
        alpha = numpyro.sample("alpha", dist.Normal(d["pmualpha"], d["psalpha"]))
        beta = numpyro.sample("beta", dist.Normal(d["pmubeta"], d["psbeta"]))
        sigma = numpyro.sample("sigma", flat(constraints.positive))
        numpyro.sample("y", dist.Normal(alpha + beta * x, sigma), obs=y)

    return Posterior(model, {"x": d["x"].astype(float), "y": d["y"]}, "kilpisjarvi_mod-kilpisjarvi")


def garch(database):
    def model(y):
        mu = numpyro.sample("mu", flat())
        alpha0 = numpyro.sample("alpha0", flat(constraints.positive))
        alpha1 = numpyro.sample("alpha1", flat(constraints.unit_interval))
        beta1 = numpyro.sample("beta1", flat(constraints.interval(0.0, 1 - alpha1)))

        def step(variance, observation):
            return alpha0 + alpha1 * (observation - mu) ** 2 + beta1 * variance, variance

        _, variance = jax.lax.scan(step, jnp.asarray(0.25), y)
        numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y)

    return Posterior(model, {"y": load(database, "garch")["y"]}, "garch-garch11")


def gp_poisson(database):
    def model(x, k):
        rho = numpyro.sample("rho", dist.Gamma(25, 4))
        alpha = numpyro.sample("alpha", dist.HalfNormal(2))
        kernel = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
        f = numpyro.sample("f", dist.MultivariateNormal(0.0, kernel + 1e-10 * jnp.eye(len(x))))
        numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=k)

    d = load(database, "gp_pois_regr")
    return Posterior(model, {"x": d["x"].astype(float), "k": d["k"]}, "gp_pois_regr-gp_pois_regr")


def ridge(database):
    """A curved ridge made by the likelihood: the priors say nothing about its shape."""

    def model(y):
        x = numpyro.sample("x", dist.Normal(0, 1).expand([2]).to_event())
        numpyro.sample("y", dist.Normal(x[0] + x[1] ** 2, 1), obs=y)

    return Posterior(model, {"y": np.random.default_rng(1).normal(1, 1, size=400)})


def nested(database):
    """Pupils in classes in schools, with classes of unequal size."""
    rng = np.random.default_rng(2)
    school = np.repeat(np.arange(12), 5)
    room = np.repeat(np.arange(60), rng.integers(1, 12, 60))
    effect = rng.normal(rng.normal(1, 0.8, 12)[school], 0.3)

    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        scale = numpyro.sample("scale", dist.HalfNormal(1).expand([3]).to_event())
        with numpyro.plate("school", 12):
            a = numpyro.sample("a", dist.Normal(mu, scale[0]))
        with numpyro.plate("class", 60):
            b = numpyro.sample("b", dist.Normal(a[school], scale[1]))
        numpyro.sample("y", dist.Normal(b[room], scale[2]), obs=y)

    return Posterior(model, {"y": rng.normal(effect[room], 1)})


def correlated(database):
    """An intercept and a slope for each group, with an unknown correlation."""
    rng = np.random.default_rng(3)
    group = np.repeat(np.arange(30), rng.integers(2, 12, 30))
    x = rng.normal(1, 1, len(group))
    effect = rng.multivariate_normal([1, -0.5], [[0.6, 0.2], [0.2, 0.15]], 30)

    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 5).expand([2]).to_event())
        scale = numpyro.sample("scale", dist.HalfNormal(1).expand([2]).to_event())
        factor = numpyro.sample("factor", dist.LKJCholesky(2, 2.0))
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))
        with numpyro.plate("group", 30):
            b = numpyro.sample("b", dist.MultivariateNormal(mu, scale_tril=scale[:, None] * factor))
        numpyro.sample("y", dist.Normal(b[group, 0] + b[group, 1] * x, sigma), obs=y)

    return Posterior(model, {"y": rng.normal(effect[group, 0] + effect[group, 1] * x, 0.8)})


def beta_groups(database):
    """Success rates from a Beta population whose concentration the data barely limit."""
    rng = np.random.default_rng(4)
    trials = rng.integers(10, 80, 40)

    def model(y):
        mean = numpyro.sample("mean", dist.Beta(1, 1))
        count = numpyro.sample("count", dist.LogNormal(4, 1.5))
        with numpyro.plate("group", 40):
            rate = numpyro.sample("rate", dist.Beta(mean * count, (1 - mean) * count))
            numpyro.sample("y", dist.Binomial(trials, rate), obs=y)

    return Posterior(model, {"y": rng.binomial(trials, rng.beta(20, 60, 40))})


def volatility(database):
    """Stochastic volatility, as an AR(1) in `scan`."""
    rng = np.random.default_rng(5)
    h = [0.0]
    for _ in range(199):
        h.append(0.93 * h[-1] + rng.normal(0, 0.3))

    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 3))
        phi = numpyro.sample("phi", dist.Beta(20, 2))
        sigma = numpyro.sample("sigma", dist.HalfNormal(0.5))

        def step(previous, y):
            h = numpyro.sample("h", dist.Normal(mu + phi * (previous - mu), sigma))
            numpyro.sample("y", dist.Normal(0, jnp.exp(h / 2)), obs=y)
            return h, None

        scan(step, mu, y)

    return Posterior(model, {"y": rng.normal(0, np.exp((np.array(h) - 1) / 2))})


CORE = {
    build.__name__: build
    for build in (
        funnel, eight_schools, radon, rats, seeds, irt,
        horseshoe, kilpisjarvi, garch, gp_poisson, ridge,
    )
}  # fmt: skip
POSTERIORS = CORE | {
    build.__name__: build for build in (nested, correlated, beta_groups, volatility)
}
