import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive, Trace_ELBO
from scipy import stats

import reparam
from reparam import AutoFlow, ReparamError
from tests.helpers import KEY, assert_mean, close, logp, run_nuts, run_svi, trace


def mixed():
    top = numpyro.sample("top", dist.Uniform(1, 3))
    numpyro.sample("x", dist.Uniform(0, top))
    with numpyro.plate("i", 5):
        numpyro.sample("g", dist.Gumbel())
        numpyro.sample("h", dist.Normal(0, top))


@pytest.fixture(scope="module")
def trained():
    guide = AutoFlow(mixed)
    return guide, run_svi(mixed, guide, steps=1500, particles=8).params


def test_the_guide_reaches_a_known_evidence_and_respects_bounds(trained):
    guide, params = trained
    assert -0.01 < jax.jit(lambda: Trace_ELBO(4000).loss(KEY, params, mixed, guide))() < 0.1
    draws = guide.sample_posterior(KEY, params, sample_shape=(4000,))
    assert (draws["x"] < draws["top"]).all()
    close(draws["x"].mean(), 1.0, 0.03)
    close(guide.median(params)["top"], 2.0, 0.03)


@pytest.mark.slow
def test_the_reparameterized_model_is_exact_and_keeps_the_prior(trained):
    guide, params = trained
    model = guide.reparameterize(params)
    names = ("top", "x", "g", "h")

    @jax.jit
    def both(z):
        def values(z):
            return {
                name: site["value"]
                for name, site in trace(model, auto_noise=z).items()
                if name in names
            }

        jacobian = jax.jacfwd(
            lambda z: jnp.concatenate([jnp.ravel(v) for v in values(z).values()])
        )(z)
        return logp(model, auto_noise=z), logp(mixed, **values(z)) + jnp.linalg.slogdet(jacobian)[1]

    close(*both(jnp.linspace(-2, 2, 12)))
    assert_mean(run_nuts(model, draws=2000).get_samples()["g"].mean(1), np.euler_gamma)
    untrained = guide.reparameterize(jax.tree.map(jnp.zeros_like, params))
    assert (
        stats.kstest(Predictive(untrained, num_samples=500)(KEY)["g"].ravel(), "gumbel_r").pvalue
        > 0.001
    )


def test_one_dimension_with_a_registered_transform():
    def model():
        numpyro.sample("x", dist.Gamma(3, 2))

    applied = reparam.apply(model, {"x": "precision_to_scale"})
    guide = AutoFlow(applied)
    draws = Predictive(
        applied, guide=guide, params=run_svi(applied, guide).params, num_samples=2000
    )(KEY)
    assert stats.kstest(draws["x"], stats.gamma(3, scale=0.5).cdf).statistic < 0.04


def test_refusals():
    def local():
        with numpyro.plate("i", 10, subsample_size=2):
            numpyro.sample("z", dist.Normal())

    for model in (local, lambda: numpyro.sample("z", dist.Bernoulli(0.5))):
        with pytest.raises(ReparamError, match="Site 'z'"):
            run_svi(model, AutoFlow(model))


def test_params_mean_the_same_to_a_new_guide(trained):
    guide, params = trained
    new = AutoFlow(mixed, init_loc_fn=numpyro.infer.init_to_sample, init_scale=2.0)
    old_draws, new_draws = (Predictive(g, params=params, num_samples=50)(KEY) for g in (guide, new))
    close(new_draws["h"], old_draws["h"])
    close(AutoFlow(mixed).median(params)["top"], guide.median(params)["top"])
    close(new.median(params)["top"], guide.median(params)["top"])
    with pytest.raises(ReparamError, match="another model"):
        AutoFlow(lambda: numpyro.sample("x", dist.Normal())).median(params)


@pytest.mark.slow
def test_a_start_from_the_prior_and_a_site_that_changes_shape():
    def model():
        end = numpyro.sample("end", dist.Normal(45.0, 1.0))
        numpyro.sample("y", dist.Normal(jnp.sqrt(end - 30), 100.0), obs=4.0)
        numpyro.sample("shares", dist.Dirichlet(np.array([2.0, 3.0, 5.0])))

    applied = reparam.apply(model, {"shares": "unconstrain"})
    guide = AutoFlow(applied)
    draws = guide.sample_posterior(
        KEY, run_svi(applied, guide, steps=800).params, sample_shape=(4000,)
    )
    close(draws["end"].mean(), 45, 0.003)
    close(draws["shares"].mean(0), [0.2, 0.3, 0.5], 0.015)
