"""However a Gaussian model is written, the block makes it standard normal at any hyperparameters.

Then the score of `w` is `-w`, and the score comes from autodiff of the model itself.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints

import reparam
from reparam.target import Target
from reparam.transport.coordinates import Coordinates
from reparam.transport.joint.curvature import Curvature
from reparam.transport.joint.fitting import NoBlockError, fit_joint
from tests.helpers import assert_exact

N = 56
DATA = np.random.default_rng(0).normal(size=(3, N))
Y, RING = DATA[0].cumsum() / 3, np.random.default_rng(1).permutation(N)


def flat(support=constraints.real, size=N):
    return dist.ImproperUniform(support, (), (size,))


def standard(name, size=N):
    return sample(name, dist.Normal().expand([size]).to_event())


def scale(name):
    return sample(f"h_{name}", dist.HalfNormal())


def observe(mean):
    sample("y", dist.Normal(sample("level", dist.Normal(1, 3)) + mean, scale("y")), obs=Y)


def random_walk():
    observe(sample("x", dist.GaussianRandomWalk(scale("x"), N)))


def in_scan():
    spread = sample("h_log", dist.Normal())

    def step(previous, _):
        return (x := sample("x", dist.Normal(previous, jnp.exp(spread)))), x

    observe(scan(step, 0.0, None, length=N, reverse=True)[1])


def with_factor():
    x, precision = sample("x", flat()), sample("h_precision", dist.Gamma(2, 2))
    factor("walk", (N - 2) / 2 * jnp.log(precision) - precision * (jnp.diff(x, 2) ** 2).sum() / 2)
    observe(x)


def non_centered():
    slope = sample("h_slope", dist.Uniform(0, 2)) * jnp.cumsum(standard("bends"))
    observe(jnp.cumsum(slope + jnp.exp(sample("h_log", dist.Normal())) * standard("steps")))


def non_centered_season():
    def step(recent, shock):
        return jnp.append(recent[1:], now := shock - recent.sum()), now

    observe(jax.lax.scan(step, standard("first", 3), scale("x") * standard("shocks"))[1])


def autoregression():
    rho, spread, x = sample("h_rho", dist.Uniform(-1, 1)), scale("x"), sample("x", flat())
    factor("first", dist.Normal(0, spread / jnp.sqrt(1 - rho**2)).log_prob(x[0]))
    factor("rest", dist.Normal(rho * x[:-1], spread).log_prob(x[1:]))
    observe(x)


def vector_state():
    spreads = sample("h_both", dist.HalfNormal().expand([2]).to_event())

    def step(state, _):
        state = sample("state", dist.Normal(np.tri(2).T @ state, spreads).to_event())
        return state, state[0]

    observe(scan(step, jnp.zeros(2), None, length=N)[1])


def basis_functions():
    heights = scale("x") * jnp.exp(-((scale("length") * np.arange(10) / 4) ** 2))
    observe(np.cos(np.outer(DATA[1], np.arange(10))) @ (heights * standard("z", 10)))


def crossed():
    with plate("row", 7):
        a = sample("a", dist.Normal(sample("mean", dist.Normal()), scale("a")))
    observe((a[:, None] + scale("b") * standard("b", 8)).ravel() + scale("slope") * DATA[1])


def roughness(x):
    return ((x[RING] - x[np.roll(RING, 1)]) ** 2).sum() / 2


def mixed(field):
    share = sample("h_share", dist.Beta(2, 2))
    observe(scale("x") * (jnp.sqrt(share) * field + jnp.sqrt(1 - share) * standard("own")))


def soft_constraint():
    factor("map", -roughness(x := sample("x", flat())))
    factor("sum", dist.Normal(0, 0.01).log_prob(x.mean()))
    mixed(x)


def constraint_in_one_factor():
    x = sample("x", flat())
    factor("map", dist.Normal(0, 0.01).log_prob(x.mean()) - roughness(x))
    mixed(x)


def zero_sum():
    factor("map", -roughness(x := sample("x", flat(constraints.zero_sum(1)))))
    mixed(x)


def centered_by_hand():
    factor("map", -roughness(x := standard("x")))
    mixed(x - x.mean())


def counts():
    length, x = scale("length"), DATA[1, :12]
    root = jnp.linalg.cholesky(jnp.exp(-jnp.abs(x[:, None] - x) / length))
    rate = jnp.exp(sample("level", dist.StudentT(3)) + scale("x") * root @ standard("z", 12))
    sample("y", dist.Poisson(rate), obs=np.arange(12))
    sample("kinked", dist.Laplace(0, length))
    sample("bounded", dist.Beta(2, 3).expand([20]).to_event())


# The most entries that a factor with the model's structure has, for each element.
GAUSSIAN = {
    random_walk: 2, in_scan: 2, with_factor: 3, non_centered: 6, non_centered_season: 8,
    autoregression: 2, vector_state: 3, basis_functions: 6, crossed: 8, soft_constraint: 3,
    constraint_in_one_factor: 3, zero_sum: 3, centered_by_hand: 3,
    reparam.apply(random_walk, {"x": "non_centered"}): 3,
}  # fmt: skip


def fitted(model, spread=0.3):
    """The target, its coordinates, which elements are hyperparameters, and the plan."""
    target, rng = Target.of(model), np.random.default_rng(0)
    draws = spread * rng.normal(size=(40, target.layout.dim))
    block, plan = fit_joint(Curvature(target), draws, rng)
    is_h = np.repeat(
        [slot.name.startswith("h_") for slot in target.layout.slots],
        [slot.size for slot in target.layout.slots],
    )
    stack = reparam.Stack(event_dim=1)
    return target, Coordinates(target.layout, {block.site: block}, stack), is_h, plan


def assert_standard_normal(model, reach, error):
    target, coordinates, is_h, plan = fitted(model)
    (block,) = coordinates.blocks.values()
    assert set(block.hyperparameters) == {n for n in target.names("latent") if n.startswith("h_")}
    assert plan.pattern.nnz <= GAUSSIAN[model] * len(plan.order)
    score, rng = jax.jit(lambda w: coordinates.scores(target, w).score_w), np.random.default_rng(1)
    for _ in range(5):
        w = np.where(is_h, rng.uniform(-reach, reach, len(is_h)), rng.normal(size=len(is_h)))
        np.testing.assert_allclose(score(w)[~is_h], -w[~is_h], atol=error)


@pytest.mark.parametrize("model", GAUSSIAN)
def test_a_gaussian_model_becomes_standard_normal_far_from_the_draws(model, x64):
    assert_standard_normal(model, 3, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model", GAUSSIAN)
def test_the_same_in_float32(model):
    assert_standard_normal(model, 1, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [counts, zero_sum]
    + [pytest.param(m, marks=pytest.mark.slow) for m in (in_scan, non_centered, soft_constraint)],
)
def test_any_constants_give_an_exact_change_of_variables(model, x64):
    (target, coordinates, _, _), rng = fitted(model), np.random.default_rng(2)
    (block,) = coordinates.blocks.values()

    def shaken(noise):
        vectors = block.precision.vectors * rng.normal(1, noise, block.precision.vectors.shape)
        own = block.replace(precision=block.precision.replace(vectors=vectors))
        return coordinates.replace(blocks={block.site: own})

    assert_exact(target, map(shaken, (0, 0.03, 0.3)), rng, 1e-6)


def test_a_factor_that_does_not_pay_is_not_built():
    target, rng = Target.of(random_walk), np.random.default_rng(0)
    with pytest.raises(NoBlockError, match="would cost more"):
        fit_joint(Curvature(target), rng.normal(size=(20, N + 3)), rng, lambda cost: cost < 1)


@pytest.mark.parametrize("unit", [1e-7, 1e6])
@pytest.mark.slow
def test_units_and_a_far_off_location_do_not_matter(unit, tolerance):
    def model():
        spread, noise = (sample(f"h_{name}", dist.HalfNormal(unit)) for name in "xy")
        x = sample("x", flat())
        factor("walk", dist.Normal(x[:-1], spread).log_prob(x[1:]))
        sample("y", dist.Normal(x, noise), obs=unit * (Y + 500))

    target, rng = Target.of(model), np.random.default_rng(0)
    draws = np.hstack(
        [rng.normal(np.log(unit), 0.2, (40, 2)), unit * rng.normal(Y + 500, 1, (40, N))]
    )
    block, _ = fit_joint(Curvature(target), draws, rng)
    w = np.append(np.log(unit) + np.array([-1.5, 0.7]), rng.normal(size=N))
    score = Coordinates(target.layout, {"x": block}, None).scores(target, w).score_w
    np.testing.assert_allclose(score[2:], -w[2:], atol=100 * tolerance)


@pytest.mark.slow
def test_a_multiplier_inside_a_poisson_likelihood_leaves_its_curvature_alone(x64):
    y = np.random.default_rng(0).poisson(3000 * np.exp(DATA[0]))

    def model():
        sample("y", dist.Poisson(3000 * jnp.exp(scale("x") * standard("z"))), obs=y)

    target, rng = Target.of(model), np.random.default_rng(0)
    h, effects = rng.normal(0, 0.1, (40, 1)), rng.normal(np.log(y / 3000), y**-0.5, (40, N))
    block, _ = fit_joint(Curvature(target), np.hstack([h, effects / np.exp(h)]), rng)
    for log_scale in (-0.7, 3.0):
        w = np.append(log_scale, rng.normal(size=N))
        score = Coordinates(target.layout, {"z": block}, None).scores(target, w).score_w
        np.testing.assert_allclose(score[1:], -w[1:], atol=0.2)
