"""Posteriors on which plain NUTS does well, so that only the time to answer is at stake.

They have the form of those in `benchmarks.posteriors`.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro.distributions import constraints

from benchmarks.posteriors import Posterior, flat, load


def kidiq(database):
    def model(x, y):
        beta = numpyro.sample("beta", flat(shape=(3,)))
        sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
        numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)

    d = load(database, "kidiq")
    x = np.column_stack([np.ones(len(d["mom_iq"])), d["mom_hs"], d["mom_iq"]])
    return Posterior(model, {"x": x, "y": d["kid_score"].astype(float)})


def linear(database):
    """Standardized, independent predictors: the best case for plain NUTS."""

    def model(x, y):
        alpha = numpyro.sample("alpha", dist.Normal(0, 5))
        beta = numpyro.sample("beta", dist.Normal(0, 2).expand([x.shape[1]]).to_event())
        sigma = numpyro.sample("sigma", dist.Exponential(1))
        numpyro.sample("y", dist.Normal(alpha + x @ beta, sigma), obs=y)

    rng = np.random.default_rng(10)
    x = rng.normal(size=(200, 5))
    return Posterior(model, {"x": x, "y": 1 + x @ rng.normal(size=5) + rng.normal(size=200)})


def logistic(database):
    def model(x, y):
        beta = numpyro.sample("beta", dist.Normal(0, 2.5).expand([x.shape[1]]).to_event())
        alpha = numpyro.sample("alpha", dist.StudentT(3, 0, 5))
        numpyro.sample("y", dist.Bernoulli(logits=alpha + x @ beta), obs=y)

    rng = np.random.default_rng(11)
    x = rng.normal(size=(1000, 20))
    return Posterior(
        model, {"x": x, "y": 1 * (x @ rng.normal(0, 0.3, 20) > rng.logistic(size=1000))}
    )


def counts(database):
    def model(x, y):
        beta = numpyro.sample("beta", dist.Normal(0, 2).expand([x.shape[1]]).to_event())
        shape = numpyro.sample("shape", dist.Gamma(2, 0.1))
        numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(x @ beta), shape), obs=y)

    rng = np.random.default_rng(12)
    x = np.column_stack([np.ones(300), rng.normal(size=(300, 3))])
    mean = np.exp(x @ [2.0, 0.4, -0.3, 0.1])
    return Posterior(model, {"x": x, "y": rng.negative_binomial(5, 5 / (5 + mean))})


def autoregression(database):
    def model(lags, y):
        alpha = numpyro.sample("alpha", dist.Normal(0, 10))
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([5]).to_event())
        sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
        numpyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y)

    y = load(database, "arK")["y"]
    lags = np.column_stack([y[5 - k : -k] for k in range(1, 6)])
    return Posterior(model, {"lags": lags, "y": y[5:]}, "arK-arK")


def hmm(database):
    def model(y):
        moves = numpyro.sample("moves", dist.Dirichlet(jnp.ones((2, 2))).to_event())
        mu = numpyro.sample("mu", flat(constraints.positive_ordered_vector, (2,)))
        numpyro.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1).log_prob(mu).sum())
        emitted = dist.Normal(mu, 1).log_prob(y[:, None])

        def forward(belief, emission):
            return logsumexp(belief[:, None] + jnp.log(moves), 0) + emission, None

        numpyro.factor("y", logsumexp(jax.lax.scan(forward, emitted[0], emitted[1:])[0]))

    return Posterior(model, {"y": load(database, "hmm_example")["y"]})


def mixture(database):
    def model(y):
        mu = numpyro.sample("mu", flat(constraints.ordered_vector, (2,)))
        numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
        sigma = numpyro.sample("sigma", dist.HalfNormal(2).expand([2]).to_event())
        theta = numpyro.sample("theta", dist.Beta(5, 5))
        weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
        numpyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)

    y = load(database, "low_dim_gauss_mix")["y"]
    return Posterior(model, {"y": y}, "low_dim_gauss_mix-low_dim_gauss_mix")


def epidemic(database):
    """An SIR model, by the midpoint rule."""

    def infected(contact, recovery):
        def change(state):
            new = contact * state[0] * state[1]
            return jnp.stack([-new, new - recovery * state[1]])

        def step(state, _):
            return state + 0.5 * change(state + 0.25 * change(state)), state[1]

        return 1000 * jax.lax.scan(step, jnp.array([0.99, 0.01]), length=60)[1][::2]

    def model(y):
        contact = numpyro.sample("contact", dist.LogNormal(-0.5, 0.5))
        recovery = numpyro.sample("recovery", dist.LogNormal(-1.5, 0.5))
        noise = numpyro.sample("noise", dist.HalfNormal(0.5))
        numpyro.sample("y", dist.LogNormal(jnp.log(infected(contact, recovery)), noise), obs=y)

    susceptible, ill, path = 0.99, 0.01, []
    for _ in range(3000):
        path.append(1000 * ill)
        new = 0.007 * susceptible * ill
        susceptible, ill = susceptible - new, ill + new - 0.002 * ill
    return Posterior(model, {"y": np.random.default_rng(13).lognormal(np.log(path[::100]), 0.15)})


def growth(database):
    def model(age, y):
        alpha = numpyro.sample("alpha", dist.Normal(0, 1000))
        beta = numpyro.sample("beta", dist.Normal(0, 1000))
        rate = numpyro.sample("rate", dist.Uniform(0.5, 1))
        tau = numpyro.sample("tau", dist.Gamma(1e-4, 1e-4))
        numpyro.sample("y", dist.Normal(alpha - beta * rate**age, tau**-0.5), obs=y)

    d = load(database, "dugongs_data")
    return Posterior(model, {"age": d["x"].astype(float), "y": d["Y"]})


def glmm_sites(database):
    """Poisson counts at 235 sites, each with data enough to be best centered."""
    d = load(database, "GLMM_data")

    def model(site, y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        spread = numpyro.sample("spread", dist.Uniform(0, 5))
        with numpyro.plate("site", int(d["nsite"])):
            alpha = numpyro.sample("alpha", dist.Normal(mu, spread))
        numpyro.sample("y", dist.Poisson(jnp.exp(alpha[site])), obs=y)

    return Posterior(model, {"site": d["obssite"] - 1, "y": d["obs"]})


def classrooms(database):
    """Varying intercepts, with 30 rows in each of 40 groups."""

    def model(group, x, y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        tau = numpyro.sample("tau", dist.HalfNormal(5))
        beta = numpyro.sample("beta", dist.Normal(0, 5))
        sigma = numpyro.sample("sigma", dist.HalfNormal(5))
        with numpyro.plate("group", 40):
            alpha = numpyro.sample("alpha", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(alpha[group] + beta * x, sigma), obs=y)

    rng = np.random.default_rng(14)
    group, x = np.repeat(np.arange(40), 30), rng.normal(size=1200)
    y = rng.normal(rng.normal(2, 1.5, 40)[group] + 0.5 * x)
    return Posterior(model, {"group": group, "x": x, "y": y})


def scalar_sites(database, count):
    """A hierarchy that is written as a Python loop, with two sites for each group."""

    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        tau = numpyro.sample("tau", dist.HalfNormal(2))
        for i in range(count):
            theta = numpyro.sample(f"theta_{i}", dist.Normal(mu, tau))
            numpyro.sample(f"y_{i}", dist.Normal(theta, 1), obs=y[i])

    rng = np.random.default_rng(15)
    return Posterior(model, {"y": rng.normal(rng.normal(1, 1, (count, 1)), 1, (count, 4))})


EASY = {
    build.__name__: build
    for build in (
        kidiq, linear, logistic, counts, autoregression, hmm,
        mixture, epidemic, growth, glmm_sites, classrooms,
    )
}  # fmt: skip
LOOPS = {f"sites_{count}": partial(scalar_sites, count=count) for count in (20, 60, 200)}
