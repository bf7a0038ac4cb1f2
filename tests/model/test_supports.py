"""Supports come from the site, and what does not suit them is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints, transforms
from numpyro.infer import Predictive, autoguide
from scipy import stats

import reparam
from reparam import ReparamError, apply
from tests.helpers import (
    KEY,
    assert_mean,
    close,
    divergences,
    free_logp,
    logp,
    one_site,
    perturbed,
    run_nuts,
    run_svi,
    trace,
)


class WrongSign(transforms.Transform):
    domain = constraints.positive

    def __call__(self, x):
        return jnp.log(x)

    def _inverse(self, y):
        return jnp.exp(y)

    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return y


@pytest.mark.parametrize(
    ("prior", "transform", "cause"),
    [
        (dist.Normal(), "log", "does not suit the support real"),
        (dist.Uniform(-1, 1), "precision_to_scale", r"support \(-1, 1\)"),
        (dist.Gamma(3, 2), "logit", "two bounds"),
        (dist.Poisson(3.0), "log", "discrete"),
        (dist.Dirichlet(np.ones(3)), "log", "simplex"),
        (dist.Beta(2, 2), "non_centered", "location-scale"),
        (dist.HurdleGamma(0.3, 2.0, 1.0), "log", "mass on single points"),
        (dist.Gamma(5, 1), WrongSign(), "sign is wrong"),
        (dist.Normal(), "square", "not one-to-one"),
        (dist.Gamma(3, 2), ["log", "log"], "does not suit"),
        (dist.Normal(), reparam.Affine(np.zeros(3)), "dimension"),
        (dist.Normal(), transforms.OrderedTransform(), "shape"),
        (dist.Normal().expand([3]), reparam.flows.ElementwiseAffine(4), "4 elements"),
        (dist.Gamma(3, 2).expand([2]), reparam.flows.ElementwiseAffine(2), "unconstrain"),
    ],
)
def test_unsuitable_transforms_are_refused_by_name(prior, transform, cause):
    with pytest.raises(ReparamError, match=f"Site 'x': .*{cause}"):
        trace(apply(one_site(prior), {"x": transform}))


def test_refusals_also_come_under_jit():
    model = apply(one_site(dist.Gamma(5, 1)), {"x": WrongSign()})
    with pytest.raises(ReparamError, match="sign is wrong"):
        jax.jit(lambda u: logp(model, x_coordinate=u))(0.3)


@pytest.mark.parametrize("transform", ["log", "logit"])
def test_bounded_site(transform):
    mcmc = run_nuts(apply(one_site(dist.Uniform(2, 5)), {"x": transform}))
    assert_mean(mcmc.get_samples()["x"], 3.5)
    assert divergences(mcmc) == 0


def test_the_new_support_is_the_image():
    support = trace(apply(one_site(dist.Uniform(0, 10)), {"x": "log"}))["x_log"]["fn"].support
    assert isinstance(support, constraints.less_than)
    close(support.upper_bound, np.log(10))


def below_top():
    top = numpyro.sample("top", dist.Uniform(1, 3))
    numpyro.sample("x", dist.Uniform(0, top))


@pytest.mark.parametrize("transform", ["logit", "log"])
def test_latent_bound_under_nuts(transform):
    draws = run_nuts(apply(below_top, {"x": transform})).get_samples()
    assert_mean(draws["x"], 1.0)
    assert (draws["x"] <= draws["top"]).all()


@pytest.mark.parametrize("transform", ["logit", ["log", "unconstrain"]])
def test_latent_bound_under_an_autoguide(transform):
    model = apply(below_top, {"x": transform})
    guide = autoguide.AutoNormal(model)
    draws = Predictive(model, guide=guide, params=run_svi(model, guide).params, num_samples=4000)(
        KEY
    )
    assert abs(draws["x"].mean() - 1.0) < 0.07
    assert draws["x"].max() < 3


@pytest.mark.parametrize("guide", [autoguide.AutoNormal, autoguide.AutoDiagonalNormal])
def test_an_autoguide_may_not_freeze_a_moving_support(guide):
    model = apply(below_top, {"x": "log"})
    with pytest.raises(ReparamError, match=r"Site 'x'.*freeze"):
        run_svi(model, guide(model), steps=2)


def test_a_bound_that_only_sometimes_suits_is_refused():
    def model():
        low = numpyro.sample("low", dist.Normal())
        numpyro.sample("x", dist.Uniform(low, low + 1))

    with pytest.raises(ReparamError, match="Site 'x'"):
        trace(apply(model, {"x": "log"}), low=jnp.array(1.0))


def test_a_transform_given_backwards_is_exact_on_its_image():
    mcmc = run_nuts(apply(one_site(dist.Gamma(3, 2)), {"x": transforms.ExpTransform()}))
    assert_mean(mcmc.get_samples()["x"], 1.5)
    assert divergences(mcmc) == 0


def test_a_stack_has_no_mirror_mode():
    model = apply(one_site(dist.Gamma(3, 2)), {"x": ["precision_to_scale", reparam.Affine(1, 2)]})
    close(logp(model, x_scale_affine=2.6), 0.5164 - np.log(2))
    assert logp(model, x_scale_affine=-0.6) == -np.inf


@pytest.mark.parametrize("scale", [-2.0, 0.5])
def test_a_latent_scale_of_either_sign(scale, tolerance):
    def model():
        s = numpyro.sample("s", dist.Normal())
        apply(one_site(dist.Gamma(3, 2)), {"x": reparam.Affine(1.0, s)})()

    x = np.exp(0.3) / abs(scale)
    expected = stats.norm.logpdf(scale) + stats.gamma.logpdf(x, 3, scale=0.5) + np.log(x)
    close(jax.jit(lambda s: free_logp(model, s=s, x_affine=0.3))(scale), expected, tolerance)


def test_a_support_that_numpyro_overstates():
    shifted = dist.TransformedDistribution(dist.Gamma(3, 2), transforms.AffineTransform(1.0, 2.0))
    value = logp(apply(one_site(shifted), {"x": "log"}), x_log=1.0)
    close(value, stats.gamma.logpdf(np.e, 3, loc=1) + 1)


@pytest.mark.slow
def test_a_flow_over_a_plate_counts_its_log_determinant_once():
    def model():
        with numpyro.plate("i", 5):
            numpyro.sample("x", dist.Gumbel())

    flow = perturbed(reparam.flows.coupling_flow(KEY, 5, layers=2), 0.05)
    applied = apply(model, {"x": flow})
    z = jnp.linspace(-1, 1, 5)
    log_det = jnp.linalg.slogdet(jax.jacfwd(flow.inv)(z))[1]
    close(free_logp(applied, x_flow=z), stats.gumbel_r.logpdf(flow.inv(z)).sum() + log_det)
    assert_mean(run_nuts(applied).get_samples()["x"].mean(1), np.euler_gamma)
    prior = Predictive(applied, num_samples=2000)(KEY)["x"]
    assert prior.shape == (2000, 5)
    assert stats.kstest(prior.ravel(), "gumbel_r").pvalue > 0.001


def test_a_vector_transform_in_a_plate_keeps_the_shape():
    def model():
        with numpyro.plate("i", 3):
            numpyro.sample("x", dist.Gamma(3, 2))

    applied = apply(model, {"x": ["log", transforms.PermuteTransform(jnp.array([2, 0, 1]))]})
    assert trace(applied)["x"]["value"].shape == (3,)


def test_a_flow_over_a_subsampled_plate_is_refused():
    def model():
        with numpyro.plate("i", 10, subsample_size=3):
            numpyro.sample("x", dist.Normal())

    with pytest.raises(ReparamError, match="subsampled"):
        trace(apply(model, {"x": reparam.flows.ElementwiseAffine(3)}))


def named_sites():
    numpyro.sample("sigma", dist.HalfNormal())
    numpyro.deterministic("sigma_log", 0.0)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ({"sigm": "log"}, {}, "Did you mean 'sigma'"),
        ({"sigma": "lgo"}, {}, "Site 'sigma'.*Did you mean 'log'"),
        ({"sigma": "log"}, {}, "name="),
        ({"sigma_log": "exp"}, {}, "deterministic"),
        ({"sigma": reparam.Log}, {}, "is a class"),
        ({"sigma": jnp.log}, {}, "Bijection"),
        ({"sigma": []}, {}, "empty"),
        ({("a", "b"): "log"}, {}, "Joint"),
        ({"sigma": "softplus"}, {"jacobian": {"sigm": False}}, "Did you mean 'sigma'"),
        ({"sigma": "softplus"}, {"jacobian": "no"}, "True, False"),
        (["sigma"], {}, "dict"),
    ],
)
def test_bad_specs(spec, options, message):
    with pytest.raises(ReparamError, match=message):
        trace(apply(named_sites, spec, **options))


def test_name_chooses_the_new_site():
    assert "u" in trace(apply(named_sites, {"sigma": reparam.Log(name="u")}))


@pytest.mark.parametrize(
    "bounds",
    [
        {"low": -np.inf},
        {"low": np.array([-np.inf, 0.0])},
        {"high": jnp.array([np.inf, 2.0])},
        {"low": np.array([-np.inf, 0.0]), "high": np.array([np.inf, 2.0])},
    ],
)
def test_a_bound_that_is_infinite_at_some_elements(bounds):
    prior = dist.TruncatedNormal(1.0, 2.0, **bounds).expand([2])
    law = reparam.pushforward(prior, "unconstrain")
    u = np.linspace(-15, 15, 3001)[:, None] + np.zeros(2)
    density, x = np.exp(law.log_prob(u)), law.transform.inv(u)
    low, high = (np.asarray(bounds.get(n, s * np.inf)) for n, s in (("low", -1), ("high", 1)))
    close(density.sum(0) * 0.01, 1, 1e-3)
    close(
        (density * x).sum(0) * 0.01, stats.truncnorm.mean((low - 1) / 2, (high - 1) / 2, 1, 2), 1e-3
    )
