import warnings

import arviz_plots
import arviz_stats
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, autoguide
from scipy import stats

import reparam
from reparam import ReparamError, apply, to_arviz
from tests.helpers import EFFECTS, ERRORS, close, run_nuts, run_svi, schools


def test_groups_and_arviz_functions():
    model = apply(schools, {"tau": "precision_to_scale", "theta": "non_centered"})
    tree = to_arviz(
        run_nuts(model, draws=500, chains=2, method="vectorized"),
        coords={"school": list("ABCDEFGH")},
    )
    posterior = tree["posterior"]
    assert list(posterior) == ["mu", "tau", "theta"]
    assert (
        posterior["theta"].dims
        == tree["coordinates"]["theta_standard"].dims
        == ("chain", "draw", "school")
    )
    assert list(tree["log_likelihood"]) == ["y"]
    close(tree["log_likelihood"]["y"], stats.norm.logpdf(EFFECTS, posterior["theta"], ERRORS))
    close(tree["log_prior"]["tau"], stats.gamma.logpdf(posterior["tau"], 2, scale=1 / 50))
    close(tree["log_jacobian"]["tau_scale"], np.log(2 * posterior["tau"] ** 1.5))
    close(tree["observed_data"]["y"].sel(school="A"), 28)

    guide = autoguide.AutoNormal(model)
    fitted = to_arviz(run_svi(model, guide), guide, coords={"school": list("ABCDEFGH")})
    assert fitted["posterior"]["theta"].shape == (1, 1000, 8)
    for result in (tree, fitted):
        assert "theta[A]" in arviz_stats.summary(result).index
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            assert arviz_stats.loo(result).elpd == pytest.approx(-31, abs=1)
    with warnings.catch_warnings():
        # ArviZ pads runs of different lengths, and xarray remarks on it.
        warnings.filterwarnings("ignore", "In a future version of xarray", FutureWarning)
        collection = arviz_plots.plot_dist(
            {"NUTS": tree, "SVI": fitted}, var_names=["mu"], backend="matplotlib"
        )
    assert len(collection.get_target("mu", {}).lines) >= 2


def test_vague_priors_scopes_and_factors():
    def model():
        variance = numpyro.sample("v", dist.InverseGamma(0.001, 0.001))
        mean = numpyro.sample("m", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.factor("penalty", -(mean**2))
        numpyro.sample("y", dist.Normal(mean, variance**0.5), obs=jnp.asarray(EFFECTS) / 10)

    tree = to_arviz(run_nuts(handlers.scope(apply(model, {"v": "log"}), "s"), draws=50))
    assert list(tree["posterior"]) == ["s.v", "s.m"]
    assert list(tree["log_likelihood"]) == list(tree["observed_data"]) == ["s.y"]
    assert np.isfinite(tree["log_prior"]["s.v"]).all()


def test_a_subsampled_fit_is_scored_on_all_the_data():
    def model():
        x = numpyro.sample("x", dist.Gamma(3, 2))
        with numpyro.plate("i", 8, subsample_size=2) as rows:
            numpyro.sample("y", dist.Normal(0, x), obs=jnp.asarray(EFFECTS)[rows])

    def guide():
        numpyro.sample("x_log", dist.Normal(2.0, 0.1))

    tree = to_arviz({}, guide, model=apply(model, {"x": "log"}), num_samples=20)
    close(
        tree["log_likelihood"]["y"],
        stats.norm.logpdf(EFFECTS, 0, tree["posterior"]["x"].values[..., None]),
    )


def test_results_that_cannot_be_converted():
    for result in (MCMC(NUTS(schools), num_warmup=1, num_samples=1), {}, None):
        with pytest.raises(ReparamError):
            reparam.to_arviz(result)
