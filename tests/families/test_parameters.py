import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reparam
from reparam.families.parameters import log_validity

PAIR = dist.Categorical(np.array([0.5, 0.5]))
# A distribution of `p`, values of `p` that are valid, and values that are not.
CASES = {
    "rate": (dist.Poisson, [0.0, 3.0], [-1e-20]),
    "probability": (lambda p: dist.Binomial(4, p), [0.0, 1.0, 1 + 1e-7], [-0.01, 1.01]),
    "concentration": (lambda p: dist.Beta(p, 2.0).expand([3]).to_event(), [1e-20], [-2.5, np.nan]),
    "vector": (lambda p: dist.Dirichlet(jnp.stack([p, 1.0])), [2.0], [-2.5]),
    "simplex": (lambda p: dist.Categorical(jnp.stack([p, 1 - p])), [0.0, 1.0], [1.2]),
    "unnormalized": (lambda p: dist.Categorical(jnp.stack([p, 0.5])), [0.5], [0.7]),
    "cutpoints": (lambda p: dist.OrderedLogistic(0.0, jnp.stack([0.0, p, 2.0])), [1.0], [3.0]),
    "bounds": (lambda p: dist.Uniform(p, 1.0), [0.5], [1.5]),
    "truncated": (lambda p: dist.TruncatedNormal(0.0, p, low=0.0), [1.0], [-1.0]),
    "mixture": (
        lambda p: dist.MixtureSameFamily(PAIR, dist.Gamma(jnp.stack([p, 1.0]))),
        [1.0],
        [-0.5],
    ),
    "general mixture": (
        lambda p: dist.MixtureGeneral(PAIR, [dist.Gamma(p), dist.Exponential()]),
        [1.0],
        [-0.5],
    ),
    "inflated": (
        lambda p: dist.ZeroInflatedDistribution(dist.NegativeBinomial2(2.0, p), gate=0.1),
        [1.0],
        [-0.5],
    ),
    "pushforward": (lambda p: reparam.pushforward(dist.Gamma(p), "log"), [1.0], [-0.5]),
    "masked": (
        lambda p: dist.Gamma(jnp.stack([p - 9, p])).mask(np.array([False, True])),
        [1.0],
        [-0.5],
    ),
    "flat": (lambda p: dist.Gamma(p).mask(False), [-0.5], []),
}


@pytest.mark.parametrize("name", CASES)
def test_the_closure_of_each_constraint_is_valid(name):
    build, valid, invalid = CASES[name]
    found = jax.jit(jax.vmap(lambda p: log_validity(build(p))))(jnp.array(valid + invalid))
    assert found.tolist() == [0.0] * len(valid) + [-np.inf] * len(invalid)


@jax.jit
def masked_mixture(shapes, mask):
    return log_validity(dist.MixtureSameFamily(PAIR, dist.Gamma(shapes)).mask(mask).to_event())


@given(st.lists(st.booleans(), min_size=6, max_size=6))
def test_a_mask_excuses_its_own_rows_alone(flags):
    positive, mask = np.reshape(flags[:4], (2, 2)), np.array(flags[4:])
    assert (masked_mixture(positive - 0.5, mask) == 0) == positive[mask].all()
