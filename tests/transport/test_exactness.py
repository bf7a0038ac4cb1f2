"""Any pseudo-observations give a bijection: checked with random ones, against autodiff."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints, transforms
from numpyro.infer import Predictive

import reparam
from reparam.target import Target
from reparam.transport.coordinates import Coordinates
from reparam.transport.plan import plan_blocks
from reparam.transport.transported import Transported
from tests.helpers import KEY, assert_exact, close


def location_scale():
    scale = sample("scale", dist.HalfCauchy())
    with plate("outer", 2):
        a = sample("a", dist.StudentT(3, 0, scale))
        with plate("inner", 3):
            sample("b", dist.LogNormal(a, scale))
            sample("c", dist.Laplace(a, scale))


def multivariate():
    scale, root = sample("scale", dist.HalfNormal()), sample("root", dist.LKJCholesky(2))
    with plate("group", 3):
        sample("b", dist.MultivariateNormal(0.5, scale_tril=scale * root))
    sample("f", dist.MultivariateStudentT(4, jnp.zeros(9), scale * jnp.tri(9)))
    sample("walk", dist.GaussianRandomWalk(scale, 4))


def positive_and_bounded():
    count = sample("count", dist.ImproperUniform(constraints.positive, (), ()))
    sample("bounded", dist.Uniform(0, count))
    with plate("group", 2):
        sample("gamma", dist.Gamma(count, 2))
        sample("beta", dist.Beta(count, 2))
        sample("half", dist.HalfNormal(count))
        sample("shares", dist.Dirichlet(count * jnp.ones(3)))


def truncated_and_structured():
    loc, scale = sample("loc", dist.Normal()), sample("scale", dist.HalfNormal())
    with plate("group", 2):
        sample("left", dist.TruncatedNormal(loc, scale, low=0.0))
        sample("right", dist.TruncatedCauchy(loc, scale, high=1.0))
        sample("both", dist.TruncatedNormal(loc, scale, low=-1.0, high=2.0))
        layers = [transforms.AffineTransform(loc, scale), transforms.ExpTransform()]
        sample("by_hand", dist.TransformedDistribution(dist.Normal(), layers))
        sample("zero_sum", dist.ZeroSumNormal(scale, (3,)))
    ring = 1 - np.eye(3)
    sample("dense", dist.CAR(loc, 0.5, scale, ring))
    sample("sparse", dist.CAR(loc, 0.5, scale, ring, is_sparse=True))
    sample("matrix", dist.MatrixNormal(jnp.zeros((2, 3)), scale * jnp.tri(2), jnp.tri(3)))


def large_sites():
    scale = sample("scale", dist.HalfNormal())
    sample("root", dist.Gamma(1e-3, 1e-3).expand([8]).to_event())
    field = sample("field", dist.ImproperUniform(constraints.ordered_vector, (), (9,)))
    factor("smooth", dist.Normal(0, scale).log_prob(jnp.diff(field)))
    with plate("group", 10):
        sample("unknown", dist.Kumaraswamy(scale, 2.0))


def large_sites_in_scan():
    scale = sample("scale", dist.HalfNormal())

    def step(previous, y):
        with plate("i", 2):
            x = previous + scale * sample("shock", dist.Normal())
            level = sample("level", dist.TruncatedNormal(x, scale, low=jnp.zeros(2)))
            layer = transforms.AffineTransform(level, scale * jnp.ones(2))
            standard = dist.Normal(jnp.zeros(2), 1.0)
            by_hand = sample("by_hand", dist.TransformedDistribution(standard, layer))
            sample("y", dist.Normal(by_hand), obs=y)
        return x, None

    scan(step, jnp.zeros(2), jnp.arange(8.0).reshape(4, 2))
    with plate("group", 5):
        sample("pairs", dist.MultivariateNormal(jnp.ones(2), jnp.eye(2)))


def in_control_flow():
    scale = sample("scale", dist.HalfNormal())

    def step(previous, y):
        with plate("i", 2):
            x = sample("x", dist.Normal(0.8 * previous, scale))
            sample("y", dist.Normal(x), obs=y)
        return x, None

    scan(step, jnp.zeros(2), jnp.arange(6.0).reshape(3, 2))
    cond(
        True,
        lambda _: sample("c", dist.Normal(1.0, scale)),
        lambda _: sample("c", dist.Normal(2.0, scale)),
        None,
    )


def backwards():
    scale = sample("scale", dist.HalfNormal())

    def step(after, y):
        x = sample("x", dist.Gamma(2, scale / after))
        sample("y", dist.Normal(x), obs=y)
        return x, None

    scan(step, 1.0, jnp.arange(4.0), reverse=True)


def weighted():
    scale = sample("scale", dist.HalfNormal())
    with handlers.scale(scale=2.5), plate("i", 2):
        sample("a", dist.Gamma(2, scale))
        with handlers.mask(mask=np.array([True, False])):
            sample("b", dist.Gamma(3, scale))


def enumerated():
    scale = sample("scale", dist.HalfNormal())
    with plate("i", 2):
        z = sample("z", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        sample("x", dist.Normal(2.0 * z, scale))
        sample("free", dist.Normal(0, scale))


MODELS = [location_scale, multivariate, positive_and_bounded, in_control_flow, weighted, enumerated]
MODELS += [
    backwards,
    reparam.apply(positive_and_bounded, {"shares": "unconstrain"}),
    reparam.apply(multivariate, {"root": "unconstrain"}),
    truncated_and_structured,
    large_sites,
    large_sites_in_scan,
    reparam.apply(large_sites, {"root": "softplus", "unknown": "logit"}),
    reparam.apply(weighted, {"scale": "softplus", "b": "precision_to_scale"}),
    reparam.apply(
        positive_and_bounded,
        {
            ("count", "half"): reparam.Joint(
                lambda c, h: (jnp.log(c), jnp.log(h / c)),
                lambda u, v: (jnp.exp(u), jnp.exp(u + v)),
                names=("u", "v"),
            ),
            "gamma": "log",
        },
    ),
]


def random_coordinates(target, rng, active=1.0):
    def shaken(block):
        old = block.observations
        noise = {
            name: 0.3 * rng.normal(size=getattr(old, name).shape)
            for name in ("mean", "slopes", "pulls", "rates", "bends")
        }
        limits = rng.choice([0.0, 0.6], old.limits.shape)
        factors = {"shares": np.array([0.3, 0.8]), "powers": np.array([1.0, -1.0])}
        block = block.replace(observations=old.replace(limits=limits, **factors, **noise))
        return block.replace(active=np.array(active)) if hasattr(block, "active") else block

    blocks = {name: shaken(b) for name, b in plan_blocks(target.structure, local=True).items()}
    return Coordinates(target.layout, blocks, reparam.Stack(event_dim=1))


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_change_of_variables(model, x64):
    target, rng = Target.of(model), np.random.default_rng(0)
    assert_exact(target, [random_coordinates(target, rng, active) for active in (1.0, 0.0)], rng)


PRIORS = {
    "normal": lambda s: dist.Normal(0, s).expand([3]),
    "masked": lambda s: dist.Normal(0, s).expand([3]).mask(np.array([False, True, True])),
    "flat": lambda s: dist.Normal(0, s).expand([3]).mask(False),
    "gamma": lambda s: dist.Gamma(2, s).expand([3]),
    "unknown": lambda s: dist.Kumaraswamy(2, s).expand([3]),
    "multivariate": lambda s: dist.MultivariateNormal(0.3, scale_tril=s * jnp.tri(3)),
    "masked multivariate": lambda s: dist.MultivariateNormal(0.3, s * jnp.eye(3)).mask(False),
    "walk": lambda s: dist.GaussianRandomWalk(s, 3),
}


def with_prior(name, weight=None):
    def model():
        scale = sample("scale", dist.HalfNormal())
        with handlers.scale(scale=weight) if weight else nullcontext():
            sample("x", PRIORS[name](scale))

    return model


@pytest.mark.parametrize(
    "fitted_for",
    ["normal", *(pytest.param(p, marks=pytest.mark.slow) for p in ("multivariate", "walk"))],
)
def test_coordinates_follow_the_prior_that_the_model_has_now(fitted_for, x64):
    rng = np.random.default_rng(0)
    coordinates = random_coordinates(Target.of(with_prior(fitted_for)), rng)
    for model in (*map(with_prior, PRIORS), with_prior(fitted_for, 2.5)):
        assert_exact(Target.of(model), [coordinates], rng)


def test_coordinates_follow_a_jacobian_that_is_now_dropped(x64):
    rng = np.random.default_rng(0)
    right, wrong = (
        Target.of(reparam.apply(location_scale, {"b": "log"}, jacobian=j)) for j in (True, False)
    )
    assert_exact(wrong, [random_coordinates(right, rng)], rng)


def test_a_support_of_another_dimension_is_refused():
    coordinates = random_coordinates(Target.of(with_prior("normal")), np.random.default_rng(0))
    shares = Target.of(
        lambda: sample("x", dist.Dirichlet(sample("scale", dist.HalfNormal()) * jnp.ones(3)))
    )
    with pytest.raises(reparam.ReparamError, match=r"Site 'x'.*support"):
        jax.jit(lambda w: coordinates.log_density(shares, w))(jnp.zeros(4))


def rates():
    sample("x", dist.Gamma(3, sample("rate", dist.Gamma(3, 1))))


@pytest.mark.parametrize(
    "model",
    [in_control_flow, large_sites_in_scan, reparam.apply(rates, {"x": "log"})],
    ids=["scan", "large", "registered"],
)
def test_prior_draws_and_their_coordinates_agree(model):
    coordinates = random_coordinates(Target.of(model), np.random.default_rng(0))
    coordinates = coordinates.replace(
        transform=reparam.flows.ElementwiseAffine(coordinates.layout.dim)
    )
    moved = Transported(model, coordinates, "z")
    prior = Predictive(moved, num_samples=5)(KEY)
    again = Predictive(moved, {"z": prior.pop("z")})(KEY)
    for name in prior.keys() - {"y"}:
        close(again[name], prior[name], 1e-3)


def test_alike_sites_share_one_exact_block(x64):
    def model():
        scale, level = sample("scale", dist.HalfNormal()), 0.0
        for i in range(7):
            level = sample(f"level {i}", dist.Normal(level, scale))
        for i in range(12):
            sample(f"rate {i}", dist.Gamma(2, scale).expand([1 + i % 3]))
        sample("y", dist.Normal(sample("last", dist.Laplace(level, scale))), obs=1.0)

    target, rng = Target.of(model), np.random.default_rng(0)
    coordinates = random_coordinates(target, rng)
    assert [len(block.sites) for block in coordinates.blocks.values()] == [7, 12, 1]
    assert_exact(target, [coordinates], rng)
