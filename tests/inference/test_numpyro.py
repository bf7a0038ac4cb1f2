"""Applied models under NumPyro's own samplers and guides."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Predictive, Trace_ELBO, autoguide
from scipy import stats

from reparam import apply
from tests.helpers import (
    KEY,
    assert_mean,
    close,
    divergences,
    logp,
    one_site,
    run_nuts,
    run_svi,
    schools,
)

SPEC = {"tau": "precision_to_scale", "theta": "non_centered"}


@pytest.mark.parametrize(
    ("method", "jacobian", "mean"), [("sequential", True, 5.420), ("vectorized", False, 8.248)]
)
def test_eight_schools(method, jacobian, mean):
    model = apply(schools, SPEC, jacobian={"tau": jacobian})
    mcmc = run_nuts(model, chains=2, method=method, target_accept_prob=0.95)
    draws = mcmc.get_samples(group_by_chain=True)
    assert_mean(draws["tau"] ** -0.5, mean)
    assert divergences(mcmc) == 0 or not jacobian
    predicted = Predictive(model, mcmc.get_samples())(KEY, None)["y"]
    assert_mean((predicted - mcmc.get_samples()["theta"])[:, 0] ** 2, 15**2)


@pytest.mark.parametrize(
    ("prior", "transform", "back", "exact"),
    [
        (dist.Gamma(3, 1), "log", np.exp, stats.gamma(3)),
        (dist.Beta(2, 5), "logit", stats.logistic.cdf, stats.beta(2, 5)),
        (dist.Gamma(3, 2), "precision_to_scale", lambda s: s**-2, stats.gamma(3, scale=0.5)),
    ],
)
def test_dropping_the_term_changes_the_density_and_not_prior_draws(prior, transform, back, exact):
    wrong = apply(one_site(prior), {"x": transform}, jacobian=False)
    draws = Predictive(wrong, num_samples=2000)(KEY)
    assert stats.kstest(draws.pop("x"), exact.cdf).pvalue > 0.001
    (name,) = draws
    close(logp(wrong, **{name: 0.7}), exact.logpdf(back(0.7)))


def log_normals():
    with numpyro.plate("i", 2):
        numpyro.sample("x", dist.LogNormal(0.5, 0.4))


def listed(model):
    guides = autoguide.AutoGuideList(model)
    guides.append(autoguide.AutoNormal(handlers.block(handlers.seed(model, 0), hide=["x"])))
    return guides


GUIDES = {
    "normal": autoguide.AutoNormal,
    "delta": autoguide.AutoDelta,
    "diagonal": autoguide.AutoDiagonalNormal,
    "multivariate": autoguide.AutoMultivariateNormal,
    "low rank": autoguide.AutoLowRankMultivariateNormal,
    "batched": autoguide.AutoBatchedMultivariateNormal,
    "batched low rank": autoguide.AutoBatchedLowRankMultivariateNormal,
    "laplace": autoguide.AutoLaplaceApproximation,
    "iaf": lambda model: autoguide.AutoIAFNormal(model, num_flows=1),
    "bnaf": lambda model: autoguide.AutoBNAFNormal(model, hidden_factors=[2]),
    "dais": lambda model: autoguide.AutoDAIS(model, K=2),
    "list": listed,
}


@pytest.mark.parametrize("name", GUIDES)
@pytest.mark.slow
def test_every_autoguide(name):
    """The coordinate is exactly normal. Without the Jacobian its mean would be 0.34."""
    model = apply(log_normals, {"x": "log"})
    guide = GUIDES[name](model)
    params = run_svi(model, guide, particles=1 if name in ("delta", "laplace") else 8).params
    draws = Predictive(model, guide=guide, params=params, num_samples=2000)(KEY)
    close(np.log(draws["x"]).mean(0), 0.5, 0.04)


@pytest.mark.slow
def test_guides_for_subsampled_data():
    y = jnp.linspace(-1, 1, 8)

    def global_part():
        return numpyro.sample("x", dist.Gamma(3, 2))

    def local_part(x):
        with numpyro.plate("i", 8, subsample_size=4) as rows:
            numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(0, x)), 1), obs=y[rows])

    def whole():
        numpyro.sample("y", dist.Normal(0, global_part()), obs=y)

    head, plain = apply(global_part, {"x": "log"}), apply(whole, {"x": "log"})
    model = lambda: local_part(head())  # noqa: E731
    pairs = [
        (model, autoguide.AutoSemiDAIS(model, local_part, autoguide.AutoNormal(head), K=2)),
        (plain, autoguide.AutoSurrogateLikelihoodDAIS(plain, plain, K=2)),
    ]
    for target, guide in pairs:
        svi = SVI(target, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
        losses = svi.run(KEY, 600, progress_bar=False).losses
        assert losses[-200:].mean() < losses[:30].mean()
