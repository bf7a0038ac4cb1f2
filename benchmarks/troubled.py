"""Simulated models on which default NUTS has one known trouble, or none, at scales far from 1."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import plate, sample
from numpyro.distributions import constraints

from benchmarks.posteriors import Posterior, flat

TROUBLED, CAUSES = {}, {}


def cause(kind):
    def register(build):
        TROUBLED[build.__name__] = lambda database: Posterior(build(np.random.default_rng(0)), {})
        CAUSES[build.__name__] = kind
        return build

    return register


@cause("funnel")
def needless(rng):
    y = rng.normal(rng.normal(4e4, 8e3, 20), 150)

    def model():
        mu, tau = sample("mu", dist.Normal(0, 1e5)), sample("tau", dist.HalfNormal(2e4))
        with plate("firm", 20):
            sample("y", dist.Normal(mu + tau * sample("z", dist.Normal()), 150), obs=y)

    return model


@cause("funnel")
def unbalanced(rng):
    error = np.where(np.arange(24) < 3, 0.2, 40.0)
    y = rng.normal(np.append([0.1, -0.2, 0.1], rng.normal(0, 1, 21)), error) + 500

    def model():
        mu, tau = sample("mu", dist.Normal(500, 100)), sample("tau", dist.HalfNormal(20))
        with plate("site", 24):
            sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), error), obs=y)

    return model


@cause("funnel")
def by_factor(rng):
    def model():
        v, x = sample("v", dist.Normal(20, 2.5)), sample("x", flat(shape=(6,)))
        numpyro.factor("prior", dist.Normal(0, jnp.exp((v - 20) / 2)).log_prob(x).sum())

    return model


@cause("ridge")
def years(rng):
    year = np.arange(1990.0, 2025)
    y = rng.normal(3e3 + 40 * (year - 2000), 300)

    def model():
        mean = sample("a", dist.Normal(0, 1e6)) + sample("b", dist.Normal(0, 1e3)) * year
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1e3))), obs=y)

    return model


@cause("ridge")
def collinear(rng):
    x = np.vander(rng.uniform(5, 8, 80), 4)
    y = rng.normal(x @ [1e-3, -0.01, 0.02, 0.1], 0.01)

    def model():
        beta = sample("beta", dist.Normal(0, 10).expand([4]).to_event())
        sample("y", dist.Normal(x @ beta, sample("sigma", dist.HalfNormal(0.1))), obs=y)

    return model


@cause("ridge")
def banana(rng):
    def model():
        a, b = sample("a", dist.Normal(0, 300)), sample("b", dist.Normal(0, 10))
        sample("y", dist.Normal(a - b**2, 4), obs=10.0)

    return model


@cause("heavy_tails")
def cauchy(rng):
    def model():
        sample("shock", dist.Cauchy(1e3, 50).expand([5]).to_event())
        sample("sigma", dist.HalfNormal(1))

    return model


@cause("boundary")
def extremes(rng):
    y = 300 + 40 * ((-np.log(rng.uniform(size=30))) ** 0.4 - 1) / -0.4

    def model():
        mu, sigma = sample("mu", dist.Normal(300, 100)), sample("sigma", dist.HalfNormal(100))
        xi = sample("xi", dist.Normal(0, 0.5))
        log_t = -jnp.log1p(xi * (y - mu) / sigma) / xi
        numpyro.factor("y", jnp.sum((xi + 1) * log_t - jnp.exp(log_t) - jnp.log(sigma)))

    return model


@cause("modes")
def sign(rng):
    y = rng.normal(0.25, 0.05, 20)

    def model():
        sample("y", dist.Normal(sample("x", dist.Normal()) ** 2, 0.05), obs=y)
        sample("other", dist.Normal())

    return model


@cause("improper")
def unidentified(rng):
    y = rng.normal(50, 5, 20)

    def model():
        mean = sample("a", flat()) + sample("b", flat())
        sample("y", dist.Normal(mean, sample("sigma", flat(constraints.positive))), obs=y)

    return model


@cause("improper")
def separated(rng):
    x = np.linspace(-300, 300, 20)

    def model():
        logits = sample("a", dist.Normal(0, 2)) + sample("b", flat()) * x
        sample("y", dist.Bernoulli(logits=logits), obs=x > 0)

    return model


@cause(None)
def sound(rng):
    x = rng.normal(size=(200, 4))
    y = rng.normal(1e4 + x @ [300, -200, 0, 50], 400)

    def model():
        beta = sample("beta", dist.Normal(0, 1e3).expand([4]).to_event())
        mean = sample("a", dist.Normal(0, 1e5)) + x @ beta
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1e3))), obs=y)

    return model
