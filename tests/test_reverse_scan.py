"""Dicts list a reverse scan's steps, as NumPyro's do. Trees and row numbers follow its data."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import reparam
from reparam import ReparamError
from reparam.target import Target
from reparam.target.starts import Starts
from tests.helpers import KEY, assert_mean, close, logp, run_nuts

COUNTS = np.array([400, 30, 2])


def rates(counts=COUNTS):
    def step(_, row):
        prior, count = row
        rate = sample("rate", dist.Gamma(prior, 1))
        numpyro.deterministic("wait", 1 / rate)
        return None, sample("count", dist.Poisson(rate), obs=count)

    scan(step, None, (np.array([300.0, 20, 3]), counts), reverse=True)


POSTERIOR = stats.gamma(np.array([700, 50, 5]), scale=0.5)


def test_a_mode_and_a_start_are_values_for_numpyro():
    mode = reparam.find_map(KEY, rates)
    close(mode["rate"], [2, 24.5, 349.5], 1e-3)
    target = Target.of(rates)
    close(target.log_joint({"rate": mode["rate"]}), logp(rates, rate=mode["rate"]))
    starts = Starts(target, reparam.init_to_value(values={"rate": mode["rate"]}))
    close(target.constrain(starts.find(np.random.default_rng(0), 1)[0])["rate"], mode["rate"])


def test_a_bad_row_is_named_by_its_place_in_the_data():
    with pytest.raises(ReparamError, match=r"Site 'count'.* in row 0 "):
        Target.of(rates, (np.array([-1, 30, 2]),))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["nuts", "vi", "mcmc"])
def test_every_group_of_a_tree(how):
    model = reparam.apply(rates, {"rate": reparam.Power(0.5, name="root")})
    if how == "mcmc":
        tree = reparam.to_arviz(run_nuts(model, chains=2, draws=1000))
    else:
        tree = getattr(reparam, how)(KEY, model, progress_bar=False)
    rate = tree["posterior"]["rate"].values
    np.testing.assert_array_less(abs(rate.mean((0, 1)) - POSTERIOR.mean()), POSTERIOR.std() / 5)
    close(tree["posterior"]["wait"], 1 / rate)
    close(tree["unconstrained_posterior"]["rate"], np.log(rate))
    close(tree["coordinates"]["root"], rate**0.5)
    close(tree["log_jacobian"]["root"], np.log(2 * rate**0.5))
    close(tree["log_prior"]["rate"], stats.gamma.logpdf(rate, [300, 20, 3]), 1e-3)
    close(tree["log_likelihood"]["count"], stats.poisson.logpmf(COUNTS, rate), 1e-3)
    close(tree["observed_data"]["count"], COUNTS)
    if how == "nuts":
        drawn = reparam.predict(KEY, model, tree)["posterior_predictive"]["count"]
        assert_mean(drawn[..., 0], 350)
        assert not reparam.diagnose(tree, model).findings


@pytest.mark.slow
def test_reweighting():
    report = reparam.compare(KEY, rates, {"rate": "log"}, reweight=True, progress_bar=False)
    # Without the Jacobian each shape is less by one.
    wrong = report.dropped["posterior"]["rate"].values.mean((0, 1))
    np.testing.assert_array_less(abs(wrong - POSTERIOR.mean() + 0.5), POSTERIOR.std() / 5)
