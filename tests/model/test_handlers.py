"""The original name keeps working under every NumPyro handler."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import Predictive, Trace_ELBO, autoguide, init_to_median, init_to_value
from numpyro.infer.util import initialize_model, log_likelihood
from numpyro.primitives import _PYRO_STACK
from scipy import stats

import reparam
from reparam import ReparamError, apply
from tests.helpers import (
    KEY,
    assert_mean,
    close,
    free_logp,
    logp,
    one_site,
    run_nuts,
    run_svi,
    trace,
)


def plain(y=None):
    x = numpyro.sample("x", dist.Gamma(3, 2))
    numpyro.sample("y", dist.Normal(x, 1), obs=y)
    return x


applied = apply(plain, {"x": "log"})


@reparam.apply(spec={"x": "log"})
def decorated():
    numpyro.sample("x", dist.Gamma(3, 2))


def log_gamma(u):
    return stats.gamma.logpdf(np.exp(u), 3, scale=0.5) + u


@pytest.mark.parametrize("pin", [handlers.condition, handlers.do, handlers.substitute])
def test_outer_pins(pin):
    assert handlers.seed(pin(applied, {"x": 7.0}), 0)() == 7
    assert "x_log" not in trace(pin(applied, {"x": 7.0}))


def test_pins_by_function_and_through_a_scope():
    pinned = handlers.condition(
        handlers.scope(applied, "s"), condition_fn=lambda site: {"s/x": 7.0}.get(site["name"])
    )
    assert handlers.seed(pinned, 0)() == 7


def test_observed_sites_are_left_alone():
    sites = trace(apply(handlers.condition(plain, {"x": 7.0}), {"x": "log", "y": "exp"}), 1.0)
    assert list(sites) == ["x", "y"]
    assert sites["x"]["is_observed"]


@pytest.mark.parametrize("stale", [{}, {"x_log": jnp.zeros(1000)}])
def test_predictive_follows_the_original_name(stale):
    assert_mean(Predictive(applied, {"x": jnp.full(1000, 7.0), **stale})(KEY)["y"], 7.0)


def test_densities_at_the_original_name():
    close(logp(applied, 1.0, x=2.0), logp(plain, 1.0, x=2.0))
    draws = {"x": jnp.array([1.0, 2.0])}
    found = log_likelihood(applied, draws, 1.0)
    assert list(found) == ["y"]
    close(found["y"], stats.norm.logpdf(1.0, [1, 2]))


def test_a_hand_written_guide_on_the_original_name():
    def guide(y):
        numpyro.sample("x", dist.LogNormal(0.1, 0.3))

    close(*(Trace_ELBO().loss(KEY, {}, model, guide, 1.0) for model in (applied, plain)))


@pytest.mark.parametrize("strategy", [init_to_value, reparam.init_to_value])
@pytest.mark.parametrize("twice", [False, True])
def test_init_to_value(strategy, twice):
    model = apply(applied, {"x_log": reparam.Affine(1, 2, name="v")}) if twice else applied
    info = initialize_model(
        KEY, model, init_strategy=strategy(values={"x": 7.0}), model_args=(1.0,)
    )
    close(info.postprocess_fn(info.param_info.z)["x"], 7.0)


def test_an_initial_value_outside_the_support_is_refused():
    with pytest.raises(ReparamError, match=r"Site 'x'.*outside"):
        initialize_model(KEY, applied, init_strategy=reparam.init_to_value(values={"x": -1.0}))


def test_other_init_strategies_pin_nothing():
    def own(site=None):
        return init_to_median(site) if site["type"] == "sample" else None

    assert "x_log" in trace(handlers.substitute(handlers.seed(applied, 0), substitute_fn=own))


def test_sample_arguments_are_kept():
    def model():
        return numpyro.sample("x", dist.Gamma(3, 2), sample_shape=(3,), infer={"a": 1}, rng_key=KEY)

    site = trace(apply(model, {"x": "log"}))["x_log"]
    assert site["value"].shape == (3,)
    assert site["infer"] == {"a": 1}
    close(handlers.seed(apply(model, {"x": "log"}), 5)(), jnp.exp(site["value"]))


def test_one_scope_prefix():
    inner = apply(handlers.scope(plain, "s"), {"s/x": "log"})
    assert (
        list(trace(inner)) == list(trace(handlers.scope(applied, "s"))) == ["s/x_log", "s/x", "s/y"]
    )


STRETCH = reparam.flows.ElementwiseAffine(2).replace(loc=np.ones(2), log_scale=np.array([0.3, -1]))


def chain():
    def step(previous, _):
        with numpyro.plate("i", 2):
            x = numpyro.sample("x", dist.Uniform(0.5 * previous, previous + 1))
        return x, None

    scan(step, jnp.ones(2), None, length=4)


@pytest.mark.parametrize("transform", ["logit", "log", ["logit", STRETCH]])
def test_inside_scan(transform, x64):
    model = apply(chain, {"x": reparam.Stack(transform, name="u")})
    u = trace(model)["u"]["value"]

    def values(u):
        return trace(model, u=u)["x"]["value"]

    log_det = jnp.linalg.slogdet(jax.jacfwd(values)(u).reshape(8, 8))[1]
    close(logp(model, u=u), logp(chain, x=values(u)) + log_det, 1e-9)
    close(logp(model, x=values(u)), logp(chain, x=values(u)), 1e-9)


def walk():
    scan(lambda x, _: (numpyro.sample("x", dist.Normal(x + 1, 2)), None), 0.0, None, length=3)


@pytest.mark.slow
def test_scan_under_nuts_and_svi():
    model = apply(walk, {"x": "non_centered"})
    assert_mean(run_nuts(model).get_samples()["x"][:, 2], 3.0)
    guide = autoguide.AutoNormal(model)
    close(run_svi(model, guide).params["x_standard_auto_scale"], np.ones(3), 0.05)


def test_weights_outside_a_scan_are_refused():
    with pytest.raises(ReparamError, match=r"Site 'x'.*into the body"):
        trace(handlers.scale(apply(walk, {"x": "non_centered"}), 2.0))


def branching(which):
    def branch(rate):
        return lambda _: numpyro.sample("x", dist.Gamma(3.0, rate))

    x = cond(which, branch(2.0), branch(5.0), None)
    numpyro.sample("y", dist.Normal(x, 1), obs=1.0)


def test_inside_cond():
    model = apply(branching, {"x": "log"})
    expected = log_gamma(0.3) + stats.norm.logpdf(1.0, np.exp(0.3))
    close(free_logp(model, True, x_log=0.3), expected)
    guide = handlers.trace(
        lambda: numpyro.sample("x_log", dist.Delta(0.3), rng_key=KEY)
    ).get_trace()
    close(logp(handlers.replay(handlers.seed(model, 0), guide), True), expected)


WEIGHTS = {
    "scale": lambda model: handlers.scale(model, 2.5),
    "mask": lambda model: handlers.mask(model, jnp.array([True, False, True])),
}


@pytest.mark.parametrize("weigh", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("outside", [False, True])
def test_weighted_sites_keep_the_posterior_that_nuts_gives_the_plain_model(weigh, outside):
    model, spec = one_site(dist.Gamma(3, 2).expand([3])), {"x": "precision_to_scale"}
    changed = weigh(apply(model, spec)) if outside else apply(weigh(model), spec)
    u = jnp.array([0.3, -0.4, 0.9])
    close(free_logp(changed, x_scale=u), free_logp(weigh(model), x=-2 * u) + 3 * np.log(2))


def test_an_elbo_scaled_on_both_sides_is_the_same_elbo():
    def guide(y):
        numpyro.sample("x_log", dist.Normal(0.1, 0.3))

    whole = Trace_ELBO().loss(KEY, {}, applied, guide, 1.0)
    scaled = Trace_ELBO().loss(
        KEY, {}, handlers.scale(applied, 0.1), handlers.scale(guide, 0.1), 1.0
    )
    close(scaled, 0.1 * whole)


def test_subsampling_scales_the_jacobian_with_the_prior():
    def model():
        with numpyro.plate("i", 10, subsample_size=2):
            numpyro.sample("x", dist.Gamma(3, 2))

    u = np.array([0.3, -0.2])
    close(logp(handlers.seed(apply(model, {"x": "log"}), 0), x_log=u), 5 * log_gamma(u).sum())


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["log", "non_centered"])
def test_an_enumerated_parent(transform):
    def model():
        with numpyro.plate("i", 2):
            z = numpyro.sample("z", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            numpyro.sample("x", dist.LogNormal(1.0 * z, 0.5 + 0.2 * z))

    x = run_nuts(apply(model, {"x": transform})).get_samples()["x"]
    assert x.shape == (4000, 2)
    assert_mean(np.log(x[:, 0]), 0.3)
    assert_mean(np.log(x[:, 1]) ** 2, 0.7 * 0.25 + 0.3 * 1.49)


@pytest.mark.parametrize("model", [applied, decorated])
def test_pickle(model):
    close(trace(pickle.loads(pickle.dumps(model)))["x"]["value"], trace(model)["x"]["value"])


def test_applying_twice_keeps_the_tails():
    once = apply(one_site(dist.Gamma(0.001, 0.001)), {"x": "precision_to_scale"})
    close(free_logp(apply(once, {"x_scale": "log"}), x_scale_log=50.0), -6.3209, 1e-4)
    with pytest.raises(ReparamError, match="already has a transform"):
        trace(apply(once, {"x": "log"}))


def test_an_exception_in_mid_model_does_no_harm():
    def model(fail):
        numpyro.sample("x", dist.Gamma(3, 2))
        if fail:
            raise KeyError

    changed = apply(model, {"x": "log"})
    with pytest.raises(KeyError):
        trace(changed, True)
    assert not _PYRO_STACK
    close(logp(changed, False, x_log=0.3), log_gamma(0.3))


def test_no_recompilation():
    traces = []

    def model():
        traces.append(1)
        plain(1.0)

    changed = apply(model, {"x": reparam.Bijection(jnp.log, jnp.exp)})
    density = jax.jit(logp, static_argnums=0)
    density(changed, x_coordinate=0.1)
    density(changed, x_coordinate=0.2)
    assert len(traces) == 1
