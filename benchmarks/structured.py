"""Simulated posteriors that are nearly Gaussian given a few hyperparameters."""

from functools import partial
from itertools import combinations

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from scipy.interpolate import BSpline

from benchmarks.posteriors import Posterior, flat


def spline(database):
    """Two smooth terms, each with 25 cubic B-splines and a penalty on second differences."""

    def model(bases, y):
        mean = numpyro.sample("intercept", dist.Normal(0, 10))
        for name, basis in bases.items():
            tau = numpyro.sample(f"tau_{name}", dist.HalfNormal(1))
            weights = numpyro.sample(name, dist.Normal(0, 10).expand([basis.shape[1]]).to_event())
            numpyro.factor(f"penalty_{name}", dist.Normal(0, tau).log_prob(jnp.diff(weights, 2)))
            mean += basis @ weights
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))
        numpyro.sample("y", dist.Normal(mean, sigma), obs=y)

    rng = np.random.default_rng(1)
    x, knots = rng.uniform(size=(2, 300)), np.arange(-3, 26) / 22
    bases = {name: BSpline.design_matrix(v, knots, 3).toarray() for name, v in zip("fg", x)}
    y = rng.normal(2 + np.sin(7 * x[0]) + 1.5 * x[1] ** 2, 0.4)
    return Posterior(model, {"bases": bases, "y": y})


def trend(database, steps=200):
    """A local linear trend, in `scan`."""

    def model(y):
        scales = [numpyro.sample(f"sigma_{n}", dist.HalfNormal(1)) for n in ("level", "slope", "y")]

        def step(previous, y):
            slope = numpyro.sample("slope", dist.Normal(previous[1], scales[1]))
            level = numpyro.sample("level", dist.Normal(sum(previous), scales[0]))
            numpyro.sample("y", dist.Normal(level, scales[2]), obs=y)
            return (level, slope), None

        scan(step, tuple(numpyro.sample("start", dist.Normal(0, 5).expand([2]).to_event())), y)

    rng = np.random.default_rng(2)
    level = rng.normal(rng.normal(0, 0.03, steps).cumsum(), 0.3).cumsum()
    return Posterior(model, {"y": rng.normal(level, 0.8)})


def walks(database):
    """Counts by age, period and cohort, with a non-centered random walk for each."""

    def model(index, exposure, y):
        log_rate = numpyro.sample("intercept", dist.Normal(-5, 3))
        for name, at in index.items():
            sigma = numpyro.sample(f"sigma_{name}", dist.HalfNormal(0.5))
            steps = numpyro.sample(name, dist.Normal().expand([at.max() + 1]).to_event())
            log_rate += sigma * jnp.cumsum(steps)[at]
        numpyro.sample("y", dist.Poisson(exposure * jnp.exp(log_rate)), obs=y)

    rng = np.random.default_rng(3)
    age, period = np.indices((18, 25)).reshape(2, -1)
    index = {"age": age, "period": period, "cohort": period - age + 17}
    effects = [
        rng.normal(0, sigma, at.max() + 1).cumsum()[at]
        for at, sigma in zip(index.values(), (0.25, 0.05, 0.02))
    ]
    exposure = rng.uniform(5e3, 2e4, age.size)
    y = rng.poisson(exposure * np.exp(sum(effects) - 5.5))
    return Posterior(model, {"index": index, "exposure": exposure, "y": y})


def factorial(database):
    """Three crossed factors and their pairs, each a batch of effects with a scale of its own."""
    sizes = {"a": 4, "b": 5, "c": 6}
    batches = ["".join(names) for count in (1, 2) for names in combinations(sizes, count)]

    def model(level, y):
        mean = numpyro.sample("mean", dist.Normal(0, 100))
        for batch in batches:
            sigma = numpyro.sample(f"sigma_{batch}", dist.HalfNormal(10))
            shape = [sizes[name] for name in batch]
            effect = numpyro.sample(batch, dist.Normal(0, sigma).expand(shape).to_event())
            mean += effect[tuple(level[name] for name in batch)]
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfNormal(10))), obs=y)

    rng = np.random.default_rng(4)
    level = dict(zip(sizes, np.indices((*sizes.values(), 3)).reshape(4, -1)))
    effects = [
        rng.normal(0, sigma, [sizes[name] for name in batch])[tuple(level[name] for name in batch)]
        for batch, sigma in zip(batches, (6, 3, 0.5, 2, 0.3, 1))
    ]
    return Posterior(model, {"level": level, "y": rng.normal(50 + sum(effects), 2)})


def disease_map(database, side):
    """Counts on a square grid, with an intrinsic autoregression and an effect for each cell."""

    def model(left, right, expected, y):
        intercept = numpyro.sample("intercept", dist.Normal(0, 2))
        tau = numpyro.sample("tau", dist.HalfNormal(1))
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))
        field = numpyro.sample("field", flat(shape=y.shape))
        squares = jnp.sum((field[left] - field[right]) ** 2)
        numpyro.factor("neighbours", -squares / (2 * tau**2) - (len(y) - 1) * jnp.log(tau))
        numpyro.factor("centering", dist.Normal(0, 0.001).log_prob(field.mean()))
        with numpyro.plate("cell", len(y)):
            own = numpyro.sample("own", dist.Normal(0, sigma))
            numpyro.sample("y", dist.Poisson(expected * jnp.exp(intercept + field + own)), obs=y)

    rng, cells = np.random.default_rng(5), np.arange(side**2).reshape(side, side)
    left = np.concatenate([cells[:-1], cells[:, :-1]], None)
    right = np.concatenate([cells[1:], cells[:, 1:]], None)
    # The cosines are the eigenvectors of the grid's Laplacian.
    angles = np.pi * np.arange(side) / side
    cosines = np.cos(np.outer(np.arange(side) + 0.5, angles))
    cosines /= np.linalg.norm(cosines, axis=0)
    values = np.add.outer(*[2 - 2 * np.cos(angles)] * 2)
    values[0, 0] = np.inf
    field = cosines @ rng.normal(0, 0.5 / np.sqrt(values)) @ cosines.T
    expected = rng.uniform(5, 40, side**2)
    y = rng.poisson(expected * np.exp(rng.normal(field.ravel(), 0.2)))
    return Posterior(model, {"left": left, "right": right, "expected": expected, "y": y})


STRUCTURED = {build.__name__: build for build in (spline, trend, walks, factorial)}
LARGE = {f"trend_{steps}": partial(trend, steps=steps) for steps in (1000, 10_000)} | {
    f"map_{side**2}": partial(disease_map, side=side) for side in (32, 100)
}
