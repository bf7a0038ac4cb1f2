import pickle

import arviz_stats
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from arviz_stats.base import array_stats
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive, autoguide
from numpyro.infer.util import initialize_model, log_likelihood
from scipy import stats

import reparam
from reparam import ReparamError
from tests.helpers import (
    EFFECTS,
    KEY,
    assert_mean,
    close,
    compilations,
    logp,
    run_nuts,
    run_svi,
    schools,
    trace,
)

pytestmark = pytest.mark.usefixtures("optimized")


def nuts(model, **options):
    return reparam.nuts(KEY, model, progress_bar=False, **options)


def per_gradient(tree, site):
    x = tree["posterior"][site].values
    ess = array_stats.ess(np.moveaxis(x.reshape(*x.shape[:2], -1), -1, 0))
    return ess.min() / tree["sample_stats"]["n_steps"].values.sum()


@pytest.fixture(scope="module")
def tuned():
    return reparam.tune(KEY, schools, progress_bar=False)


@pytest.mark.slow
def test_a_tuned_model_is_an_ordinary_model(tuned):
    draws = run_nuts(tuned, draws=2000).get_samples()
    assert_mean(draws["tau"] ** -0.5, 5.420)
    for given in ({"tuned": draws["tuned"]}, draws):
        found = log_likelihood(tuned, given)
        assert list(found) == ["y"]
        close(found["y"], log_likelihood(schools, draws)["y"])
    prior = Predictive(tuned, num_samples=2000)(KEY, None)
    assert stats.kstest(prior["tau"], stats.gamma(2, scale=1 / 50).cdf).pvalue > 0.001
    close(trace(tuned, tuned=prior["tuned"][0])["theta"]["value"], prior["theta"][0], 1e-3)
    assert trace(handlers.condition(tuned, {"mu": 7.0}))["mu"]["value"] == 7
    info = initialize_model(KEY, tuned, init_strategy=reparam.init_to_value(values={"mu": 3.0}))
    close(info.postprocess_fn(info.param_info.z)["mu"], 3.0, 1e-3)


@pytest.mark.slow
def test_a_tuned_model_under_an_autoguide(tuned):
    guide = autoguide.AutoNormal(tuned)
    draws = guide.sample_posterior(KEY, run_svi(tuned, guide).params, sample_shape=(4000,))
    close((draws["tau"] ** -0.5).mean(), 5.420, 0.04)


def test_the_report_and_the_ledger(tuned):
    choices = {site: choice for site, choice, _ in tuned.report.choices}
    assert choices["mu"] == "left alone"
    assert "centered" in choices["theta"]
    assert "of its precision" in str(tuned.report)
    z = jnp.linspace(-1, 1, 10)
    values = {name: trace(tuned, tuned=z)[name]["value"] for name in ("mu", "tau", "theta")}
    close(
        reparam.explain(tuned, values={"tuned": z}).total,
        logp(tuned, tuned=z) - logp(schools, **values),
        1e-3,
    )


def test_saving(tuned, tmp_path):
    path, z = tmp_path / "tuned", jnp.ones(10)
    tuned.save(path)
    for copy in (reparam.load(path, schools), pickle.loads(pickle.dumps(tuned))):
        assert logp(copy, tuned=z) == logp(tuned, tuned=z)
        assert str(copy.report) == str(tuned.report)

    def resized(count):
        mu, tau = sample("mu", dist.Normal()), sample("tau", dist.Exponential())
        sample("theta", dist.Normal(mu, tau).expand([count]))

    with pytest.raises(ReparamError, match=r"Site 'theta'.*\(8,\).*\(5,\)"):
        reparam.load(path, resized, model_args=(5,))
    with pytest.raises(ReparamError, match="Site 'theta'"):
        trace(reparam.load(path, resized), 5, tuned=z)
    with pytest.raises(ReparamError, match="Site 'mu'"):
        reparam.load(path, lambda: sample("other", dist.Normal()))


def test_the_funnel_is_reproducible_and_compiles_once():
    def funnel():
        v = sample("v", dist.Normal(0, 3))
        with plate("i", 40):
            sample("x", dist.Normal(0, jnp.exp(v / 2)))

    with compilations() as compiled:
        tree = nuts(funnel)
    # The sampler, the draws from the prior, and the tree.
    assert 0 < len(compiled) <= 3
    assert_mean(tree["posterior"]["v"] ** 2, 9)
    assert per_gradient(tree, "v") > 0.1
    assert tree.attrs["healthy"]
    assert tree.attrs["warmup_gradients"] > 2000
    assert not tree["sample_stats"]["diverging"].any()
    np.testing.assert_array_equal(nuts(funnel)["posterior"]["x"], tree["posterior"]["x"])


@pytest.mark.slow
def test_nested_groups_and_a_time_series_against_the_exact_gaussian(x64):
    rng = np.random.default_rng(0)
    top, y, series = np.repeat(np.arange(4), 4), rng.normal(2, 1, 16), rng.normal(0, 1, 20).cumsum()

    def model():
        scale = sample("scale", dist.HalfNormal().expand([2]).to_event())
        with plate("top", 4):
            a = sample("a", dist.Normal(0, 3 * scale[0]))
        with plate("bottom", 16):
            sample("y", dist.Normal(sample("b", dist.Normal(a[top], scale[1])), 0.5), obs=y)

        def step(previous, observation):
            x = sample("x", dist.Normal(previous, 2 * scale[1]))
            sample("series", dist.Normal(x, 1), obs=observation)
            return x, None

        scan(step, 0.0, series)

    s0, s1 = np.meshgrid(*[np.linspace(0.005, 4, 200)] * 2, indexing="ij")
    steps = np.minimum.outer(np.arange(1, 21), np.arange(1, 21))

    def log_marginal(covariance, data):
        return -(np.linalg.slogdet(covariance)[1] + np.linalg.solve(covariance, data) @ data) / 2

    a, b = s0[..., None, None] ** 2, s1[..., None, None] ** 2
    log_weights = log_marginal(9 * a * (top[:, None] == top) + (b + 0.25) * np.eye(16), y)
    log_weights += log_marginal(4 * b[0] * steps + np.eye(20), series) - (s0**2 + s1**2) / 2
    tree = nuts(model)
    for i, grid in enumerate((s0, s1)):
        assert_mean(
            tree["posterior"]["scale"][..., i], np.average(grid, weights=np.exp(log_weights))
        )
    assert min(per_gradient(tree, site) for site in ("scale", "a", "b", "x")) > 0.05


@pytest.mark.slow
def test_coefficients_follow_the_noise_scale_though_their_prior_does_not():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(44, 36))
    y = rng.normal(design @ rng.normal(size=36))

    def model():
        beta = sample("beta", dist.Normal(0, 5).expand([36]).to_event())
        sample("y", dist.Normal(design @ beta, sample("sigma", dist.HalfNormal(2))), obs=y)

    tree, grid = nuts(model), np.linspace(0.05, 8, 400)
    signal = 25 * design @ design.T
    marginal = [stats.multivariate_normal(cov=signal + s**2 * np.eye(44)).pdf(y) for s in grid]
    weights = marginal * stats.halfnorm.pdf(grid, scale=2)
    assert_mean(tree["posterior"]["sigma"], np.average(grid, weights=weights))
    assert "its spread varies with sigma" in tree.attrs["tuning"]
    assert per_gradient(tree, "sigma") > 0.05


@pytest.mark.slow
def test_a_truncated_hierarchy_beside_a_zero_sum_one():
    rng = np.random.default_rng(0)
    positive, effects = rng.normal(2, 0.5, 10), rng.normal(0, 1.1, 10)

    def model():
        scale = sample("scale", dist.HalfNormal().expand([2]).to_event())
        with plate("group", 10):
            x = sample("x", dist.TruncatedNormal(2.0, scale[0], low=0.0))
            sample("positive", dist.Normal(x, 0.5), obs=positive)
        sample(
            "effects", dist.Normal(sample("z", dist.ZeroSumNormal(scale[1], (10,)))), obs=effects
        )

    tree, s = nuts(model), np.linspace(0.001, 5, 1000)[:, None]
    spread = (1 / s**2 + 4) ** -0.5
    kept = stats.norm.cdf(spread * (2 / s**2 + 4 * positive)) / stats.norm.cdf(2 / s)
    truncated = (stats.norm.pdf(positive, 2, np.hypot(s, 0.5)) * kept).prod(1)
    s, squares = s[:, 0], 10 * effects.var()
    zero_sum = (1 + s**2) ** -4.5 * np.exp(-squares / (2 * (1 + s**2)))
    for i, likelihood in enumerate((truncated, zero_sum)):
        exact = np.average(s, weights=likelihood * stats.halfnorm.pdf(s))
        assert_mean(tree["posterior"]["scale"][..., i], exact)
    assert tree.attrs["healthy"]
    assert per_gradient(tree, "scale") > 0.03


@pytest.mark.slow
def test_a_run_that_cannot_stop_diverging_is_whole_and_says_so():
    def walled():
        numpyro.factor("wall", jnp.where(sample("x", dist.Normal()) < 0.5, 0.0, -jnp.inf))

    with pytest.warns(UserWarning, match="diverged"):
        tree = nuts(walled, num_samples=300)
    assert tree["posterior"]["x"].shape == (4, 300)
    assert_mean(tree["posterior"]["x"], stats.truncnorm(-np.inf, 0.5).mean())


@pytest.mark.slow
def test_a_curved_posterior_gets_a_flow():
    def banana():
        x = sample("x", dist.Normal().expand([2]).to_event())
        sample("y", dist.Normal(x[0] + x[1] ** 2, 0.05), obs=1.0)

    tree, grid = nuts(banana), np.linspace(-4, 4, 2001)
    weights = stats.norm.pdf(grid) * stats.norm.pdf(1 - grid**2, 0, np.hypot(1, 0.05))
    assert "coupling flow" in tree.attrs["tuning"]
    assert_mean(tree["posterior"]["x"][..., 1] ** 2, np.average(grid**2, weights=weights))
    assert per_gradient(tree, "x") > 0.02


@pytest.mark.slow
def test_enumeration_and_a_registered_transform():
    def model():
        rate = sample("rate", dist.Gamma(3, 1))
        with plate("i", 2):
            z = sample("z", dist.Bernoulli(0.25))
            sample("x", dist.Normal(1.5 * z, 1))
            sample("y", dist.Poisson(rate), obs=jnp.array([2, 4]))

    tree = nuts(reparam.apply(model, {"rate": "precision_to_scale"}))
    assert list(tree["posterior"]) == ["rate", "x"]
    assert_mean(tree["posterior"]["rate"], 3.0)
    assert_mean(tree["posterior"]["x"][..., 0], 0.375)


def two_modes(weight):
    def model():
        mixing = dist.Categorical(logits=jnp.array([0.0, weight]))
        sample("x", dist.MixtureSameFamily(mixing, dist.Normal(jnp.array([-4.0, 4.0]), 0.05)))

    return model


def test_a_second_mode_is_not_hidden():
    with pytest.warns(UserWarning, match="several modes"):
        tree = nuts(two_modes(0.0), num_chains=8, num_samples=200)
    assert set(np.sign(tree["posterior"]["x"].values).ravel()) == {-1, 1}
    assert not tree.attrs["healthy"]


def test_a_chain_stuck_where_there_is_no_mass_is_restarted_openly():
    tree = nuts(two_modes(-200.0), num_chains=8)
    assert_mean(tree["posterior"]["x"], -4.0)
    assert "was stuck" in tree.attrs["tuning"]


def test_a_chain_trapped_by_rounding_error_does_not_lead_the_others():
    def model():
        x = sample("x", dist.Normal(-1, 0.1))
        # As after a cancellation: high, jagged, and unseen by the gradient.
        noise = jax.lax.stop_gradient(30 * jnp.sin(1e7 * x))
        numpyro.factor("noise", jnp.where(x > 1, 50 * (x + 1) ** 2 + 60 - x + noise, 0.0))

    tree = nuts(model)
    assert "rounding error" in tree.attrs["tuning"]
    assert_mean(tree["posterior"]["x"], -1.0)


def test_refusals():
    def subsampled():
        with plate("rows", 8, subsample_size=2) as rows:
            sample("y", dist.Normal(sample("x", dist.Normal())), obs=jnp.asarray(EFFECTS)[rows])

    def impossible():
        numpyro.factor("nan", sample("x", dist.Normal()) * np.nan)

    with pytest.raises(ReparamError, match=r"Site 'rows'.*subsampled"):
        nuts(subsampled)
    with pytest.raises(ReparamError, match=r"Site 'x'.*not finite"):
        nuts(impossible)
    with pytest.raises(ReparamError, match="model_args"):
        nuts(schools, model_args=EFFECTS)
    with pytest.raises(ReparamError, match="num_chains"):
        nuts(schools, num_chains=0)


@pytest.mark.parametrize("size", [0, 300, pytest.param(3000, marks=pytest.mark.slow)])
def test_standard_normals_are_healthy(size):
    def model():
        sample("mu", dist.Normal()), sample("x", dist.Normal().expand([size]).to_event())

    tree = nuts(model, num_samples=250)
    assert tree.attrs["healthy"]
    assert tree["posterior"]["x"].shape == (4, 250, size)


@pytest.mark.slow
def test_registered_sites_that_change_shape():
    def model():
        with plate("group", 2):
            sample("shares", dist.Dirichlet(np.array([1.0, 2.0, 5.0])))
        sample("root", dist.LKJCholesky(3, 2.0))

    tree = nuts(reparam.apply(model, {"shares": "unconstrain", "root": "unconstrain"}))
    assert tree.attrs["healthy"]
    assert_mean(tree["posterior"]["shares"][..., 1, 2], 5 / 8)
    assert_mean(tree["posterior"]["root"][..., 1, 0] ** 2, 1 / 6)
    assert tree["coordinates"]["shares_unconstrained"].dims[2] == "group"


def test_arviz_sees_trees_that_were_cut_short():
    with pytest.warns(UserWarning, match="maximum tree depth"):
        tree = nuts(schools, max_tree_depth=2, num_samples=200)
    stats = tree["sample_stats"]
    np.testing.assert_array_equal(stats["reached_max_treedepth"], stats["n_steps"] > 1)
    if hasattr(arviz_stats, "diagnose"):
        found = arviz_stats.diagnose(tree, return_diagnostics=True, show_diagnostics=False)[1]
        assert found["treedepth"]["n_max"] == (stats["tree_depth"] == 2).sum()


@pytest.mark.slow
def test_a_tuned_model_heeds_a_new_mask():
    y = np.array([4.0, -0.3, 1.3, 0.2, -1.1, 0.7])

    def model(pooled=None):
        prior = dist.Normal(0, sample("s", dist.HalfNormal(1))).expand([6])
        e = sample("e", prior if pooled is None else prior.mask(pooled))
        sample("y", dist.Normal(e, 1), obs=y)

    tuned = reparam.tune(KEY, model, progress_bar=False)
    assert_mean(run_nuts(tuned, np.arange(6) > 0).get_samples()["e"][:, 0], 4)


@pytest.mark.slow
def test_a_funnel_written_as_a_loop(tmp_path):
    def model():
        v = sample("v", dist.Normal(0, 3))
        for i in range(30):
            sample(f"x_{i}", dist.Normal(i, jnp.exp(v / 2)))

    tuned = reparam.tune(KEY, model, progress_bar=False)
    assert {choice for _, choice, _ in tuned.report.choices[1:]} == {"non-centered"}
    tuned.save(tmp_path / "tuned")
    tree = nuts(reparam.load(tmp_path / "tuned", model))
    draws = tree["posterior"]
    assert tree.attrs["healthy"]
    assert per_gradient(tree, "v") > 0.1
    assert_mean(draws["v"] ** 2, 9)
    assert_mean((draws["x_29"] - 29) ** 2 / np.exp(draws["v"]), 1)
    close(
        tree["log_prior"]["x_7"], stats.norm.logpdf(draws["x_7"], 7, np.exp(draws["v"] / 2)), 0.01
    )
