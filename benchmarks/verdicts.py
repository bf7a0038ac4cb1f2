"""Can "healthy" be believed? Hard small models, each with its marginal for `x` by quadrature.

A run is wrong if the share of its draws below any of five exact quantiles is off by more than
0.01 plus four Monte Carlo errors, taken at an ESS of at least 400. A variational fit is wrong if
its 16%, 50% or 84% quantile is off by half a standard deviation, with the outer 1% clipped.
"""

import argparse
import warnings
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from arviz_stats.base import array_stats
from numpyro import factor, plate, sample
from numpyro.infer import autoguide
from scipy import special, stats

import reparam

MODELS = {}
LEVELS = np.array([0.03, 0.25, 0.5, 0.75, 0.97])
normal = stats.norm.logpdf


def hard(build):
    """`build()` returns the model, a grid for `x`, and the log density on it, up to a constant."""
    MODELS[build.__name__] = build
    return build


def mixture(weights, centers, widths, reach):
    prior = dist.MixtureSameFamily(
        dist.Categorical(jnp.array(weights)), dist.Normal(jnp.array(centers), jnp.array(widths))
    )
    x = np.linspace(*reach, 400_001)
    terms = np.log(weights) + normal(x[:, None], centers, widths)
    return lambda: sample("x", prior), x, special.logsumexp(terms, 1)


@hard
def minor_mode():
    return mixture([0.08, 0.92], [-3e4, 1e4], [900.0, 2e3], (-4e4, 3e4))


@hard
def touching_modes():
    return mixture([0.35, 0.65], [-1.4e-3, 1.4e-3], [1e-3, 1e-3], (-8e-3, 8e-3))


@hard
def negligible_mode():
    return mixture([1e-6, 1 - 1e-6], [-1.0, 30.0], [0.5, 0.5], (-5, 35))


@hard
def spike_in_slab():
    return mixture([0.4, 0.6], [0.7, 0.0], [0.002, 2.0], (-12, 12))


@hard
def frequency():
    rng = np.random.default_rng(1)
    t = np.sort(rng.uniform(0, 2000, 60))
    y = np.sin(0.131 * t) + 0.4 * rng.normal(size=60)

    def model():
        sample("y", dist.Normal(jnp.sin(sample("x", dist.Uniform(0, 0.5)) * t), 0.4), obs=y)

    x = np.linspace(0, 0.5, 400_001)
    return model, x, normal(y, np.sin(x[:, None] * t), 0.4).sum(1)


@hard
def aliased_frequency():
    t = np.arange(20.0)
    y = np.cos(1.1 * t) + 0.3 * np.random.default_rng(2).normal(size=20)

    def model():
        sample("y", dist.Normal(jnp.cos(sample("x", dist.Gamma(2, 0.5)) * t), 0.3), obs=y)

    x = np.linspace(1e-3, 40, 400_001)
    return (
        model,
        x,
        stats.gamma.logpdf(x, 2, scale=2) + normal(y, np.cos(x[:, None] * t), 0.3).sum(1),
    )


@hard
def unknown_sign():
    def model():
        x = sample("x", dist.Normal(40.0, 300.0))
        with plate("other", 20):
            sample("z", dist.Normal(x, 5.0))
        sample("y", dist.Normal(x**2, 500.0), obs=4e4)

    x = np.linspace(-300, 300, 100_001)
    return model, x, normal(x, 40, 300) + normal(4e4, x**2, 500)


@hard
def two_clusters_of_outliers():
    y = np.array([-50.2, -49.7, -50.0, 19.8, 20.1, 20.4])

    def model():
        sample("y", dist.Cauchy(sample("x", dist.Normal(0, 100)), 0.3), obs=y)

    x = np.linspace(-100, 100, 400_001)
    return model, x, normal(x, 0, 100) + stats.cauchy.logpdf(y, x[:, None], 0.3).sum(1)


@hard
def angle_at_the_cut():
    y = np.array([3.0, -2.9, 2.7, -3.1, 3.1, -2.8])

    def model():
        sample("y", dist.VonMises(sample("x", dist.VonMises(1.0, 0.5)), 30.0), obs=y)

    x = np.linspace(-np.pi, np.pi, 100_001)
    return model, x, 0.5 * np.cos(x - 1) + 30 * np.cos(y - x[:, None]).sum(1)


@hard
def diffuse_angle():
    x = np.linspace(-np.pi, np.pi, 100_001)
    return lambda: sample("x", dist.VonMises(2.5, 0.3)), x, 0.3 * np.cos(x - 2.5)


@hard
def tiny_funnel():
    y = 1e-6 * np.array([2.8, 0.8, -0.3, 0.7, -0.1, 0.1, 1.8, 1.2])

    def model():
        x = sample("x", dist.HalfCauchy(1e-6))
        with plate("group", 8):
            sample("y", dist.Normal(sample("effect", dist.Normal(0, x)), 1e-6), obs=y)

    x = np.linspace(0, 2e-5, 100_001)
    marginal = normal(y, 0, np.hypot(x[:, None], 1e-6)).sum(1)
    return model, x, stats.halfcauchy.logpdf(x, scale=1e-6) + marginal


@hard
def signal_or_noise():
    """Either the groups differ, or a prior that hugs zero explains them as noise."""
    y = np.random.default_rng(3).normal(0, 1.9, 12)
    mixing, centers = dist.Categorical(jnp.array([0.995, 0.005])), jnp.array([-7.0, 0.5])

    def model():
        x = sample("x", dist.MixtureSameFamily(mixing, dist.Normal(centers, 0.3)))
        with plate("group", 12):
            sample("y", dist.Normal(sample("effect", dist.Normal(0, jnp.exp(x))), 2.0), obs=2 * y)

    x = np.linspace(-10, 4, 100_001)
    prior = np.logaddexp(np.log(0.995) + normal(x, -7, 0.3), np.log(0.005) + normal(x, 0.5, 0.3))
    return model, x, prior + normal(2 * y, 0, np.hypot(np.exp(x[:, None]), 2)).sum(1)


@hard
def invalid_parameters():
    """Below 2 the Gamma's shape is negative, where NumPyro's formula is still finite."""
    y = np.array([0.9, 2.1, 0.2, 1.4, 3.0])

    def model():
        sample("y", dist.Gamma(sample("x", dist.Normal(0, 5)) - 2, 1.0), obs=y)

    x = np.linspace(2 + 1e-6, 12, 100_001)
    return model, x, normal(x, 0, 5) + stats.gamma.logpdf(y, x[:, None] - 2).sum(1)


@hard
def far_from_zero():
    def model():
        x = sample("x", dist.Normal(5e4, 100.0))
        sample("y", dist.Normal(jnp.log(x - 49_000), 0.05), obs=7.0)

    x = np.linspace(49_001, 51_000, 100_001)
    return model, x, normal(x, 5e4, 100) + normal(7, np.log(x - 49_000), 0.05)


@hard
def heavy_tails():
    x = np.sinh(np.linspace(-14, 14, 400_001))
    return lambda: sample("x", dist.StudentT(1.5, 0, 1e3)), 1e3 * x, stats.t.logpdf(x, 1.5)


@hard
def wall():
    def model():
        x = sample("x", dist.Normal(0, 1e3))
        factor("wall", jnp.where(x > 200, 0.0, -jnp.inf))

    x = np.linspace(200, 7e3, 100_001)
    return model, x, normal(x, 0, 1e3)


def exact_quantiles(name, levels):
    model, grid, log_density = MODELS[name]()
    mass = np.cumsum(np.exp(log_density - log_density.max()) * np.gradient(grid))
    return model, grid[np.searchsorted(mass / mass[-1], levels)]


def judge_vi(name, seed, guide=None):
    """As `judge`."""
    model, quantiles = exact_quantiles(name, np.arange(1, 200) / 200)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This fit is unhealthy")
        tree = reparam.vi(jax.random.key(seed), model, guide, progress_bar=False)
    errors = np.quantile(tree["posterior"]["x"], [0.16, 0.5, 0.84]) - quantiles[[31, 99, 167]]
    right = bool(np.abs(errors).max() < quantiles.std() / 2)
    return bool(tree.attrs["healthy"]), right, tree.attrs["verdict"]


def judge(name, seed):
    """Whether the run is healthy, whether it is right, and its verdict."""
    model, quantiles = exact_quantiles(name, LEVELS)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This run is unhealthy")
        tree = reparam.nuts(jax.random.key(seed), model, progress_bar=False)
    below = (tree["posterior"]["x"].values < quantiles[:, None, None]).astype(float)
    with np.errstate(all="ignore"):
        ess = np.fmax(array_stats.ess(below, method="mean"), 400)
    error = 0.01 + 4 * np.sqrt(LEVELS * (1 - LEVELS) / ess)
    right = bool(np.all(np.abs(below.mean((1, 2)) - LEVELS) < error))
    return bool(tree.attrs["healthy"]), right, tree.attrs["verdict"]


def outcome(healthy, right):
    return f"{'healthy' if healthy else 'unhealthy'} and {'right' if right else 'wrong'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--precision", default="32", choices=("32", "64"))
    parser.add_argument("--vi", nargs="?", const="", help="judge vi, with any autoguide named here")
    options = parser.parse_args()
    guide = getattr(autoguide, options.vi) if options.vi else None
    one = judge if options.vi is None else partial(judge_vi, guide=guide)
    jax.config.update("jax_enable_x64", options.precision == "64")
    total = Counter()
    for name in options.models:
        runs = [one(name, seed) for seed in range(options.seeds)]
        counts = Counter(outcome(*run[:2]) for run in runs)
        print(f"{name}: {dict(counts)}\n    {min(runs)[2]}", flush=True)
        total += counts
        jax.clear_caches()
    print(dict(total))


if __name__ == "__main__":
    main()
