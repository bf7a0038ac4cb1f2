import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from scipy import stats

import reparam
from reparam import Affine, ReparamError, pushforward
from tests.helpers import KEY, assert_mean, close, logp, run_nuts

CUBIC = reparam.Branches(
    lambda x: jnp.where(x < 0, -2 * x, x),
    [(constraints.less_than(0.0), lambda y: -y / 2), (constraints.positive, lambda y: y)],
)
LAWS = {
    "affine": (lambda: dist.Uniform(), Affine(1, 2), stats.uniform(1, 2)),
    "flipped": (lambda: dist.Uniform(), Affine(1, -2), stats.uniform(-1, 2)),
    "exp": (lambda: dist.Normal(), "exp", stats.lognorm(1)),
    "numpyro": (lambda: dist.Normal(), transforms.ExpTransform(), stats.lognorm(1)),
    "reciprocal": (lambda: dist.Gamma(3.0, 2.0), reparam.Power(-1), stats.invgamma(3, scale=2)),
    "log": (lambda: dist.Gamma(3.0), "log", stats.loggamma(3)),
    "logit": (lambda: dist.Uniform(2.0, 5.0), "logit", stats.logistic()),
    "own": (
        lambda: dist.Uniform(),
        reparam.Bijection(lambda x: -jnp.log(x), lambda y: jnp.exp(-y)),
        stats.expon(),
    ),
    "square": (lambda: dist.Normal(), "square", stats.chi2(1)),
    "abs": (lambda: dist.Normal(1.0, 2.0), "abs", stats.foldnorm(0.5, scale=2)),
    "one_branch": (lambda: dist.Uniform(-3.0, -1.0), "abs", stats.uniform(1, 2)),
    "fold_in_stack": (
        lambda: dist.Normal(),
        [Affine(0, 2), "square", reparam.Power(0.5)],
        stats.halfnorm(scale=2),
    ),
}


@pytest.mark.parametrize("case", LAWS)
def test_against_scipy(case, tolerance):
    base, transform, exact = LAWS[case]
    law = pushforward(base(), transform)
    q = np.array([0.05, 0.3, 0.6, 0.95])
    x = exact.ppf(q)
    found = jax.jit(lambda law: (law.log_prob(x), law.cdf(x), law.icdf(q)))(law)
    close(found, (exact.logpdf(x), q, x), 100 * tolerance**1.2)
    assert stats.kstest(law.sample(KEY, (2000,)), exact.cdf).pvalue > 0.001
    if np.isfinite(low := exact.support()[0]):
        assert law.log_prob(low - 1) == -np.inf
        assert law.cdf(low - 1) == 0
        assert not law.support(low - 1)


def test_a_decreasing_map():
    law = pushforward(dist.Gamma(3, 2), "precision_to_scale")
    close((law.log_prob(0.8), law.cdf(0.8)), (0.5164, 0.3958))


def test_quantile_gradient():
    slope = jax.grad(lambda rate: pushforward(dist.Gamma(3.0, rate), "log").icdf(0.3))(2.0)
    close(slope, -0.5)


def test_declared_branches_on_unequal_pieces():
    law = pushforward(dist.Uniform(-1.0, 1.0), CUBIC)
    close(np.exp(law.log_prob(np.array([0.5, 1.5, 2.5]))), [0.75, 0.25, 0])
    slope = jax.grad(lambda m: pushforward(dist.Normal(m), "abs").log_prob(1.0))(0.5)
    close(slope, np.tanh(0.5) - 0.5)


def test_a_wrong_branch_is_refused():
    wrong = reparam.Branches(
        jnp.square, [(constraints.less_than(0.0), jnp.sqrt), (constraints.positive, jnp.sqrt)]
    )
    with pytest.raises(ReparamError):
        pushforward(dist.Normal(), wrong)


def test_box_muller(x64):
    def forward(u):
        angle = 2 * jnp.pi * u[1]
        return jnp.sqrt(-2 * jnp.log(u[0])) * jnp.array([jnp.cos(angle), jnp.sin(angle)])

    def inverse(z):
        return jnp.array([jnp.exp(-z @ z / 2), jnp.arctan2(z[1], z[0]) / (2 * jnp.pi) % 1])

    box_muller = reparam.Bijection(forward, inverse, codomain=constraints.real_vector)
    law = pushforward(dist.Uniform().expand([2]).to_event(), box_muller)
    z = np.random.default_rng(0).normal(size=(5, 2))
    close(law.log_prob(z), stats.norm.logpdf(z).sum(1), 1e-9)


def test_as_a_likelihood():
    close(pushforward(dist.Normal(2, 1), "exp").log_prob(np.array([3, 8, 20])).sum(), -9.8357)
    masked = pushforward(dist.Normal(2, 1), "exp").mask(np.array([False, False]))
    close(masked.log_prob(np.array([3.0, 8.0])), 0)


def test_as_a_prior_whose_support_moves():
    def model():
        top = numpyro.sample("top", dist.Normal(1, 0.5))
        numpyro.sample("x", pushforward(dist.Exponential().expand([2]).to_event(), Affine(top, -1)))

    draws = run_nuts(model).get_samples()
    assert (draws["x"] < draws["top"][:, None]).all()
    assert_mean(draws["x"][:, 0], 0.0)


def test_parameters_broadcast():
    law = pushforward(dist.Normal(), Affine(np.arange(3.0), 2))
    assert law.sample(KEY, (5,)).shape == (5, 3)
    close(law.log_prob(0.0), stats.norm.logpdf(0, np.arange(3), 2))


@pytest.mark.parametrize("fold", ["exp", "abs"])
def test_inside_scan_and_a_plate(fold):
    y = np.arange(1.0, 10).reshape(3, 3)

    def model():
        def step(_, inputs):
            with numpyro.plate("i", 3):
                numpyro.sample("y", pushforward(dist.Normal(inputs[0]), fold), obs=inputs[1])
            return None, None

        scan(step, None, (jnp.arange(3.0), y))

    loc = np.arange(3.0)[:, None]
    exact = stats.lognorm(1, scale=np.exp(loc)) if fold == "exp" else stats.foldnorm(loc)
    close(logp(model), exact.logpdf(y).sum())
