import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers, plate, sample
from numpyro.infer.reparam import CircularReparam
from scipy import special, stats

import reparam
from reparam.target import Target
from reparam.transport.angle import Angle
from reparam.transport.coordinates import Coordinates
from tests.helpers import KEY, assert_mean, close, one_site, run_svi

DIRECTION = Target.of(one_site(dist.VonMises(3.0, 2.0)))


@jax.jit
def over_all_turns(center, angle):
    coordinates = Coordinates(
        DIRECTION.layout, {"x": Angle("x", center)}, reparam.Stack(event_dim=1)
    )
    w = angle - center + 2 * np.pi * jnp.arange(-5, 6)
    return jax.vmap(lambda w: coordinates.log_density(DIRECTION, w))(w[:, None])


@given(st.floats(-3.14, 3.14), st.floats(-3.14, 3.14))
def test_wrapping_gives_the_exact_density_for_any_center(center, angle):
    close(special.logsumexp(over_all_turns(center, angle)), stats.vonmises.logpdf(angle, 2, 3))


def directions():
    with plate("site", 3):
        sample("x", dist.VonMises(np.array([3.1, -3.0, 0.0]), np.array([200.0, 4.0, 0.2])))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [directions, handlers.reparam(directions, {"x": CircularReparam()})]
)
def test_nuts_crosses_the_cut(model):
    tree = reparam.nuts(KEY, model, progress_bar=False)
    assert tree.attrs["healthy"]
    for x, loc, kappa in zip(
        np.moveaxis(tree["posterior"]["x"].values, -1, 0), (3.1, -3, 0), (200, 4, 0.2)
    ):
        assert np.abs(x).max() <= np.float32(np.pi)
        assert_mean(np.sin(x - loc), 0)
        assert_mean(np.cos(x - loc), special.i1e(kappa) / special.i0e(kappa))


@pytest.mark.slow
def test_the_guide_and_the_mode_cross_it_too():
    model = one_site(dist.VonMises(3.1, 50.0))
    guide = reparam.AutoFlow(model)
    x = guide.sample_posterior(KEY, run_svi(model, guide, steps=600).params, sample_shape=(4000,))[
        "x"
    ]
    close(np.mean(x < 0), stats.vonmises.sf(np.pi - 3.1, 50), 0.04)
    close(abs(reparam.find_map(KEY, one_site(dist.VonMises(np.pi, 50.0)))["x"]), np.pi)
