"""The verdict, on draws that are made up so that the truth is known."""

import numpy as np
import numpyro.distributions as dist
import pytest
from arviz_base import from_dict
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from reparam.inference.health import assess
from reparam.target import Target
from tests.helpers import KEY, one_site


def health(x, prior=None, **stats):
    prior = prior or dist.Normal().expand(x.shape[2:])
    groups = {"posterior": {"x": x}} | ({"sample_stats": stats} if stats else {})
    return assess(from_dict(groups), Target.of(one_site(prior)).structure)


def sound(size, length=1000, seed=0):
    """Like NUTS on a normal: the means are antithetic, and the squares are not."""
    return lfilter([0.8], [1, 0.6], np.random.default_rng(seed).normal(size=(4, length, size)), 1)


@pytest.mark.parametrize(("size", "length"), [(1, 1000), (300, 250), (3000, 250), (3000, 1000)])
def test_many_sound_elements_raise_no_alarm(size, length):
    assert health(sound(size, length)).ok


def shifted(x):
    x[0] += 0.6


def wider(x):
    x[0] *= 2


def slow(x):
    x[:] = lfilter([0.3], [1, -0.95], np.random.default_rng(1).normal(size=x.shape), 1)


def sticky_tail(x):
    x[x < -1.5] *= -1
    x[:, 100:135] = x[:, 600:625].min() - 1 - np.abs(x[:, 100:135])
    x[:, 600:625] -= 9


FAULTS = {shifted: "R-hat", wider: "R-hat", slow: "ESS", sticky_tail: "tail ESS"}


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.sampled_from(list(FAULTS)),
    st.integers(0, 499),
    st.floats(-30, 30),
    st.sampled_from([0, 1e9]),
)
def test_one_bad_element_among_many_at_any_offset_and_scale(fault, index, log_scale, offset):
    x = sound(500)
    fault(x[..., index])
    x[..., index] = (x[..., index] + offset) * 10**log_scale
    assert f"'x[{index}]'" in health(x).alarms[FAULTS[fault]]


def test_the_figures_are_those_of_arviz():
    x = sound(200, seed=3)
    found, by_element = health(x), np.moveaxis(x, -1, 0)
    assert found.r_hat.value == pytest.approx(array_stats.rhat(by_element).max(), abs=1e-3)
    element = by_element[int(found.tail_ess.element[2:-1])]
    tail = array_stats.ess(element, method="tail", prob=(0.05, 0.95))
    assert found.tail_ess.value == pytest.approx(tail, rel=0.01)


def test_only_a_supports_own_constants_are_excused():
    x = sound(3).astype(np.float32)
    x[..., 1] += 1e8
    assert "'x[1]'" in health(x).alarms["resolution"]
    for prior in (dist.LKJ(3, 2.0), dist.LKJCholesky(3, 2.0)):
        assert health(np.asarray(prior.sample(KEY, (4, 1000))), prior).ok


def test_saturated_trees():
    flags = np.arange(4000).reshape(4, 1000) % 20 == 0
    assert list(health(sound(2), reached_max_treedepth=flags).alarms) == ["tree depth"]
