import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, sample
from numpyro.infer import init_to_median, init_to_value
from scipy import stats

import reparam
from reparam import ReparamError
from reparam.target import Target
from reparam.target.starts import Starts
from tests.helpers import KEY, close


def window():
    x = sample("x", dist.Gamma(2, 1).expand([2]).to_event())
    factor("window", jnp.where(abs(x - 7e4) < 50, -0.5 * (x - 7e4) ** 2, -jnp.inf).sum())


@pytest.mark.parametrize("model", [window, reparam.apply(window, {"x": "precision_to_scale"})])
def test_a_start_that_only_the_user_knows(model):
    with pytest.raises(ReparamError, match=r"'window'.*init_strategy"):
        Starts(Target.of(model)).find(np.random.default_rng(0), 1)
    target = Target.of(model)
    strategy = init_to_value(values={"x": 70_010})
    for given in (strategy, lambda: strategy):
        (u,) = Starts(target, given).find(np.random.default_rng(0), 1)
        close(target.trace(target.constrain(u))["x"]["value"], [70_010] * 2, 1e-5)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (init_to_value(values={"xx": 1.0}), "Did you mean 'x'"),
        (init_to_value(values={"x": -1.0}), "Site 'x'.*outside the support"),
        (init_to_median, "the start that init_strategy gives"),
        ("median", "init_strategy is 'median'"),
    ],
)
def test_a_bad_strategy(strategy, message):
    with pytest.raises(ReparamError, match=message):
        reparam.find_map(KEY, window, init_strategy=strategy)


def test_prior_draws_serve_where_the_box_has_no_density():
    def model():
        sample(
            "y",
            dist.Normal(jnp.sqrt(sample("end", dist.Normal(4500.0, 1.0)) - 4400), 1e3),
            obs=10.0,
        )

    close(reparam.find_map(KEY, model)["end"], 4500, 1e-5)


def test_prior_draws_cover_the_prior():
    two = dist.MixtureSameFamily(
        dist.Categorical(np.ones(2) / 2), dist.Normal(np.array([-1e3, 1e3]))
    )

    def model():
        sample("near", dist.Normal(sample("side", two), 1e-2))
        sample("rate", dist.Gamma(30, 1e6))
        sample("vague", dist.Gamma(1e-3, 1e-3))

    side, near, rate, vague = Starts(Target.of(model)).from_prior(np.random.default_rng(0), 400).T
    assert abs(np.mean(side > 0) - 0.5) < 4 * 0.025
    assert 0.5 < np.median(np.abs(near - side)) / 1e-2 < 1
    close(np.quantile(rate, [0.25, 0.75]), np.log(stats.gamma.ppf([0.25, 0.75], 30) / 1e6), 0.01)
    assert 1 < np.median(np.abs(vague)) < 10
