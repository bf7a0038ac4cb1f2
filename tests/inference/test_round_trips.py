"""Maps that a flat prior cannot fault are checked at the draws."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer import autoguide

import reparam
from reparam import Bijection, ReparamError, apply
from tests.helpers import KEY, assert_mean, run_nuts, run_svi
from tests.model.test_mass import JITTERED, SOFTPLUS, Capped, sum_and_share

slow = pytest.mark.slow


def measured(support, mean, sd, names="x"):
    def model():
        for name in names:
            x = numpyro.sample(name, dist.ImproperUniform(support, (), ()))
            numpyro.sample(f"y_{name}", dist.Normal(x, sd), obs=mean)

    return model


def in_a_scan(model):
    return lambda: scan(lambda carry, _: (carry, model()), 0, None, length=2)


REAL, POSITIVE = constraints.real, constraints.positive


@pytest.mark.parametrize(
    ("model", "spec"),
    [
        (measured(POSITIVE, 1e-6, 3e-7), {"x": JITTERED}),
        (measured(REAL, -80.0, 5.0), {"x": "exp"}),
        pytest.param(
            measured(REAL, 10.0, 3.0), {"x": Bijection(jnp.tanh, jnp.arctanh)}, marks=slow
        ),
        pytest.param(measured(POSITIVE, 85.0, 5.0), {"x": SOFTPLUS}, marks=slow),
        pytest.param(measured(REAL, 500.0, 100.0), {"x": Capped()}, marks=slow),
        pytest.param(in_a_scan(measured(POSITIVE, 1e-6, 3e-7)), {"x": JITTERED}, marks=slow),
        pytest.param(
            measured(POSITIVE, 1e-6, 3e-7, "xb"),
            {("x", "b"): sum_and_share(POSITIVE, 1e-6)},
            marks=slow,
        ),
    ],
)
def test_to_arviz_refuses_and_keeps_the_draws(model, spec):
    mcmc = run_nuts(apply(model, spec), draws=500)
    with pytest.raises(ReparamError, match=r"Site .?'x'.*fails at the draws") as refusal:
        reparam.to_arviz(mcmc)
    # Two programs compute these, and may differ in the last digit.
    kept = refusal.value.tree["posterior"]["x"][0]
    np.testing.assert_allclose(kept, mcmc.get_samples()["x"], rtol=3e-7)


@slow
def test_nuts_refuses_too():
    with pytest.raises(ReparamError, match="fails at the draws") as refusal:
        reparam.nuts(
            KEY, apply(measured(POSITIVE, 1e-6, 3e-7), {"x": JITTERED}), progress_bar=False
        )
    assert not refusal.value.tree.attrs["healthy"]


@slow
def test_a_tuned_model_is_checked_by_what_it_holds():
    model = apply(measured(POSITIVE, 1e-6, 3e-7), {"x": JITTERED})
    mcmc = run_nuts(reparam.tune(KEY, model, progress_bar=False), draws=300)
    with pytest.raises(ReparamError, match="fails at the draws"):
        reparam.to_arviz(mcmc)


@slow
def test_a_vague_precision_far_from_one():
    def model():
        precision = numpyro.sample("x", dist.Gamma(0.001, 0.001))
        numpyro.sample("y", dist.Normal(0, precision**-0.5), obs=np.full(10, 1e3))

    tree = reparam.nuts(KEY, apply(model, {"x": "precision_to_scale"}), progress_bar=False)
    assert tree.attrs["healthy"]
    assert_mean(tree["posterior"]["x"], 5.001 / 5e6)


def test_a_point_estimate_has_no_spread_to_fail_by():
    model = apply(measured(POSITIVE, 2.0, 0.1), {"x": SOFTPLUS})
    guide = autoguide.AutoDelta(model)
    tree = reparam.to_arviz(run_svi(model, guide, steps=500, particles=1), guide)
    np.testing.assert_allclose(tree["posterior"]["x"], 2, atol=0.02)
