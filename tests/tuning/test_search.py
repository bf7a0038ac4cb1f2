import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, sample
from numpyro.infer import init_to_value

import reparam
from benchmarks.verdicts import MODELS, judge, outcome
from tests.helpers import KEY, assert_mean

pytestmark = pytest.mark.usefixtures("optimized")
ON_THE_LEFT = {"init_strategy": init_to_value(values={"x": -40.0}), "progress_bar": False}


def narrow_and_wide(weight):
    """The mode on the right is wider in every direction, so its peak is far the lower."""

    def model():
        mixing = dist.Categorical(jnp.array([1 - weight, weight]))
        parts = dist.Normal(jnp.array([[-40.0], [60.0]]), jnp.array([[0.01], [3.0]]))
        x = sample("x", dist.Normal(0, 50).expand([4]).to_event().mask(False))
        factor("both", dist.MixtureSameFamily(mixing, parts.expand([2, 4]).to_event(1)).log_prob(x))

    return model


def test_a_missed_mode_is_weighed_by_its_mass_and_located():
    with pytest.warns(UserWarning, match="several modes"):
        tree = reparam.nuts(KEY, narrow_and_wide(0.3), **ON_THE_LEFT)
    modes = re.findall(r"about ([\d.]+)% at x\[\d\] = (\S+)", tree.attrs["verdict"])
    np.testing.assert_allclose(np.array(modes, float), [[70, -40], [30, 60]], atol=10)
    with pytest.warns(UserWarning, match="may miss some of the mass"):
        reparam.tune(KEY, narrow_and_wide(0.3), **ON_THE_LEFT)


def test_a_negligible_mode_spoils_nothing():
    assert reparam.nuts(KEY, narrow_and_wide(1e-6), **ON_THE_LEFT).attrs["healthy"]


def test_chains_in_a_negligible_mode_are_moved():
    tree = reparam.nuts(KEY, narrow_and_wide(1 - 1e-6), **ON_THE_LEFT)
    assert tree.attrs["healthy"]
    assert "They were moved" in " ".join(tree.attrs["tuning"].split())
    assert_mean(tree["posterior"]["x"][..., 0], 60)


@pytest.mark.slow
def test_a_needle_among_thousands_of_peaks_is_found_or_doubted():
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 3000, 80)
    y = np.sin(7.3 * t) + 0.2 * rng.normal(size=80)

    def model():
        sample("y", dist.Normal(jnp.sin(sample("w", dist.Uniform(0, 20)) * t), 0.2), obs=y)

    with jax.enable_x64(True), pytest.warns(UserWarning, match="separate peaks"):
        reparam.nuts(KEY, model, progress_bar=False)


@pytest.mark.slow
def test_no_hard_model_is_healthy_and_wrong(record_property):
    counts, misled = Counter(), []
    for name in MODELS:
        for seed in range(3):
            healthy, right, _ = judge(name, seed)
            counts[outcome(healthy, right)] += 1
            misled += [(name, seed)] if healthy and not right else []
        jax.clear_caches()
    record_property("verdicts", dict(counts))
    assert misled == []
    # Calling everything unhealthy must not pass. The wall's runs are right, and do diverge.
    assert counts["healthy and right"] >= 27
    assert counts["unhealthy and right"] <= 7
