"""Choosing the joint Gaussian block, and using a model that was tuned with one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.infer import MCMC, SVI, Trace_ELBO
from numpyro.infer.util import log_density
from numpyro.optim import Adam
from scipy import stats

import reparam
from reparam.errors import ReparamError
from reparam.transport.joint.block import JointGaussian
from reparam.tuning import joint, tuner
from reparam.tuning.settings import Settings
from tests.helpers import KEY, assert_mean, logp, schools

pytestmark = pytest.mark.usefixtures("optimized")
N, UNIT = 120, 1e3
RNG = np.random.default_rng(0)
Y = UNIT * RNG.normal(RNG.normal(0, 0.03, N).cumsum().cumsum(), 0.3)
SUMS = np.tri(N) @ np.tri(N)


def smooth(y=Y):
    """A non-centered smoother, whose data pin the sums down."""
    bend, noise = (sample(name, dist.HalfNormal(UNIT)) for name in ("bend", "noise"))
    z = sample("z", dist.Normal().expand([N]).to_event())
    sample("y", dist.Normal(bend * jnp.cumsum(jnp.cumsum(z)), noise), obs=y)


def by_quadrature():
    """The means of both log scales and of the last level, and the log evidence."""
    values, vectors = np.linalg.eigh(SUMS @ SUMS.T)
    logs = np.stack(np.meshgrid(np.linspace(1, 6, 200), np.linspace(5, 6.5, 120)))
    bend, noise = np.exp(logs)[..., None]
    variances, along = bend**2 * values + noise**2, Y @ vectors
    log_mass = stats.norm.logpdf(along, 0, np.sqrt(variances)).sum(-1)
    log_mass += (stats.halfnorm.logpdf(np.exp(logs), 0, UNIT) + logs).sum(0)
    weights = np.exp(log_mass - log_mass.max())
    last = (along * bend**2 * values / variances) @ vectors[-1]
    evidence = log_mass.max() + np.log(weights.sum() * 5 / 199 * 1.5 / 119)
    return [np.average(x, weights=weights) for x in (*logs, last)], evidence


def assert_right(draws):
    bend, noise, z = (np.asarray(draws[name], float) for name in ("bend", "noise", "z"))
    for x, truth in zip((np.log(bend), np.log(noise), bend * (z @ SUMS[-1])), by_quadrature()[0]):
        assert_mean(x, truth)


@pytest.fixture(scope="module")
def tuned(optimized):
    return reparam.tune(KEY, smooth, progress_bar=False)


def test_the_report_explains_the_block(tuned):
    choices = {site: choice for site, choice, _ in tuned.report.choices}
    assert choices == {"bend": "hyperparameter", "noise": "hyperparameter", "z": "joint Gaussian"}
    assert "given bend, noise. Its precision matrix is sparse" in tuned.report.notes[0]


@pytest.mark.slow
def test_it_is_saved_and_samples_rightly_when_loaded(tuned, tmp_path):
    tuned.save(tmp_path / "tuned.npz")
    loaded, z = reparam.load(tmp_path / "tuned.npz", smooth), np.cos(np.arange(N + 2))
    assert logp(loaded, tuned=z) == logp(tuned, tuned=z)
    tree = reparam.nuts(KEY, loaded, num_samples=400, progress_bar=False)
    assert tree.attrs["healthy"]
    assert tree["sample_stats"]["n_steps"].mean() < 20
    assert_right(tree["posterior"])


@pytest.mark.slow
def test_the_same_key_gives_the_same_right_draws(tolerance):
    jax.clear_caches()
    first, again = (reparam.nuts(KEY, smooth, num_samples=500, progress_bar=False) for _ in "ab")
    assert first.attrs["healthy"]
    assert "joint Gaussian" in first.attrs["tuning"]
    np.testing.assert_array_equal(first["posterior"]["z"], again["posterior"]["z"])
    assert_right(first["posterior"])
    jax.clear_caches()


@pytest.mark.slow
def test_the_kernel_carries_the_block_into_vectorized_chains(tuned):
    sizes = {"num_warmup": 20, "num_samples": 400, "num_chains": 2}
    mcmc = MCMC(reparam.NUTS(tuned), chain_method="vectorized", progress_bar=False, **sizes)
    mcmc.run(KEY)
    assert_right(mcmc.get_samples(True))


@pytest.mark.slow
def test_a_prior_draw_has_the_density_of_its_own_coordinates(tuned):
    value, trace = log_density(handlers.seed(tuned, 1), (), {}, {})
    again = log_density(tuned, (), {}, {"tuned": (site := trace["tuned"])["value"]})[1]["tuned"]
    np.testing.assert_allclose(*(s["fn"].log_jacobian(s["value"]) for s in (site, again)), 1e-4)
    np.testing.assert_allclose(value, logp(tuned, tuned=site["value"]), rtol=1e-2)


@pytest.mark.slow
def test_autoflow_in_these_coordinates_nearly_reaches_the_evidence(tuned):
    guide = reparam.AutoFlow(smooth, tuned=tuned)
    result = SVI(smooth, guide, Adam(1e-4), Trace_ELBO(4)).run(KEY, 200, progress_bar=False)
    assert abs(-result.losses[100:].mean() - by_quadrature()[1]) < 1.5
    draws = guide.sample_posterior(KEY, result.params, sample_shape=(400,))
    assert abs(np.log(draws["bend"]).mean() - by_quadrature()[0][0]) < 0.1
    other = SVI(schools, reparam.AutoFlow(schools, tuned=tuned), Adam(1e-4), Trace_ELBO())
    with pytest.raises(ReparamError, match="differ from those of the tuned one"):
        other.init(KEY)


@pytest.mark.slow
def test_a_fit_that_fails_on_early_draws_is_tried_again(monkeypatch):
    fit, calls = joint.fit_joint, []

    def spoiled_at_first(*arguments):
        calls.append(None)
        if len(calls) == 1:
            raise joint.NoBlockError("a chain was straggling")
        return fit(*arguments)

    monkeypatch.setattr(joint, "fit_joint", spoiled_at_first)
    eager = partial(Settings, joint_least_gains=(0.0, 3.0, np.inf), retry_least_gain=1.3)
    monkeypatch.setattr(tuner, "Settings", eager)
    assert "standardized together" in reparam.tune(KEY, smooth, progress_bar=False).report.notes[0]


def test_an_easy_model_takes_no_second_derivative(monkeypatch):
    monkeypatch.setattr(joint, "Curvature", lambda target: pytest.fail("the block was tried"))
    blocks = reparam.tune(KEY, schools, progress_bar=False).coordinates.blocks
    assert not any(isinstance(block, JointGaussian) for block in blocks.values())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A search from")
def test_a_model_with_no_second_derivative_goes_on_without_the_block():
    @jax.custom_vjp
    def opaque(x):
        return x

    opaque.defvjp(lambda x: (x, None), lambda _, g: (jax.pure_callback(np.asarray, g, g),))

    def model():
        bend, z = sample("bend", dist.HalfNormal(UNIT)), sample("z", dist.Normal().expand([N]))
        sample("y", dist.Normal(opaque(bend) * jnp.cumsum(jnp.cumsum(z)), 0.3 * UNIT), obs=Y)

    report = reparam.tune(KEY, model, max_tree_depth=4, progress_bar=False).report
    assert "cannot take this model's second derivatives" in report.notes[0]


@pytest.mark.slow
def test_the_verdict_says_why_a_horseshoe_gets_no_block():
    x = np.random.default_rng(1).normal(size=(15, 200))

    def model():
        with plate("gene", 200):
            local = sample("local", dist.HalfCauchy())
            beta = sample("beta", dist.Normal(0, 0.01 * local))
        sample("y", dist.Normal(x @ beta, 0.01), obs=x[:, 0] - x[:, 1])

    with pytest.warns(UserWarning, match="the 200 elements of local are parameters of other prior"):
        reparam.nuts(KEY, model, num_samples=100, max_tree_depth=6, progress_bar=False)
