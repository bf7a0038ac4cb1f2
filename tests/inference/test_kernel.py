import pickle

import arviz_base
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC

import reparam
from reparam import ReparamError
from reparam.tuning.tuner import Tuner
from tests.helpers import KEY, assert_mean, close, divergences

pytestmark = pytest.mark.usefixtures("optimized")
FIELDS = ("num_steps", "energy", "potential_energy", "accept_prob", "adapt_state.step_size")


def funnel(center=0.0):
    v = sample("v", dist.Normal(center, 3))
    scale = numpyro.deterministic("scale", jnp.exp(v / 2))
    with plate("i", 5):
        sample("x", dist.Normal(0, scale))


def mcmc_of(model, method="vectorized", chains=2, warmup=100, **options):
    sizes = {"num_warmup": warmup, "num_samples": 1000, "num_chains": chains}
    return MCMC(reparam.NUTS(model, **options), chain_method=method, progress_bar=False, **sizes)


@pytest.fixture
def tunings(monkeypatch):
    calls, run = [], Tuner.run
    monkeypatch.setattr(Tuner, "run", lambda *args: calls.append(1) or run(*args))
    return calls


@pytest.mark.parametrize(
    "method", ["vectorized", pytest.param("sequential", marks=pytest.mark.slow)]
)
def test_a_one_word_edit(method, tunings, capsys):
    mcmc = mcmc_of(funnel, method, dense_mass=True)
    mcmc.run(KEY, extra_fields=FIELDS)
    draws = mcmc.get_samples(group_by_chain=True)
    assert set(draws) == {"v", "scale", "x"}
    assert len(tunings) == 1
    assert draws["v"][0, 0] != draws["v"][1, 0]
    assert not divergences(mcmc)
    assert_mean(draws["v"] ** 2, 9)
    assert_mean((draws["x"][..., 0] / draws["scale"]) ** 2, 1)
    assert np.ptp(mcmc.get_extra_fields(True)["adapt_state.step_size"], axis=1).max() == 0
    mcmc.print_summary()
    summary = capsys.readouterr().out
    assert "x[4]" in summary
    assert "scale" not in summary
    for tree in (arviz_base.from_numpyro(mcmc), reparam.to_arviz(mcmc)):
        assert tree["posterior"]["x"].dims == ("chain", "draw", "i")
        assert tree["sample_stats"]["tree_depth"].max() <= 5
    assert "centered" in str(mcmc.sampler.tuned.report)


@pytest.mark.slow
def test_going_on_from_a_state_and_new_data(tunings):
    mcmc = mcmc_of(funnel, chains=1, warmup=400, target_accept_prob=0.98)
    mcmc.warmup(KEY)
    state = mcmc.post_warmup_state
    mcmc.run(KEY, extra_fields=FIELDS)
    first = mcmc.get_samples()["v"]
    assert 0.96 < mcmc.get_extra_fields()["accept_prob"].mean() < 0.995
    assert mcmc.last_state.adapt_state.step_size == state.adapt_state.step_size
    mcmc.post_warmup_state = mcmc.last_state
    mcmc = pickle.loads(pickle.dumps(mcmc))
    mcmc.run(mcmc.post_warmup_state.rng_key)
    assert mcmc.last_state.i == 2400
    assert_mean(np.append(first, mcmc.get_samples()["v"]) ** 2, 9)
    assert len(tunings) == 1
    mcmc.post_warmup_state = None
    mcmc.run(KEY, -20.0)
    assert_mean(mcmc.get_samples()["v"], -20)
    assert len(tunings) == 2


@pytest.mark.slow
def test_one_mcmc_follows_globals_and_edits():
    settings, y = {"prior": 0.0, "shift": 0.0}, np.zeros(1)

    def model(y):
        mu = sample("mu", dist.Normal(settings["prior"], 1))
        numpyro.deterministic("shifted", mu + settings["shift"])
        sample("y", dist.Normal(mu, 1), obs=y)

    mcmc = mcmc_of(model, chains=1)
    for prior, shift, y[0] in (
        (0.0, 0.0, 0.0),
        (30.0, 0.0, 0.0),
        (30.0, 5.0, 0.0),
        (30.0, 5.0, 8.0),
    ):
        settings.update(prior=prior, shift=shift)
        mcmc.run(KEY, y)
        assert_mean((mcmc.get_samples()["shifted"] - shift - (prior + y[0]) / 2) ** 2, 0.5)


@pytest.mark.slow
def test_a_state_from_other_data_moves_on():
    def model(penalty):
        numpyro.factor("constant", -penalty)
        sample("x", dist.Normal())

    mcmc = mcmc_of(model, chains=1)
    mcmc.warmup(KEY, 0.0)
    mcmc.run(KEY, 3000.0)
    assert not divergences(mcmc)
    assert_mean(mcmc.get_samples()["x"] ** 2, 1)


@pytest.mark.slow
def test_a_tuned_model_and_init_params():
    tuned = reparam.tune(KEY, funnel, progress_bar=False)
    kernel, start = reparam.NUTS(tuned), {"v": 1.0, "x": np.arange(5.0)}
    state = kernel.init(KEY, 0, start, (), {})
    close(tuned.coordinates.at(state.position).run(funnel).vector("u"), [1, 0, 1, 2, 3, 4], 1e-3)
    assert kernel.tuned.coordinates is tuned.coordinates
    with pytest.raises(ReparamError, match="Site 'x': init_params"):
        kernel.init(KEY, 0, {"v": 1.0}, (), {})


@pytest.mark.slow
def test_a_reverse_scan_a_moving_bound_and_a_discrete_latent():
    def model():
        top = sample("top", dist.Gamma(5, 1))
        sample("below", dist.Uniform(0, top))
        scan(
            lambda _, m: (None, sample("x", dist.Normal(m, 1))), None, jnp.arange(3.0), reverse=True
        )
        label = sample("label", dist.Bernoulli(0.5))
        sample("y", dist.Normal(sample("mu", dist.Normal()) + label, 1), obs=0.5)

    mcmc = mcmc_of(model)
    mcmc.run(KEY)
    assert set(mcmc.get_samples()) == {"top", "below", "x", "mu"}
    close(mcmc.last_state.z["x"][-1], mcmc.get_samples()["x"][-1])
    # NumPyro lists a scan's steps, and a tree its data.
    for draws, last in ((mcmc.get_samples(True), 0), (reparam.to_arviz(mcmc)["posterior"], 2)):
        assert_mean(draws["below"], 2.5)
        assert_mean(draws["x"][..., last], 2)
        assert_mean(draws["mu"], 0)


def test_refusals():
    with pytest.raises(ReparamError, match="no option 'adapt_step_size'"):
        reparam.NUTS(funnel, adapt_step_size=False)
    with pytest.raises(ReparamError, match="no option 'potential_fn'"):
        reparam.NUTS(potential_fn=jnp.square)
    with pytest.raises(ReparamError, match="target_accept_prob"):
        reparam.NUTS(funnel, target_accept_prob=95)
    with pytest.raises(ReparamError, match="cannot tune on data that jit"):
        jax.jit(lambda center: mcmc_of(funnel).run(KEY, center))(0.0)
