import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import expit
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer import Predictive, autoguide
from numpyro.infer.util import initialize_model, log_likelihood
from scipy import stats

import reparam
from reparam import Joint, ReparamError, apply
from tests.helpers import KEY, assert_mean, close, logp, run_nuts, run_svi, trace

SUM_AND_SHARE = Joint(
    lambda a, b: (a + b, a / (a + b)),
    lambda s, p: (s * p, s * (1 - p)),
    names=("s", "p"),
    supports=(constraints.positive, constraints.unit_interval),
)
LOGS = Joint(
    lambda a, b: (jnp.log(a / b), jnp.log(a + b)),
    lambda u, v: (jnp.exp(v) * expit(u), jnp.exp(v) * expit(-u)),
    names=("u", "v"),
)


def two_gammas():
    numpyro.sample("a", dist.Gamma(2, 1))
    numpyro.sample("b", dist.Gamma(3, 1))


@pytest.mark.parametrize(("jacobian", "mean"), [(True, 5), (False, 4)])
def test_sum_and_share(jacobian, mean):
    draws = run_nuts(
        apply(two_gammas, {("a", "b"): SUM_AND_SHARE}, jacobian=jacobian)
    ).get_samples()
    assert_mean(draws["a"] + draws["b"], mean)


def test_closed_form(tolerance):
    expected = stats.gamma.logpdf(4.0, 5) + stats.beta.logpdf(0.3, 2, 3)
    close(logp(apply(two_gammas, {("a", "b"): SUM_AND_SHARE}), s=4.0, p=0.3), expected, tolerance)


def test_under_an_autoguide():
    model = apply(two_gammas, {("a", "b"): LOGS})
    guide = autoguide.AutoNormal(model)
    draws = guide.sample_posterior(KEY, run_svi(model, guide).params, sample_shape=(4000,))
    assert abs((draws["a"] + draws["b"]).mean() - 5) < 0.2


@pytest.mark.slow
def test_surgical_deaths(x64):
    """Spiegelhalter's twelve hospitals, with a flat prior on the mean and on (a + b) ** -0.5."""
    operations = np.array([47, 148, 119, 810, 211, 196, 148, 215, 207, 97, 256, 360])
    deaths = np.array([0, 18, 8, 46, 8, 13, 9, 31, 14, 8, 29, 24])

    def model():
        a, b = (numpyro.sample(n, dist.ImproperUniform(constraints.positive, (), ())) for n in "ab")
        numpyro.factor("prior", -2.5 * jnp.log(a + b))
        numpyro.sample("deaths", dist.BetaBinomial(a, b, operations), obs=deaths)

    assert_mean(run_nuts(apply(model, {("a", "b"): LOGS})).get_samples()["v"], 4.307)


def plated(y=None):
    with numpyro.plate("i", 3):
        a = numpyro.sample("a", dist.Gamma(2, 1))
        middle = numpyro.sample("middle", dist.Normal(a, 1))
        b = numpyro.sample("b", dist.Gamma(3 + middle**2, 1 / a))
        numpyro.sample("y", dist.Normal(b, 1), obs=y)


def scanned(y=None):
    def step(carry, _):
        a = numpyro.sample("a", dist.Gamma(2 + carry, 1))
        return numpyro.sample("b", dist.Gamma(3, 1 / a)), None

    scan(step, 1.0, None, length=3)


MIXING = Joint(
    lambda a, b: (jnp.cumsum(jnp.log(a)), jnp.log(b) * (1 + a.sum())),
    lambda u, v: (a := jnp.exp(jnp.diff(u, prepend=0.0)), jnp.exp(v / (1 + a.sum()))),
    names=("u", "v"),
)


@pytest.mark.parametrize(("model", "joint"), [(plated, LOGS), (plated, MIXING), (scanned, LOGS)])
def test_against_a_dense_jacobian(model, joint, x64):
    uv, others = jnp.array([0.3, -0.2, 0.5, 0.1, 0.7, -0.4]), {"middle": jnp.ones(3)}
    a, b = joint.inverse(*jnp.split(uv, 2))
    jacobian = jax.jacfwd(lambda uv: jnp.concatenate(joint.inverse(*jnp.split(uv, 2))))(uv)
    expected = logp(model, 1.0, a=a, b=b, **others) + jnp.linalg.slogdet(jacobian)[1]
    changed = apply(model, {("a", "b"): joint})
    close(jax.jit(lambda uv: logp(changed, 1.0, u=uv[:3], v=uv[3:], **others))(uv), expected, 1e-9)


def test_prior_predictive_and_likelihood():
    model = apply(plated, {("a", "b"): LOGS})
    draws = Predictive(model, num_samples=4000)(KEY)
    assert_mean(draws["b"][:, 0], 2 * 4 + 24)  # E[a (3 + 1 + a^2)]
    close(draws["v"], np.log(draws["a"] + draws["b"]))
    assert [f.name for f in trace(model)["u"]["cond_indep_stack"]] == ["i"]
    for names in (("u", "v", "middle"), ("a", "b", "middle"), ("a", "b", "u", "v", "middle")):
        found = log_likelihood(model, {name: draws[name][:5] for name in names}, 1.0)
        assert list(found) == ["y"]
        close(found["y"], stats.norm.logpdf(1.0, draws["b"][:5]), 1e-3)


def test_pins_and_initial_values():
    model = apply(two_gammas, {("a", "b"): LOGS})
    assert list(trace(handlers.condition(model, {"b": 7.0}))) == ["a", "b"]
    for values in ({"a": 1.0, "b": 1.0}, {"u": 0.0, "v": np.log(2)}):
        info = initialize_model(KEY, model, init_strategy=reparam.init_to_value(values=values))
        close(info.param_info.z["v"], np.log(2))


@pytest.mark.slow
def test_a_later_bound_that_depends_on_an_earlier_site():
    def model():
        numpyro.sample("b", dist.Uniform(0, numpyro.sample("a", dist.Gamma(2, 1))))

    right = Joint(
        lambda a, b: (jnp.log(a), jnp.log(b / (a - b))),
        lambda u, v: (jnp.exp(u), jnp.exp(u) * expit(v)),
        names=("u", "v"),
    )
    assert_mean(run_nuts(apply(model, {("a", "b"): right})).get_samples()["b"], 1.0)
    with pytest.raises(ReparamError, match="outside the support"):
        trace(apply(model, {("a", "b"): LOGS}))


def test_an_enumerated_parent():
    def model():
        z = numpyro.sample("z", dist.Bernoulli(0.25), infer={"enumerate": "parallel"})
        numpyro.sample("a", dist.Gamma(2.0 + 2 * z, 1))
        numpyro.sample("b", dist.Gamma(3, 1))

    assert_mean(run_nuts(apply(model, {("a", "b"): LOGS})).get_samples()["a"], 2.5)


def test_a_large_plate_needs_no_dense_jacobian():
    def model():
        with numpyro.plate("i", 5000):
            two_gammas()

    u = jnp.zeros(5000)
    one = logp(apply(two_gammas, {("a", "b"): LOGS}), u=0.0, v=0.0)
    close(logp(apply(model, {("a", "b"): LOGS}), u=u, v=u), 5000 * one)
    mixing = Joint(
        lambda a, b: (jnp.log(a), jnp.log(b)[::-1]),
        lambda u, v: (jnp.exp(u), jnp.exp(v)[::-1]),
        names=("u", "v"),
    )
    with pytest.raises(ReparamError, match="dense autodiff Jacobian"):
        trace(apply(model, {("a", "b"): mixing}))


@pytest.mark.parametrize(
    ("sites", "joint", "message"),
    [
        ("ab", SUM_AND_SHARE.replace(supports=LOGS.supports), "outside the support"),
        (
            "ab",
            Joint(lambda a, b: (a + b, 2 * (a + b)), lambda u, v: (u / 2, v / 4), names=("u", "v")),
            "collapses",
        ),
        ("ab", Joint(lambda a, b: a + b, lambda u: (u / 2, u / 2), names=("u",)), "collapses"),
        ("ab", LOGS.replace(inverse=lambda u, v: (jnp.exp(u), jnp.exp(v))), "round trip"),
        ("ab", LOGS.replace(forward=lambda a: a), "raised TypeError"),
        ("ac", LOGS, "missing from the Joint"),
    ],
)
def test_refusals(sites, joint, message):
    with pytest.raises(ReparamError, match=f"Site .*{message}"):
        trace(apply(two_gammas, {tuple(sites): joint}))
