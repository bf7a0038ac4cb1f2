import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.nn import sigmoid
from numpyro.distributions import constraints
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import reparam
from reparam.diagnostics.propriety import drifts_to_edge, improper_sites
from reparam.target import Target
from tests.helpers import KEY, assert_mean, one_site

PROPER = {
    "gamma": (dist.Gamma(3, 1), "log", 3, 2),
    "beta": (dist.Beta(2, 5), "logit", 2 / 7, 0.2),
    "precision": (dist.Gamma(3, 2), "precision_to_scale", 1.5, 0.75),
}


def compare(model, spec, **options):
    return reparam.compare(KEY, model, spec, progress_bar=False, **options)


@pytest.mark.parametrize("case", PROPER)
@pytest.mark.slow
def test_nuts_is_wrong_under_green_diagnostics(case):
    prior, transform, right, wrong = PROPER[case]
    report = compare(one_site(prior), {"x": transform}, num_samples=2000)
    assert_mean(report.correct["posterior"]["x"], right)
    assert_mean(report.dropped["posterior"]["x"], wrong)
    shift, expected = report.shifts[0], (wrong - right) / float(prior.variance) ** 0.5
    assert shift.in_sd == pytest.approx(expected, abs=4 * shift.in_sd / shift.in_mcse)
    assert report.shifts[0].in_mcse < -10
    assert report.noticed == report.improper == []
    assert "None of the usual diagnostics noticed" in report.verdict


@pytest.mark.slow
@pytest.mark.parametrize("case", PROPER)
def test_svi(case):
    """For these families the best Gaussian in the log or logit has the exact mean."""
    prior, transform, right, wrong = PROPER[case]
    report = compare(one_site(prior), {"x": transform}, guide=AutoNormal, num_samples=5000)
    (shift,) = report.shifts
    assert (shift.correct, shift.dropped) == pytest.approx((right, wrong), rel=0.04)


def test_reweighting():
    report = compare(one_site(dist.Gamma(8, 1)), {"x": "log"}, reweight=True)
    assert report.shifts[0].dropped == pytest.approx(7, abs=0.3)
    assert report.dropped["posterior"]["x"].mean() == pytest.approx(7, abs=0.35)
    assert report.pareto_k < 0.7
    (axis,) = report.plot().axes
    for line, shape in zip(axis.lines, (8, 7), strict=True):
        x, density = line.get_data()
        assert np.abs(density - stats.gamma.pdf(x, shape)).max() < 0.02


def test_a_constant_jacobian_moves_nothing():
    report = compare(one_site(dist.Normal()), {"x": reparam.Affine(1, 2)}, reweight=True)
    assert "No mean moves" in report.verdict


@pytest.mark.parametrize(
    ("prior", "transform"), [(dist.Gamma(1, 1), "log"), (dist.Beta(1, 1), "logit")]
)
def test_an_improper_target_gets_no_mean(prior, transform):
    report = compare(one_site(prior), {"x": transform}, reweight=True)
    assert report.improper == ["x"]
    assert report.shifts[0].dropped is None
    assert "improper" in str(report)


def test_a_barely_proper_target_is_not_called_improper():
    report = compare(one_site(dist.Gamma(1.2, 1)), {"x": "log"}, reweight=True)
    assert report.improper == []
    assert report.shifts[0].dropped < report.shifts[0].correct


def schools():
    tau = numpyro.sample("x", dist.HalfCauchy(5))
    with numpyro.plate("i", 3):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("theta", dist.Normal(0, tau)), 10), obs=jnp.ones(3)
        )


@pytest.mark.slow
@pytest.mark.parametrize("reweight", [False, True])
def test_a_non_centered_site_with_no_term_makes_its_scale_improper(reweight):
    report = compare(schools, {"theta": "non_centered"}, reweight=reweight, num_samples=300)
    assert report.improper == ["x"]
    assert report.shifts[0].dropped is None
    assert any("edge of the floats" in note for note in report.notes) != reweight


def test_drifting_is_evidence_only_if_the_right_run_does_not():
    usual = np.ones((1, 4, 50), np.float32)
    lost = usual * np.float32([1, 1, 2.7e-38, 1])[:, None]
    assert drifts_to_edge(usual, lost)
    assert not drifts_to_edge(lost, lost)
    assert not drifts_to_edge(usual, 1e-12 * usual)


def coin(heads):
    return lambda: numpyro.sample(
        "y", dist.Binomial(5, numpyro.sample("x", dist.Beta(1, 1))), obs=heads
    )


@pytest.mark.parametrize(
    ("model", "transform", "improper"),
    [
        (schools, "log", True),
        (coin(5), "logit", True),
        (coin(4), "logit", False),
        (one_site(dist.Gamma(0.5, 1)), "log", True),
        (one_site(dist.Gamma(1.02, 1)), "log", False),
        (one_site(dist.LogNormal(0, 10)), "log", False),
    ],
)
def test_the_tail_probe(model, transform, improper, tolerance):
    target = Target.of(
        reparam.apply(model, {"x": reparam.Stack(transform, name="u")}, jacobian=False)
    )
    starts = [{"u": jnp.array(u), "theta": jnp.array([0.5, -1, 2])} for u in (-0.5, 0.1, 1.0)]
    assert improper_sites(target, ["u"], starts) == ["u"] * improper


@pytest.mark.slow
def test_surgical_deaths_with_no_term_are_improper(x64):
    operations = np.array([47, 148, 119, 810, 211, 196, 148, 215, 207, 97, 256, 360])
    deaths = np.array([0, 18, 8, 46, 8, 13, 9, 31, 14, 8, 29, 24])

    def model():
        mean = numpyro.sample("mean", dist.Uniform())
        spread = numpyro.sample("spread", dist.ImproperUniform(constraints.positive, (), ()))
        numpyro.sample(
            "deaths",
            dist.BetaBinomial(mean / spread**2, (1 - mean) / spread**2, operations),
            obs=deaths,
        )

    joint = reparam.Joint(
        lambda mean, spread: (jnp.log(mean / (1 - mean)), -2 * jnp.log(spread)),
        lambda u, v: (sigmoid(u), jnp.exp(-v / 2)),
        names=("u", "v"),
    )
    report = compare(model, {("mean", "spread"): joint}, reweight=True)
    assert_mean(report.correct["coordinates"]["v"], 4.307)
    assert report.improper == ["mean, spread"]
    assert report.pareto_k < 0.7


@pytest.mark.slow
def test_one_site_at_a_time():
    def model():
        numpyro.sample("a", dist.Gamma(3, 1))
        numpyro.sample(
            "y", dist.Poisson(numpyro.sample("b", dist.Gamma(3, 1))), obs=jnp.array([2, 4])
        )

    report = compare(model, {"a": "log", "b": "log"}, jacobian={"b": False})
    assert_mean(report.dropped["posterior"]["a"], 3)
    assert_mean(report.dropped["posterior"]["b"], 8 / 3)
    assert set(report.diagnostics) == {"R-hat", "ESS", "divergences", "BFMI", "LOO Pareto k"}


@pytest.mark.slow
def test_a_site_that_changes_shape():
    report = compare(one_site(dist.Dirichlet(np.array([2.0, 3.0, 7.0]))), {"x": "unconstrain"})
    assert_mean(report.correct["posterior"]["x"][..., 0], 2 / 12)
    assert_mean(report.dropped["posterior"]["x"][..., 0], 1 / 9)
