"""Far tails in float32, against formulas evaluated in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from scipy import special, stats

import reparam
from reparam import apply, pushforward
from tests.helpers import KEY, assert_mean, close, free_logp, one_site, run_nuts

pytestmark = pytest.mark.usefixtures("optimized")

LOG_SCALE = ["precision_to_scale", "log"]


def softplus(u):
    return np.logaddexp(0, u)


def log_gamma(a, b):
    return lambda u: a * (u + np.log(b)) - b * np.exp(u) - special.gammaln(a)


def logit_beta(a, b):
    return lambda u: -a * softplus(-u) - b * softplus(u) - special.betaln(a, b)


def kumaraswamy(u, a=0.3, b=0.1):
    rest = np.log(-np.expm1(-a * softplus(-u)))
    return np.log(a * b) - a * softplus(-u) - softplus(u) + (b - 1) * rest


def changed(prior, transform):
    return apply(one_site(prior), {"x": reparam.Stack(transform, name="u")})


@pytest.mark.parametrize(
    ("prior", "transform", "u", "value"),
    [
        (dist.Beta(2, 0.1), "logit", 30, -5.2073),
        (dist.Beta(0.01, 0.01), "logit", 20, -5.4982),
        (dist.Gamma(0.01, 0.01), "log", -120, -5.8455),
        (dist.InverseGamma(0.001, 0.001), "log", 50, -6.9641),
        (dist.HalfCauchy(1), "log", 50, -50.4516),
        (dist.LogNormal(0, 30), "log", 100, -9.8757),
        (dist.Gamma(0.001, 0.001), LOG_SCALE, 50, -6.3209),
    ],
)
def test_known_values(prior, transform, u, value):
    close(free_logp(changed(prior, transform), u=float(u)), value, 1e-4)


CASES = {
    "gamma": (dist.Gamma(0.01, 0.01), "log", log_gamma(0.01, 0.01), [-300, -120, 8]),
    "softplus": (
        dist.Gamma(0.01, 0.01),
        "softplus",
        lambda u: log_gamma(0.01, 0.01)(np.log(softplus(u))) - softplus(-u) - np.log(softplus(u)),
        [-300, -30, 500],
    ),
    "chi2": (dist.Chi2(0.1), "unconstrain", log_gamma(0.05, 0.5), [-200, 3]),
    "exponential": (dist.Exponential(2.0), "log", log_gamma(1, 2), [-200, 3]),
    "inverse": (
        dist.InverseGamma(0.001, 0.001),
        "log",
        lambda u: log_gamma(0.001, 0.001)(-u),
        [-50, 50, 300],
    ),
    "stack": (
        dist.Gamma(0.01, 2.0),
        [reparam.Affine(0, 3), *LOG_SCALE],
        lambda u: log_gamma(0.01, 2 / 3)(-2 * u) + np.log(2),
        [100, 0],
    ),
    "standard": (dist.Gamma(0.01, 2.0), ["non_centered", "log"], log_gamma(0.01, 1), [-200, 1]),
    "half_normal": (
        dist.HalfNormal(2.0),
        "log",
        lambda u: stats.halfnorm.logpdf(np.exp(u), scale=2) + u,
        [-200, 3],
    ),
    "half_cauchy": (
        dist.HalfCauchy(2.0),
        "log",
        lambda u: stats.halfcauchy.logpdf(np.exp(u), scale=2) + u,
        [-200, 200],
    ),
    "weibull": (
        dist.Weibull(2.0, 0.02),
        "log",
        lambda u: stats.weibull_min.logpdf(np.exp(u), 0.02, scale=2) + u,
        [-200, 100],
    ),
    "pareto": (
        dist.Pareto(2.0, 0.01),
        "unconstrain",
        lambda u: stats.pareto.logpdf(2 + np.exp(u), 0.01, scale=2) + u,
        [-100, 200],
    ),
    "beta": (dist.Beta(0.01, 0.02), "logit", logit_beta(0.01, 0.02), [-300, 0, 30, 300]),
    "kumaraswamy": (dist.Kumaraswamy(0.3, 0.1), "logit", kumaraswamy, [-200, 0, 30, 200]),
    "uniform": (dist.Uniform(2.0, 5.0), "logit", logit_beta(1, 1), [-200, 30, 200]),
}


@pytest.mark.parametrize("case", CASES)
def test_value_gradient_and_draws(case):
    prior, transform, exact, points = CASES[case]
    model = changed(prior, transform)
    u = np.array(points, float)
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(lambda u: free_logp(model, u=u))))(u)
    close(value, exact(u), 1e-4)
    close(slope, (exact(u + 1e-5) - exact(u - 1e-5)) / 2e-5, 1e-4)

    draws = np.asarray(pushforward(prior, transform).sample(KEY, (4000,)), float)
    assert np.isfinite(draws).all()
    low, high = np.clip(np.quantile(draws, [0.05, 0.6]), -700, 700)
    grid = np.linspace(low, high, 200_001)
    mass = np.trapezoid(np.exp(exact(grid)), grid)
    assert abs(np.mean((draws > low) & (draws <= high)) - mass) < 4 * 0.5 / np.sqrt(4000)


def test_log_on_supports_with_a_bound():
    close(pushforward(dist.Beta(0.01, 1.0), "log").log_prob(-200.0), np.log(0.01) - 2)
    traced = jax.jit(lambda low: pushforward(dist.Pareto(low, 0.01), "log").log_prob(200.0))
    close(traced(1.0), np.log(0.01) - 2)
    shifted = jax.jit(
        lambda low: pushforward(dist.Exponential(), [reparam.Affine(low), "log"]).log_prob(1.0)
    )
    close([shifted(0.0), shifted(2.0)], 1 - np.e + np.array([0, 2]))


def test_through_expand_to_event_and_mask():
    mask = np.array([True, False, True])
    prior = dist.Gamma(0.01, 0.01).expand([3]).mask(mask).to_event(1).expand([2])
    close(free_logp(changed(prior, "log"), u=jnp.full((2, 3), -120.0)), 2 * (2 * -5.8455 - 120))


@pytest.mark.slow
def test_a_sparse_dirichlet():
    concentration = np.array([0.01, 0.02, 0.03])
    u = np.array([-150.0, 120.0])
    first, second = u[0] - np.log(2), u[1]
    log_x = -np.array(
        [softplus(-first), softplus(first) + softplus(-second), softplus(first) + softplus(second)]
    )
    expected = concentration @ log_x + special.gammaln(0.06) - special.gammaln(concentration).sum()
    model = changed(dist.Dirichlet(concentration), "unconstrain")
    close(free_logp(model, u=u), expected)
    draws = Predictive(model, num_samples=4000)(KEY)
    assert_mean(draws["u"][:, 1], special.digamma(0.02) - special.digamma(0.03))
    assert_mean(draws["x"][:, 2], 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "transform", "statistic", "mean"),
    [
        (dist.Beta(2, 0.1), "logit", lambda u: u, 10.8465),
        (dist.Beta(0.01, 0.01), "logit", lambda u: u > 0, 0.5),
        (dist.Gamma(0.01, 0.01), "log", lambda u: u, -95.96),
    ],
)
def test_nuts_reaches_the_tails(prior, transform, statistic, mean):
    mcmc = run_nuts(changed(prior, transform), draws=8000, target_accept_prob=0.95)
    assert_mean(statistic(mcmc.get_samples()["u"]), mean)


def test_the_rest_of_a_model_stays_finite_in_the_tails():
    def model():
        numpyro.sample("y", dist.Poisson(numpyro.sample("x", dist.Gamma(0.01, 0.01))), obs=0)

    value, slope = jax.value_and_grad(lambda u: free_logp(apply(model, {"x": "log"}), x_log=u))(
        -120.0
    )
    close((value, slope), (-5.8455, 0.01))


def test_a_tiny_scale_does_not_round_a_non_centered_density():
    close(free_logp(changed(dist.Normal(100.0, 1e-8), "non_centered"), u=1.0), stats.norm.logpdf(1))


def test_users_can_register_a_family():
    class LogLogistic(dist.Distribution):
        support = dist.constraints.positive

        def log_prob(self, x):
            return -2 * jnp.log1p(x)

    reparam.register_density(
        LogLogistic,
        lambda d, u: dist.Logistic().log_prob(u),
        lambda d, key, shape: jax.random.logistic(key, shape),
    )
    law = pushforward(LogLogistic(), LOG_SCALE)
    close(law.log_prob(-100.0), stats.logistic.logpdf(200) + np.log(2))
    assert stats.kstest(law.sample(KEY, (1000,)), stats.logistic(scale=0.5).cdf).pvalue > 0.001


@pytest.mark.parametrize("u", [-35.0, 35.0])
def test_a_likelihood_keeps_its_gradient_through_a_far_precision(u):
    back = reparam.Stack(LOG_SCALE).inv
    close(jax.grad(lambda u: jnp.log(back(u)))(u), -2)
