import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import reparam
from tests.helpers import close, logp, one_site, trace

# Each takes one parameter, to differentiate by.
FAMILIES = {
    "beta": (lambda a: dist.Beta(a, 30.0), lambda a: stats.beta(a, 30)),
    "cauchy": (lambda a: dist.Cauchy(1.0, a), lambda a: stats.cauchy(1, a)),
    "exponential": (dist.Exponential, lambda a: stats.expon(scale=1 / a)),
    "gamma": (lambda a: dist.Gamma(a, 1e6), lambda a: stats.gamma(a, scale=1e-6)),
    "gumbel": (lambda a: dist.Gumbel(1.0, a), lambda a: stats.gumbel_r(1, a)),
    "half_cauchy": (dist.HalfCauchy, lambda a: stats.halfcauchy(scale=a)),
    "half_normal": (dist.HalfNormal, lambda a: stats.halfnorm(scale=a)),
    "inverse_gamma": (lambda a: dist.InverseGamma(a, 1e6), lambda a: stats.invgamma(a, scale=1e6)),
    "laplace": (lambda a: dist.Laplace(1.0, a), lambda a: stats.laplace(1, a)),
    "logistic": (lambda a: dist.Logistic(1.0, a), lambda a: stats.logistic(1, a)),
    "log_normal": (lambda a: dist.LogNormal(0.0, a), stats.lognorm),
    "pareto": (lambda a: dist.Pareto(2.0, a), lambda a: stats.pareto(a, scale=2)),
    "student": (lambda a: dist.StudentT(a, 1.0, 2.0), lambda a: stats.t(a, 1, 2)),
    "uniform": (lambda a: dist.Uniform(0.0, a), lambda a: stats.uniform(0, a)),
    "weibull": (lambda a: dist.Weibull(2.0, a), lambda a: stats.weibull_min(a, scale=2)),
}
# At 6, a float32 CDF has been 1 for some time.
SCORES = np.array([-6.0, -1.0, 0.0, 0.01, 2.0, 6.0])


def quantiles(law, y):
    return np.where(y > 0, law.isf(stats.norm.sf(y)), law.ppf(stats.norm.cdf(y)))


@pytest.mark.parametrize(
    "name",
    [
        n
        if n in ("exponential", "gamma", "half_cauchy")
        else pytest.param(n, marks=pytest.mark.slow)
        for n in FAMILIES
    ],
)
def test_both_tails_and_the_gradients(name, tolerance):
    ours, theirs = FAMILIES[name]

    def value(a, y):
        model = reparam.apply(one_site(ours(a)), {"x": "normal_score"})
        site = trace(model, x_score=y)
        return site["x"]["value"], (
            logp(model, x_score=y),
            site["x_score"]["fn"].law.transform(site["x"]["value"]),
        )

    run = jax.vmap(jax.value_and_grad(value, (0, 1), has_aux=True), (None, 0))
    (x, (density, score)), (by_a, by_y) = jax.jit(run)(2.5, jnp.asarray(SCORES))
    truth, accuracy = quantiles(theirs(2.5), SCORES), max(tolerance, 1e-6)
    np.testing.assert_allclose(x, truth, rtol=accuracy)
    close(density, stats.norm.logpdf(SCORES), tolerance)
    close(score[1:-1], SCORES[1:-1], accuracy)
    slope = stats.norm.pdf(SCORES) / theirs(2.5).pdf(truth)
    np.testing.assert_allclose(by_y[1:-1], slope[1:-1], rtol=10 * accuracy)
    change = (quantiles(theirs(2.5001), SCORES) - quantiles(theirs(2.4999), SCORES)) / 2e-4
    close(by_a[1:-1] / slope[1:-1], change[1:-1] / slope[1:-1], 50 * accuracy)


def test_any_other_prior_with_a_cdf():
    prior = dist.MixtureSameFamily(
        dist.Categorical(np.array([0.3, 0.7])), dist.Normal(np.array([-1e3, 1e3]), 400.0)
    )
    x = trace(reparam.apply(one_site(prior), {"x": "normal_score"}), x_score=1.2)["x"]["value"]
    close(stats.norm.cdf(x, [-1e3, 1e3], 400) @ [0.3, 0.7], stats.norm.cdf(1.2))


@pytest.mark.parametrize(
    ("prior", "stack", "cause"),
    [
        (dist.VonMises(0.0, 1.0), "normal_score", "with a CDF"),
        (dist.Dirichlet(np.ones(3)), "normal_score", "scalar prior"),
        (dist.Gamma(3, 2), ["log", "normal_score"], "first in the stack"),
    ],
)
def test_refusals(prior, stack, cause):
    with pytest.raises(reparam.ReparamError, match=f"Site 'x': .*{cause}"):
        trace(reparam.apply(one_site(prior), {"x": stack}))
