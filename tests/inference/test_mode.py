import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from reparam import ReparamError, apply, find_map
from tests.helpers import KEY, close, one_site


def test_the_mode_depends_on_the_space(tolerance):
    model = apply(one_site(dist.Gamma(3, 2)), {"x": "log"})
    close(find_map(KEY, model)["x"], 1.0, tolerance**0.8)
    moved = find_map(KEY, model, space="coordinates")
    close((moved["x"], moved["x_log"]), (1.5, np.log(1.5)), tolerance**0.8)


def test_a_regression(tolerance):
    x = np.linspace(10, 20, 30)
    y = 3 + 2 * x + np.random.default_rng(0).normal(size=30)

    def model():
        b = numpyro.sample("b", dist.Normal().expand([2]).mask(False).to_event())
        sigma = numpyro.sample("sigma", dist.Uniform(0, 10))
        numpyro.sample("y", dist.Normal(b[1] + b[0] * x, sigma), obs=y)

    mode = find_map(KEY, apply(model, {"sigma": "logit"}, jacobian=False))
    line = np.polyfit(x, y, 1)
    close(mode["b"], line, 5e-3)
    close(mode["sigma"], np.std(y - np.polyval(line, x)), 5e-3)


def test_a_mode_on_the_boundary():
    assert find_map(KEY, one_site(dist.Exponential()))["x"] < 1e-3


def funnel():
    scale = numpyro.sample("x", dist.HalfNormal())
    numpyro.sample("theta", dist.Normal(0, scale).expand([3]).to_event())


@pytest.mark.parametrize("model", [funnel, one_site(dist.Gamma(0.5, 1))])
def test_an_unbounded_density_has_no_mode(model, tolerance):
    with pytest.raises(ReparamError, match="Site 'x': no mode"):
        find_map(KEY, model)
