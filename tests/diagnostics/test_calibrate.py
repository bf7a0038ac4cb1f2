import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import AIES, HMC, NUTS, SA, BarkerMH, DiscreteHMCGibbs
from numpyro.infer.autoguide import AutoNormal

import reparam
from reparam import ReparamError, apply
from tests.diagnostics.audit import corpus
from tests.helpers import KEY


def counts(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("x", dist.Gamma(3, 1))), obs=y)


def coin(y):
    numpyro.sample("y", dist.Bernoulli(numpyro.sample("x", dist.Beta(2, 5))), obs=y)


def noise(y):
    numpyro.sample("y", dist.Normal(0, numpyro.sample("x", dist.Gamma(3, 2)) ** -0.5), obs=y)


def calibrate(model, size=5, **options):
    return reparam.calibrate(
        KEY, model, model_args=(jnp.zeros(size),), progress_bar=False, **options
    )


@pytest.mark.parametrize(
    ("model", "transform"), [(counts, "log"), (coin, "logit"), (noise, "precision_to_scale")]
)
@pytest.mark.slow
def test_conjugate_cases(model, transform):
    assert calibrate(apply(model, {"x": transform})).ok
    wrong = calibrate(apply(model, {"x": transform}, jacobian=False))
    assert wrong.p_value < 0.001
    assert "Not calibrated" in str(wrong)
    assert wrong.ranks["x"].shape == (300,)


@pytest.mark.slow
def test_plenty_of_data_hides_the_fault_and_the_report_says_how_much():
    report = calibrate(apply(counts, {"x": "log"}, jacobian=False), 500, num_replications=100)
    assert report.ok
    assert report.detectable_shift == pytest.approx(0.36, abs=0.01)
    figure = report.plot()
    (axis,) = figure.axes
    at, height = axis.lines[0].get_data()
    assert axis.get_title() == "x"
    np.testing.assert_allclose(height, (report.uniforms["x"][:, None] <= at).mean(0) - at)
    assert np.abs(height).max() < axis.collections[0].get_paths()[0].vertices[:, 1].max()
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["99% envelope for a right model", "this model"]


@pytest.mark.slow
@pytest.mark.parametrize("jacobian", [True, False])
def test_an_autoguide(jacobian):
    model = apply(noise, {"x": "precision_to_scale"}, jacobian=jacobian)
    assert calibrate(model, guide=AutoNormal, num_steps=600, num_replications=200).ok == jacobian


def test_failed_fits_are_counted_and_kept():
    def fragile(y):
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("y", dist.Normal(jnp.where(x > 1, jnp.nan, x), 1), obs=y)

    report = calibrate(fragile, num_replications=60, batch_size=16)
    assert 2 < report.num_failed < 25
    assert len(report.ranks["x"]) == 60
    assert not report.ok
    assert f"{report.num_failed} of the fits failed" in report.verdict


def test_data_inside_scan_are_simulated():
    def model(y):
        x = numpyro.sample("x", dist.Normal())
        scan(lambda _, y: (None, numpyro.sample("y", dist.Normal(x, 0.5), obs=y)), None, y)

    report = calibrate(model, num_replications=100)
    assert report.ok
    assert np.ptp(report.ranks["x"]) > 50


@pytest.mark.slow
def test_a_hand_written_model_needs_a_simulator():
    def by_hand():
        s = corpus.flat("s", dist.constraints.positive)
        numpyro.factor("prior", dist.Gamma(3, 2).log_prob(numpyro.deterministic("tau", s**-2)))
        corpus.observe(s)

    with pytest.raises(ReparamError, match=r"Site 's'.*simulator="):
        reparam.calibrate(KEY, by_hand)
    assert (
        reparam.calibrate(KEY, by_hand, simulator=corpus.precision, progress_bar=False).p_value
        < 0.001
    )


@pytest.mark.parametrize(
    "kernel", [BarkerMH, *(pytest.param(k, marks=pytest.mark.slow) for k in (HMC, SA, AIES))]
)
def test_any_kernel(kernel):
    assert calibrate(counts, 2, kernel=kernel, num_replications=50, thinning=20).ok


@pytest.mark.slow
def test_a_discrete_latent_needs_a_kernel_that_can_sample_it():
    def model(y):
        z = numpyro.sample("z", dist.Bernoulli(0.3))
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()) + z), obs=y)

    with pytest.raises(ReparamError, match=r"Site 'y'.*plate"):
        calibrate(model, 2)
    assert calibrate(model, 2, kernel=lambda m: DiscreteHMCGibbs(NUTS(m)), num_replications=50).ok
