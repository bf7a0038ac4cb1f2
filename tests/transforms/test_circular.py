import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import reparam
from tests.helpers import KEY, assert_mean, close, divergences, one_site, run_nuts, trace

TURNS = 2 * np.pi * np.arange(-12, 13)[:, None]


def test_the_copies_of_an_angle_add_up_to_its_density(tolerance):
    law, x = reparam.pushforward(dist.VonMises(3.0, 2.0), "circular"), np.linspace(-3, 3, 7)
    total = special.logsumexp(np.asarray(law.log_prob(x + TURNS)), 0)
    close(total, stats.vonmises.logpdf(x, 2.0, loc=3.0), tolerance)


def test_draws_follow_the_density():
    law, grid = reparam.pushforward(dist.Uniform(0, 24), "circular"), np.linspace(-40, 40, 8001)
    cdf = np.cumsum(np.exp(law.log_prob(grid))) * 0.01
    close(cdf[-1], 1, 1e-3)
    assert stats.kstest(law.sample(KEY, (4000,)), lambda w: np.interp(w, grid, cdf)).pvalue > 0.001


def test_a_mode_on_the_cut_is_not_tilted():
    mcmc = run_nuts(reparam.apply(one_site(dist.VonMises(np.pi, 20.0)), {"x": "circular"}))
    x = mcmc.get_samples()["x"]
    assert_mean(np.sin(x), 0)
    assert_mean(np.cos(x), -special.i1(20) / special.i0(20))
    assert divergences(mcmc) == 0


@pytest.mark.slow
def test_nuts_takes_the_copies_for_one_mode():
    def model():
        hour = numpyro.sample("hour", dist.Uniform(0, 24))
        numpyro.sample("y", dist.VonMises(hour * np.pi / 12, 30.0), obs=0.0)

    tree = reparam.nuts(
        jax.random.key(0), reparam.apply(model, {"hour": "circular"}), progress_bar=False
    )
    assert tree.attrs["healthy"]
    assert_mean(np.sin(tree["posterior"]["hour"].values * np.pi / 12), 0)


def test_a_line_has_no_cycle():
    with pytest.raises(reparam.ReparamError, match="Site 'x': Circular needs an angle"):
        trace(reparam.apply(one_site(dist.Normal()), {"x": "circular"}))
