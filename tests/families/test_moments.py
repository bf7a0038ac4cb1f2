"""The rough location and scale of each family, against draws of its unconstrained coordinate."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions.transforms import AffineTransform, SigmoidTransform, SoftplusTransform
from scipy import stats

from reparam.families.table import free_location_scale
from reparam.transforms.unconstrain import free_map
from tests.helpers import KEY


def assert_near(fn, x):
    prior, u = free_location_scale(fn), np.asarray(free_map(fn.support)(x))
    assert np.all(np.abs(prior.loc - u.mean(0)) < 0.7 * u.std(0))
    assert np.all(np.abs(np.log(prior.scale.factor / u.std(0))) < 0.55)


@pytest.mark.parametrize(
    "fn",
    [
        dist.Gamma(np.array([0.3, 2.0, 200.0]), 7.0),
        dist.Beta(np.array([0.5, 300.0]), 40.0),
        dist.ZeroSumNormal(0.01, (4,)),
        dist.CAR(5.0, 0.3, 900.0, 1 - np.eye(5)),
        dist.CAR(5.0, 0.3, 900.0, 1 - np.eye(5), is_sparse=True),
        dist.MatrixNormal(jnp.ones((2, 3)), 9 * jnp.tri(2), jnp.tri(3)),
        dist.TransformedDistribution(
            dist.Normal(1.0, 2.0), [AffineTransform(2.0, -0.01), SigmoidTransform()]
        ),
    ],
    ids=lambda fn: type(fn).__name__,
)
def test_families(fn):
    assert_near(fn, fn.sample(KEY, (2000,)))


@pytest.mark.parametrize(
    ("low", "high"), [(0.0, None), (None, 1.0), (0.0, 1.0), (0.0, np.inf), (-np.inf, 1.0)]
)
def test_truncated_normals_inside_and_outside_their_bounds(low, high, x64):
    loc, scale = np.array([[0.3, 0.3, 0.0, -0.5, 1.5], [0.001, 5.0, 0.1, 0.1, 0.1]])
    ends = (-np.inf if low is None else low, np.inf if high is None else high)
    law = stats.truncnorm(*((end - loc) / scale for end in ends), loc, scale)
    assert_near(dist.TruncatedNormal(loc, scale, low=low, high=high), law.rvs((2000, 5), 0))


def test_another_transform_has_no_known_location():
    assert (
        free_location_scale(dist.TransformedDistribution(dist.Normal(), SoftplusTransform()))
        is None
    )
