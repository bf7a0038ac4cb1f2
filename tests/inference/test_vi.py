"""`vi`, against closed forms and quadrature."""

import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import plate, sample
from numpyro.infer import autoguide
from scipy import stats

import reparam
from benchmarks.posteriors import exact_moments, ridge
from reparam.errors import ReparamError
from reparam.inference.variational import subsampling
from reparam.inference.variational.importance import Proposals, correct
from reparam.transport.fisher import ScoredPoints
from tests.helpers import KEY

LEVELS = np.array([0.16, 0.5, 0.84])
RNG = np.random.default_rng(0)
vi = partial(reparam.vi, KEY, progress_bar=False)


def draws(tree, name):
    x = tree["posterior"][name].values.astype(float)
    return x.reshape(-1, *x.shape[2:])


def error(x, truth):
    """The largest in a quantile, in standard deviations."""
    levels = LEVELS.reshape(-1, *[1] * (x.ndim - 1))
    return np.abs((np.quantile(x, LEVELS, 0) - truth.ppf(levels)) / truth.std()).max()


class Regression:
    """A line through far-off inputs, with a known noise, and so a normal posterior."""

    def __init__(self, rows, offset, unit):
        self.x, self.unit = np.column_stack([np.ones(rows), RNG.normal(offset, 1, rows)]), unit
        self.y = unit * RNG.normal(self.x @ [30.0, -2.0])
        covariance = np.linalg.inv(self.x.T @ self.x + np.eye(2) / 100**2)
        spread = np.sqrt(np.diag(covariance))
        self.truth = stats.norm(covariance @ self.x.T @ self.y, unit * spread)
        self.correlation = covariance[0, 1] / spread.prod()

    def __call__(self, batch=None):
        beta = sample("beta", dist.Normal(0, 100 * self.unit).expand([2]).to_event())
        with plate("rows", len(self.y), subsample_size=batch) as i:
            mean = numpyro.deterministic("mean", jnp.asarray(self.x)[i] @ beta)
            sample("y", dist.Normal(mean, self.unit), obs=jnp.asarray(self.y)[i])


LINE = Regression(50, 10.0, 1e4)


def funnel():
    v = sample("v", dist.Normal(0, 3))
    with plate("i", 5):
        sample("x", dist.Normal(0, jnp.exp(v / 2)))


def test_a_normal_posterior_is_matched_at_any_scale(tolerance):
    tree = vi(LINE)
    assert tree.attrs["healthy"]
    assert tree.attrs["pareto_k"] < 0.5
    assert error(draws(tree, "beta"), LINE.truth) < 0.1
    assert abs(np.corrcoef(draws(tree, "beta").T)[0, 1] - LINE.correlation) < 0.002
    assert tree["log_likelihood"]["y"].dims == ("chain", "draw", "rows")
    assert tree["posterior"]["mean"].shape == (4, 1000, 50)
    np.testing.assert_array_equal(draws(tree, "beta"), draws(vi(LINE), "beta"))


def test_a_funnel_is_covered_down_its_neck():
    tree = vi(funnel)
    assert tree.attrs["healthy"]
    v, x = draws(tree, "v"), draws(tree, "x")
    assert error(v, stats.norm(0, 3)) < 0.1
    assert error(x[v < -3] / np.exp(v[v < -3, None] / 2), stats.norm) < 0.3


def test_a_guide_that_is_off_warns_and_names_the_sites():
    with pytest.warns(UserWarning, match=r"off by over 0.5 .* at 'beta\[.\]'.*correlation of") as w:
        tree = vi(LINE, autoguide.AutoNormal)
    assert not tree.attrs["healthy"]
    assert w[-1].filename == __file__
    assert error(draws(tree, "beta"), LINE.truth) > 0.5


def test_a_low_k_does_not_excuse_a_missed_mode():
    def model():
        x = sample("x", dist.Normal(0, 3e3))
        sample("y", dist.Normal(x**2, 1e5), obs=4e6)

    with pytest.warns(UserWarning, match="several modes"):
        tree = vi(model)
    assert not tree.attrs["healthy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "suits"),
    [
        (autoguide.AutoMultivariateNormal, True),
        (partial(autoguide.AutoLowRankMultivariateNormal, rank=1), True),
        (autoguide.AutoLaplaceApproximation, True),
        (autoguide.AutoIAFNormal, True),
        (partial(autoguide.AutoDAIS, K=2), None),
        (autoguide.AutoDelta, False),
    ],
)
def test_any_autoguide_is_right_or_unhealthy(guide, suits):
    line = Regression(50, 1.5, 1e-4)
    with warnings.catch_warnings(action="ignore"):
        tree = vi(line, guide)
    assert suits in (None, tree.attrs["healthy"])
    assert not tree.attrs["healthy"] or error(draws(tree, "beta"), line.truth) < 0.5


@pytest.mark.slow
def test_a_guide_that_misses_a_neck_is_unhealthy():
    with pytest.warns(UserWarning, match="off by over .* at 'v'"):
        assert error(draws(vi(funnel, autoguide.AutoNormal), "v"), stats.norm(0, 3)) > 0.5


@pytest.mark.slow
def test_a_curved_ridge_gets_a_flow(x64):
    posterior = ridge(None)
    tree, moments = (
        vi(posterior.model, model_kwargs=posterior.kwargs),
        exact_moments("ridge", posterior, None),
    )
    assert tree.attrs["healthy"]
    assert "flow" in tree.attrs["tuning"]
    for (site, index, power), (truth, _) in moments.items():
        x = draws(tree, site)[:, index] ** power
        # A correction has at least 300 effective proposals.
        assert abs(x.mean() - truth) < 4 * x.std() / 300**0.5


@pytest.mark.slow
def test_an_angle_is_judged_on_the_circle():
    tree = vi(lambda: sample("x", dist.VonMises(np.pi, 50.0)))
    assert tree.attrs["healthy"]
    assert error(draws(tree, "x") % (2 * np.pi), stats.vonmises(50, np.pi)) < 0.1


@pytest.mark.slow
def test_heavier_proposals_correct_a_tail_that_the_guide_lacks():
    tree = vi(lambda: sample("x", dist.StudentT(5, 0, 1e3)))
    assert tree.attrs["pareto_k"] < 0.7
    assert abs((np.abs(draws(tree, "x")) > 3e3).mean() - 2 * stats.t.sf(3, 5)) < 0.012


@pytest.mark.slow
def test_a_tuned_model_keeps_its_coordinates():
    tuned = reparam.tune(KEY, funnel, progress_bar=False)
    tree = vi(tuned)
    assert tree.attrs["tuning"] == repr(tuned)
    assert error(draws(tree, "v"), stats.norm(0, 3)) < 0.1


def test_small_subsampled_data_get_every_check():
    tree = vi(LINE, model_args=(5,))
    assert "checks used all 50 elements of the subsampled plate 'rows'" in tree.attrs["verdict"]
    assert error(draws(tree, "beta"), LINE.truth) < 0.1


@pytest.mark.parametrize(
    "guide", [None, pytest.param(autoguide.AutoMultivariateNormal, marks=pytest.mark.slow)]
)
def test_large_subsampled_data_are_judged_by_scores(guide, monkeypatch):
    monkeypatch.setattr(subsampling, "_EXPENSIVE_STEP", 0.0)
    line = Regression(20_000, 2.0, 1e-3)
    tree = vi(line, guide, model_args=(100,))
    assert tree.attrs["healthy"]
    assert "was not checked" in tree.attrs["verdict"]
    assert tree.attrs["gradients"] < 3000
    assert error(draws(tree, "beta"), line.truth) < 0.25
    assert "mean is left out" in tree.attrs["note"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "power", "words"),
    [
        (dist.Normal(0, 3), 2, "several modes"),
        (dist.Cauchy(), 0, "not close enough to normal at 'x'"),
    ],
)
def test_scores_do_not_vouch_for_modes_or_heavy_tails(prior, power, words, monkeypatch):
    monkeypatch.setattr(subsampling, "_EXPENSIVE_STEP", 0.0)

    def model():
        x = sample("x", prior)
        with plate("rows", 500, subsample_size=10):
            sample("y", dist.Normal(x**power), obs=numpyro.subsample(jnp.full(500, 4.0), 0))

    with pytest.warns(UserWarning, match=words):
        assert not vi(model).attrs["healthy"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"guide": autoguide.AutoNormal(funnel)}, "Pass an autoguide's class"),
        ({"guide": autoguide.AutoSemiDAIS}, "cannot be built"),
        ({"num_samples": 0}, "num_samples is 0"),
        ({"num_samples": 10**8}, "Site 'x': the draws would hold"),
    ],
)
def test_bad_input_is_refused_at_once(options, words):
    with pytest.raises(ReparamError, match=words):
        vi(funnel, **options)


@settings(max_examples=20)
@given(st.floats(-0.7, 0.7), st.floats(0.9, 1.8), st.integers(0, 100))
def test_resampling_turns_a_wide_guide_into_its_target(loc, scale, seed):
    def propose(rng, count):
        z = rng.normal(loc, scale, (count, 1))
        return Proposals(z, (stats.norm.logpdf(z) - stats.norm.logpdf(z, loc, scale))[:, 0])

    found = correct(np.random.default_rng(seed), propose, 4000)
    # A quantile's error is 1.5 over the root of the effective draws, and resampling adds its own.
    assert error(found.z, stats.norm) < 4 * 1.5 * np.sqrt(1 / found.effective + 1 / 4000)


def test_hopeless_weights_are_not_used():
    def propose(rng, count):
        z = rng.normal(size=(count, 1))
        return Proposals(z, 8 * z[:, 0])

    found = correct(np.random.default_rng(0), propose, 4000)
    assert found.pareto_k > 1
    assert len(set(found.rows)) == 4000


def test_one_soft_direction_shows_among_many_elements():
    z, soft = RNG.normal(size=(300, 2000)), np.ones(2000) / 2000**0.5
    size, direction = ScoredPoints(z, -z + np.outer(z @ soft, soft)).worst_direction()
    np.testing.assert_allclose([size, abs(direction @ soft)], 1, atol=0.15)
