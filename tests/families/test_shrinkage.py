import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import sample
from scipy import stats

import reparam
from tests.helpers import close, logp, one_site, trace


@settings(max_examples=10)
@given(st.integers(-6, 6), st.floats(-3, 3), st.integers(0, 99))
def test_the_right_estimate_leaves_a_standard_normal(digits, log_ratio, seed):
    unit, rng = 10.0**digits, np.random.default_rng(seed)
    loc, y, error = unit * rng.normal(), unit * rng.normal(size=3), unit * rng.uniform(0.1, 3, 3)

    def model():
        x = sample("x", dist.Normal(loc, unit * 10**log_ratio).expand([3]))
        sample("y", dist.Normal(x, error), obs=y)

    sampled, w = reparam.apply(model, {"x": reparam.Shrinkage(y, error**-2)}), rng.normal(size=3)
    with jax.enable_x64(True):
        evidence = stats.norm(loc, np.hypot(unit * 10**log_ratio, error)).logpdf(y).sum()
        close(logp(sampled, x_standard=w), stats.norm.logpdf(w).sum() + evidence, 1e-8)


def test_a_constrained_site_is_exact(tolerance):
    spec = {"x": ["unconstrain", reparam.Shrinkage(-6.0, 2.0, name="w")]}
    sampled = reparam.apply(one_site(dist.Gamma(3.0, 2e3)), spec)
    x, slope = jax.value_and_grad(lambda w: trace(sampled, w=w)["x"]["value"])(0.7)
    expected = stats.gamma(3, scale=1 / 2e3).logpdf(float(x)) + np.log(float(slope))
    close(logp(sampled, w=0.7), expected, tolerance)


@pytest.mark.parametrize(
    ("prior", "layers", "message"),
    [
        (dist.Gamma(2.0), reparam.Shrinkage(), "after 'unconstrain'"),
        (dist.Normal(), [reparam.Affine(1, 2), reparam.Shrinkage()], "first in the stack"),
        (dist.GaussianRandomWalk(1.0, 3), reparam.Shrinkage(), "own location and scale"),
        (dist.Normal().expand([3]), reparam.Shrinkage([1, 2], 1), "shape of the estimate"),
    ],
)
def test_refusals(prior, layers, message):
    with pytest.raises(reparam.ReparamError, match=f"'x'.*{message}"):
        trace(reparam.apply(one_site(prior), {"x": layers}))


@pytest.mark.parametrize("arguments", [(0, -1), (np.nan, 1), (0, np.inf)])
def test_bad_numbers(arguments):
    with pytest.raises(reparam.ReparamError, match="finite"):
        reparam.Shrinkage(*arguments)
