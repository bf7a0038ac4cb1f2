"""Small tools that many tests share."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from arviz_stats.base import array_stats
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.util import log_density, potential_energy

from reparam.target import Target

KEY = jax.random.PRNGKey(0)


def one_site(distribution):
    def model():
        return numpyro.sample("x", distribution)

    return model


def logp(model, *args, **values):
    """The log density at constrained values."""
    return log_density(model, args, {}, jax.tree.map(jnp.asarray, values))[0]


def free_logp(model, *args, **values):
    """The log density that NUTS sees."""
    return -potential_energy(model, args, {}, jax.tree.map(jnp.asarray, values))


def trace(model, *args, **values):
    return handlers.trace(handlers.substitute(handlers.seed(model, 0), values)).get_trace(*args)


def run_nuts(model, *args, draws=4000, chains=1, method="sequential", **options):
    mcmc = MCMC(
        NUTS(model, **options),
        num_warmup=500,
        num_samples=draws,
        num_chains=chains,
        chain_method=method,
        progress_bar=False,
    )
    mcmc.run(KEY, *args)
    return mcmc


def run_svi(model, guide, *args, steps=2000, particles=16):
    rate = lambda i: 0.05 * 0.02 ** (i / steps)  # noqa: E731
    svi = SVI(model, guide, numpyro.optim.Adam(rate), Trace_ELBO(particles))
    return svi.run(KEY, steps, *args, progress_bar=False)


def divergences(mcmc):
    return int(mcmc.get_extra_fields()["diverging"].sum())


def assert_mean(draws, expected):
    """Within four Monte Carlo errors, for draws of shape (draw,) or (chain, draw)."""
    draws = np.atleast_2d(np.asarray(draws, float))
    error = float(array_stats.mcse(draws))
    assert abs(draws.mean() - expected) < 4 * error, (draws.mean(), expected, error)


def close(actual, expected, tolerance=2e-4):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def perturbed(tree, size=0.3):
    """`tree` with noise on every weight, so that no layer is the identity."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda w: w + size * rng.normal(size=w.shape).astype(w.dtype), tree)


EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools(y=EFFECTS):
    """Rubin's eight schools, with a prior on the precision. The scale's posterior mean is 5.420."""
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.Gamma(2, 50))
    with numpyro.plate("school", 8):
        theta = numpyro.sample("theta", dist.Normal(mu, tau**-0.5))
        numpyro.sample("y", dist.Normal(theta, ERRORS), obs=y)


def assert_same_density(model, other, centre=0.0):
    """The densities that NUTS sees differ by a constant, and so have the same gradient."""
    a, b = Target.of(model), Target.of(other)

    def difference(u):
        return a.log_density(u) - b.log_density(u), b.log_density(u)

    points = centre + np.random.default_rng(0).uniform(-0.5, 0.5, (4, a.layout.dim))
    program = jax.jit(jax.value_and_grad(difference, has_aux=True))
    (values, sizes), gradients = jax.device_get(jax.lax.map(program, points))
    limit = 1e-3 + 1e-5 * np.abs(sizes).max()
    assert np.ptp(values) < limit < 0.1
    assert np.abs(gradients).max() < 10 * limit


@contextmanager
def compilations():
    """A list that gets the name of each program that is compiled, or read from JAX's cache."""
    names = []

    def listen(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_exact(target, candidates, rng, tolerance=1e-8):
    """Against NumPyro's own density, with the Jacobian by autodiff."""
    plain = model = target.call.model
    if target.names("discrete"):
        from numpyro.contrib.funsor import enum

        plain = enum(model, -2)

    @jax.jit
    def measure(coordinates, w):
        def unconstrained(w):
            return coordinates.at(w).run(target.call).vector("u")

        u = unconstrained(w)
        free = target.structure.turned(target.layout.split(u))
        theirs = -potential_energy(plain, (), {}, free, enum=plain is not model)
        return (
            coordinates.log_density(target, w),
            theirs + jnp.linalg.slogdet(jax.jacrev(unconstrained)(w))[1],
            coordinates.standardize(target, u),
        )

    for coordinates in candidates:
        w = rng.normal(size=target.layout.dim) / 2
        ours, theirs, back = measure(coordinates, w)
        assert np.isfinite(ours)
        close(ours, theirs, tolerance)
        close(back, w, tolerance)
