"""Maps are checked where the prior has mass, and vague priors are not held against them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer import Predictive
from scipy import special, stats

import reparam
from reparam import Bijection, Joint, ReparamError, apply
from reparam.densities.mass import SCORES, locate
from reparam.model import map_checks
from tests.helpers import KEY, close, free_logp, logp, one_site, trace

SIZES = np.geomspace(1e-9, 1e9, 100)
JITTERED = Bijection(jnp.log, lambda u: jnp.exp(u) + 1e-6)
SOFTPLUS = Bijection(lambda x: jnp.log(jnp.exp(x) - 1), lambda y: jnp.log(1 + jnp.exp(y)))


class Capped(reparam.Transform):
    """Its log-determinant is wrong beyond 100."""

    def forward_and_log_det(self, x):
        return jnp.arcsinh(x), -jnp.log(jnp.minimum(jnp.hypot(x, 1), 100))

    def inverse_and_log_det(self, y):
        return jnp.sinh(y), jnp.log(jnp.minimum(jnp.cosh(y), 100))


class Unlisted(dist.Distribution):
    """A family that declares no fields, and that no table knows."""

    support = constraints.real

    def __init__(self, centre):
        self.centre = centre
        super().__init__()

    def log_prob(self, x):
        return -jnp.abs(x - self.centre) - np.log(2)


def observed(prior):
    return lambda: numpyro.sample("y", dist.Normal(numpyro.sample("x", prior)), obs=1.0)


def start(model, *args):
    """Trace the model, as a sampler does first."""
    strategy = handlers.substitute(
        handlers.seed(model, 0), substitute_fn=numpyro.infer.init_to_feasible
    )
    return jax.eval_shape(lambda: strategy(*args))


@pytest.mark.parametrize(
    ("prior", "law", "to_value"),
    [
        (dist.Normal(-1e6, 1e-3), stats.norm(-1e6, 1e-3), lambda t: t),
        (dist.Cauchy(0.0, 1e9), stats.cauchy(0, 1e9), lambda t: t),
        (dist.Exponential(1e9), stats.expon(scale=1e-9), np.exp),
        (dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 1e5)), None, np.exp),
        (dist.Cauchy(SIZES, SIZES), stats.cauchy(SIZES, SIZES), lambda t: t),
        (dist.Gamma(0.5, SIZES), stats.gamma(0.5, scale=1 / SIZES), np.exp),
        (dist.LogNormal(np.log(SIZES), 2.0), stats.lognorm(2, scale=SIZES), np.exp),
        (dist.Beta(np.array([0.5, 300.0]), 2.0), stats.beta([0.5, 300], 2), special.expit),
        (Unlisted(4e5), stats.laplace(4e5), lambda t: t),
    ],
)
def test_quantiles_come_from_the_density_alone(prior, law, to_value, x64):
    index = np.arange(len(SCORES)).reshape(-1, *(1,) * len(prior.shape()))
    x = to_value(locate(prior).at(index)[0])
    below = 2 * stats.t.cdf(x / 1e5, 3) - 1 if law is None else law.cdf(x)
    close(stats.norm.ppf(below)[6:-6] - SCORES[index][6:-6], 0, 0.25)


@pytest.mark.parametrize(
    ("prior", "transform", "cause"),
    [
        (dist.Normal(-100.0, 15), "exp", "float32 cannot recover.*enable_x64"),
        (dist.Normal(10.0, 3), Bijection(jnp.tanh, jnp.arctanh), "cannot recover"),
        (dist.Normal(np.append(np.zeros(99_999), 200.0), 1), "exp", "cannot recover"),
        (dist.MultivariateNormal(np.array([0.0, 200]), np.eye(2)), "exp", "cannot recover"),
        (Unlisted(-200.0), "exp", "cannot recover"),
        (dist.Normal(1e6, 1e-3), Bijection(jnp.arcsinh, jnp.sinh), "too coarse|cannot recover"),
        (dist.LogNormal(np.log(1e-6), 1), JITTERED, "round trip"),
        (dist.Exponential(1.0), JITTERED, "round trip"),
        (dist.Gamma(0.001, 0.001), JITTERED, "round trip"),
        (dist.Normal(500.0, 100), Capped(), "log-determinant"),
    ],
)
def test_refused_where_the_mass_is(prior, transform, cause):
    with pytest.raises(ReparamError, match=f"Site 'x': .*({cause})"):
        start(apply(observed(prior), {"x": transform}))


def test_the_precision_in_use_decides(x64):
    model = apply(one_site(dist.Normal(-100.0, 15)), {"x": "exp"})
    close(free_logp(model, x_exp=-130.0), stats.norm.logpdf(-130, -100, 15), 1e-9)


@pytest.mark.parametrize(
    ("prior", "transform"),
    [
        (dist.Gamma(0.001, 0.001), "precision_to_scale"),
        (dist.Gamma(0.001, 0.001), Bijection(jnp.log, jnp.exp)),
        (dist.Normal(0.0, 1e3), "exp"),
        (dist.HalfCauchy(5.0), SOFTPLUS),
        (dist.Exponential(1.0), SOFTPLUS),
        (dist.LogNormal(0.0, 1.0), JITTERED),
    ],
)
def test_sound_enough_maps_keep_their_density(prior, transform):
    stack = reparam.Stack(transform, name="u")
    x, log_det = stack.inverse_and_log_det(jnp.array(0.7))
    close(logp(apply(observed(prior), {"x": stack}), u=0.7), logp(observed(prior), x=x) + log_det)


@pytest.mark.parametrize("prior", [dist.Normal(0.0, 1e3), dist.Weibull(30.0, 1.5), dist.Cauchy()])
def test_without_data_a_vague_prior_is_the_answer(prior):
    with pytest.raises(ReparamError, match="cannot recover"):
        start(apply(one_site(prior), {"x": "exp"}))


def test_data_may_follow_in_a_larger_model():
    def model():
        scale = numpyro.sample("scale", dist.HalfNormal())
        x = apply(one_site(dist.Cauchy()), {"x": "exp"})()
        numpyro.sample("y", dist.Normal(x, scale), obs=0.0)

    expected = stats.halfnorm.logpdf(1) + stats.cauchy.logpdf(0) + stats.norm.logpdf(0)
    close(logp(model, scale=1.0, x_exp=1.0), expected)


def test_prior_draws_are_checked_too():
    model = apply(observed(dist.Normal(1000.0, 1)), {"x": "exp"})
    with pytest.raises(ReparamError, match=r"Site 'x': .*cannot recover"):
        Predictive(model, num_samples=2)(KEY)


def test_a_lenient_run_does_not_excuse_a_later_one():
    def in_a_scan():
        def step(carry, _):
            return carry, numpyro.sample("x", dist.Normal(1000.0, 1))

        scan(step, 0.0, None, length=2)

    def larger(part):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()) + part()), obs=0.0)

    scanned = apply(in_a_scan, {"x": "exp"})
    Predictive(scanned, num_samples=2)(KEY)
    part = apply(one_site(dist.Cauchy()), {"x": "exp"})
    trace(lambda: larger(part))
    for model in (scanned, part):
        with pytest.raises(ReparamError, match=r"Site 'x': .*cannot recover"):
            start(model)


def test_prior_draws_are_not_clamped():
    x = Predictive(apply(observed(dist.Normal(0.0, 1e3)), {"x": "exp"}), num_samples=1000)(KEY)["x"]
    assert stats.kstest(x, stats.norm(0, 1e3).cdf).pvalue > 0.001


def hierarchy(loc, scale):
    x = numpyro.sample("x", dist.Normal(numpyro.sample("mu", dist.Normal(loc, scale)), 5.0))
    numpyro.sample("y", dist.Normal(x), obs=1.0)


def test_parents_and_new_data_move_the_mass(monkeypatch):
    model, calls, find_loss = apply(hierarchy, {"x": "exp"}), [], map_checks.find_loss
    monkeypatch.setattr(
        map_checks, "find_loss", lambda *a, **k: calls.append(1) or find_loss(*a, **k)
    )
    for _ in range(3):
        start(model, 0.0, 1.0)
    assert len(calls) == 1
    start(model, -100.0, 1e4)
    with pytest.raises(ReparamError, match="Site 'x'"):
        start(model, -100.0, 1.0)
    with pytest.raises(ReparamError, match="Site 'x'"):
        start(handlers.condition(apply(hierarchy, {"x": "exp"}), {"mu": -100.0}), 0.0, 1.0)


def sum_and_share(total, jitter=0.0):
    return Joint(
        lambda a, b: (a + b, a / (a + b)),
        lambda t, s: (t * s + jitter, t * (1 - s)),
        names=("t", "s"),
        supports=(total, constraints.unit_interval),
    )


@pytest.mark.parametrize(
    ("prior", "joint", "cause"),
    [
        (dist.Uniform(0, 100), sum_and_share(constraints.positive), "inverse.*outside the support"),
        (dist.Gamma(50, 1), sum_and_share(constraints.interval(0, 100)), "outside the support"),
        (dist.Gamma(3, 3e6), sum_and_share(constraints.positive, 1e-6), "round trip"),
    ],
)
def test_a_joint_is_checked_in_both_directions(prior, joint, cause):
    model = apply(lambda: [numpyro.sample(name, prior) for name in "ab"], {("a", "b"): joint})
    with pytest.raises(ReparamError, match=rf"Site \('a', 'b'\): .*{cause}"):
        start(model)


def test_a_value_outside_its_support_is_not_moved_in():
    # The inverse is wrong only in a sliver that no check visits.
    def inverse(u):
        return jnp.where(jnp.abs(u - 1.2345) < 1e-4, -u, jnp.exp(u))

    prior = dist.HalfNormal(1.0, validate_args=False)
    for spec in (
        {"x": Bijection(jnp.log, inverse, name="u")},
        {("x",): Joint(jnp.log, inverse, names=("u",))},
    ):
        model = apply(one_site(prior), spec)
        assert logp(model, u=1.2345) == -np.inf
        close(trace(model, u=1.2345)["x"]["value"], -1.2345)


def test_a_density_does_not_rise_past_the_largest_float():
    law = reparam.pushforward(dist.FoldedDistribution(dist.StudentT(3.0)), "log")
    assert law.log_prob(1e3) == -np.inf


def test_pushforward_is_checked_too():
    with pytest.raises(ReparamError, match="round trip"):
        reparam.pushforward(dist.LogNormal(np.log(1e-6), 1), JITTERED)


@pytest.mark.parametrize("wrong", [False, True])
def test_a_map_that_closes_over_a_latent_waits_for_numbers(wrong):
    def model():
        s = numpyro.sample("s", dist.LogNormal())
        own = Bijection(lambda x: s * x, lambda y: y / s + wrong, name="u")
        apply(one_site(dist.Normal()), {"x": own})()

    ours = jax.jit(jax.value_and_grad(lambda s: logp(model, s=s, u=1.0)))(2.0)[0]
    if wrong:
        with pytest.raises(ReparamError, match="round trip"):
            trace(model)
    else:
        close(ours, stats.lognorm.logpdf(2, 1) + stats.norm.logpdf(1, scale=2))
        close(logp(model, s=2.0, u=1.0), ours)


def test_arguments_of_any_kind():
    model = apply(lambda labels, key: numpyro.sample("x", dist.Gamma(len(labels))), {"x": "log"})
    close(logp(model, np.array(["a", "b"]), KEY, x_log=0.0), -1)
    close(logp(model, np.array([None, "b"]), jax.random.key(0), x_log=0.0), -1)
